"""Bound a POMDP's optimal value from both sides."""

import logging
from typing import NamedTuple

import numpy as np

from metaopt._utils import checks
from metaopt.bayes.pomdp.budget import DEFAULT_WORK, Budget
from metaopt.bayes.pomdp.dynamics import Dynamics, largest, stacked
from metaopt.bayes.pomdp.informed import InformedBound
from metaopt.bayes.pomdp.lower import LowerBound, Walkers
from metaopt.bayes.pomdp.paths import needed_vectors
from metaopt.bayes.pomdp.upper import UpperBound
from metaopt.bayes.solving import TooLargeError
from metaopt.envs.pomdp.model import Pomdp

TOLERANCE = 1e-4
# From this size on, even the first bounds take long enough to be announced.
MANY_STATES = 1_000
# Even if the bounds meet at once, the agent should be good at beliefs off its own path.
_FEWEST_ROUNDS = 8
_KEPT_POINTS = 256
# Following the agent's paths may add this share to the budget.
_SHARE_FOR_PATHS = 0.25
_SECONDS_BETWEEN_LINES = 3.0
_LOG = logging.getLogger(__name__)


class Solution(NamedTuple):
    """Bounds on the optimal discounted reward, for ever, in float64.

    Attributes:
        lower: The value of the start is at least this, and at most `upper`.
        vectors: [vector, state]. V(b) ≥ max `vectors` @ b. First come those that are best on the
            agent's own paths, and the rest follow by how many sampled beliefs they are best at.
        state_q_values: [state, action]. V(b) ≤ max b @ `state_q_values`.
        points: [point, state]: the most visited beliefs of the upper bound.
        point_values: Their values are at most these.
        needed: How many of the first vectors the agent cannot do without.
    """

    lower: float
    upper: float
    vectors: np.ndarray
    state_q_values: np.ndarray
    points: np.ndarray
    point_values: np.ndarray
    needed: int = 0


def solve(model: Pomdp, seconds: float | None = None, tolerance: float = TOLERANCE) -> Solution:
    """Improve a lower and an upper bound in turn. Both hold whenever it stops.

    Progress is logged at the level INFO.

    Args:
        model: A task's `model`. Its discount must be below 1.
        seconds: The time limit. None allows a fixed amount of work, of about 10 seconds, and
            gives the same result every time.
        tolerance: Stop once the bounds are within this share of the value. A constant that is
            added to every reward does not count as value.

    Returns:
        The bounds at the start, and the tables that give them elsewhere.

    Example:
        >>> solution = solve(metaopt.make_env("tiger").model)
        >>> round(solution.lower, 2), round(solution.upper, 2)
        (19.37, 19.37)
    """
    checks.positive(tolerance=tolerance, **({} if seconds is None else {"seconds": seconds}))
    if model.discount == 1:
        raise TooLargeError(
            "With a discount of 1 the rewards of an endless episode need not have a finite sum, "
            "so there are no bounds. Give the task a `discount` below 1, such as 0.999."
        )
    if model.states >= MANY_STATES:
        _LOG.info("Solving a POMDP of %s states.", f"{model.states:,}")
    budget = Budget(seconds)
    search = _Search(Dynamics(model, budget), tolerance)
    reported = 0.0
    while search.advance():
        if budget.elapsed > reported + _SECONDS_BETWEEN_LINES:
            reported = budget.elapsed
            _LOG.info("Solving, %.0f s: %s", reported, search)
    if reported:
        _LOG.info("Stopped after %.0f s: %s", budget.elapsed, search)
    extra = None if seconds is None else _SHARE_FOR_PATHS * seconds
    return search.solution(Budget(extra, work=_SHARE_FOR_PATHS * DEFAULT_WORK))


class _Search:
    """Gives each round to the bound that has had less work."""

    def __init__(self, dynamics: Dynamics, tolerance: float) -> None:
        self._dynamics, self._tolerance = dynamics, tolerance
        self._informed = InformedBound(dynamics)
        self._lower, self._upper = LowerBound(dynamics), UpperBound(dynamics, self._informed)
        self._walkers = Walkers(dynamics, self._informed.state_q_values)
        self._rounds, self._blind = 0, self._lower.at_start
        self._work = {"lower": 0.0, "upper": 0.0}
        self._last_share = {"lower": 0.0, "upper": 0.0}

    def __str__(self) -> str:
        lower, upper = self._lower, self._upper
        return (
            f"the optimal value is between {lower.at_start:.7g} and {upper.at_start:.7g} "
            f"({len(lower.vectors):,} α-vectors, {len(upper.values):,} upper points)"
        )

    @property
    def _wanted_width(self) -> float:
        lower, upper = self._lower.at_start, self._upper.at_start
        rewards = self._dynamics.rewards
        # What is at stake between policies, which a shift of the rewards leaves as it is.
        stake = max(lower - self._blind, np.ptp(rewards))
        width = self._tolerance * min(abs(lower), abs(upper), stake)
        # The other terms let a value of 0 be reached.
        return max(width, 1e-12 * np.abs(rewards).max(), self._rounding)

    @property
    def _rounding(self) -> float:
        """Each step rounds the values, and the discount lets those errors add up."""
        size = max(abs(self._lower.at_start), abs(self._upper.at_start))
        return float(8 * np.finfo(float).eps * size / (1 - self._dynamics.discount))

    def advance(self) -> bool:
        """Do one round, unless the bounds have met or the budget would not cover it."""
        budget = self._dynamics.budget
        width = self._upper.at_start - self._lower.at_start
        closed = width <= self._wanted_width
        side = "lower" if closed or self._work["lower"] <= self._work["upper"] else "upper"
        if (closed and self._rounds >= _FEWEST_ROUNDS) or budget.used + self._last_share[side] > 1:
            return False
        negligible = 0.02 * (1 - self._dynamics.discount) * self._wanted_width
        work, used = budget.work, budget.used
        if side == "lower":
            self._raise_lower(negligible)
        else:
            count = len(self._upper.values)
            self._upper.improve(self._lower, 64 + count // 4, 16 + count // 20, negligible)
        self._work[side] += budget.work - work
        self._last_share[side] = budget.used - used
        return True

    def _raise_lower(self, negligible: float) -> None:
        room = 48 + self._lower.points.shape[0] // 12
        sampled = self._walkers.sample(self._lower, 128 + 3 * room)
        # Some of the upper bound's points, by their visits: the gap cannot close without them.
        noise = np.random.default_rng(self._rounds).exponential(size=len(self._upper.values))
        visited = self._upper.points[largest(self._upper.occupancy / noise, 32 + room)]
        self._lower.improve(stacked(sampled, visited), room, negligible)
        self._rounds += 1

    def solution(self, budget: Budget) -> Solution:
        lower, upper = self._lower, self._upper
        needed = needed_vectors(self._dynamics, lower, budget, 0.02 * self._wanted_width)
        at_starts = np.unique(lower.winners[: len(self._dynamics.start_weights)])
        wins = np.bincount(lower.winners, minlength=len(needed.vectors)).astype(float)
        wins[needed.places] += lower.points.shape[0] if needed.complete else 1
        wins[at_starts] = np.inf
        visited = largest(upper.occupancy, _KEPT_POINTS, above=-1)
        return Solution(
            lower.at_start - self._rounding,
            max(upper.at_start, lower.at_start) + self._rounding,
            needed.vectors[largest(wins, len(wins))],
            self._informed.state_q_values,
            upper.points[visited].toarray(),
            upper.values[visited],
            len(np.union1d(at_starts, needed.places) if needed.complete else at_starts),
        )
