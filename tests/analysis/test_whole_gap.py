"""A gap, or its interval, holds all that an agent loses."""

import dataclasses

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import metaopt
from metaopt import Box, Discrete, Policy, Spec, TimeStep
from metaopt.analysis.behaviour import dissimilarity
from metaopt.analysis.gap import gap_function
from metaopt.bayes.optimum import optimum_of
from metaopt.envs import rules
from metaopt.envs.finite.tabular import Tabular
from metaopt.envs.finite_mdp import FiniteMDP
from metaopt.training.monitor import GapMeter
from tests.own_tasks import Coin

ALONE = {"references": False, "worst": 0}


@dataclasses.dataclass(frozen=True)
class Always:
    """Takes its actions with the probabilities in `params`."""

    def initial_memory(self):
        return jnp.int32(-1)

    def observe(self, params, key, time, percept):
        return time + 1

    def decide(self, params, key, time):
        return distrax.Categorical(probs=params)


FIRST, SECOND = (Policy(Always(), row) for row in np.eye(2, dtype=np.float32))


def one_state(discount, horizon=None):
    return Tabular(
        FiniteMDP(transitions=[[[1], [1]]], rewards=[[0, 1]], discount=discount), horizon
    )


def test_the_default_horizon_holds_the_whole_loss():
    found = metaopt.score(FIRST, one_state(0.999), episodes=2, **ALONE)
    assert (found.optimum, found.gap_lower) == ("exact", None)
    assert found.gap == pytest.approx(1000, rel=2e-6)
    horizons = [metaopt.make_env("toy", discount=x).spec.horizon for x in (0.5, 0.95, 0.9999)]
    assert horizons == [20, 270, 15_000]
    with rules.of_format(2):
        assert metaopt.make_env("toy", discount=0.999).spec.horizon == 100


@pytest.mark.parametrize(
    ("discount", "horizon"), [(0.999, 100), pytest.param(0.9999, None, marks=pytest.mark.slow)]
)
def test_a_shorter_horizon_gives_an_interval(discount, horizon):
    env = one_state(discount, horizon)
    found = metaopt.score(FIRST, env, episodes=2, worst=0)
    assert found.optimum == "bounded" and "gap interval" in str(found)
    assert found.gap == pytest.approx((1 - discount**env.horizon) / (1 - discount), rel=1e-6)
    assert (
        found.gap_lower
        < found.gap
        < 1 / (1 - discount)
        < found.gap_upper
        < 1.00001 / (1 - discount)
    )
    assert found.references["optimal"].gap_upper == 0


def test_a_prize_beyond_the_default_horizon_is_not_called_exact():
    onward = np.eye(30)[np.minimum(np.arange(30) + 1, 29)]
    mdp = FiniteMDP(
        transitions=np.stack([onward, np.eye(30)], 1),
        rewards=np.eye(30)[-1],
        discount=0.5,
        start=np.eye(30)[0],
    )
    found = metaopt.score(FIRST, Tabular(mdp), episodes=2, **ALONE)
    assert found.optimum == "bounded" and found.gap_upper >= 0.5**28


@dataclasses.dataclass(frozen=True)
class Knowing(Always):
    """The optimum of `Paying`, whose Q-values look to step `end`."""

    env: "Paying"
    end: float

    def q_values(self, params, time):
        discount, pays = self.env.spec.discount, jnp.asarray(self.env.pays, jnp.float32)
        left = jnp.maximum(self.end - time.astype(jnp.float32) - 1, 0)
        return pays + pays.max() * discount * (1 - discount**left) / (1 - discount)


class Paying:
    """A plain class. Each action has its pay, and the action `breaks` gives a NaN."""

    def __init__(self, pays, discount=0.9, end=20, breaks=None):
        self.pays, self.end, self.breaks = np.array(pays, float), end, breaks
        self.spec = Spec(observation=Box((1,)), action=Discrete(2), horizon=20, discount=discount)

    def reset(self, key):
        return jnp.int32(0), TimeStep.make(jnp.zeros(1))

    def step(self, key, time, action):
        seen = jnp.full(
            1, 0.0 if self.breaks is None else jnp.where(action == self.breaks, jnp.nan, 0)
        )
        reward = jnp.asarray(self.pays, jnp.float32)[action]
        return time + 1, TimeStep.make(seen, reward, truncated=time == 19)

    def optimal(self):
        best = np.eye(2, dtype=np.float32)[self.pays.argmax()]
        return self.end and Policy(Knowing(self, self.end), best)


PLAYED = (1 - 0.9**20) / 0.1


def test_a_users_optimum_that_looks_past_the_horizon_gives_an_interval():
    clocked = metaopt.score(FIRST, Paying([0, 1]), episodes=40, **ALONE)
    assert clocked.gap == pytest.approx(PLAYED) and clocked.gap_lower is None
    env = Paying([0, 1], end=np.inf)
    endless = metaopt.score(FIRST, env, episodes=40, worst=0)
    assert endless.gap_lower == pytest.approx(PLAYED, rel=1e-4) and endless.gap_upper == np.inf
    assert "later_loss" in endless.notes[0] and endless.references["optimal"].gap_upper is None

    class Bounding(Knowing):
        def later_loss(self, params, time):
            return 10.0

    optimal = Policy(Bounding(env, np.inf), SECOND.params)
    bounded = metaopt.score(FIRST, env, optimal=optimal, episodes=40, **ALONE)
    assert 10 <= bounded.gap_upper < 10.001


