"""All that networks, scores and reports need to know about one kind of prediction."""

import abc
import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from metaopt._utils import divergences
from metaopt._utils.checks import UsageError
from metaopt._utils.promotion import lenient_promotion
from metaopt.spaces import Space

Distribution = Any
QUARTILES = (0.25, 0.5, 0.75)
_DRAWS = 512


@dataclasses.dataclass(frozen=True)
class Family(abc.ABC):
    """A family of distributions over the next observation, for `Spec(forecast=...)`.

    A subclass is a frozen dataclass that sets `parameters`, and defines `head`, `distribution` and
    `kl`. The other methods suit any distrax distribution over one number. docs/guides/extend.md has
    a whole example.

    Attributes:
        parameters: The keys of the dict that a Python function returns as its prediction.
        signed: Those of them that need not be positive.
        positive: Whether observations are positive, so that a logarithmic scale suits them.
        has_quartiles: Whether `read_out` gives quartiles, or else probabilities.
        label: For an axis that shows the median, or else the first probability.
    """

    parameters: ClassVar[tuple[str, ...]] = ()
    signed: ClassVar[tuple[str, ...]] = ()
    positive: ClassVar[bool] = False
    has_quartiles: ClassVar[bool] = True
    label: ClassVar[str] = "predicted median"

    @abc.abstractmethod
    def head(self, outputs: Callable[[int], Array], space: Any) -> Distribution:
        """A network's prediction in `space`. `outputs(n)`, called once, is its last layer."""

    @abc.abstractmethod
    def distribution(self, values: Array) -> Distribution:
        """The distribution with these `parameters` [..., parameter], as `read` gives them."""

    @abc.abstractmethod
    def kl(self, p: Distribution, q: Distribution) -> Array:
        """KL(p ‖ q) in nats, for two batches of one shape. p is usually the optimal agent's."""

    def log_loss(self, prediction: Distribution, observation: Array) -> Array:
        with lenient_promotion():
            return -prediction.log_prob(observation)

    def jensen_shannon(self, p: Distribution, q: Distribution) -> Array:
        """The Jensen-Shannon divergence, from 0 to log 2 nats. Its square root is a metric.

        By default it is estimated from a fixed sample.
        """

        def information(x: Array) -> Array:
            return divergences.information(-self.log_loss(p, x), -self.log_loss(q, x))

        return jax.vmap(information)(jnp.concatenate([_draws(p), _draws(q)])).mean(0)

    def read(self, output: Any, space: Any) -> np.ndarray:
        """What a Python function returned, as the values that `distribution` takes.

        Raises:
            UsageError: It is malformed. The caller adds the step and the output to the message.
        """
        wanted = f"the agent must return a dict of {' and '.join(map(repr, self.parameters))}"
        wanted += ", each one number"
        if not isinstance(output, Mapping) or set(output) != set(self.parameters):
            raise UsageError(wanted)
        values = [read_numbers(output[name], wanted) for name in self.parameters]
        for name, value in zip(self.parameters, values, strict=True):
            if value.shape != ():
                raise UsageError(wanted)
            if name not in self.signed and not value > 0:
                raise UsageError(f"the {name} must be positive")
        return np.array(values, float)

    def misfit(self, decision: Distribution, space: Space) -> str | None:
        """What a compiled agent should have decided, if `decision` is not one such prediction."""
        scorable = hasattr(decision, "log_prob")  # It may be any library's, or no distribution.
        fits = scorable and self.log_loss(decision, space.zeros()).shape == ()
        return None if fits else f"{type(self).__name__} distribution"

    def describe(self, decision: Distribution) -> Any:
        """One decision in plain Python values, for the list of an agent's mistakes."""
        return {"mean": float(decision.mean())}

    def read_out(self, decision: Distribution) -> Array:
        """One decision as a few numbers [k] to draw: by default, a fixed sample's quartiles."""
        return jnp.quantile(_draws(decision).astype(jnp.float32), np.array(QUARTILES, np.float32))


def _draws(distribution: Distribution) -> Array:
    with lenient_promotion():
        return distribution.sample(seed=jax.random.key(0), sample_shape=_DRAWS)


def read_numbers(value: Any, wanted: str) -> np.ndarray:
    """A Python function's output as a finite array. `wanted` is the message if it is none."""
    # `tolist` also reads tensors that are on a GPU or carry gradients.
    try:
        array = np.array(value.tolist() if hasattr(value, "tolist") else value)
    except ValueError:
        raise UsageError(wanted) from None
    if array.dtype.kind not in "biuf":
        raise UsageError(wanted)
    if not math.isfinite(array.sum()):
        raise UsageError("the agent's output must be finite")
    return array
