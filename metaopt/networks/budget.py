"""Count a network's parameters, and choose its width for a budget."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax

from metaopt._utils.checks import UsageError
from metaopt.networks import registry
from metaopt.networks.config import NetworkConfig, build_memory
from metaopt.types import Policy

_WIDEST = 8192
_WORST_MISS = 2


def count_parameters(agent: Any) -> int:
    """How many numbers an agent's `init` gives it to train. Nothing is computed or allocated."""
    return Policy(agent, jax.eval_shape(lambda: agent.init(jax.random.key(0)))).parameter_count


def fit_to_budget(config: NetworkConfig, count: Callable[[NetworkConfig], int]) -> NetworkConfig:
    """`config` with the width whose `count` is nearest `config.parameters`, and no budget.

    Widths that the memory refuses, such as those that its heads do not divide, are passed over.
    """
    budget = config.parameters
    if budget is None:
        return config
    cls = registry.memory_class(config.memory)
    sized = functools.partial(dataclasses.replace, config, parameters=None)

    def accepted(start: int, low: int, high: int) -> int | None:
        """The width nearest `start` that the memory accepts, between `low` and `high`."""
        for width in sorted(range(low + 1, high), key=lambda width: abs(width - start)):
            try:
                build_memory(cls, sized(width=width), width, horizon=1)
            except UsageError:
                continue
            return width
        return None

    # Counts grow with the width, about as its square, so a few guesses enclose the budget.
    counts: dict[int, int] = {}
    low, high, guess = 0, _WIDEST + 1, 32
    while width := accepted(guess, low, high):
        counts[width] = count(sized(width=width))
        low, high = (width, high) if counts[width] < budget else (low, width)
        guess = round(width * math.sqrt(budget / max(counts[width], 1)))
        if len(counts) > 5:  # The count is far from a square.
            guess = (low + high) // 2
    if not counts:
        count(sized())  # The memory accepts no width, and this says why.
    width = min(counts, key=lambda width: (abs(counts[width] - budget), width))
    if not budget / _WORST_MISS <= counts[width] <= budget * _WORST_MISS:
        raise UsageError(
            f"No width comes near network.parameters = {budget:,}. The nearest is {width}, with "
            f"{counts[width]:,} parameters."
        )
    return sized(width=width)
