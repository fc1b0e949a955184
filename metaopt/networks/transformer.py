"""Causal attention over a sliding window as a memory: its state is a cache of keys and values."""

import math
from typing import Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from metaopt._utils import checks
from metaopt.networks import attention
from metaopt.networks.layers import Mlp, by_head, check_heads, linear, ranked_like
from metaopt.networks.memories import MemoryModule
from metaopt.types import Array, Memory

_EMPTY, _FILLED, _NEWEST = 0.0, 1.0, 2.0


class Cache(NamedTuple):
    """A ring of the last `window` steps, in which a step overwrites the oldest.

    `filled` is 0 for a slot with no step of the present episode, 2 for the newest step, and 1 for
    the others. Where none is marked 2, the newest is in the last slot.
    """

    keys: Array
    values: Array
    filled: Array
    output: Array


class Transformer(MemoryModule):
    """Attention over the last `window` steps. Alone, it is a pre-norm block with an MLP.

    Attributes:
        positions: A learnt bias for each head and distance, or rotary positions (Su et al., 2021).
        stacked: Whether it is in a block of a stack, which has the norms and the MLP.
    """

    window: int
    heads: int = 4
    positions: Literal["learnt", "rotary"] = "learnt"
    stacked: bool = False

    def __post_init__(self) -> None:
        checks.choice("positions", self.positions, ("learnt", "rotary"))
        check_heads(self.heads, self.width)
        if self.positions == "rotary" and self.width // self.heads % 2:
            raise checks.UsageError(
                f"Rotary positions turn pairs of features, so network.width ({self.width}) must be "
                f"a multiple of twice network.heads ({self.heads})."
            )
        super().__post_init__()

    @property
    def segment(self) -> int:
        return max(2 * self.window, 32)  # The backward pass stores a cache for each segment.

    def setup(self) -> None:
        self.query_key_value = linear(3 * self.width, use_bias=True)
        self.merge = linear(self.width, use_bias=True)
        if not self.stacked:
            self.embed = linear(self.width, use_bias=True)
            self.attention_norm, self.mlp_norm = nn.LayerNorm(), nn.LayerNorm()
            self.mlp = Mlp(layers=1, width=2 * self.width, outputs=self.width)
        if self.positions == "learnt":
            # Flat, so that Muon does not take it for a matrix. Run folders store a lone block's so.
            shape = (self.heads * self.window,) if self.stacked else (self.heads, self.window)
            self.age_bias = self.param("age_bias", nn.initializers.zeros, shape, jnp.float32)

    @nn.nowrap
    def initial(self) -> Cache:
        empty = jnp.zeros((self.window, self.width), jnp.float32)
        return Cache(empty, empty, empty[:, 0], empty[0])

    def read(self, memory: Cache) -> Array:
        return memory.output

    @nn.nowrap
    def state_of(self, memory: Cache) -> tuple[Array, Array, Array]:
        keys, values, filled, _ = oldest_first(memory)
        return keys, values, filled

    def update(self, memory: Cache, x: Array) -> Cache:
        tokens, query, key, value = self._project(x)
        age = _ages(memory.filled, ahead=1)
        keys = jnp.where(age[..., None] == 0, key[..., None, :], memory.keys)
        values = jnp.where(age[..., None] == 0, value[..., None, :], memory.values)
        filled = jnp.where(age == 0, _NEWEST, jnp.minimum(memory.filled, _FILLED))

        turned = by_head(keys, self.heads)
        if self.positions == "rotary":  # Only distances matter, so the query is at position 0.
            turns = _turns(-np.arange(self.window), turned.shape[-1])
            turned = _turned(turned, *(jnp.asarray(part)[age] for part in turns))
        scores = (by_head(query, self.heads)[..., None, :, :] * turned).sum(-1)
        if self.positions == "learnt":
            scores += self._bias.T[age]
        weights = jax.nn.softmax(jnp.where(filled[..., None] > 0.5, scores, -jnp.inf), axis=-2)
        attended = (weights[..., None] * by_head(values, self.heads)).sum(-3)
        return Cache(keys, values, filled, self._finish(tokens, attended.reshape(query.shape)))

    def unroll(self, memory: Cache, x: Array, first: Array | None) -> tuple[Cache, Array]:
        fresh = (memory.filled < 0.5).all() if first is None else None
        memory, time = oldest_first(memory), len(x)
        tokens, queries, keys, values = self._project(x.swapaxes(0, 1))
        keys = jnp.concatenate([memory.keys, keys], axis=1)
        values = jnp.concatenate([memory.values, values], axis=1)
        episode = jnp.zeros(x.shape[:2], int) if first is None else jnp.cumsum(first, axis=0)
        episode = jnp.concatenate([jnp.where(memory.filled > 0.5, 0, -1), episode.T], axis=1)

        queries, turned = by_head(queries, self.heads), by_head(keys, self.heads)
        if self.positions == "rotary":
            turns = _turns(np.arange(-self.window, time), queries.shape[-1])
            queries = _turned(queries, *(part[None, self.window :] for part in turns))
            turned = _turned(turned, *(part[None] for part in turns))
        bias = self._bias if self.positions == "learnt" else None
        attended = attention.attend(
            queries, turned, by_head(values, self.heads), episode, bias, fresh
        )
        outputs = self._finish(tokens, attended.reshape(*attended.shape[:2], -1))
        filled = jnp.where(episode[:, time:] == episode[:, -1:], _FILLED, _EMPTY).astype(
            jnp.float32
        )
        cache = Cache(keys[:, time:], values[:, time:], filled, outputs[:, -1])
        return cache, outputs.swapaxes(0, 1)

    @property
    def _bias(self) -> Array:
        return jnp.asarray(self.age_bias).reshape(self.heads, self.window)

    def _project(self, x: Array) -> tuple[Array, Array, Array, Array]:
        tokens = x if self.stacked else self.embed(x)
        normed = tokens if self.stacked else self.attention_norm(tokens)
        query, key, value = jnp.split(self.query_key_value(normed), 3, -1)
        return tokens, query / math.sqrt(self.width // self.heads), key, value

    def _finish(self, tokens: Array, attended: Array) -> Array:
        if self.stacked:
            return self.merge(attended)
        tokens += self.merge(attended)
        return tokens + self.mlp(self.mlp_norm(tokens))


def oldest_first(memory: Memory) -> Memory:
    """Any memory, with each of its caches turned so that a slot's place says its age."""

    def turn(cache: Cache) -> Cache:
        # The slot at place i has age window − 1 − i, and ages map back to slots as slots to ages.
        slots = _ages(cache.filled)[..., ::-1]
        keys, values = (
            jnp.take_along_axis(x, slots[..., None], -2, mode="clip")
            for x in (cache.keys, cache.values)
        )
        filled = jnp.take_along_axis(jnp.minimum(cache.filled, _FILLED), slots, -1, mode="clip")
        return Cache(keys, values, filled, cache.output)

    def is_cache(part: Memory) -> bool:
        return isinstance(part, Cache)

    return jax.tree.map(lambda x: turn(x) if is_cache(x) else x, memory, is_leaf=is_cache)


def _ages(filled: Array, ahead: int = 0) -> Array:
    """How many steps ago each slot was written, as it will be `ahead` steps from now."""
    window = filled.shape[-1]
    slots = ranked_like(filled, jnp.arange(window))
    newest = jnp.where(filled > (_FILLED + _NEWEST) / 2, slots, -1).max(-1, keepdims=True)
    return (newest + ahead - slots) % window


def _turns(positions: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The cosines and sines [positions, 1, size / 2] of rotary positions."""
    angles = positions[:, None, None] * 10_000.0 ** (-np.arange(0, size, 2) / size)
    return np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)


def _turned(x: Array, cos: ArrayLike, sin: ArrayLike) -> Array:
    """Feature i of each half of a head makes a pair, which turns in its plane."""
    a, b = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1)
