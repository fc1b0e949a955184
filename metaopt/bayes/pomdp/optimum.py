"""A POMDP task's optimum: the belief agent of the solver's lower bound."""

import functools
import hashlib
import logging
from typing import Any

import numpy as np

from metaopt.bayes import base
from metaopt.bayes.pomdp import agents, solver
from metaopt.bayes.pomdp.budget import Budget
from metaopt.bayes.pomdp.dynamics import Dynamics
from metaopt.bayes.pomdp.informed import mdp_q_values, worst_values
from metaopt.bayes.pomdp.memoryless import best_memoryless, memoryless_value
from metaopt.bayes.pomdp.qmdp import qmdp_returns
from metaopt.bayes.simple_agents import Uniform
from metaopt.bayes.solving import as_table
from metaopt.envs.pomdp.task import PomdpTask
from metaopt.types import Policy

_LAYOUT_VERSION = 1
# Evaluations play as many episodes as this many multiplications in the lookahead allow.
_EVALUATION_PRODUCTS = 5e10
# After a solver with a time limit, the value of each reference agent may take this share of it.
_SHARE_FOR_A_REFERENCE, _LEAST_SECONDS = 0.1, 0.7
_QMDP_WORK = 4e9
_LOG = logging.getLogger(__name__)


class PomdpOptimum(base.Optimum):
    """Values are those of an endless episode, so they do not depend on the task's horizon."""

    env: PomdpTask
    trust: base.Trust = "bounded"
    outlasts_horizon = True
    names = ("optimal", "qmdp", "memoryless", "random")

    def fingerprint(self) -> str:
        return hashlib.sha256(f"{_LAYOUT_VERSION} {self.env.model.digest}".encode()).hexdigest()

    def solve(self, seconds: float | None) -> base.Solution:
        found = solver.solve(self.env.model, seconds)._asdict()
        found |= {} if seconds is None else {"seconds": seconds}
        return {name: np.asarray(value) for name, value in found.items()}

    @functools.cached_property
    def solution(self) -> base.Solution:
        carried = self.env.solution
        if carried is not None and carried.fingerprint == self.fingerprint():
            return carried.arrays
        return self.solve(None)

    def bounds(self) -> base.Bounds:
        return base.Bounds(float(self.solution["lower"]), float(self.solution["upper"]))

    def optimal_policy(self) -> Policy:
        model = self.env.model
        arrays: dict[str, Any] = {k: x for k, x in self.solution.items() if k != "seconds"}
        worst = worst_values(Dynamics(model, Budget()))
        return agents.lookahead_policy(model, solver.Solution(**arrays), worst)

    @property
    def episodes(self) -> int:
        if self.policy is None:
            return super().episodes
        products = sum(group.weighted.size for group in self.policy.params["outcomes"])
        affordable = _EVALUATION_PRODUCTS / ((products + 1) * self.env.horizon)
        return min(super().episodes, max(int(affordable), 200))

    def baselines(self) -> dict[str, Policy]:
        model = self.env.model
        random = {"random": Policy(Uniform(model.actions))}
        if model.discount == 1:
            return random
        return {
            "qmdp": agents.qmdp_policy(model, mdp_q_values(Dynamics(model, Budget()))),
            "memoryless": Policy(agents.Memoryless(), as_table(best_memoryless(model)[0])),
        } | random

    def values(self) -> base.Values:
        model, lower, seconds = self.env.model, self.bounds().lower, None
        if "seconds" in self.solution:
            seconds = max(_SHARE_FOR_A_REFERENCE * float(self.solution["seconds"]), _LEAST_SECONDS)
        if model.states >= solver.MANY_STATES:
            _LOG.info("Finding the values of the reference agents.")
        uniform = np.full((model.all_symbols, model.actions), 1 / model.actions)
        exact = {
            "memoryless": best_memoryless(model, seconds)[1],
            "random": memoryless_value(model, uniform),
        }
        method = "endless episodes; optimal is the lower bound, and qmdp is"
        dynamics = Dynamics(model, Budget(seconds, _QMDP_WORK))
        returns = qmdp_returns(dynamics, self.solution["vectors"])
        if not returns.size:
            return base.Values(f"{method} too slow to simulate", {"optimal": lower} | exact)
        return base.Values(
            f"{method} from {len(returns)} simulated episodes",
            {"optimal": lower, "qmdp": float(returns.mean())} | exact,
            {"qmdp": float(returns.std(ddof=1) / np.sqrt(len(returns)))},
        )
