"""Score recorded bandit choices against the Bayes-optimal player."""

import dataclasses
import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from metaopt._utils import checks
from metaopt._utils.checks import UsageError
from metaopt._utils.subclasses import overridden
from metaopt.bayes.policies import conjugate_arms
from metaopt.envs import priors
from metaopt.envs.bandits import BanditTask, UsualDiscount
from metaopt.envs.registry import make_env
from metaopt.trials import gaps, prior_checks, scores
from metaopt.trials.reader import read_trials
from metaopt.trials.reader.columns import Given
from metaopt.trials.reader.remarks import Remarks, abridged, counted
from metaopt.trials.reader.table import Layout
from metaopt.trials.scores import TrialScores
from metaopt.types import Environment

_LOG = logging.getLogger(__name__)
_COLUMNS = ["subject", "episode", "trial", "row", "step", "horizon", "status", "choice", "arm"]


def score_trials(
    trials: str | os.PathLike[str] | pd.DataFrame,
    task: str | os.PathLike[str] | Environment,
    options: Mapping[str, Any] | None = None,
    *,
    columns: Given | None = None,
    arms: Sequence[Any] | None = None,
    missed: Sequence[Any] = (),
    forced: int = 0,
    fixed_horizon: bool = False,
    encoding: str | None = None,
    decimal: str | None = None,
    win: float | None = None,
    empty_reward: float | None = None,
    accept: Sequence[str] = (),
) -> TrialScores:
    """Find what each recorded choice loses to the Bayes-optimal one, after the same history.

    Columns are known by their usual names, whatever their case and endings such as `ID`:

    - `subject`: subject, subj, participant, animal, mouse, rat, id or model.
    - `episode`: episode, block, game, run or session. Without one, an episode starts wherever the
      trial numbers restart.
    - `trial`: trial, t, step or round. With one, rows may come in any order.
    - `choice`: choice, action, arm or response. Empty, `NA`, `none` or `timeout` is a missed trial.
    - `reward`: reward, outcome, payoff, points or feedback. On a Bernoulli task, any two numbers or
      words such as `win` and `loss` will do, and gaps count a win as 1.
    - `forced`: forced, is_forced or instructed. `free` marks the opposite, and `forced_arm` holds
      the forced arm and is otherwise empty.

    A file may have 20 million rows, separated by commas, semicolons, tabs, bars or spaces, with
    decimal commas, titles, comments, totals and repeated headers. The optimal player does not
    foresee forced or missed trials. Without a discount, `gittins` takes its indices at 1 −
    1/horizon. A warning says if the rewards contradict the prior, at p < 0.001 and by a factor of
    1.25 in a variance or 0.2 standard deviations in a mean.

    Args:
        trials: A delimited text file or a DataFrame, with one row for each trial.
        task: The bandit that the players faced, by name or as an object.
        options: The named task's settings, such as `variance`. All trials count equally, unless
            the task is given a `discount`.
        columns: The column for any of the roles `subject`, `episode`, `trial`, `choice`, `reward`,
            `forced`, `free` and `forced_arm`. None rules a role out. The first two may take a list.
        arms: The labels of the arms, in the task's order.
        missed: Choices that stand for a missed trial, beside empty cells, NA and the like.
        forced: How many trials at the start of every episode were forced.
        fixed_horizon: The players expected the task's horizon in every episode, so shorter ones
            were cut short. By default each episode's horizon is its own length.
        encoding: That of the file, if it is not UTF-8 or UTF-16.
        decimal: The decimal mark, "." or ",". The other one then separates thousands.
        win: On a Bernoulli task, the reward that stands for a win.
        empty_reward: What an empty reward after a choice stands for, such as 0.
        accept: Doubtful readings that are right for this table. A refusal names and explains each:
            `unseen_rewards`, `empty_is_free`, `own_labels`, `names`, `skips`, `single_trials`,
            `line_breaks`, `padding`, `two_rewards` or `outliers`.

    Returns:
        The gaps by trial, episode and subject, with how the data were read.

    Example:
        >>> trials = pandas.DataFrame({"choice": ["left", "right"], "reward": [1, 0]})
        >>> round(score_trials(trials, "bandit_bernoulli_uniform").gap, 4)
        0.1667
    """
    layout = Layout(
        columns=columns,
        arms=arms,
        missed=missed,
        forced=forced,
        encoding=encoding,
        decimal=decimal,
        win=win,
        empty_reward=empty_reward,
        accept=accept,
    )
    name, env, table, remarks = read_for_task(trials, task, options or {}, layout, fixed_horizon)
    for warning in remarks.warnings:
        _LOG.warning("Warning: %s", warning)

    found, margins = gaps.trial_gaps(env, table)
    if margins:
        remarks.reading["optimum"] = "beyond the exact table, so only bounded"
    table["arm"] = table["arm"].astype("Int64").mask(table["status"] == "missed")
    by_trial = table[[*_COLUMNS, "reward"]].join(found.astype(float))
    by_episode, by_subject = scores.summaries(by_trial, table["key"])
    return TrialScores(
        task=name,
        source=None if isinstance(trials, pd.DataFrame) else os.fspath(trials),
        trials=by_trial,
        episodes=by_episode,
        subjects=by_subject,
        reading=remarks.reading,
        warnings=remarks.warnings,
        bounds=scores.gap_bounds(by_trial, table["key"], by_episode, margins) if margins else None,
    )


