"""The LRU of Orvieto et al. (2023), "Resurrecting Recurrent Neural Networks for Long Sequences"."""

import math
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from metaopt._utils import checks
from metaopt.networks.layers import linear, ranked_like
from metaopt.networks.memories import MemoryModule
from metaopt.networks.scans import linear_scan
from metaopt.types import Array, Key

# The real and imaginary parts. Unlike complex arrays, they fill a CPU's vector registers, suit
# every analysis, and can be bfloat16.
Complex = tuple[Array, Array]


class LruMemory(NamedTuple):
    state: Complex
    output: Array


class Lru(MemoryModule):
    """h ← λ·h + γ·Bx with complex, diagonal λ = exp(−exp(ν) + i·exp(θ)), and y = Re(Ch) + Dx.

    Attributes:
        min_radius, max_radius: The ring on which the eigenvalues start. A ring near 1 favours long
            memory.
        max_phase: The largest phase with which an eigenvalue starts.
    """

    min_radius: float = 0.0
    max_radius: float = 1.0
    max_phase: float = 2 * math.pi

    def __post_init__(self) -> None:
        checks.fraction(min_radius=self.min_radius, max_radius=self.max_radius)
        checks.positive(max_phase=self.max_phase)
        if self.min_radius > self.max_radius:
            raise checks.UsageError("network.min_radius must not exceed network.max_radius.")
        super().__post_init__()

    @property
    def segment(self) -> int:
        return 16

    def setup(self) -> None:
        def draw_rate(key: Key) -> Array:
            ring = self.min_radius**2, self.max_radius**2
            squared = jax.random.uniform(key, (self.width,), jnp.float32, *ring)
            return jnp.log(-0.5 * jnp.log(jnp.clip(squared, 1e-6, 1 - 1e-6)))

        def draw_phase(key: Key) -> Array:
            return jnp.log(
                self.max_phase * jax.random.uniform(key, (self.width,), jnp.float32, 1e-6)
            )

        self.log_rate = self.param("log_rate", draw_rate)
        self.log_phase = self.param("log_phase", draw_phase)
        # γ starts at √(1 − |λ|²), which gives the state the variance of its input.
        self.log_gain = self.param(
            "log_gain", lambda _: 0.5 * jnp.log(-jnp.expm1(-2 * jnp.exp(self.log_rate)))
        )
        into = nn.initializers.normal(1 / math.sqrt(2 * self.inputs))
        out_of = nn.initializers.normal(1 / math.sqrt(self.width))
        self.in_real, self.in_imag = (linear(self.width, kernel_init=into) for _ in range(2))
        self.out_real, self.out_imag = (linear(self.width, kernel_init=out_of) for _ in range(2))
        if self.inputs == self.width:
            self.skip = self.param("skip", nn.initializers.normal(1.0), (self.width,), jnp.float32)
        else:  # D cannot be diagonal.
            self.dense_skip = linear(self.width)

    @nn.nowrap
    def initial(self) -> LruMemory:
        zeros = jnp.zeros(self.width, jnp.float32)
        return LruMemory((zeros, zeros), zeros)

    def read(self, memory: LruMemory) -> Array:
        return memory.output

    @nn.nowrap
    def state_of(self, memory: LruMemory) -> Complex:
        return memory.state

    def update(self, memory: LruMemory, x: Array) -> LruMemory:
        decay, drive = self._decay_and_drive(x)
        state = jax.tree.map(jnp.add, _times(decay, memory.state), drive)
        return LruMemory(state, self._output(state, x))

    def unroll(self, memory: LruMemory, x: Array, first: Array | None) -> tuple[LruMemory, Array]:
        states = linear_scan(*self._decay_and_drive(x), memory.state, first, _times)
        outputs = self._output(states, x)
        return jax.tree.map(lambda x: x[-1], LruMemory(states, outputs)), outputs

    def _decay_and_drive(self, x: Array) -> tuple[Complex, Complex]:
        radius, phase = jnp.exp(-jnp.exp(self.log_rate)), jnp.exp(self.log_phase)
        shape = *x.shape[:-1], self.width
        real, imag = (jnp.broadcast_to(radius * part(phase), shape) for part in (jnp.cos, jnp.sin))
        gain = ranked_like(x, jnp.exp(self.log_gain))
        return (real, imag), (gain * self.in_real(x), gain * self.in_imag(x))

    def _output(self, state: Complex, x: Array) -> Array:
        skipped = ranked_like(x, self.skip) * x if self.inputs == self.width else self.dense_skip(x)
        return self.out_real(state[0]) - self.out_imag(state[1]) + skipped


def _times(a: Complex, b: Complex) -> Complex:
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]
