"""The gated delta rule of Yang, Kautz and Hatamizadeh (2024), "Gated Delta Networks"."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from metaopt._utils import hardware
from metaopt.networks import scans
from metaopt.networks.layers import (
    by_head,
    check_heads,
    linear,
    ranked_like,
    rms_norm,
    sigmoid,
    silu,
)
from metaopt.networks.selective import ConvolvedProjection, Decay, MatrixMemory, Selective
from metaopt.types import Array

_CPU_CHUNK = 16


class GatedDelta(Selective):
    """Each head has S ← α·(I − βkkᵀ)·S + βkvᵀ and y = Sᵀq, where q and k have length 1."""

    def __post_init__(self) -> None:
        check_heads(self.heads, self.width)
        super().__post_init__()

    def setup(self) -> None:
        self.query, self.key, self.value = (
            ConvolvedProjection(self.width, self.convolution, use_bias=False) for _ in range(3)
        )
        self.decay, self.strength = Decay(self.heads, least_rate=1e-3), linear(self.heads)
        self.gate, self.norm, self.out = linear(self.width), rms_norm(), linear(self.width)

    @nn.nowrap
    def initial(self) -> MatrixMemory:
        size = self.width // self.heads
        return self.empty(size, size, (self.width,) * 3)

    def update(self, memory: MatrixMemory, x: Array) -> MatrixMemory:
        parts = zip((self.query, self.key, self.value), memory.recent, strict=True)
        recent, convolved = zip(*(part.update(seen, x) for part, seen in parts), strict=True)
        query, key, value, strength, log_decay = self._terms(x, *convolved)
        matrix = jnp.exp(log_decay)[..., None, None] * memory.matrix
        correction = strength * (value - (key[..., None] * matrix).sum(-2))
        matrix += key[..., None] * correction[..., None, :]
        return MatrixMemory(matrix, recent, self._output(x, (query[..., None] * matrix).sum(-2)))

    def unroll(
        self, memory: MatrixMemory, x: Array, first: Array | None
    ) -> tuple[MatrixMemory, Array]:
        parts = zip((self.query, self.key, self.value), memory.recent, strict=True)
        recent, convolved = zip(*(part.unroll(seen, x, first) for part, seen in parts), strict=True)
        matrix, recalled = _in_chunks(memory.matrix, *self._terms(x, *convolved), first)
        outputs = self._output(x, recalled)
        return MatrixMemory(matrix, recent, outputs[-1]), outputs

    def _terms(
        self, x: Array, query: Array, key: Array, value: Array
    ) -> tuple[Array, Array, Array, Array, Array]:
        """q, k, v and β [..., heads, size or 1], and log α [..., heads]."""
        query, key, value = (by_head(part, self.heads) for part in (query, key, value))
        query = _unit(query) / math.sqrt(query.shape[-1])
        return query, _unit(key), value, sigmoid(self.strength(x))[..., None], self.decay(x)[1]

    def _output(self, x: Array, recalled: Array) -> Array:
        gate = silu(self.gate(x))
        return self.out(self.norm(recalled).reshape(gate.shape) * gate)


def _unit(x: Array) -> Array:
    return x * jax.lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-6)


def _in_chunks(
    matrix: Array,
    query: Array,
    key: Array,
    value: Array,
    strength: Array,
    log_decay: Array,
    first: Array | None,
) -> tuple[Array, Array]:
    """Each step's correction depends linearly on the earlier ones, so a chunk solves for all."""
    time = len(value)
    length = scans.chunk_length(time, _CPU_CHUNK)
    from_start, between = scans.chunk_decays(log_decay, first, length)
    query, key, value, strength = (
        scans.to_chunks(x, length) for x in (query, key, value, strength)
    )
    earlier = ranked_like(between, np.tri(length, k=-1, dtype=bool))
    solver = _inverse(jnp.where(earlier, strength * between * (key @ key.mT), 0.0)) * strength.mT

    def pass_on(matrix: Array, chunk: tuple[Array, ...]) -> tuple[Array, Array]:
        query, key, value, solver, from_start, between = chunk
        corrections = solver @ (value - from_start * (key @ matrix))
        recalled = from_start * (query @ matrix) + (between * (query @ key.mT)) @ corrections
        added = (key.mT * between[..., -1:, :]) @ corrections
        return from_start[..., -1:, :] * matrix + added, recalled

    chunks = query, key, value, solver, from_start[..., None], between
    matrix, recalled = jax.lax.scan(pass_on, matrix, chunks)
    return matrix, scans.from_chunks(recalled, time)


@jax.custom_jvp
def _inverse(lower: Array) -> Array:
    """(I + `lower`)⁻¹, for strictly lower triangular matrices."""
    size = lower.shape[-1]
    identity = jnp.broadcast_to(jnp.eye(size, dtype=lower.dtype), lower.shape)
    if not hardware.on_cpu():
        return jax.scipy.linalg.solve_triangular(lower, identity, lower=True, unit_diagonal=True)
    # A CPU would solve one small system at a time. Here diagonal blocks are inverted, and joined
    # in pairs until one is left.
    i, j = np.indices((size, size))

    def joining(level: int) -> Array:
        return jnp.where(ranked_like(lower, (i ^ j) >> level == 1), lower, 0.0)

    inverse = identity - joining(0)
    for level in range(1, (size - 1).bit_length()):
        inverse -= inverse @ joining(level) @ inverse
    return inverse


@_inverse.defjvp
def _inverse_tangent(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = _inverse(*primals)
    return inverse, -inverse @ tangents[0] @ inverse
