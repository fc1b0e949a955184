"""The forward algorithm."""

import dataclasses

import jax.numpy as jnp

from metaopt.bayes.sources.predictor import Predictor, normalised
from metaopt.envs.sources.hmm import HiddenMarkov
from metaopt.types import Array, Memory, Params


@dataclasses.dataclass(frozen=True)
class ForwardPredictor(Predictor):
    """Remembers the posterior over the hidden state.

    A symbol that it had ruled out can come from another task. It then starts afresh from the
    states that can show that symbol, or, if none can, lets the state move unobserved.
    """

    task: HiddenMarkov
    belief_on_simplex = True

    def tables(self) -> Params:
        return self.task.symbol_chances, self.task.move_chances

    def prior(self) -> Memory:
        return self.task.start

    def chances(self, params: Params, memory: Array) -> Array:
        shows, _ = params
        return _product(memory, shows)

    def absorb(self, params: Params, memory: Array, symbol: Array) -> Array:
        shows, moves = params
        likelihood = shows[:, symbol]
        posterior = normalised(memory * likelihood, normalised(likelihood, memory))
        return _product(posterior, moves[0] if len(moves) == 1 else moves[symbol])

    def nearest_valid(self, memory: Array) -> Array:
        return normalised(jnp.maximum(memory, 0), 1)


def _product(vector: Array, matrix: Array) -> Array:
    return jnp.matmul(vector, matrix, precision="highest")
