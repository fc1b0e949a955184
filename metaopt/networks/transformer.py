"""A causal transformer block as a memory: its state is a cache of keys and values."""

import functools
import math
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from metaopt.networks.layers import Mlp, ranked_like
from metaopt.networks.memories import MemoryModule
from metaopt.types import Array

# Above this many attention scores in a batch, they are computed for a few queries at a time.
_MAX_SCORES = 2**24
_MIN_QUERIES = 8


class Cache(NamedTuple):
    """The last `size` steps, oldest first. `filled` is 1 for those of the present episode."""

    keys: Array
    values: Array
    filled: Array
    output: Array


class Transformer(MemoryModule):
    """One pre-norm block over a sliding window, with a learnt bias for each relative position."""

    window: int

    @property
    def heads(self) -> int:
        return math.gcd(self.width, 4)

    def setup(self) -> None:
        self.embed = nn.Dense(self.width)
        self.attention_norm, self.mlp_norm = nn.LayerNorm(), nn.LayerNorm()
        self.query_key_value = nn.Dense(3 * self.width)
        self.merge = nn.Dense(self.width)
        self.mlp = Mlp(layers=1, width=2 * self.width, outputs=self.width)
        self.age_bias = self.param(
            "age_bias", nn.initializers.zeros, (self.heads, self.window), jnp.float32
        )

    @nn.nowrap
    def initial(self) -> Cache:
        empty = jnp.zeros((self.window, self.width), jnp.float32)
        return Cache(empty, empty, empty[:, 0], empty[0])

    def read(self, memory: Cache) -> Array:
        return memory.output

    def update(self, memory: Cache, x: Array) -> Cache:
        return self._extend(memory, x[..., None, :], jnp.zeros((*x.shape[:-1], 1), int))[0]

    def unroll(self, memory: Cache, x: Array, first: Array | None) -> tuple[Cache, Array]:
        episode = jnp.zeros(x.shape[:2], int) if first is None else jnp.cumsum(first, axis=0)
        memory, outputs = self._extend(memory, x.swapaxes(0, 1), episode.T)
        return memory, outputs.swapaxes(0, 1)

    def _extend(self, cache: Cache, x: Array, episode: Array) -> tuple[Cache, Array]:
        """Append x [..., time, inputs]. `episode` [..., time] is 0 for the cache's own episode."""
        tokens = self.embed(x)
        queries, keys, values = jnp.split(self.query_key_value(self.attention_norm(tokens)), 3, -1)
        keys = jnp.concatenate([cache.keys, keys], axis=-2)
        values = jnp.concatenate([cache.values, values], axis=-2)
        key_episode = jnp.concatenate([jnp.where(cache.filled > 0.5, 0, -1), episode], axis=-1)

        attended = _attend(queries, keys, values, key_episode, self.age_bias)
        tokens += self.merge(attended)
        tokens += self.mlp(self.mlp_norm(tokens))

        length = x.shape[-2]
        filled = (key_episode[..., length:] == episode[..., -1:]).astype(jnp.float32)
        cache = Cache(keys[..., length:, :], values[..., length:, :], filled, tokens[..., -1, :])
        return cache, tokens


def _attend(queries: Array, keys: Array, values: Array, episode: Array, age_bias: Array) -> Array:
    """Attention for queries [..., time, width] on keys and values [..., size + time, width].

    A long sequence is taken in blocks of queries, whose scores the backward pass computes again.
    Memory then grows with the length, and not with its square.
    """
    (heads, size), (*batch, length, _) = age_bias.shape, queries.shape
    block = max(_MAX_SCORES // (math.prod(batch) * heads * (size + length)), _MIN_QUERIES)
    if block >= length:
        return _attend_at_once(queries, keys, values, episode, age_bias)

    @jax.checkpoint
    def attend_from(start: Array) -> Array:
        def part(x: Array, count: int, axis: int = -2) -> Array:
            return jax.lax.dynamic_slice_in_dim(x, start, count, axis)

        seen = functools.partial(part, count=size + block)
        return _attend_at_once(
            part(queries, block), seen(keys), seen(values), seen(episode, axis=-1), age_bias
        )

    # The last block starts early enough to be whole, and so overlaps the one before.
    starts = np.minimum(np.arange(0, length, block), length - block)
    blocks = jnp.moveaxis(jax.lax.map(attend_from, starts), 0, -3)
    step = np.arange(length)
    return blocks[..., step // block, step - starts[step // block], :]


def _attend_at_once(
    queries: Array, keys: Array, values: Array, episode: Array, age_bias: Array
) -> Array:
    (heads, size), (length, width) = age_bias.shape, queries.shape[-2:]
    age = size + jnp.arange(length)[:, None] - jnp.arange(size + length)[None]
    same_episode = episode[..., size:, None] == episode[..., None, :]
    visible = same_episode & ranked_like(same_episode, (age >= 0) & (age < size))

    def by_head(a: Array) -> Array:
        return a.reshape(*a.shape[:-1], heads, -1)

    scores = jnp.einsum("...qhd,...khd->...hqk", by_head(queries), by_head(keys))
    scores /= math.sqrt(width // heads)
    scores += ranked_like(scores, jnp.take(age_bias, age, axis=1, mode="clip"))
    weights = jax.nn.softmax(jnp.where(visible[..., None, :, :], scores, -jnp.inf))
    return jnp.einsum("...hqk,...khd->...qhd", weights, by_head(values)).reshape(queries.shape)