def read_for_task(
    trials: Any, task: Any, options: Mapping[str, Any], layout: Layout, fixed_horizon: bool
) -> tuple[str, BanditTask, pd.DataFrame, Remarks]:
    """The task's name, the task, the checked trials with their horizons, and how they were read."""
    checks.flag(fixed_horizon=fixed_horizon)
    name, env = bandit_for_trials(task, options)
    remarks = Remarks(layout.accept)
    table = read_trials(trials, layout, env.arms, isinstance(env.arms[0], priors.Beta), remarks)
    lengths = table.groupby("key")["step"].transform("size")
    table["horizon"] = _horizons(lengths, table, env, "horizon" in options, fixed_horizon, remarks)
    remarks.reading["task"] = _describe(env, int(table["horizon"].max()))
    if isinstance(env.arms[0], priors.Normal):
        prior_checks.refuse_misfits(env.arms, table, remarks)  # type: ignore[arg-type]
    remarks.warnings += prior_checks.contradictions(env.arms, table)
    return name, env, table, remarks


def bandit_for_trials(task: Any, options: Mapping[str, Any]) -> tuple[str, BanditTask]:
    if isinstance(task, str | os.PathLike):
        name, env = os.fspath(task), make_env(os.fspath(task), **options)
    elif options:
        raise UsageError("options need a task's name. Build a task object with its own settings.")
    else:
        name, env = type(task).__name__, task
    if not isinstance(env, BanditTask) or overridden(env, BanditTask) or not conjugate_arms(env):
        raise UsageError(
            f"Trials are scored on a bandit with Beta or Normal priors, which {name} is not. "
            "Use bandit_bernoulli_uniform or bandit_gaussian_wide, and set its options."
        )
    if isinstance(env.discount, UsualDiscount):
        env = dataclasses.replace(env, discount=1.0)
    return name, env


def _horizons(
    lengths: pd.Series,
    table: pd.DataFrame,
    env: BanditTask,
    stated: bool,
    fixed: bool,
    remarks: Remarks,
) -> pd.Series | int:
    """The number of trials that the player expected in each trial's episode."""
    tally = lengths[table["step"] == 0].value_counts().sort_index()
    each = [f"{length:,} ({counted(count, 'episode')})" for length, count in tally.items()]
    if (stated or fixed) and lengths.max() > env.horizon:
        longest = table.loc[lengths.idxmax()]
        raise UsageError(
            f"Episode {longest['episode']!r} of subject {longest['subject']!r} has "
            f"{lengths.max():,} trials, but the task's horizon is {env.horizon}. Leave horizon "
            "unset, or name the column that marks episodes with --column=episode=NAME."
        )
    # A stated horizon that no episode reaches can only mean that all were cut short.
    if fixed or (stated and lengths.max() < env.horizon):
        cut = ", as all were cut short" if lengths.max() < env.horizon else ""
        remarks.reading["horizon"] = (
            f"{env.horizon} in every episode{cut}; lengths {abridged(each)}"
        )
        return env.horizon
    if stated and len(tally) > 1:
        raise UsageError(
            f"The horizon is {env.horizon}, but the episodes' lengths are {abridged(each)}. Give "
            f"--fixed_horizon if the players expected {env.horizon} trials in all of them, or "
            "leave horizon unset if they knew each episode's length."
        )
    remarks.reading["horizon"] = f"each episode's own length: {abridged(each)}"
    return lengths


def _describe(env: Any, horizon: int) -> str:
    def settings(arm: Any) -> str:
        return ", ".join(f"{name} {value:g}" for name, value in dataclasses.asdict(arm).items())

    alike = len(set(env.arms)) == 1
    arms = " and ".join(f"({settings(arm)})" for arm in env.arms[: 1 if alike else None])
    text = f"{len(env.arms)} arms {arms}, discount {env.discount:g}"
    if env.discount < 1:
        return text
    planned = gaps.gittins_discount(horizon)
    return f"{text}, so all trials count equally; gittins has the indices of {planned:.4g}"
