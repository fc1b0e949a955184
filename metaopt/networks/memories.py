"""What a memory module is, and the ones that have no gates."""

import functools
from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from metaopt.networks.layers import Mlp, ranked_like
from metaopt.rollout import select
from metaopt.types import Array, Memory


class Layer(NamedTuple):
    """A layer's state, which is a tree of arrays, and its output [..., features]."""

    state: Memory
    output: Array


class MemoryModule(nn.Module):
    """A state that is updated by inputs of size `inputs`, and read without one.

    A subclass needs only `update`. It may add `unroll`, a parallel form, which training then uses.
    Its other fields are settings under `network`. `update`, `read` and `state_of` take any leading
    batch axes. `check_memory` tests a subclass.

    Some names of fields have a meaning. `heads`, `window`, `activation`, `initialiser` and
    `encoder_layers` get the network's settings, `horizon` the task's horizon, and `stacked` whether
    `network.layers` is set. The other names of `network` are refused. To refuse a value, raise
    `UsageError` in `__post_init__`, before you call that of the base class. Muon takes every
    parameter with two axes for a matrix.
    """

    inputs: int
    width: int

    # Whether it takes the network's inputs as they are, and has the encoder's layers within it.
    encodes_inputs: ClassVar[bool] = False

    @nn.nowrap
    def initial(self) -> Memory:
        """The memory at the start of an episode, without batch axes. It cannot use parameters."""
        return jnp.zeros(self.width, jnp.float32)

    def update(self, memory: Memory, x: Array) -> Memory:
        """The memory after the input `x` [..., inputs], with the shapes and types it had."""
        raise NotImplementedError("A memory needs the method `update(self, memory, x)`.")

    def read(self, memory: Memory) -> Array:
        """The output [..., features]."""
        return memory

    @nn.nowrap
    def state_of(self, memory: Memory) -> Memory:
        """The part of a memory that later steps depend on, without an output kept for `read`."""
        return memory

    def probed_layers(self, memory: Memory) -> tuple[Layer, ...]:
        """What probes read. Only a stack has more than one layer."""
        return (Layer(self.state_of(memory), self.read(memory)),)

    @property
    def carried(self) -> int:
        """How many numbers `state_of` holds for one episode."""
        shapes = jax.eval_shape(lambda: self.state_of(self.initial()))
        return sum(leaf.size for leaf in jax.tree.leaves(shapes))

    @property
    def segment(self) -> int | None:
        """How many steps of a long episode a CPU should unroll at once. None: all of them."""
        return 8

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

    @property
    def segment(self) -> None:
        return None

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

    @nn.nowrap
    def state_of(self, memory: tuple[Memory, Array]) -> Memory:
        return memory[0]


@functools.cache
def from_flax_cell(cell: type[nn.RNNCellBase]) -> type[MemoryModule]:
    """The memory whose step is `cell(features=width)`."""
    return type(cell.__name__, (FlaxCell,), {"make_cell": cell, "__module__": cell.__module__})
