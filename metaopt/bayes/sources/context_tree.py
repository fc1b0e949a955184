"""Context tree weighting (Willems, Shtarkov and Tjalkens, 1995).

Each node has the counts of the symbols that followed its context, and the log odds that it is a
leaf, given that its ancestors split. Odds, unlike the usual products of probabilities, keep their
precision in float32 over long episodes. A step reads and changes only the nodes on one path.
"""

import abc
import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from metaopt.bayes.sources.predictor import Predictor
from metaopt.envs.sources.context_tree import ContextTree
from metaopt.types import Array, Memory, Params


class Nodes(NamedTuple):
    counts: Any  # [node, symbol]
    log_odds: Any  # [node]


@dataclasses.dataclass(frozen=True)
class _TreePredictor(Predictor):
    task: ContextTree
    belief_on_simplex = True

    @abc.abstractmethod
    def _on_path(self, memory: Memory) -> Nodes:
        """The nodes that match the present context, from the root."""

    def chances(self, params: Params, memory: Memory) -> Array:
        return _mixtures(self._on_path(memory))[0]

    def belief(self, params: Params, memory: Memory) -> Array:
        """The posterior over the depth of the leaf that gives the next symbol [depth + 1]."""
        return _leaf_depths(self._on_path(memory))[0]


class WholeTree(NamedTuple):
    nodes: Nodes
    recent: Any  # [depth]: the last symbols, newest first.


@dataclasses.dataclass(frozen=True)
class WholeTreePredictor(_TreePredictor):
    """Remembers every node, which suits shallow trees."""

    def prior(self) -> Memory:
        size = 2 ** (self.task.depth + 1) - 1
        return WholeTree(Nodes(np.zeros((size, 2)), np.zeros(size)), np.zeros(self.task.depth))

    def absorb(self, params: Params, memory: WholeTree, symbol: Array) -> WholeTree:
        path, updated = self._path(memory), _updated(self._on_path(memory), symbol)
        nodes = jax.tree.map(lambda old, new: old.at[path].set(new), memory.nodes, updated)
        return WholeTree(nodes, jnp.append(symbol.astype(memory.recent.dtype), memory.recent)[:-1])

    def nearest_valid(self, memory: WholeTree) -> WholeTree:
        nodes = memory.nodes._replace(counts=jnp.maximum(memory.nodes.counts, 0))
        return WholeTree(nodes, jnp.clip(jnp.round(memory.recent), 0, 1))

    def _path(self, memory: WholeTree) -> Array:
        return self.task.path(_as_context(memory.recent))

    def _on_path(self, memory: WholeTree) -> Nodes:
        return jax.tree.map(lambda part: part[self._path(memory)], memory.nodes)


class Visits(NamedTuple):
    """The paths of the steps so far, newest first."""

    symbols: Any  # [horizon + depth], with zeros before the first step.
    log_odds: Any  # [horizon, depth + 1]: as each step left them.
    time: Any


@dataclasses.dataclass(frozen=True)
class VisitedPathsPredictor(_TreePredictor):
    """Remembers only the paths that it visited, which suits deep trees.

    It is exact up to the horizon. Past it, it forgets the oldest steps.
    """

    def prior(self) -> Memory:
        horizon, depth = self.task.horizon, self.task.depth
        return Visits(np.zeros(horizon + depth), np.zeros((horizon, depth + 1)), np.zeros(()))

    def absorb(self, params: Params, memory: Visits, symbol: Array) -> Visits:
        log_odds = _updated(self._on_path(memory), symbol).log_odds
        return Visits(
            jnp.append(symbol.astype(memory.symbols.dtype), memory.symbols[:-1]),
            jnp.concatenate([log_odds[None], memory.log_odds[:-1]]),
            memory.time + 1,
        )

    def nearest_valid(self, memory: Visits) -> Visits:
        symbols = jnp.clip(jnp.round(memory.symbols), 0, 1)
        return Visits(symbols, memory.log_odds, jnp.round(memory.time))

    def _on_path(self, memory: Visits) -> Nodes:
        horizon, depth = self.task.horizon, self.task.depth
        contexts = _as_context(memory.symbols[np.arange(horizon + 1)[:, None] + np.arange(depth)])
        paths = jax.vmap(self.task.path)(contexts)
        past = jnp.arange(horizon, dtype=memory.time.dtype) < memory.time
        visited = (paths[1:] == paths[:1]) & past[:, None]
        ones = jnp.where(visited, memory.symbols[:horizon, None], 0).sum(0)
        counts = jnp.stack([visited.sum(0, dtype=ones.dtype) - ones, ones], -1)
        latest = memory.log_odds[visited.argmax(0), jnp.arange(depth + 1)]
        return Nodes(counts, jnp.where(visited.any(0), latest, 0))


def predictor(task: ContextTree) -> Predictor:
    """The predictor with the smaller memory, or the whole tree if that is small anyway."""
    whole, visited = 3 * 2 ** (task.depth + 1), task.horizon * (task.depth + 2)
    return WholeTreePredictor(task) if whole <= max(visited, 400) else VisitedPathsPredictor(task)


def _as_context(recent: Array) -> Array:
    places = jax.lax.broadcasted_iota(jnp.int32, recent.shape, recent.ndim - 1)
    return (recent.astype(jnp.int32) << places).sum(-1, dtype=jnp.int32)


def _own_chances(path: Nodes) -> Array:
    return (path.counts + 0.5) / (path.counts.sum(-1, keepdims=True) + 1)


def _leaf_depths(path: Nodes) -> Array:
    """At [i, j], the posterior that node j is the leaf, given that all before node i split."""
    is_leaf = jax.nn.sigmoid(path.log_odds).at[-1].set(1)
    below = np.triu(np.ones((len(is_leaf),) * 2, bool))
    all_split = jnp.cumprod(jnp.where(below, jax.nn.sigmoid(-path.log_odds)[None], 1), axis=1)
    reached = jnp.pad(all_split[:, :-1], ((0, 0), (1, 0)), constant_values=1)
    return jnp.where(below, reached * is_leaf[None], 0)


def _mixtures(path: Nodes) -> Array:
    """The prediction [node, symbol] of the subtree at each node."""
    return (_leaf_depths(path)[..., None] * _own_chances(path)[None]).sum(1)


def _updated(path: Nodes, symbol: Array) -> Nodes:
    as_leaf, if_split = _own_chances(path)[:-1, symbol], _mixtures(path)[1:, symbol]
    log_odds = path.log_odds.at[:-1].add(jnp.log(as_leaf / if_split))
    return Nodes(path.counts.at[:, symbol].add(1), log_odds)
