"""What the Bayes agents achieve on average, by closed form or recursion and without sampling."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from metaopt.bayes.simple_agents import is_best
from metaopt.bayes.solving import check_table_size
from metaopt.bayes.stationary import bandit_players
from metaopt.bayes.stationary.conjugate import belief_of
from metaopt.bayes.stationary.gaussian_arms import GaussianArms
from metaopt.envs import priors
from metaopt.types import Array, Policy


def expected_log_loss(prior: priors.Conjugate, horizon: int) -> float:
    """The Bayes predictor's total over an episode, in nats: the entropy of the observations."""
    steps = np.arange(horizon)
    if isinstance(prior, priors.Normal):
        variances = 1 / (1 / prior.variance + steps / prior.noise_variance) + prior.noise_variance
        return float(np.log(2 * np.pi * np.e * variances).sum() / 2)
    if isinstance(prior, priors.Gamma):
        shapes = prior.shape + steps
        log_scales = np.log(prior.rate) + np.append(0, np.cumsum(1 / shapes[:-1]))
        return float((log_scales - np.log(shapes) + 1 + 1 / shapes).sum())
    concentration = belief_of(prior)
    total = concentration.sum()

    def log_rising(start: float, unit: float) -> np.ndarray:
        """log Π_{i<n} (start + i) / unit at [n]. Log-gammas would cancel at large counts."""
        return np.append(0, np.cumsum(np.log((start + steps) / unit)))

    factorials = log_rising(1, 1)
    log_loss = log_rising(total, total)[-1]
    for category, alpha in enumerate(concentration):
        own = log_rising(alpha, total)
        rest = log_rising(np.delete(concentration, category).sum(), total)
        log_chances = own - factorials + (rest - factorials)[::-1]  # Of each count, beta-binomial.
        chances = np.exp(log_chances - log_chances.max())
        log_loss -= chances @ own / chances.sum()
    return float(log_loss)


def expected_return(policy: Policy, horizon: int, discount: float) -> float:
    """The exact return of one of a bandit's reference agents, on the arms that it believes in.

    They are Bernoulli arms or two Gaussian ones, within the limits of the optimal tables.
    """
    return expected_returns({"player": policy}, horizon, discount)["player"]


def expected_returns(
    players: Mapping[str, Policy], horizon: int, discount: float
) -> dict[str, float]:
    """`expected_return` of each of one task's players. On Bernoulli arms, they share a program."""
    agents: dict[str, Any] = {name: policy.agent for name, policy in players.items()}
    chances = {
        name: choice_chances(players[name], horizon)
        for name, agent in agents.items()
        if not isinstance(agent, bandit_players.Optimal)
    }

    def return_of(name: str, agent: Any) -> float:
        solver, task = agent.solver(horizon, discount)
        if name not in chances:
            return float(solver.first_q_values(*task).max())
        if isinstance(agent.family, GaussianArms):
            choose, first = chances[name], np.asarray(chances[name](agent.prior), float)
            if not isinstance(agent, bandit_players.Thompson):
                choose = Partial(_averaged_chances, players[name])
            value = first @ solver.first_q_values(*task, choose) / first.sum()
        else:
            choose = Partial(_chosen, np.int32(list(chances).index(name)), list(chances.values()))
            value = solver.first_value(*task, choose)
        # So that a return of zero prints as one.
        return round(float(value), 11 - round(np.log10(agent.scale))) + 0.0

    return {name: return_of(name, agent) for name, agent in agents.items()}


def _chosen(number: Array, chances: list[Partial], belief: Array) -> Array:
    return jax.lax.switch(number, chances, belief)


def choice_chances(policy: Policy, horizon: int) -> Partial:
    """A bandit player's probabilities [arm] as a function of the belief [arm, 2].

    Those of Thompson sampling are averaged over its draw.
    """
    agent: Any = policy.agent
    if not isinstance(agent, bandit_players.Thompson):
        return Partial(_chances, policy)
    if isinstance(agent.family, GaussianArms):
        return Partial(_normal_thompson, agent.family)
    return _beta_thompson(agent.prior, horizon)


