"""The minGRU of Feng et al. (2024), "Were RNNs All We Needed?"."""

from metaopt.networks.layers import linear, sigmoid
from metaopt.networks.memories import MemoryModule
from metaopt.networks.scans import linear_scan
from metaopt.types import Array


class MinGru(MemoryModule):
    """h ← (1 − z)·h + z·h̃, where the gate z and the candidate h̃ depend on the input alone."""

    @property
    def segment(self) -> int:
        return 16

    def setup(self) -> None:
        self.gate = linear(self.width, use_bias=True)
        self.candidate = linear(self.width, use_bias=True)

    def _decay_and_drive(self, x: Array) -> tuple[Array, Array]:
        gate = sigmoid(self.gate(x))
        return 1 - gate, gate * self.candidate(x)

    def update(self, memory: Array, x: Array) -> Array:
        decay, drive = self._decay_and_drive(x)
        return decay * memory + drive

    def unroll(self, memory: Array, x: Array, first: Array | None) -> tuple[Array, Array]:
        states = linear_scan(*self._decay_and_drive(x), memory, first)
        return states[-1], states
