"""What Mamba-2 and the gated delta rule share: a short convolution, and a decay that selects."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from metaopt._utils import checks
from metaopt.networks.layers import linear, ranked_like, silu
from metaopt.networks.memories import MemoryModule
from metaopt.types import Array, Key


class MatrixMemory(NamedTuple):
    """`matrix` is [heads, keys, values], and `recent` is what each convolution remembers."""

    matrix: Array
    recent: tuple[Array, ...]
    output: Array


class Selective(MemoryModule):
    """A matrix for each head, which decays at a rate that the input chooses.

    Attributes:
        convolution: How many steps the short convolution spans.
    """

    heads: int = 4
    convolution: int = 4

    def __post_init__(self) -> None:
        checks.count(1, 64, convolution=self.convolution)
        super().__post_init__()

    @property
    def segment(self) -> int:
        return 32  # The backward pass stores the matrices for each segment.

    @nn.nowrap
    def empty(self, keys: int, values: int, convolved: tuple[int, ...]) -> MatrixMemory:
        return MatrixMemory(
            jnp.zeros((self.heads, keys, values), jnp.float32),
            tuple(jnp.zeros((self.convolution - 1, size), jnp.float32) for size in convolved),
            jnp.zeros(self.width, jnp.float32),
        )

    def read(self, memory: MatrixMemory) -> Array:
        return memory.output

    @nn.nowrap
    def state_of(self, memory: MatrixMemory) -> tuple[Array, tuple[Array, ...]]:
        return memory.matrix, memory.recent


class Decay(nn.Module):
    """Each head's step Δ = softplus(Wx + b) and log decay −AΔ.

    A starts uniform from `least_rate` to 16, and softplus(b) log-uniform from 0.001 to 0.1.
    """

    heads: int
    least_rate: float

    @nn.compact
    def __call__(self, x: Array) -> tuple[Array, Array]:
        def draw_bias(key: Key, shape: tuple[int, ...], _: object) -> Array:
            step = jnp.exp(
                jax.random.uniform(key, shape, jnp.float32, math.log(1e-3), math.log(0.1))
            )
            return jnp.log(jnp.expm1(step))

        def draw_rate(key: Key) -> Array:
            return jnp.log(jax.random.uniform(key, (self.heads,), jnp.float32, self.least_rate, 16))

        step = nn.softplus(linear(self.heads, True, bias_init=draw_bias, name="step")(x))
        return step, -ranked_like(step, jnp.exp(self.param("log_rate", draw_rate))) * step


class ConvolvedProjection(nn.Module):
    """A linear map, a causal convolution of each feature over `span` steps, and SiLU.

    `recent` [..., span − 1, features] holds the episode's last projections, oldest first.
    """

    features: int
    span: int
    use_bias: bool

    def setup(self) -> None:
        def draw(key: Key, shape: tuple[int, ...]) -> Array:
            return jax.random.uniform(key, shape, jnp.float32, -1, 1) / math.sqrt(self.span)

        self.project = linear(self.features)
        # With three axes, as in Flax's convolutions, Muon does not take it for a matrix.
        self.kernel = self.param("kernel", draw, (self.span, 1, self.features))
        self.bias = self.param("bias", draw, (self.features,)) if self.use_bias else None

    def update(self, recent: Array, x: Array) -> tuple[Array, Array]:
        seen = jnp.concatenate([recent, self.project(x)[..., None, :]], axis=-2)
        return seen[..., 1:, :], self._mix(jnp.unstack(seen, axis=-2))

    def unroll(self, recent: Array, x: Array, first: Array | None) -> tuple[Array, Array]:
        time, past = len(x), self.span - 1
        seen = jnp.concatenate([recent.swapaxes(0, 1), self.project(x)])
        taps, recent = [seen[k : k + time] for k in range(self.span)], seen[time:]
        if first is not None:
            episode = jnp.pad(jnp.cumsum(first, axis=0), [(past, 0), (0, 0)])[..., None]
            same = [episode[k : k + time] == episode[past:] for k in range(self.span)]
            taps = [jnp.where(*pair, 0.0) for pair in zip(same, taps, strict=True)]
            recent = jnp.where(episode[time:] == episode[-1:], recent, 0.0)
        return recent.swapaxes(0, 1), self._mix(taps)

    @nn.nowrap
    def _mix(self, taps: Sequence[Array]) -> Array:
        terms = [ranked_like(tap, self.kernel[k, 0]) * tap for k, tap in enumerate(taps)]
        mixed = sum(terms[1:], terms[0])
        return silu(mixed if self.bias is None else mixed + ranked_like(taps[0], self.bias))
