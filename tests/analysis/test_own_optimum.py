import dataclasses
import itertools

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import metaopt
from metaopt import Policy, UsageError
from metaopt.analysis.behaviour import dissimilarity
from metaopt.analysis.scoring import Scorer
from metaopt.analysis.state_maps import StateMap
from metaopt.analysis.structure import compare_states
from metaopt.bayes.base import Bounds, Optimum
from metaopt.bayes.optimum import optimum_of
from metaopt.bayes.simple_agents import Uniform
from metaopt.envs.prediction import PredictionTask
from metaopt.envs.priors import Beta
from metaopt.rollout import sample_observations
from tests.own_tasks import BareCoin, Coin, Doors, Filter, Peeker

RANDOM = Policy(Uniform(3))
# Random play on Doors: it opens a door with probability 2/3 at each of the four steps.
RANDOM_RETURN = sum((0.9 / 3) ** t * (1 - 0.1) / 3 for t in range(4))
PEEKS_THROUGHOUT = (0.9 / 3) ** 4


@dataclasses.dataclass(frozen=True)
class Cycling:
    def initial_memory(self):
        return jnp.int32(0)

    def observe(self, params, key, memory, percept):
        return percept.observation % 3

    def decide(self, params, key, memory):
        return distrax.Categorical(probs=jax.nn.one_hot(memory, 3))


def coin_entropy():
    """Of the six flips, by summing over every path of hidden states."""
    flips, paths = (np.array(list(itertools.product((0, 1), repeat=6))) for _ in range(2))
    chance = 0.5 * np.where(np.diff(paths), 0.1, 0.9).prod(1)
    joint = np.where(flips[:, None] == paths, 0.9, 0.1).prod(-1) @ chance
    return -joint @ np.log(joint)


def test_a_users_predictor_gives_the_gap():
    found = metaopt.score(lambda history: 0.5, Coin())
    assert found.gap == pytest.approx(6 * np.log(2) - coin_entropy(), abs=4 * found.gap_stderr)
    assert (found.optimum, found.notes) == ("supplied", []) and "supplied" in str(found)
    assert found.references["prior"].gap == pytest.approx(found.gap, rel=1e-5)
    assert list(found.to_frame()["agent"]) == ["agent", "optimal", "prior"]


def test_an_optimum_can_be_supplied_for_one_call_and_a_wrong_one_is_refused():
    right, wrong = Policy(Filter()), Policy(Filter(switch=0.45))
    bare = metaopt.score(right, BareCoin(), worst=0)
    assert bare.gap is None
    assert bare.total == pytest.approx(coin_entropy(), abs=4 * bare.total_stderr)
    with pytest.raises(UsageError, match=r"has a lower log loss.*approximate = True"):
        metaopt.score(right, BareCoin(), optimal=wrong, references=False, worst=0)

    class Rough(Filter):
        approximate = True

    found = metaopt.score(right, BareCoin(), optimal=Rough(0.45), references=False, worst=0)
    assert found.gap > 0 and "has a lower log loss" in found.notes[0]


def test_a_decision_task_whose_episodes_end_early():
    found = metaopt.score(RANDOM, Doors(), episodes=4000)
    assert found.total == pytest.approx(RANDOM_RETURN, abs=4 * found.total_stderr)
    # After the truncation, the optimal agent would open the right door.
    lost = 0.8 - RANDOM_RETURN - PEEKS_THROUGHOUT
    assert found.gap == pytest.approx(lost, abs=4 * found.gap_stderr)
    best = found.references["optimal"]
    assert (best.gap, best.total) == pytest.approx((0, 0.8), abs=1e-6)
    assert found.worst[0].history[0] == (2, None, None)


def test_wrong_q_values_are_noticed():
    impatient = Policy(Peeker(), 0.0)
    with pytest.raises(UsageError, match=r"q_values promise a return of 0\.5"):
        metaopt.score(Doors().optimal(), Doors(), optimal=impatient, episodes=4000, worst=0)
    with pytest.raises(UsageError, match="needs a method q_values"):
        metaopt.score(RANDOM, Doors(), optimal=RANDOM)


@pytest.mark.parametrize("batched", [False, True])
def test_a_function_sees_observations_until_its_episode_ends(batched):
    calls = []

    def guess_after_a_peek(history):
        return 2 if len(history) == 1 else history[-1].observation

    def together(histories):
        calls.append(len(histories))
        return np.array([guess_after_a_peek(history) for history in histories])

    settings = {"episodes": 300, "references": False, "worst": 0, "batched": batched}
    found = metaopt.score(together if batched else guess_after_a_peek, Doors(), **settings)
    assert (found.gap, found.total) == pytest.approx((0, 0.8), abs=1e-6)
    assert calls == [300, 300] * batched


def test_a_function_meets_the_compiled_agents_episodes():
    env, settings = metaopt.make_env("toy", horizon=5), {"episodes": 20, "references": False}
    compiled = metaopt.score(Policy(Cycling()), env, **settings)
    plain = metaopt.score(lambda history: history[-1].observation % 3, env, **settings)
    assert (plain.gap, plain.total) == pytest.approx((compiled.gap, compiled.total))
    assert plain.worst == compiled.worst and "first 5 steps" in plain.notes[0]


def test_a_batched_predictor_scores_as_a_plain_one():
    def last(history):
        return {"mean": history[-1] if history else 0.0, "variance": 2.0}

    def together(histories):
        means = [last(history)["mean"] for history in histories]
        return {"mean": np.array(means), "variance": np.full(len(means), 2.0)}

    settings = {"episodes": 50, "references": False, "worst": 0}
    plain = metaopt.score(last, "gaussian_standard", **settings)
    assert metaopt.score(together, "gaussian_standard", batched=True, **settings).gap == plain.gap
    with pytest.raises(UsageError, match=r"Step 0: .* each of 50 episodes"):
        metaopt.score(lambda histories: [0.5], "gaussian_standard", batched=True, **settings)


