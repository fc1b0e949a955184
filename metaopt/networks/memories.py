"""What a memory module is, and the ones that have no gates."""

import functools
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp

from metaopt.networks.layers import Mlp, ranked_like
from metaopt.rollout import select
from metaopt.types import Array, Memory


class MemoryModule(nn.Module):
    """A state that is updated by inputs of size `inputs`, and read without one.

    `update` and `read` take any leading batch axes. A subclass's other fields are its settings,
    which it gets by name from `network`.
    """

    inputs: int
    width: int

    # Whether it takes the network's inputs as they are, and has the encoder's layers within it.
    encodes_inputs: ClassVar[bool] = False

    @nn.nowrap
    def initial(self) -> Memory:
        raise NotImplementedError

    def update(self, memory: Memory, x: Array) -> Memory:
        raise NotImplementedError

    def read(self, memory: Memory) -> Array:
        return memory

    def unroll(self, memory: Memory, x: Array, first: Array | None) -> tuple[Memory, Array]:
        """Take a whole sequence. Subclasses may be faster, but must equal this loop.

        Args:
            memory: [batch, ...], before the first input.
            x: [time, batch, inputs].
            first: [time, batch], where an episode starts and the memory is emptied; or None.

        Returns:
            The last memory, and what `read` gives after each input: [time, batch, features].
        """

        def step(module: MemoryModule, memory: Memory, inputs: tuple) -> tuple[Memory, Array]:
            x, first = inputs
            memory = module.update(module.emptied(memory, first), x)
            return memory, module.read(memory)

        scan = nn.scan(step, variable_broadcast="params", split_rngs={"params": False})
        return scan(self, memory, (x, first))

    def unroll_symbols(
        self, memory: Memory, one_hot: Array, table: Array, first: Array | None
    ) -> tuple[Memory, Array]:
        """`unroll`, where each input is the row of a short `table` that `one_hot` picks."""
        return self.unroll(memory, one_hot @ table, first)

    @nn.nowrap
    def emptied(self, memory: Memory, first: Array | None) -> Memory:
        return memory if first is None else select(first, self.initial(), memory)


class Memoryless(MemoryModule):
    """Holds the latest input alone."""

    @nn.nowrap
    def initial(self) -> Array:
        return jnp.zeros(self.inputs, jnp.float32)

    def update(self, memory: Array, x: Array) -> Array:
        return x

    def unroll(self, memory: Array, x: Array, first: Array | None) -> tuple[Array, Array]:
        return x[-1], x


class Window(MemoryModule):
    """The last `window` inputs, newest first and padded with zeros, read by a feed-forward net."""

    window: int
    encoder_layers: int = 1
    activation: str = "relu"
    initialiser: str = "truncated_normal"

    encodes_inputs: ClassVar[bool] = True

    def setup(self) -> None:
        self.reader = Mlp(self.encoder_layers + 1, self.width, self.activation, self.initialiser)

    @nn.nowrap
    def initial(self) -> Array:
        return jnp.zeros((self.window, self.inputs), jnp.float32)

    def update(self, memory: Array, x: Array) -> Array:
        return jnp.concatenate([x[..., None, :], memory[..., :-1, :]], axis=-2)

    def read(self, memory: Array) -> Array:
        return self.reader(memory.reshape(*memory.shape[:-2], -1))


class LinearRecurrence(MemoryModule):
    """A diagonal state-space layer, h ← a·h + √(1 − a²)·Bx, with a non-linear read-out."""

    activation: str = "relu"
    initialiser: str = "truncated_normal"

    def setup(self) -> None:
        self.reader = Mlp(1, self.width, self.activation, self.initialiser)
        self.project = nn.Dense(self.width)
        # Time constants of 1 to 400 steps at the start.
        self.log_rate = self.param(
            "log_rate", lambda _: jnp.linspace(0.0, -6.0, self.width, dtype=jnp.float32)
        )

    @nn.nowrap
    def initial(self) -> Array:
        return jnp.zeros(self.width, jnp.float32)

    def _decay_and_drive(self, x: Array) -> tuple[Array, Array]:
        rate = ranked_like(x, jnp.exp(self.log_rate))
        return jnp.exp(-rate), jnp.sqrt(-jnp.expm1(-2 * rate)) * self.project(x)

    def update(self, memory: Array, x: Array) -> Array:
        decay, drive = self._decay_and_drive(x)
        return decay * memory + drive

    def read(self, memory: Array) -> Array:
        return self.reader(memory)

    def unroll(self, memory: Array, x: Array, first: Array | None) -> tuple[Array, Array]:
        decay, drive = self._decay_and_drive(x)
        decay = jnp.broadcast_to(decay, drive.shape)
        if first is not None:
            decay = jnp.where(first[..., None], 0.0, decay)

        def compose(early: tuple, late: tuple) -> tuple:
            return early[0] * late[0], late[0] * early[1] + late[1]

        kept, added = jax.lax.associative_scan(compose, (decay, drive))
        states = kept * memory[None] + added
        return states[-1], self.read(states)


class FlaxCell(MemoryModule):
    """Any Flax `RNNCellBase`. Its last output is kept too, so that the memory alone decides."""

    make_cell: ClassVar[Any]

    def setup(self) -> None:
        self.cell = self.make_cell(features=self.width)

    @nn.nowrap
    def initial(self) -> tuple[Memory, Array]:
        cell = self.make_cell(features=self.width, parent=None)
        key = jax.random.key(0)
        carry = cell.initialize_carry(key, (self.inputs,))
        x = jnp.zeros(self.inputs, jnp.float32)
        (_, output), _ = jax.eval_shape(cell.init_with_output, key, carry, x)
        return carry, jnp.zeros(output.shape, output.dtype)

    def update(self, memory: tuple[Memory, Array], x: Array) -> tuple[Memory, Array]:
        return self.cell(memory[0], x)

    def read(self, memory: tuple[Memory, Array]) -> Array:
        return memory[1]


@functools.cache
def from_flax_cell(cell: type[nn.RNNCellBase]) -> type[MemoryModule]:
    """The memory whose step is `cell(features=width)`."""
    return type(cell.__name__, (FlaxCell,), {"make_cell": cell})
