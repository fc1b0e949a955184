"""What each recorded choice loses to the optimal one, and what the reference players would."""

import dataclasses
import functools
import logging
from collections.abc import Callable

import jax
import numpy as np
import pandas as pd

from metaopt.bayes.agent import regrets
from metaopt.bayes.expected import choice_chances
from metaopt.bayes.optimum import optimum_of
from metaopt.bayes.policies import gittins_player
from metaopt.bayes.solving import TooLargeError, in_float64
from metaopt.bayes.stationary.bandit_players import Player
from metaopt.bayes.stationary.gaussian_arms import GaussianArms
from metaopt.envs.bandits import BanditTask
from metaopt.types import Array, Policy

_BATCH = 8192
_LOG = logging.getLogger(__name__)


def seen_before(trials: pd.DataFrame, arms: int) -> tuple[np.ndarray, np.ndarray]:
    """The number and the sum of the rewards [trial, arm] shown earlier in each trial's episode."""
    rewards = trials["reward"].to_numpy()[:, None]
    shown = (trials["arm"].to_numpy()[:, None] == np.arange(arms)) & ~np.isnan(rewards)

    def before(values: np.ndarray) -> np.ndarray:
        earlier = pd.DataFrame(values).groupby(trials["key"]).shift(fill_value=0)
        return earlier.groupby(trials["key"]).cumsum().to_numpy()

    return before(shown.astype(float)), before(np.where(shown, rewards, 0.0))


def trial_gaps(env: BanditTask, trials: pd.DataFrame) -> pd.DataFrame:
    """For the scored trials: the `gap`, whether the choice was `optimal`, and each player's gap.

    Each trial has its own `horizon`, and that of `env` is not used.
    """
    counts, sums = seen_before(trials, len(env.arms))
    scored = (trials["status"] == "scored").to_numpy()
    trials, counts, sums = trials[scored], counts[scored], sums[scored]
    # The tables tell the time by the rewards seen, so a turn that showed none shortens the game.
    horizons = (trials["horizon"] - trials["step"]).to_numpy() + counts.sum(-1).astype(int)
    player = Player(env.arms)  # type: ignore[arg-type]
    beliefs = _beliefs(player, counts, sums)
    losses = np.empty_like(counts)
    distinct = np.unique(horizons)[::-1].tolist()  # One that is too long then fails at once.
    for done, horizon in enumerate(distinct):
        if done and done % 10 == 0:
            _LOG.info("Solved %d of %d horizons.", done, len(distinct))
        optimal, here = _optimal_policy(env, horizon), horizons == horizon
        losses[here] = _in_batches(jax.tree_util.Partial(regrets, optimal), beliefs[here])
        del optimal  # A table can take 1 GiB.

    weights = float(env.discount) ** trials["step"].to_numpy()
    own = np.take_along_axis(losses, trials["arm"].to_numpy()[:, None], 1)[:, 0]
    # Under the table's precision, a choice counts as tied with the best.
    found = {"gap": weights * own, "optimal": own <= 1e-7 * player.scale}
    most_pulls = int(counts.max()) + 1
    players = optimum_of(dataclasses.replace(env, horizon=most_pulls)).baselines()
    if env.discount == 1:
        discount = gittins_discount(int(trials["horizon"].max()))
        players = {"gittins": gittins_player(player.arms, discount, most_pulls)} | players
    for name, reference in players.items():
        chances = _in_batches(choice_chances(reference, most_pulls), beliefs)
        found[f"gap_{name}"] = weights * (chances * losses).sum(-1)
    return pd.DataFrame(found, trials.index)


def gittins_discount(horizon: int) -> float:
    """An index needs a discount. Under this one, a game lasts `horizon` trials on average."""
    return 1 - 1 / horizon


def _optimal_policy(env: BanditTask, horizon: int) -> Policy:
    try:  # Not `policy`, which would keep each horizon's table.
        policy = optimum_of(dataclasses.replace(env, horizon=int(horizon))).optimal_policy()
    except TooLargeError as error:
        raise TooLargeError(
            f"Episodes of {horizon:,} trials are too long to solve. {error} If they are not that "
            "long, name their column with --column=episode=NAME."
        ) from error
    assert policy is not None
    return policy


def _beliefs(player: Player, counts: np.ndarray, sums: np.ndarray) -> np.ndarray:
    """The posteriors [trial, arm, 2], as the players hold them."""
    gaussian = isinstance(player.family, GaussianArms)
    data = np.stack([sums, counts if gaussian else counts - sums], -1)
    return _in_batches(jax.tree_util.Partial(player.family.posterior, player.prior), data)


def _in_batches(function: Callable[[Array], Array], inputs: np.ndarray) -> np.ndarray:
    """In float64, and in batches of one shape, so that memory and compilation stay small."""
    batches = (inputs[start : start + _BATCH] for start in range(0, len(inputs), _BATCH))
    apply = functools.partial(in_float64, _mapped, function)
    outputs = [apply(np.resize(batch, (_BATCH, *batch.shape[1:]))) for batch in batches]
    return np.concatenate(outputs)[: len(inputs)]


@jax.jit
def _mapped(function: Callable[[Array], Array], inputs: Array) -> Array:
    return jax.vmap(function)(inputs)