def test_an_interval_holds_the_gap_when_the_optimum_is_only_bounded():
    @dataclasses.dataclass(frozen=True)
    class Cautious(Peeker):
        """Takes every value to be 0.25 less than it is, and looks one step ahead from there."""

        def regrets(self, params, memory):
            true = self.q_values(params, memory)
            return true.max() - 0.25 - true.at[2].add(-0.9 * 0.25)

        def slack(self, params, memory):
            return 0.25

        def later_loss(self, params, memory):
            return 0.0

    class Bounded(Optimum):
        trust = "bounded"

        def optimal_policy(self):
            return Policy(Cautious(), 1.0)

        def bounds(self):
            return Bounds(0.55, 0.8)

    def always_peek(history):
        return 2

    found = Scorer(Bounded(Doors()), 10, seed=0).measure(always_peek)
    true = 0.8 - sum(-0.1 * 0.9**t for t in range(4)) - 0.9**4
    assert found.gap_lower < true < found.gap_upper
    assert found.gap == pytest.approx(true - 0.25 + 0.9**4 * 0.25, abs=1e-6)
    assert found.gap_upper - found.gap_lower == pytest.approx(0.25 + 0.9**4 * 0.25, abs=1e-5)


def test_a_finite_mdp_has_its_exact_gap():
    env = metaopt.make_env("toy", discount=0.5, horizon=20)
    lost = env.mdp.start @ (env.mdp.optimal_values - env.mdp.policy_values(np.full((4, 3), 1 / 3)))
    found = metaopt.score(RANDOM, env, references=False, worst=0)
    assert found.optimum == "exact" and not found.notes
    assert found.gap == pytest.approx(lost, abs=4 * found.gap_stderr)


@pytest.mark.slow
def test_the_analyses_take_a_users_decision_task():
    env, key = Doors(), jax.random.key(0)
    lost = 0.8 - RANDOM_RETURN - PEEKS_THROUGHOUT
    assert dissimilarity(env, env.optimal(), RANDOM, key) == pytest.approx(lost, abs=0.03)
    impatient = Policy(Peeker(), 0.0)
    (found,) = compare_states(
        env,
        env.optimal(),
        [impatient],
        key,
        drivers=[env.optimal()],
        state_map=StateMap(updates=300),
    )
    # Both remember the same, and they differ only in the first decision, by 0.8 − 0.5.
    assert found.to_reference.state < 0.01
    assert found.from_reference.output == pytest.approx(0.3, abs=1e-3)
    assert np.isnan(found.to_reference.source.coordinates[:, 2:]).all()


class AlwaysHeads(PredictionTask):
    def step(self, key, state, action):
        return super().step(key, state._replace(parameter=jnp.float32(1)), action)


class Loaded(Beta):
    def sample(self, key):
        return jnp.float32(1)


class Forwarding:
    def __getattr__(self, name):
        return getattr(PredictionTask(Beta(1, 1), 3), name)

    def step(self, key, state, action):
        return AlwaysHeads(Beta(1, 1), 3).step(key, state, action)


@pytest.mark.parametrize(
    "env", [AlwaysHeads(Beta(1, 1), 3), PredictionTask(Loaded(1, 1), 3), Forwarding()], ids=type
)
def test_changed_dynamics_are_played_and_inherit_no_optimum(env):
    found = metaopt.score(lambda history: 0.9, env, episodes=20)
    assert found.gap is None and found.total == pytest.approx(-3 * np.log(0.9))
    keys = jax.random.split(jax.random.key(0), 20)
    assert jax.vmap(lambda key: sample_observations(env, key))(keys).all()


def test_an_agent_may_forward_its_methods():
    optimal = optimum_of(metaopt.make_env("bernoulli_uniform")).policy

    class Wrapper:
        def __getattr__(self, name):
            return getattr(optimal.agent, name)

    found = metaopt.score(Wrapper(), "bernoulli_uniform", params=optimal.params, episodes=20)
    assert found.gap < 1e-6 < found.references["prior"].gap


@pytest.mark.parametrize("name", ["bandit_bernoulli_uniform", "toy", "mess3", "tiger"])
def test_only_a_subclass_that_changes_nothing_keeps_a_built_in_optimum(name, caplog):
    env = metaopt.make_env(name)
    fields = {field.name: getattr(env, field.name) for field in dataclasses.fields(env)}
    renamed = type("Renamed", (type(env),), {"note": lambda self: ""})(**fields)
    changed = type("Changed", (type(env),), {"reset": lambda self, key: None})(**fields)
    assert type(optimum_of(renamed)) is type(optimum_of(env)) is not Optimum
    assert optimum_of(changed).references == {} and "Changed overrides reset" in caplog.text


def test_an_agent_for_the_other_kind_of_task_is_refused():
    coin, bandit = (metaopt.make_env(n) for n in ("bernoulli_uniform", "bandit_bernoulli_uniform"))
    learner = metaopt.make_learner("bandit_bernoulli_uniform/fast")
    for player in Policy(learner.agent), optimum_of(bandit).references["greedy"]:
        with pytest.raises(UsageError, match="chooses actions, but this is a prediction task"):
            metaopt.score(player, coin)
    with pytest.raises(UsageError, match="predicts observations, but this is a decision task"):
        dissimilarity(bandit, optimum_of(coin).policy, optimum_of(coin).policy, jax.random.key(0))
    with pytest.raises(UsageError, match="observation of the agent"):
        metaopt.score(Policy(learner.agent), "toy")