@jax.jit
def _chances(policy: Any, belief: Array) -> Array:
    scores = policy.agent.scores(policy.params, jax.random.key(0), belief.astype(jnp.float32))
    best = is_best(scores).astype(belief.dtype)
    return best / best.sum()


def _averaged_chances(policy: Any, belief: Array, width: Array) -> Array:
    # Sharing the grid cell in which the choice flips keeps the error of second order.
    scores = policy.agent.scores(policy.params, jax.random.key(0), belief)
    return jnp.clip(0.5 + (scores - scores[::-1]) / width, 0, 1)


def _normal_thompson(arms: GaussianArms, belief: Any, width: Any = None) -> Array:
    if len(belief) > 2:
        return _best_of_normals(belief[:, 0], jnp.sqrt(arms.variance_of_mean(belief)))
    leads = belief[:, 0] - belief[::-1, 0]
    deviation = jnp.sqrt(arms.variance_of_mean(belief).sum())
    return jax.scipy.special.ndtr(jnp.where(leads == 0, 0, leads / deviation))


def _best_of_normals(means: Array, deviations: Array) -> Array:
    """P(arm is best), over cells that cut each arm's distribution into equal shares."""
    quantiles = jax.scipy.special.ndtri(jnp.linspace(1e-6, 1 - 1e-6, 33, dtype=means.dtype))
    deviations = jnp.maximum(deviations, 1e-9 * (deviations.max() + jnp.abs(means).max()) + 1e-30)
    cuts = jnp.sort((means[:, None] + deviations[:, None] * quantiles[None]).ravel())
    log_cdf = jax.scipy.special.log_ndtr((cuts[None] - means[:, None]) / deviations[:, None])
    # The best draw's chance of lying in a cell is shared out by each arm's growth in log cdf.
    growth, chance = jnp.diff(log_cdf), jnp.diff(jnp.exp(log_cdf.sum(0)))
    chances = growth @ (chance / jnp.maximum(growth.sum(0), 1e-30))
    return chances / chances.sum()


def _beta_thompson(prior: np.ndarray, horizon: int) -> Partial:
    """P(arm is best) = ∫ (pdf / cdf) Π cdf, by a trapezoid rule in asinh of the log odds."""
    from scipy import special

    spacing = min(0.1, (prior.sum(-1).max() + horizon) ** -0.5) * (2 / len(prior)) ** 0.25
    reach = np.arcsinh(25 / min(prior.min(), 1) + np.log1p(prior.max() + horizon))
    size = len(prior) * horizon**2 * int(2 * reach / spacing)
    check_table_size(f"Thompson sampling's table for horizon={horizon}", 64 * size)
    grid = np.arange(-reach, reach, spacing)
    odds, counts = np.sinh(grid), np.arange(horizon)
    alpha = prior[:, 0, None, None, None] + counts[:, None, None]
    beta = prior[:, 1, None, None, None] + counts[:, None]
    log_pdf = alpha * special.log_expit(odds) + beta * special.log_expit(-odds)
    pdf = np.exp(log_pdf - special.betaln(alpha, beta))
    near, far = np.where(odds < 0, alpha, beta), np.where(odds < 0, beta, alpha)
    tail = special.betainc(near, far, special.expit(-np.abs(odds)))
    tail = np.where(np.abs(odds) > 600, pdf / near, tail)  # There expit underflows.
    cdf = np.maximum(np.where(odds < 0, tail, 1 - tail), 1e-300)
    return Partial(_best_arm_chances, prior, pdf * np.cosh(grid) / cdf, cdf)


def _best_arm_chances(prior: Any, ratios: Any, cdf: Any, belief: Any) -> Any:
    counts = (belief - prior).round().astype(np.int32)
    entry = np.arange(len(prior)), counts[:, 0], counts[:, 1]
    chances = (ratios[entry] * cdf[entry].prod(0)[None]).sum(-1)
    return chances / chances.sum()