def test_a_users_large_q_values_give_an_interval_that_covers_their_rounding():
    found = metaopt.score(FIRST, Paying([1e6, 1e6 + 0.3]), episodes=40, **ALONE)
    assert found.gap != pytest.approx(0.3 * PLAYED, rel=0.01)
    assert found.gap_lower <= 0.3 * PLAYED <= found.gap_upper < np.inf
    assert "float32" in found.notes[0]


@pytest.mark.parametrize("agent", [SECOND, lambda history: 1], ids=["policy", "function"])
def test_divergence_is_counted_and_gains_nothing(agent):
    env = Paying([-1, -1], discount=1, end=None, breaks=1)
    steady, broken = (metaopt.score(one, env, episodes=5, **ALONE) for one in (FIRST, agent))
    assert (steady.total, steady.diverged, steady.notes) == (-20, 0, [])
    assert (broken.total, broken.diverged) == (-20, 5) and "diverged" in broken.notes[0]
    assert "diverged" in str(broken).splitlines()[0] and broken.to_frame()["diverged"][0] == 5


def test_divergence_hides_no_gap_from_the_score_or_the_monitor():
    class Late(Paying):
        def step(self, key, time, action):
            state, timestep = super().step(key, time, action)
            seen = jnp.where((time == 3) & (action == 0), jnp.nan, timestep.observation)
            return state, timestep._replace(observation=seen)

    env, key = Late([-2, -1]), jax.random.key(0)
    found = metaopt.score(FIRST, env, episodes=40, **ALONE)
    assert found.total == pytest.approx(-2 * PLAYED) and found.gap >= PLAYED
    meter = GapMeter.create(env, key, 7)
    logged = meter.named(jax.jit(GapMeter.means)(meter, FIRST).tolist())
    assert logged == pytest.approx({"gap": found.gap, "monitor_diverged": 7})
    assert jax.jit(gap_function(env))(FIRST, key).sum() == pytest.approx(found.gap)


@pytest.mark.slow
def test_evaluate_charges_for_divergence_and_withholds_a_wrong_gap(tmp_path):
    tiny = {"steps": 2048, "network.width": 4, "log.rows": 1, "log.snapshots": 1}
    run = metaopt.train("toy/ais", tmp_path, env=Paying([-1, -1], end=None), overrides=tiny)
    found = [
        metaopt.evaluate(run, task=Paying([-1, -1], end=None, breaks=action), episodes=5)
        for action in (0, 1)
    ]
    assert [one.seeds[0].value for one in found] == [-20, -20]
    assert any(one.seeds[0].diverged == 5 and "diverged" in one.notes[0] for one in found)
    wrong = metaopt.evaluate(run, task=Paying([-1, -1], end=5), episodes=50)
    assert (wrong.measure.name, wrong.optimum) == ("return", None)
    assert wrong.seeds[0].value == pytest.approx(-PLAYED) and "not look optimal" in wrong.notes[0]


def test_a_diverged_observation_is_not_predicted():
    class Breaking(Coin):
        def step(self, key, state, action):
            after, timestep = super().step(key, state, action)
            return after, timestep._replace(reward=jnp.where(state[1] == 2, jnp.nan, 0))

    found = metaopt.score(lambda history: 0.5, Breaking(), episodes=5, **ALONE)
    assert found.total == pytest.approx(2 * np.log(2)) and found.diverged == 5


@pytest.mark.slow
def test_an_edited_task_or_agent_gives_the_new_numbers():
    class Fixed:
        probs = np.array([1.0, 0.0])
        initial_memory, observe = Always.initial_memory, Always.observe

        def decide(self, params, key, time):
            return distrax.Categorical(probs=self.probs)

    env, agent, key = Paying([0, 1]), Policy(Fixed()), jax.random.key(0)

    def gaps():
        return [
            metaopt.score(agent, env, episodes=2, **ALONE).gap,
            dissimilarity(env, optimum_of(env).policy, agent, key, 2),
            GapMeter.create(env, key, 2).measure(agent),
        ]

    assert gaps() == pytest.approx([PLAYED] * 3)
    earlier = gap_function(env)
    env.pays[1] = 5
    with pytest.raises(metaopt.UsageError, match="has changed"):
        earlier(agent, key)
    assert gaps() == pytest.approx([5 * PLAYED] * 3)
    agent.agent.probs[:] = 0.5
    assert gaps() == pytest.approx([2.5 * PLAYED] * 3)


@pytest.mark.slow
def test_an_array_edited_in_place_gives_the_new_return():
    env = Paying([1, 1], discount=1, end=None)
    assert metaopt.score(FIRST, env, episodes=2).total == 20
    env.pays[0] = 5
    assert metaopt.score(FIRST, env, episodes=2).total == 100
