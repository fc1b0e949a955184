"""Read what a Python function returns as a decision, or say what is wrong with it."""

import math
from collections.abc import Mapping
from typing import Any

import distrax
import jax.numpy as jnp
import numpy as np

from metaopt._utils.checks import UsageError
from metaopt.distributions import Lomax
from metaopt.types import Array, Box, Discrete, Distribution, Spec

_SUM_TOLERANCE = 1e-4
_FIELDS = {"normal": ("mean", "variance"), "lomax": ("shape", "scale")}


def shows_observations(spec: Spec) -> bool:
    """False on a bandit."""
    return not isinstance(spec.observation, Box) or math.prod(spec.observation.shape) > 0


def one_for_each(outputs: Any, episodes: int) -> list[Any]:
    """A batched function's outputs: a sequence or an array, or a dict of them."""
    if isinstance(outputs, Mapping):
        columns = [one_for_each(column, episodes) for column in outputs.values()]
        return [dict(zip(outputs, row, strict=True)) for row in zip(*columns, strict=True)]
    outputs = getattr(outputs, "probs", outputs)
    outputs = outputs.tolist() if hasattr(outputs, "tolist") else outputs
    if not isinstance(outputs, list | tuple) or len(outputs) != episodes:
        raise UsageError(f"a batched agent must return one output for each of {episodes} episodes")
    return list(outputs)


def as_decisions(spec: Spec, outputs: Array) -> Distribution:
    """The distributions that `read` gave the numbers [time, ...] of."""
    if spec.forecast == "normal":
        return distrax.Normal(outputs[..., 0], jnp.sqrt(outputs[..., 1]))
    if spec.forecast == "lomax":
        return Lomax(outputs[..., 0], outputs[..., 1])
    if not isinstance(spec.action, Discrete):
        return distrax.Deterministic(outputs)
    return distrax.Categorical(probs=outputs)


def read(output: Any, spec: Spec) -> np.ndarray:
    """Probabilities, the two parameters of a continuous forecast, or a continuous action."""
    if spec.forecast in _FIELDS:
        return _read_parameters(output, _FIELDS[spec.forecast])
    if not isinstance(spec.action, Discrete):
        shape = spec.action.shape
        wanted = f"the agent must return an action of shape {shape}"
        if (values := _numbers(output, wanted)).shape != shape:
            raise UsageError(wanted)
        return values
    size, choice = spec.action.size, "action" if shows_observations(spec) else "arm"
    one = {None: f"an {choice} from 0 to {size - 1} or ", "bernoulli": "the probability of a 1 or "}
    wanted = f"the agent must return {one.get(spec.forecast, '')}{size} probabilities"
    values = _numbers(getattr(output, "probs", output), wanted)
    if values.shape == () and spec.forecast == "bernoulli":
        values = np.array([1.0 - values, values])
    elif values.shape == () and spec.forecast is None and values.dtype.kind != "f":
        values = np.arange(size) == values
        if not values.any():
            raise UsageError(wanted)
    if values.shape != (size,):
        raise UsageError(wanted)
    if (values < 0).any() or abs(values.sum() - 1) > _SUM_TOLERANCE:
        raise UsageError("probabilities must lie from 0 to 1 and sum to 1")
    return values / values.sum()


def _read_parameters(output: Any, fields: tuple[str, str]) -> np.ndarray:
    if isinstance(output, distrax.Normal):
        output = {"mean": output.loc, "variance": output.scale**2}
    elif isinstance(output, Lomax):
        output = {"shape": output.shape, "scale": output.scale}
    wanted = f"the agent must return a dict of two numbers, {fields[0]!r} and {fields[1]!r}"
    if not isinstance(output, Mapping) or set(output) != set(fields):
        raise UsageError(wanted)
    values = [_numbers(output[field], wanted) for field in fields]
    for field, value in zip(fields, values, strict=True):
        if value.shape != ():
            raise UsageError(wanted)
        if field != "mean" and not value > 0:
            raise UsageError(f"the {field} must be positive")
    return np.array(values, float)


def _numbers(value: Any, wanted: str) -> np.ndarray:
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
