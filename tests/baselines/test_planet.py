import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import metaopt
from metaopt import rollout
from metaopt.baselines.model_based import Choice, Explorer, LatentAgent
from metaopt.baselines.planet import CrossEntropyMethod, Planner
from metaopt.baselines.world_model import Latent, RssmConfig, WorldModel
from metaopt.types import Policy

KEY = jax.random.key(0)
ENV = metaopt.make_env("pendulum", horizon=12)
NETWORK = RssmConfig(deterministic=4, stochastic=2, layers=1, width=4)
SEARCH = CrossEntropyMethod(candidates=1000, elites=100, rounds=20)


def test_the_search_finds_the_optimum_of_a_quadratic_also_beyond_its_bounds():
    centre = np.array([[0.3, -0.7], [1.5, 0.0], [-0.2, -4.0]])

    def objective(key, points):
        return -jnp.square(points - centre[None]).sum((1, 2))

    found = jax.jit(lambda: SEARCH.maximise(objective, KEY, centre.shape))()
    np.testing.assert_allclose(found, np.clip(centre, -1, 1), atol=0.01)


class Integrator(WorldModel):
    """x′ = x + u, paying −x′² − u²."""

    def imagine(self, params, key, latent, control):
        return Latent(latent.deterministic + control, control)

    def reward_and_continuation(self, params, latent):
        reward = -jnp.square(latent.features).sum(-1)
        return reward, jnp.full_like(reward, params)


@pytest.mark.parametrize(("goes_on", "gain"), [(1.0, (5**0.5 - 1) / 2), (0.0, 0.5)])
def test_the_planner_finds_the_gain_of_the_linear_quadratic_regulator(goes_on, gain):
    # The Riccati equation's fixed point, and the one-step optimum if the episode ends at once.
    planner = Planner(Integrator(ENV.spec, NETWORK), SEARCH, horizon=5)
    choice = jax.jit(lambda: planner.choose(goes_on, KEY, Latent(jnp.ones(1), jnp.zeros(1))))()
    assert choice.mode()[0] == pytest.approx(-gain, abs=0.01)


@dataclasses.dataclass(frozen=True)
class Counted(LatentAgent):
    calls: list = dataclasses.field(default_factory=list)

    def choose(self, params, key, latent):
        def count(_, x):
            self.calls.append(None)
            return x

        # A pure callback, which XLA is as free to move as it is the real planner.
        x = latent.stochastic
        x = jax.pure_callback(count, x, jax.random.key_data(key), x, vmap_method="broadcast_all")
        return Choice(*jnp.tanh(x).reshape(2, 1))


def play(agent, model, **options):
    def episodes():
        policy, keys = Policy(agent, model.init(KEY)), jax.random.split(KEY, 64)
        return jax.vmap(lambda key: rollout.run_episode(ENV, policy, key, **options)[0])(keys)

    steps = jax.device_get(jax.jit(episodes)())
    repeats = steps.action.reshape(64, 4, 3)
    assert np.ptp(repeats, axis=-1).max() < 1e-6
    return steps, repeats[..., 0]


def test_a_batch_of_episodes_holds_each_action_and_plans_only_when_it_is_due():
    agent = Counted(WorldModel(ENV.spec, NETWORK, action_repeat=3))
    steps, actions = play(agent, agent.model, greedy=True)
    assert len(agent.calls) == 4
    latent = steps.memory.latent.stochastic.reshape(64, 4, 3, 2)
    assert (latent == latent[:, :, :1]).all() and (np.diff(actions) != 0).all()
    np.testing.assert_allclose(actions, 2 * np.tanh(latent[:, :, 0, 0]), atol=1e-5)


def test_exploration_adds_noise_once_a_repeat():
    agent = Counted(WorldModel(ENV.spec, NETWORK, action_repeat=3))
    steps, actions = play(Explorer(agent, 0.05, at_random=False), agent.model)
    intended = np.tanh(steps.memory.latent.stochastic[:, ::3, 1])
    assert np.std(actions / 2 - intended) == pytest.approx(0.05, rel=0.15)


def test_the_prefill_is_uniform_and_does_not_plan():
    agent = Counted(WorldModel(ENV.spec, NETWORK, action_repeat=3))
    _, actions = play(Explorer(agent, 0.3, at_random=True), agent.model)
    assert not agent.calls
    np.testing.assert_allclose(
        np.quantile(actions, [0, 0.25, 0.5, 0.75, 1]), range(-2, 3), atol=0.3
    )
