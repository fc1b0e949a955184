"""rejax's PPO on gymnax's Pendulum, with the shapes of `pendulum/ppo`."""

from typing import Any

import jax
import rejax
from gymnax.environments.classic_control import Pendulum

from benchmarks.sides import Side, network_flops
from benchmarks.sides.jax_peers import over_seeds, typed_for_loop
from metaopt._utils import hardware


class _Pendulum(Pendulum):
    """rejax expects one `done`, where gymnax now gives two flags."""

    def step(self, *args: Any) -> tuple:
        observation, state, reward, terminated, truncated, info = super().step(*args)
        return observation, state, reward, terminated | truncated, info


def pendulum(seeds: int, updates: int, batched: bool) -> Side:
    hardware.use_all_cores()
    ppo = rejax.PPO.create(
        env=_Pendulum(),
        agent_kwargs={"activation": "tanh", "hidden_layer_sizes": (64, 64)},
        num_envs=16,
        num_steps=128,
        num_minibatches=32,
        num_epochs=10,
        max_grad_norm=0.5,
        normalize_observations=True,
        normalize_rewards=True,
    )

    def advance(state: Any) -> Any:
        return jax.lax.fori_loop(0, updates, lambda _, s: ppo.train_iteration(s), state)

    def init(key: jax.Array) -> Any:
        return typed_for_loop(ppo.init_state(key), ppo.train_iteration)

    train = over_seeds(advance, seeds, batched)
    state = over_seeds(init, seeds, batched)(jax.random.split(jax.random.PRNGKey(0), seeds))

    def run() -> int:
        nonlocal state
        state = jax.block_until_ready(train(state))
        return seeds * updates * 16 * 128

    parameters = sum(
        x[0].size for x in jax.tree.leaves((state.actor_ts.params, state.critic_ts.params))
    )
    return Side(run, network_flops(parameters, acts=True, epochs=10))
