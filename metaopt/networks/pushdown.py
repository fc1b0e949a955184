"""A differentiable stack, from which inputs come back in reverse."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from metaopt._utils import checks
from metaopt.networks.layers import linear
from metaopt.networks.memories import MemoryModule
from metaopt.types import Array


class Pile(NamedTuple):
    """`cells` is [window · cell_size], with the top cell first."""

    cells: Array
    latest: Array


class Pushdown(MemoryModule):
    """Each input mixes a push, a pop and doing nothing. The top cell is read beside that input.

    Attributes:
        cell_size: How many numbers are pushed at once.
        window: How many cells there are. A push drops the last, and a pop empties it.
    """

    window: int
    cell_size: int = 4

    def __post_init__(self) -> None:
        checks.count(1, 8192, cell_size=self.cell_size)
        super().__post_init__()

    def setup(self) -> None:
        self.moves = linear(3, use_bias=True, kernel_init=nn.initializers.zeros)
        self.pushed = linear(self.cell_size, use_bias=True)

    @nn.nowrap
    def initial(self) -> Pile:
        cells = jnp.zeros(self.window * self.cell_size, jnp.float32)
        return Pile(cells, jnp.zeros(self.inputs, jnp.float32))

    def read(self, memory: Pile) -> Array:
        return jnp.concatenate([memory.cells[..., : self.cell_size], memory.latest], axis=-1)

    @nn.nowrap
    def state_of(self, memory: Pile) -> Array:
        return memory.cells

    def update(self, memory: Pile, x: Array) -> Pile:
        cells, new, size = memory.cells, self.pushed(x), self.cell_size
        push, pop, stay = jnp.split(jax.nn.softmax(self.moves(x)), 3, axis=-1)
        padded = jnp.concatenate([new, cells, jnp.zeros_like(new)], axis=-1)
        return Pile(
            push * padded[..., : -2 * size] + pop * padded[..., 2 * size :] + stay * cells, x
        )
