"""Mamba-2, of Dao and Gu (2024), "Transformers are SSMs"."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from metaopt._utils import checks
from metaopt.networks import scans
from metaopt.networks.layers import by_head, check_heads, linear, ranked_like, rms_norm, silu
from metaopt.networks.selective import ConvolvedProjection, Decay, MatrixMemory, Selective
from metaopt.types import Array

_CPU_CHUNK = 16


class Mamba(Selective):
    """Each head has S ← exp(−AΔ)·S + Δ·Bxᵀ and y = SᵀC + Dx. All heads share B and C.

    Attributes:
        state_size: The size of each channel's state.
        expansion: The number of channels, as a multiple of the width.
    """

    state_size: int = 16
    expansion: int = 2

    def __post_init__(self) -> None:
        checks.count(1, 1024, state_size=self.state_size, expansion=self.expansion)
        check_heads(self.heads, self._inner, "network.expansion × network.width")
        super().__post_init__()

    @property
    def _inner(self) -> int:
        return self.expansion * self.width

    def setup(self) -> None:
        self.value = ConvolvedProjection(self._inner, self.convolution, use_bias=True)
        self.key_query = ConvolvedProjection(2 * self.state_size, self.convolution, use_bias=True)
        self.decay = Decay(self.heads, least_rate=1.0)
        self.skip = self.param("skip", nn.initializers.ones, (self.heads,), jnp.float32)
        self.gate, self.norm, self.out = linear(self._inner), rms_norm(), linear(self.width)

    @nn.nowrap
    def initial(self) -> MatrixMemory:
        convolved = self._inner, 2 * self.state_size
        return self.empty(self.state_size, self._inner // self.heads, convolved)

    def update(self, memory: MatrixMemory, x: Array) -> MatrixMemory:
        recent_values, value = self.value.update(memory.recent[0], x)
        recent_keys, key_query = self.key_query.update(memory.recent[1], x)
        key, query = jnp.split(key_query[..., None, :, None], 2, axis=-2)
        step, log_decay = self.decay(x)
        written = (step[..., None] * by_head(value, self.heads))[..., None, :]
        matrix = jnp.exp(log_decay)[..., None, None] * memory.matrix + key * written
        output = self._output(x, value, (query * matrix).sum(-2))
        return MatrixMemory(matrix, (recent_values, recent_keys), output)

    def unroll(
        self, memory: MatrixMemory, x: Array, first: Array | None
    ) -> tuple[MatrixMemory, Array]:
        recent_values, value = self.value.unroll(memory.recent[0], x, first)
        recent_keys, key_query = self.key_query.unroll(memory.recent[1], x, first)
        key, query = jnp.split(key_query, 2, axis=-1)
        step, log_decay = self.decay(x)
        written = step[..., None] * by_head(value, self.heads)
        matrix, recalled = _in_chunks(memory.matrix, query, key, written, log_decay, first)
        outputs = self._output(x, value, recalled)
        return MatrixMemory(matrix, (recent_values, recent_keys), outputs[-1]), outputs

    def _output(self, x: Array, value: Array, recalled: Array) -> Array:
        skip = ranked_like(value, jnp.repeat(self.skip, self._inner // self.heads))
        recalled = recalled.reshape(value.shape) + skip * value
        return self.out(self.norm(recalled * silu(self.gate(x))))


def _in_chunks(
    matrix: Array, query: Array, key: Array, value: Array, log_decay: Array, first: Array | None
) -> tuple[Array, Array]:
    """The paper's SSD algorithm: masked attention within a chunk, and a loop between chunks."""
    time = len(value)
    length = scans.chunk_length(time, _CPU_CHUNK)
    from_start, between = scans.chunk_decays(log_decay, first, length)
    query, key, value = (
        scans.to_chunks(x, length) for x in (query[:, :, None], key[:, :, None], value)
    )
    within = (between * (query @ key.mT)) @ value
    added = (key.mT * between[..., -1:, :]) @ value

    def pass_on(matrix: Array, chunk: tuple[Array, Array]) -> tuple[Array, Array]:
        return chunk[0] * matrix + chunk[1], matrix

    matrix, starts = jax.lax.scan(pass_on, matrix, (from_start[..., -1:, None], added))
    return matrix, scans.from_chunks(within + (from_start[..., None] * query) @ starts, time)
