"""Settings that make learning blind to the unit of the rewards, or to their zero."""

import dataclasses

import jax
import jax.numpy as jnp
import optax
import pytest

import metaopt
from metaopt.types import Box, Discrete, Spec, TimeStep


@dataclasses.dataclass(frozen=True)
class Lever:
    """Pays `unit` for action 1 and `shift` for any, over episodes of 4 steps."""

    unit: float = 1.0
    shift: float = 0.0

    spec = Spec(observation=Box((1,)), action=Discrete(2), horizon=4)

    def reset(self, key):
        return jnp.int32(0), TimeStep.make(jnp.ones(1))

    def step(self, key, steps, action):
        reward = self.unit * jnp.float32(action) + self.shift
        return steps + 1, TimeStep.make(jnp.ones(1), reward, steps == 3)


@pytest.mark.slow
@pytest.mark.parametrize("on", [True, False])
@pytest.mark.parametrize(
    ("experiment", "setting", "other", "rest"),
    [
        ("impala_discrete", "scale_rewards", Lever(unit=1e3), {}),
        ("delayed_reward/ais_pg", "baseline", Lever(shift=5.0), {"scale_rewards": False}),
    ],
)
def test_the_actor_takes_the_same_step_only_with_the_setting(experiment, setting, other, rest, on):
    def step_of(env):
        settings = {setting: on, "optimiser": "sgd", "learning_rate": 0.1} | rest
        learner = metaopt.make_learner(experiment, {"learner": settings}, env=env)
        before = jax.jit(learner.init)(jax.random.key(0))
        after, _ = jax.jit(learner.step)(jax.random.key(1), before)
        return optax.tree.sub(after.params["actor"], before.params["actor"])

    usual, changed = step_of(Lever()), step_of(other)
    difference = optax.tree.norm(optax.tree.sub(usual, changed)) / optax.tree.norm(usual)
    assert difference < 1e-3 if on else difference > 1e-2
