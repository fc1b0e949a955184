import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import metaopt
from metaopt import rollout
from metaopt.baselines.model_based import Explorer
from metaopt.types import Box, Percept, Policy, Spec, TimeStep

KEY = jax.random.key(0)
SMALL = {"network": {"deterministic": 32, "stochastic": 4, "layers": 1, "width": 32}}


@pytest.fixture
def pendulum(fit, optimised):
    """A model of random play, and percepts [50, 32] of fresh episodes, one for each repeat."""
    changes = {"steps": 4000, "learner.prefill": 4000, "learner.gradient_steps": 800}
    learner = metaopt.make_learner("pendulum/planet", SMALL | changes)

    def train_and_play():
        params = fit(learner, KEY)[0].params
        policy = Policy(Explorer(learner.agent, 0.0, at_random=True), params)
        play = jax.vmap(lambda key: rollout.run_episode(learner.env, policy, key)[0], out_axes=1)
        steps = play(jax.random.split(jax.random.key(1), 32))
        return params, jax.tree.map(
            lambda x: x[:: learner.config.action_repeat][:50], steps.percept
        )

    return learner.model, *jax.jit(train_and_play)()


@pytest.mark.slow
def test_open_loop_predictions_beat_no_change(pendulum):
    model, params, percepts = pendulum

    @jax.jit
    def errors():
        context = jax.tree.map(lambda x: x[:5], percepts)
        latents, _ = model.filter(params, KEY, model.initial_latent(32), context)

        def step(latent, inputs):
            return (model.imagine(params, inputs[0], latent, model.to_control(inputs[1])),) * 2

        future = jax.random.split(KEY, 10), percepts.action[5:15]
        _, imagined = jax.lax.scan(step, jax.tree.map(lambda x: x[-1], latents), future)
        truth = model.encode_observation(params, percepts.observation)
        guesses = model.apply(params, "observation", imagined), truth[4:5]
        return [jnp.square(guess - truth[5:15]).mean((1, 2)) for guess in guesses]

    predicted, unchanged = errors()
    assert (predicted < 0.6 * unchanged).all()


def test_the_model_starts_afresh_with_each_episode():
    model = metaopt.make_learner("pendulum/planet", SMALL).model
    params, random = jax.jit(model.init)(KEY), np.random.default_rng(0)
    parts = (random.normal(size=(50, 32, *shape)).astype("f") for shape in [(3,), (1,), ()])
    percepts = Percept(*parts, first=np.tile(np.arange(50)[:, None] == 0, 32))
    states = jax.jit(lambda p: model.filter(params, KEY, model.initial_latent(32), p)[0].features)

    def after(earlier):
        return states(jax.tree.map(lambda a, b: np.concatenate([a, b]), earlier, percepts))

    plain, scrambled = after(percepts), after(percepts._replace(action=-percepts.action))
    assert (plain[49] != scrambled[49]).any()
    np.testing.assert_array_equal(plain[50:], scrambled[50:])


@dataclasses.dataclass(frozen=True)
class Ledge:
    """Every step pays 1, and leaving [−1, 1] ends the episode: only continuation tells."""

    spec: Spec = Spec(observation=Box((1,)), action=Box((1,), -1.0, 1.0), horizon=20)  # noqa: RUF009

    def reset(self, key):
        return (jnp.zeros(1), 0), TimeStep.make(jnp.zeros(1))

    def step(self, key, state, action):
        position, time = state[0] + 0.3 + 0.6 * action, state[1] + 1
        falls = jnp.abs(position[0]) > 1
        return (position, time), TimeStep.make(position, 1.0, falls, time == 20)


@pytest.mark.slow
@pytest.mark.learning
def test_dreamer_learns_to_stay_alive(fit):
    changes = {"steps": 4000, "network.continuation": True, "learner.action_repeat": 1}
    changes |= {"learner": {"gradient_steps": 120, "batch_length": 8, "horizon": 5, "starts": 32}}
    changes |= {"learner.free_nats": 0.0}  # One observed number never reaches 3 nats.
    learner = metaopt.make_learner("pendulum/dreamer", SMALL | changes, env=Ledge())

    def lengths():
        state, metrics = fit(learner, KEY)
        policy, keys = Policy(learner.agent, state.params), jax.random.split(KEY, 50)
        play = jax.vmap(lambda key: rollout.run_episode(Ledge(), policy, key, greedy=True)[1])
        return metrics["return"], play(keys).sum(1).mean()

    returns, trained = jax.device_get(jax.jit(lengths)())
    at_random = returns.total[0] / returns.weight[0]
    assert at_random < 6 and trained > 18


def test_actor_and_value_losses_reach_their_own_parameters_alone():
    learner = metaopt.make_learner("pendulum/dreamer", SMALL | {"network.continuation": True})

    def sizes(alive):
        def losses(params):
            starts = jax.tree.map(jnp.ones_like, learner.model.initial_latent(4))
            return jnp.array(learner.behaviour_losses(params, KEY, starts, alive))

        jacobian = jax.jacrev(losses)(learner.agent.init(KEY))
        return {
            part: sum(jnp.abs(x).reshape(2, -1).sum(1) for x in jax.tree.leaves(tree))
            for part, tree in jacobian.items()
        }

    sizes = jax.jit(sizes)
    reached = {part: (x > 0).tolist() for part, x in sizes(np.ones(4, bool)).items() if x.any()}
    assert reached == {"actor": [True, False], "critic": [False, True]}
    assert not any(x.any() for x in sizes(np.zeros(4, bool)).values())


@pytest.mark.parametrize(
    ("experiment", "changes", "message"),
    [
        ("planet", {"task": "bandit_bernoulli_uniform"}, "bounded continuous actions"),
        ("dreamer", {"task": "bernoulli_uniform"}, "no rewards"),
        ("planet", {"learner.elites": 5000}, "learner.elites"),
        ("planet", {"learner.prefill": 10}, "learner.prefill .* whole sequence"),
        ("planet", {"learner.action_repeat": 0}, "learner.action_repeat"),
        ("dreamer", {"learner.capacity": 3}, "learner.capacity"),
        ("dreamer", {"learner.starts": 10**6}, "learner.starts"),
        ("dreamer", {"shards": 2}, r"num_envs \(1\) must be a multiple of shards"),
        ("dreamer", {"auxiliary.kind": "deepmdp"}, "takes no auxiliary"),
        ("varibad", {"learner.capacity": 100}, "whole episode"),
    ],
)
def test_bad_settings_are_refused(tmp_path, experiment, changes, message):
    with pytest.raises(metaopt.UsageError, match=message):
        metaopt.train(f"pendulum/{experiment}", tmp_path, overrides=changes)


@pytest.mark.parametrize(("recipe", "paid"), [("planet", 4.0), ("dreamer", 3.0)])
def test_planet_frees_nats_at_each_step_and_dreamer_on_the_mean(recipe, paid):
    learner = metaopt.make_learner(f"pendulum/{recipe}", {"learner.free_nats": 3.0})
    assert learner.kl_beyond_free_nats(jnp.array([0.0, 5.0])) == paid
