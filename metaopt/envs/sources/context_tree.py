"""Variable-order Markov sources, drawn from the prior of context tree weighting.

The prior is that of Willems, Shtarkov and Tjalkens (1995), and the task that of Grau-Moya et al.
(2024). A context is the last `depth` symbols as the bits of a number, with the newest lowest.
"""

import dataclasses
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from metaopt._utils import checks
from metaopt.envs.sampling import Shape
from metaopt.envs.sources.source import Source
from metaopt.types import Array, Key

MAX_DEPTH = 30  # Nodes are numbered in int32.
_MAX_TABULATED_DEPTH = 6


class Tree(NamedTuple):
    # A shallow tree is a table of each context's bias. A deep one is the key that they follow from.
    biases: Array
    context: Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class ContextTree(Source):
    """The latest bits pick a leaf of a random suffix tree, and each leaf is a Beta(½, ½) coin.

    Nodes split with probability ½, down to `depth`. The symbols before the first step are zeros.
    """

    depth: int = 3

    optimum_class: ClassVar[str] = "metaopt.bayes.sources.optima:ContextTreeOptimum"

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.count(0, MAX_DEPTH, depth=self.depth)

    def path(self, context: Array) -> Array:
        """The nodes [depth + 1] that match a context, from the root, which is number 0."""
        masks = (1 << jnp.arange(self.depth + 1, dtype=jnp.int32)) - 1
        return masks + (context & masks)

    def next_context(self, context: Array, symbol: Array) -> Array:
        return (2 * context + symbol.astype(jnp.int32)) & (2**self.depth - 1)

    def _start(self, key: Key) -> Tree:
        context = jnp.zeros((), jnp.int32)
        if self.depth > _MAX_TABULATED_DEPTH:
            return Tree(jax.random.bits(key, (2,), jnp.uint32), context)
        draws = jax.random.uniform(key, (2 ** (self.depth + 1) - 1, 2), jnp.float32)
        paths = jax.vmap(self.path)(jnp.arange(2**self.depth, dtype=jnp.int32))
        return Tree(jax.vmap(_leaf_bias)(draws[paths]), context)

    def _noise(self, key: Key, steps: Shape) -> Array:
        return jax.random.uniform(key, steps, jnp.float32)

    def _advance(self, hidden: Tree, noise: Array) -> tuple[Tree, Array]:
        symbol = (noise < self._bias(hidden)).astype(jnp.int32)
        return hidden._replace(context=self.next_context(hidden.context, symbol)), symbol

    def _bias(self, tree: Tree) -> Array:
        if self.depth <= _MAX_TABULATED_DEPTH:
            return tree.biases[tree.context]
        key = jax.random.wrap_key_data(tree.biases, impl="threefry2x32")

        def draw(node: Array) -> Array:
            return jax.random.uniform(jax.random.fold_in(key, node), (2,), jnp.float32)

        return _leaf_bias(jax.vmap(draw)(self.path(tree.context)))


def _leaf_bias(draws: Array) -> Array:
    """The bias of a path's leaf, from two uniform draws for each of its nodes [node, 2]."""
    is_leaf = (draws[:, 0] < 0.5).at[-1].set(True)
    return jnp.sin(jnp.pi / 2 * draws[is_leaf.argmax(), 1]) ** 2
