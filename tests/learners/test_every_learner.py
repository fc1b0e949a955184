"""What must hold for every learner."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import metaopt
from metaopt._utils import hardware
from metaopt.config.catalogue import load_experiment
from metaopt.config.methods import LEARNERS
from metaopt.learners import supervised
from metaopt.types import Box, MultiDiscrete, Spec, TimeStep

KEY = jax.random.key(0)
# Several experiments where an auxiliary loss, or a kind of it, takes another path.
EXPERIMENTS = {
    "supervised": ["gaussian_standard/fast"],
    "impala": ["bandit_bernoulli_uniform/fast"],
    "q_lambda": ["tiger/fast"],
    "ppo": ["toy/ais", "pendulum/ais_kl", "pendulum/deepmdp"],
    "policy_gradient": ["delayed_reward/ais_pg"],
    "actor_critic": ["delayed_reward/ais_actor_critic"],
    "certainty_equivalence": ["lqg/fast"],
    "planet": ["pendulum/planet"],
    "dreamer": ["pendulum/dreamer"],
    "varibad": ["pendulum/varibad"],
}


@pytest.mark.parametrize(
    ("kind", "experiment"), [(kind, name) for kind in LEARNERS for name in EXPERIMENTS[kind]]
)
def test_with_64_bits_on_and_another_optimiser_the_state_keeps_its_types(kind, experiment):
    assert load_experiment(experiment).kind == kind
    with jax.enable_x64(True):
        settings = {"learner.optimiser": "lion"} if kind != "certainty_equivalence" else {}
        learner = metaopt.make_learner(experiment, settings)
        state = jax.eval_shape(learner.init, KEY)
        after, _ = jax.eval_shape(learner.step, KEY, state)
        params = jax.eval_shape(learner.params, after)
    assert jax.tree.leaves(after) == jax.tree.leaves(state)
    assert {x.dtype for x in jax.tree.leaves(params)} == {np.dtype("float32")}


@dataclasses.dataclass(frozen=True)
class Switches:
    """Pays for each of two switches that is in its last position."""

    spec = Spec(observation=Box((1,)), action=MultiDiscrete((2, 4)), horizon=1, discount=0.5)

    def reset(self, key):
        return (), TimeStep.make(jnp.ones(1))

    def step(self, key, state, action):
        return (), TimeStep.make(jnp.ones(1), (action == jnp.array([1, 3])).sum(), True)


@pytest.mark.slow
def test_several_choices_at_once_are_learnt(fit):
    settings = {"steps": 20_000, "learner.discount": None, "network.width": 8}
    learner = metaopt.make_learner("toy/ais", settings, env=Switches())
    _, metrics = jax.jit(lambda: fit(learner, KEY))()
    returns = np.divide(*metrics["return"])
    assert returns[0] == pytest.approx(1 / 2 + 1 / 4, abs=0.1) and returns[-1] > 1.9
    assert learner.discount == 0.5


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: metaopt.Discrete((2, 3)), "MultiDiscrete"),
        (lambda: metaopt.Discrete(0), "at least 1"),
        (lambda: Box((2,), low=(0, 0, 0)), "fit its shape"),
        (lambda: Box((2,), 1.0, 0.0), "must not exceed"),
        (lambda: dataclasses.replace(Switches.spec, observation={"a": Box((1,))}), "one Box"),
        (lambda: dataclasses.replace(Switches.spec, forecast="gaussian"), "forecast"),
        (lambda: dataclasses.replace(Switches.spec, horizon=0), "horizon"),
    ],
)
def test_a_wrong_space_is_refused_where_it_is_made(build, message):
    with pytest.raises(metaopt.UsageError, match=message):
        build()


def test_spaces_take_lists_and_arrays():
    assert {Box([2], np.zeros(2), [1, 1]), Box((2,), (0.0, 0.0), (1.0, 1.0))} == {
        Box((2,), (0, 0), (1, 1))
    }


@pytest.mark.parametrize("memory", ["lstm", "ssm"])
def test_long_episodes_in_segments_give_the_same_loss_and_gradient(memory, monkeypatch):
    settings = {"env.horizon": 37, "network": {"memory": memory, "width": 4}}
    learner = metaopt.make_learner("bernoulli_uniform/fast", settings)
    flips = np.random.default_rng(0).integers(2, size=(37, 3))

    def loss_and_gradient():
        return jax.jit(lambda: jax.value_and_grad(learner.loss)(learner.agent.init(KEY), flips))()

    wanted = loss_and_gradient()
    monkeypatch.setattr(supervised, "_LONG_HORIZON", 16)
    monkeypatch.setattr(hardware, "on_cpu", lambda: True)
    assert learner._segment
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), loss_and_gradient(), wanted
    )
