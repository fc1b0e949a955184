"""Recurrent PPO from pobax and memorax, with the shapes of `RECURRENT_PPO` in the workloads.

The network is pobax's, which it does not let one change: four dense layers, a GRU, and heads with
one hidden layer. pobax shares the GRU between actor and critic, and memorax gives each its own.
"""

import importlib.util
import sys
import types
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import optax

from benchmarks.sides import Side
from benchmarks.sides.jax_peers import AsGymnax, over_seeds, typed_for_loop
from benchmarks.workloads import RECURRENT_PPO as SHAPES
from metaopt._utils import hardware

_STEPS_PER_UPDATE = SHAPES.num_envs * SHAPES.unroll_length


def _initialise_seeds_in_turn() -> None:
    """A batched orthogonal initialiser can hang when every core holds a device of its own."""
    init = nn.Module.init

    def in_turn(module: nn.Module, keys: Any, *inputs: Any, **named: Any) -> Any:
        one = jax.custom_batching.sequential_vmap(lambda k, x, y: init(module, k, *x, **y))
        return one(keys, inputs, named)

    nn.Module.init = in_turn  # type: ignore[assignment, method-assign]


def pobax_ppo(task: str, seeds: int, updates: int, batched: bool) -> Side:
    """pobax offers only whole runs, so each call also draws new parameters."""
    hardware.use_all_cores()
    _initialise_seeds_in_turn()
    if package := importlib.util.find_spec("pobax"):  # Its wheel lacks this module of its own.
        root = Path(str(package.origin)).parents[1]
        sys.modules["definitions"] = types.SimpleNamespace(ROOT_DIR=root)  # type: ignore[assignment]
    from pobax.algos import ppo
    from pobax.config import PPOHyperparams
    from pobax.envs import GeneralObservationWrapper, LogWrapper, VecEnv

    env = VecEnv(GeneralObservationWrapper(LogWrapper(AsGymnax(task))))
    ppo.get_env = lambda *_, **__: (env, AsGymnax.default_params)
    settings = {
        "num_envs": SHAPES.num_envs,
        "num_steps": SHAPES.unroll_length,
        "update_epochs": SHAPES.epochs,
        "num_minibatches": SHAPES.minibatches,
        "hidden_size": SHAPES.width,
        "total_steps": updates * _STEPS_PER_UPDATE,
    }
    flags = [f"--{name}={value}" for name, value in settings.items()]
    whole_run = ppo.make_train(PPOHyperparams().parse_args(flags), jax.random.PRNGKey(0))

    def parameters(key: jax.Array) -> Any:
        return whole_run(0.5, 0.0, 1.0, 0.5, 0.95, 2.5e-4, key)["runner_state"][0].params

    train = over_seeds(parameters, seeds, batched)
    keys = jax.random.split(jax.random.PRNGKey(0), seeds)

    def run() -> int:
        jax.block_until_ready(train(keys))
        return seeds * updates * _STEPS_PER_UPDATE

    return Side(run)


def memorax_ppo(task: str, seeds: int, updates: int, batched: bool) -> Side:
    hardware.use_all_cores()
    _initialise_seeds_in_turn()
    from memorax import PPO, PPOConfig, networks

    class Head(nn.Module):
        last: nn.Module

        @nn.compact
        def __call__(self, x: jax.Array, **_: Any) -> Any:
            return self.last(networks.MLP(SHAPES.width)(x))

        @nn.nowrap
        def loss(self, *arguments: Any) -> jax.Array:
            return networks.heads.VNetwork(parent=None).loss(*arguments)

    def network(last: nn.Module) -> nn.Module:
        encoder = networks.FeatureExtractor(networks.MLP((SHAPES.width,) * SHAPES.encoder_layers))
        return networks.Network(encoder, networks.RNN(nn.GRUCell(SHAPES.width)), Head(last))

    env = AsGymnax(task)
    config = PPOConfig(
        name="ppo",
        num_envs=SHAPES.num_envs,
        num_eval_envs=0,
        num_steps=SHAPES.unroll_length,
        gamma=0.99,
        gae_lambda=0.95,
        num_minibatches=SHAPES.minibatches,
        update_epochs=SHAPES.epochs,
        normalize_advantage=True,
        clip_coef=0.2,
        clip_vloss=False,
        ent_coef=0.01,
        vf_coef=0.5,
    )
    actor = network(networks.heads.Categorical(env.action_space(None).n))
    adam = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(2.5e-4))
    ppo = PPO(config, env, None, actor, network(networks.heads.VNetwork()), adam, adam)

    def advance(state: Any) -> Any:
        return ppo.train(*state, updates * _STEPS_PER_UPDATE)[:2]

    train = over_seeds(advance, seeds, batched)
    init = over_seeds(lambda key: typed_for_loop(ppo.init(key), advance), seeds, batched)
    state = init(jax.random.split(jax.random.PRNGKey(0), seeds))

    def run() -> int:
        nonlocal state
        state = jax.block_until_ready(train(state))
        return seeds * updates * _STEPS_PER_UPDATE

    return Side(run)
