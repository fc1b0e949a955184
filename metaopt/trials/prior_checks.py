"""Refuse rewards that the task cannot have paid, and warn of those that contradict its priors.

A warning needs a difference that is both beyond chance and large enough to matter. The tests use
what no strategy can bias much: an arm's first rewards in an episode, and their spread around its
own mean.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from metaopt._utils.checks import UsageError
from metaopt.envs import priors
from metaopt.trials.reader.episodes import describe_trial
from metaopt.trials.reader.remarks import Remarks

_CHANCE = 1e-3
_VARIANCE_RATIO = 1.25
_SHIFT_IN_DEVIATIONS = 0.2
_EARLY_PULLS = 5
_OUTLIER_IN_DEVIATIONS = 10


def refuse_misfits(arms: Sequence[priors.Normal], trials: pd.DataFrame, remarks: Remarks) -> None:
    shown = trials[trials["reward"].notna()]
    settings = np.array([(arm.mean, arm.variance, arm.noise_variance) for arm in arms], float)
    (mean, variance, noise), rewards = settings[shown["arm"]].T, shown["reward"]

    def reward_at(wrong: pd.Series) -> str:
        trial = shown.loc[wrong.idxmax()]
        return f"The reward {trial['reward']:g} of {describe_trial(trial)} (row {trial['row']})"

    sure = np.where(variance > 0, shown.groupby(["key", "arm"])["reward"].transform("first"), mean)
    if (wrong := (noise == 0) & ~((rewards - sure).abs() <= 1e-6 * np.abs(sure))).any():
        raise UsageError(
            f"{reward_at(wrong)} is from an arm with no noise, which pays "
            f"{sure[wrong.argmax()]:g}. Give the labels in the task's order with --arms=A,B, or "
            "set noise_variance."
        )
    noisy = rewards[noise > 0]
    if len(noisy) > 10 and noisy.nunique() <= 2:
        remarks.refuse_unless_accepted(
            "two_rewards",
            "The rewards take at most two values, but the task's are Gaussian. Give a task such "
            "as --task=bandit_bernoulli_uniform, or a noise_variance of 0.",
        )
    distances = (rewards - noisy.median()).abs()
    is_far = distances > _OUTLIER_IN_DEVIATIONS * distances[noise > 0].quantile(0.75)
    is_far &= (rewards - mean).abs() > _OUTLIER_IN_DEVIATIONS * np.sqrt(variance + noise)
    if len(noisy) >= 8 and (is_far := is_far & (noise > 0)).any():
        cause = "is far from the others. If it stands for a missing value, empty its cell."
        remarks.refuse_unless_accepted("outliers", f"{reward_at(is_far)} {cause}")


def contradictions(arms: Sequence[Any], trials: pd.DataFrame) -> list[str]:
    shown = trials.loc[trials["reward"].notna(), ["key", "arm", "reward"]]
    by_arm = shown.groupby(["key", "arm"])["reward"]
    shown = shown.assign(pulls=by_arm.cumcount(), earlier=by_arm.cumsum() - shown["reward"])
    shown["squares"], found = (shown["reward"] - by_arm.transform("mean")) ** 2, []
    for prior in dict.fromkeys(arms):
        numbers = [arm for arm, other in enumerate(arms) if other == prior]
        own = shown[shown["arm"].isin(numbers)]
        which = "" if len(numbers) == len(arms) else f"Arm {', '.join(map(str, numbers))}: "
        if len(own):
            test: Any = _normal_warnings if isinstance(prior, priors.Normal) else _beta_warnings
            found += [which + warning for warning in test(prior, own)]
    return found


def _mismatch(what: str, seen: float, stated: float, setting: str) -> str:
    return (
        f"The rewards suggest {what} of {seen:.3g}, but the task states {stated:.3g}. The gaps are "
        f"those to a player who believes the task; set {setting} to change that."
    )


def _is_beyond_chance(z: float) -> bool:
    return 2 * special.ndtr(-abs(z)) < _CHANCE


def _variance_differs(squares: float, freedom: int, stated: float, ratio: float) -> bool:
    if freedom < 1 or 1 / ratio < squares / freedom / stated < ratio:
        return False
    above = special.chdtrc(freedom, squares / stated)
    return 2 * min(above, 1 - above) < _CHANCE


def _normal_warnings(prior: priors.Normal, shown: pd.DataFrame) -> Iterator[str]:
    noise = prior.noise_variance
    squares, freedom = shown["squares"].sum(), (shown["pulls"] > 0).sum()
    if noise and _variance_differs(squares, freedom, noise, _VARIANCE_RATIO):
        yield _mismatch("a noise variance", squares / freedom, noise, "noise_variance")
        noise = squares / freedom
    if not prior.variance + noise:
        return
    first, variance = shown["reward"][shown["pulls"] == 0], prior.variance + noise
    shift = (first.mean() - prior.mean) / max(variance, first.var(ddof=0)) ** 0.5
    if abs(shift) > _SHIFT_IN_DEVIATIONS and _is_beyond_chance(shift * len(first) ** 0.5):
        yield _mismatch("a prior mean", first.mean(), prior.mean, "mean")
    squares, freedom = first.var(ddof=0) * len(first), len(first) - 1
    ratio = (_VARIANCE_RATIO * prior.variance + noise) / variance
    if prior.variance and _variance_differs(squares, freedom, variance, ratio):
        seen = max(squares / freedom - noise, 0)
        yield _mismatch("a prior variance", seen, prior.variance, "variance")


def _beta_warnings(prior: priors.Beta, shown: pd.DataFrame) -> Iterator[str]:
    weight = prior.alpha + prior.beta
    mean, first = prior.alpha / weight, shown["reward"][shown["pulls"] == 0]
    wins, count = int(first.sum()), len(first)
    tail = min(special.bdtr(wins, count, mean), special.bdtrc(wins - 1, count, mean))
    shift = abs(first.mean() - mean) / (mean * (1 - mean)) ** 0.5
    if 2 * tail < _CHANCE and shift > _SHIFT_IN_DEVIATIONS:
        yield _mismatch("a mean chance of winning", first.mean(), mean, "alpha and beta")
        return
    # If the prior's spread is right, a forecast errs no more in the way it has moved than against.
    early = shown[shown["pulls"] < _EARLY_PULLS]
    forecast = (prior.alpha + early["earlier"]) / (weight + early["pulls"])
    moved = forecast - mean
    excess = (moved * (early["reward"] - forecast)).sum()
    deviation = np.sqrt((moved**2 * forecast * (1 - forecast)).sum())
    if abs(excess) > 0.25 * (moved**2).sum() > 0 and _is_beyond_chance(excess / deviation):
        more, change = ("more", "Lower") if excess > 0 else ("less", "Raise")
        yield (
            f"The arms' chances of winning differ {more} than the prior Beta({prior.alpha:g}, "
            f"{prior.beta:g}) states. {change} alpha and beta together to fit them."
        )
