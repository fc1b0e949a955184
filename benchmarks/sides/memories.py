"""A supervised update of a stack of memories: ours, our loop of steps, and memorax's."""

import contextlib
import dataclasses
from collections.abc import Callable
from concurrent import futures
from typing import Any
from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import metaopt
from benchmarks.sides import Side
from metaopt.networks.config import NetworkConfig
from metaopt.networks.memories import MemoryModule
from metaopt.networks.stack import MLP_EXPANSION, Stack

LAYERS, WIDTH, BATCH, HEADS, SYMBOLS = 2, 64, 32, 4, 3
HIDDEN = MLP_EXPANSION * WIDTH
_STEPS_A_CALL = 512  # Short updates run several to a call, as they do in training.
_LONGEST_CACHED_LOOP = 32

# Compiling is most of the benchmark's time, so it goes on while the next side is traced.
_compiler = futures.ThreadPoolExecutor(2)
_compiling: list[futures.Future] = []


def finish_compiling() -> None:
    while _compiling:
        _compiling.pop().result()


def ours(length: int, memory: str, **settings: Any) -> Side:
    """The whole update, which unlike the peers' also draws its episodes."""
    network = NetworkConfig.for_memory(memory)(
        memory=memory, width=WIDTH, layers=LAYERS, **settings
    )
    learner: Any = metaopt.make_learner(
        "mess3/fast", {"env.horizon": length, "learner.batch_size": BATCH}
    )
    learner = dataclasses.replace(learner, network=network)
    key = jax.random.key(0)
    return _side(
        lambda state: learner.step(key, state)[0], jax.eval_shape(learner.init, key), length
    )


def loop(length: int, memory: str, **settings: Any) -> Side:
    """The same network, a step at a time."""
    if memory == "transformer":
        # Each step reads a whole cache and stores it for the gradient, which would take 34 GB at
        # 1,024. So only a few steps are timed, with a cache of the full size.
        settings, length = {"window": length} | settings, min(length, _LONGEST_CACHED_LOOP)
    with contextlib.ExitStack() as patches:
        for form in ("unroll", "unroll_symbols"):
            patches.enter_context(mock.patch.object(Stack, form, vars(MemoryModule)[form]))
        return ours(length, memory, **settings)


def memorax(length: int, memory: str, **_: Any) -> Side:
    """Its memories in our blocks. Its Mamba has no convolution or norm."""
    from memorax.networks import positional_embeddings
    from memorax.networks import sequence_models as models

    def make_memory() -> nn.Module:
        if memory == "transformer":
            draws = nn.initializers.lecun_normal(), nn.initializers.zeros
            rotary = positional_embeddings.RoPE()
            return models.SelfAttention(
                WIDTH, HEADS, length, jnp.float32, jnp.float32, *draws, rotary
            )
        if memory == "mamba":
            return models.Memoroid(models.MambaCell(WIDTH, HEADS, 2 * WIDTH // HEADS, 16))
        return models.Memoroid(
            models.LRUCell(WIDTH, WIDTH) if memory == "lru" else models.MinGRUCell(WIDTH)
        )

    class Network(nn.Module):
        @nn.compact
        def __call__(self, symbols: jax.Array) -> jax.Array:
            table = nn.Dense(WIDTH)(nn.relu(nn.Dense(WIDTH)(jnp.eye(SYMBOLS))))
            x = nn.one_hot(symbols, SYMBOLS) @ table
            for _ in range(LAYERS):
                x += make_memory()(nn.RMSNorm()(x), jnp.zeros(symbols.shape, jnp.int32))[1]
                normed = nn.RMSNorm()(x)
                gate, up = (nn.Dense(HIDDEN, use_bias=False)(normed) for _ in range(2))
                x += nn.Dense(WIDTH, use_bias=False)(nn.silu(gate) * up)
            return nn.Dense(SYMBOLS)(nn.relu(nn.Dense(WIDTH)(nn.RMSNorm()(x))))

    symbols = np.random.default_rng(0).integers(SYMBOLS, size=(BATCH, length + 1))
    optimiser = optax.flatten(optax.chain(optax.clip_by_global_norm(1.0), optax.adam(1e-3)))

    def loss(params: Any) -> jax.Array:
        logits = jnp.asarray(Network().apply(params, symbols[:, :-1]))
        return optax.softmax_cross_entropy_with_integer_labels(logits, symbols[:, 1:]).mean()

    def update(state: tuple) -> tuple:
        changes, moments = optimiser.update(jax.grad(loss)(state[0]), state[1])
        return optax.apply_updates(state[0], changes), moments

    params = jax.eval_shape(Network().init, jax.random.key(0), symbols[:, :-1])
    return _side(update, (params, jax.eval_shape(optimiser.init, params)), length)


def _side(update: Callable[[Any], Any], shapes: Any, length: int) -> Side:
    """The state is drawn here, which saves compiling each side's initialisation."""
    random, updates = np.random.default_rng(0), max(_STEPS_A_CALL // max(length, 64), 1)

    def draw(like: jax.ShapeDtypeStruct) -> np.ndarray:
        values = random.uniform(-0.1, 0.1, like.shape)
        return (values if like.ndim > 1 else np.abs(values)).astype(like.dtype)

    state = jax.device_put(jax.tree.map(draw, shapes))
    repeated = jax.jit(lambda x: jax.lax.fori_loop(0, updates, lambda _, x: update(x), x))
    program = _compiler.submit(repeated.lower(state).compile)
    _compiling.append(program)

    def run() -> int:
        jax.block_until_ready(program.result()(state))
        return updates * BATCH * length

    return Side(run)
