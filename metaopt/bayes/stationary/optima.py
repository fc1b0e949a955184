"""The optima of the prediction and bandit tasks whose hidden parameter is drawn once."""

import contextlib
import dataclasses
import functools
from typing import Any

import numpy as np

from metaopt._utils.checks import UsageError
from metaopt._utils.subclasses import overridden
from metaopt.bayes import gittins
from metaopt.bayes.expected import expected_log_loss, expected_returns
from metaopt.bayes.optimum import (
    Optimum,
    Reference,
    Trust,
    Values,
    optimum_of,
    warn_of_subclass,
)
from metaopt.bayes.simple_agents import Unchanging
from metaopt.bayes.solving import TooLargeError, as_table
from metaopt.bayes.stationary import (
    bandit_players,
    bernoulli_optimum,
    gaussian_optimum,
    precision,
    predictors,
)
from metaopt.bayes.stationary.conjugate import belief_of
from metaopt.bayes.stationary.gaussian_arms import GaussianArms
from metaopt.envs import likelihoods, priors
from metaopt.envs.bandits import BanditTask
from metaopt.envs.density import Density
from metaopt.types import Environment, Policy

# Gittins tables reach past a short horizon, for analyses that play on beyond it.
MIN_GITTINS_STEPS = 32
_PLAYERS = ("optimal", "gittins", "greedy", "thompson", "ucb", "random")
_EPISODES = 20_000
_SOLVED = (
    *priors.Conjugate.__args__,
    *likelihoods.Likelihood.__args__,
    priors.Mixture,
    Density,
)


class PredictionOptimum(Optimum):
    episodes = _EPISODES

    @property
    def trust(self) -> Trust:  # type: ignore[override]
        return "numerical" if isinstance(self.env.prior, Density) else "exact"

    def optimal_policy(self) -> Policy | None:
        if not _is_unchanged(self.env.prior):
            return None
        if found := predictors.optimal_predictor(self.env.prior, self.env.horizon):
            precision.check_scale(self.env.prior, self.env.horizon)
        return found

    def baselines(self) -> dict[str, Policy]:
        return {} if self.policy is None else {"prior": Policy(Unchanging(self.policy.agent))}

    def values(self) -> Values | None:
        if not (isinstance(self.env.prior, priors.Conjugate) and _is_unchanged(self.env.prior)):
            return None
        log_loss = expected_log_loss(self.env.prior, self.env.horizon)
        return Values("closed form", {"optimal": log_loss})


class BanditOptimum(Optimum):
    """Its Q-values look to the episode's end."""

    names = _PLAYERS
    episodes = _EPISODES

    @property
    def trust(self) -> Trust:  # type: ignore[override]
        return "numerical" if isinstance(self.env.arms[0], priors.Normal) else "exact"

    @functools.cached_property
    def _arms(self) -> bandit_players.Arms | None:
        return conjugate_arms(self.env)

    @property
    def outlasts_horizon(self) -> bool:  # type: ignore[override]
        return self._gittins is not None

    def optimal_policy(self) -> Policy | None:
        if self._arms is None:
            return None
        agent, task = bandit_players.Optimal(self._arms), (self.env.horizon, self.env.discount)
        if isinstance(agent.family, GaussianArms) and len(self._arms) > 2:
            return None
        precision.check_arms(self._arms, self.env.horizon)
        prior = np.array([belief_of(arm) for arm in self._arms])
        if isinstance(agent.family, GaussianArms):
            return Policy(agent, gaussian_optimum.solve(prior, agent.family.noise, *task))
        return Policy(agent, bernoulli_optimum.solve(prior, *task))

    def baselines(self) -> dict[str, Policy]:
        if (arms := self._arms) is None:
            return {}
        return ({} if self._gittins is None else {"gittins": self._gittins}) | {
            "greedy": Policy(bandit_players.Greedy(arms)),
            "thompson": Policy(bandit_players.Thompson(arms)),
            "ucb": Policy(bandit_players.UpperConfidence(arms), as_table(1.0)),
            "random": Policy(bandit_players.Random(arms)),
        }

    def scored_references(self) -> dict[str, Policy]:
        return bandit_players.sharing_a_program(self.references)

    def values(self) -> Values | None:
        if self.policy is None:
            return None
        returns = expected_returns(self.references, self.env.horizon, self.env.discount)
        return Values("backward induction", returns)

    def compared(self) -> Reference | None:
        """The Gittins player, as in the paper, or the optimum where there is no index."""
        return super().compared() if self._gittins is None else Reference("gittins", self._gittins)

    def policy_for_horizon_of(self, test_env: Environment) -> Policy | None:
        if not isinstance(test_env, BanditTask):
            return None
        if self.env.arms[0].likelihood.forecast != test_env.arms[0].likelihood.forecast:
            raise UsageError("The training and test tasks must pay the same kind of reward.")
        planned = dataclasses.replace(
            self.env, horizon=test_env.horizon, discount=test_env.discount
        )
        return optimum_of(planned).policy

    @functools.cached_property
    def _gittins(self) -> Policy | None:
        if self._arms is not None and self.env.discount <= gittins.MAX_DISCOUNT:
            with contextlib.suppress(TooLargeError):
                return gittins_player(self._arms, self.env.discount, self.env.horizon)
        return None


def _is_unchanged(prior: Any) -> bool:
    """False for a subclass that may draw otherwise than the prior whose posterior is known."""
    for part in (prior, prior.likelihood, *getattr(prior, "components", ())):
        for base in _SOLVED:
            if isinstance(part, base) and (changed := overridden(part, base)):
                warn_of_subclass(part, base, changed)
                return False
    return True


def conjugate_arms(env: Environment) -> bandit_players.Arms | None:
    """A bandit's priors, if all are conjugate."""
    if isinstance(env, BanditTask) and all(
        isinstance(arm, priors.Conjugate) and _is_unchanged(arm) for arm in dict.fromkeys(env.arms)
    ):
        return env.arms  # type: ignore[return-value]
    return None


@functools.lru_cache(maxsize=16)
def gittins_player(arms: bandit_players.Arms, discount: float, steps: int) -> Policy:
    """The Gittins player, with tables for at least `steps` pulls."""
    agent, size = bandit_players.Gittins(arms), max(steps, MIN_GITTINS_STEPS)
    distinct, counts = bandit_players.Gittins(tuple(dict.fromkeys(arms))), np.arange(size)
    if isinstance(distinct.family, GaussianArms):
        bonus = np.array([_gaussian_bonus(arm, discount, size) for arm in distinct.arms])
        gained = np.outer(counts, 1 / distinct.family.pulls_per_tally)
        weights = distinct.weight(distinct.prior + gained[..., None] * [0, 1]).T
    else:
        gittins.check_bernoulli_size(len(distinct.arms) * size**2, discount)
        grid = np.stack(np.meshgrid(counts, counts, indexing="ij"), -1)
        beliefs = distinct.prior[:, None, None] + grid
        indices = gittins.bernoulli_index(beliefs[..., 0], beliefs[..., 1], discount)
        bonus, weights = indices - distinct.family.mean(beliefs), distinct.weight(beliefs)
    return Policy(agent, as_table(bonus * weights))


def _gaussian_bonus(arm: Any, discount: float, size: int) -> np.ndarray:
    """The index less the mean, after each number of pulls."""
    if arm.variance and arm.noise_variance:
        table = gittins.gaussian_table(arm.noise_variance / arm.variance, discount, size)
        return arm.noise_variance**0.5 * table
    return arm.variance**0.5 * gittins.noiseless_index(discount) * (np.arange(size) == 0)
