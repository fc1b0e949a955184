"""Predictions of a symbol, and choices among actions. A Bernoulli counts as two categories."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from metaopt._utils import divergences, lazy
from metaopt._utils.checks import UsageError
from metaopt.families.base import Distribution, Family, read_numbers

_SUM_TOLERANCE = 1e-4


class Categorical(Family):
    has_quartiles = False
    label = "probability of category 0"

    def head(self, outputs: Callable[[int], Array], space: Any) -> Distribution:
        return lazy.distrax.Categorical(logits=outputs(space.size), dtype=jnp.int32)

    def distribution(self, values: Array) -> Distribution:
        return lazy.distrax.Categorical(probs=values)

    def kl(self, p: Distribution, q: Distribution) -> Array:
        return divergences.discrete_kl(_log_masses(p), _log_masses(q))

    def log_loss(self, prediction: Distribution, observation: Array) -> Array:
        if _is_coin(prediction):  # Its derivative multiplies the two, outside any lenient call.
            observation = observation.astype(prediction.logits.dtype)
        return super().log_loss(prediction, observation)

    def jensen_shannon(self, p: Distribution, q: Distribution) -> Array:
        return divergences.jensen_shannon(_log_masses(p), _log_masses(q))

    def read(self, output: Any, space: Any) -> np.ndarray:
        wanted = f"the agent must return {self._one_number(space)}{space.size} probabilities"
        values = read_numbers(getattr(output, "probs", output), wanted)  # Of any library.
        if values.shape == ():
            values = self._from_one_number(values, space)
        if values.shape != (space.size,):
            raise UsageError(wanted)
        if (values < 0).any() or abs(values.sum() - 1) > _SUM_TOLERANCE:
            raise UsageError("probabilities must lie from 0 to 1 and sum to 1")
        return values / values.sum()

    def misfit(self, decision: Distribution, space: Any) -> str | None:
        fits = self._categories(decision) == space.size and decision.batch_shape == ()
        return None if fits else f"Categorical of {space.size}"

    def describe(self, decision: Distribution) -> list[float]:
        if _is_coin(decision):
            return [1 - float(decision.probs), float(decision.probs)]
        return decision.probs.tolist()

    def read_out(self, decision: Distribution) -> Array:
        return jnp.atleast_1d(decision.probs)

    def _categories(self, decision: Distribution) -> int | None:
        return 2 if _is_coin(decision) else getattr(decision, "num_categories", None)

    def _one_number(self, space: Any) -> str:
        """What a function may return in place of all the probabilities, for a message."""
        return ""

    def _from_one_number(self, value: np.ndarray, space: Any) -> np.ndarray:
        """The probabilities that one number stands for, or else that number."""
        return value


class Bernoulli(Categorical):
    label = "probability of a 1"

    def head(self, outputs: Callable[[int], Array], space: Any) -> Distribution:
        return lazy.distrax.Bernoulli(logits=outputs(1)[..., 0], dtype=jnp.int32)

    def _one_number(self, space: Any) -> str:
        return "the probability of a 1 or "

    def _from_one_number(self, value: np.ndarray, space: Any) -> np.ndarray:
        return np.array([1.0 - value, value])


@dataclasses.dataclass(frozen=True)
class Choice(Categorical):
    """No prediction, but a policy over discrete actions. `noun` is `action` or `arm`."""

    noun: str
    label = "probability of action 0"

    def _categories(self, decision: Distribution) -> int | None:
        return None if _is_coin(decision) else super()._categories(decision)

    def _one_number(self, space: Any) -> str:
        return f"an {self.noun} from 0 to {space.size - 1} or "

    def _from_one_number(self, value: np.ndarray, space: Any) -> np.ndarray:
        chosen = np.arange(space.size) == value
        return chosen if value.dtype.kind != "f" and chosen.any() else value


def _is_coin(distribution: Distribution) -> bool:
    return isinstance(distribution, lazy.distrax.Bernoulli)


def _log_masses(distribution: Distribution) -> Array:
    logits = distribution.logits
    if _is_coin(distribution):
        return jax.nn.log_sigmoid(jnp.stack([-logits, logits], -1))
    return logits
