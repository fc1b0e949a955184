"""Find the options of a task under which an agent, or a record of choices, is nearest optimal."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from metaopt._utils import checks
from metaopt._utils.checks import UsageError
from metaopt.analysis.scoring import Scorable, as_player
from metaopt.bayes.optimum import optimum_of
from metaopt.envs.registry import make_env
from metaopt.fitting.choices import optimal_table
from metaopt.fitting.coordinates import FreeOptions, Options
from metaopt.fitting.played import Play, fit_played
from metaopt.fitting.recorded import fit_recorded, near_rewards
from metaopt.fitting.results import PriorFit
from metaopt.fitting.tasks import describe
from metaopt.trials.reader.table import Layout
from metaopt.trials.scores import TrialScores
from metaopt.trials.scoring import bandit_for_trials, read_for_task
from metaopt.types import Environment, Params

Recorded: TypeAlias = str | os.PathLike | pd.DataFrame | TrialScores
MAX_EPISODES = 100_000  # All of them stay in memory.
_STEPS, _FEWEST_EPISODES, _MOST_EPISODES = 32_000, 32, 1000


def fit_prior(
    agent: Scorable | Recorded,
    env: Environment | str,
    options: Mapping[str, Any] | None = None,
    *,
    free: Sequence[str] | str | None = None,
    per_arm: bool | None = None,
    params: Params = None,
    episodes: int | None = None,
    seed: int = 0,
    batched: bool = False,
    **reading: Any,
) -> PriorFit:
    """Find what an agent assumes: the prior, the noise or the hazard rate that suits it best.

    A predictor's options minimise its gap. A bandit player's maximise the likelihood of its
    choices, with a temperature and a lapse rate.

    A predictor's fit is repeated on episodes from the fitted prior, since a network is unreliable
    far from its training data, and that result is kept if it halves the misfit. A player pulls a
    random arm with probability `lapse`, and otherwise draws from the softmax of Q* over
    `temperature`. An agent with `q_values` of its own is fitted to those.

    The intervals cover the sampling of episodes or subjects, and not a network's seed. Narrow ones
    come from the sandwich estimator, and the others follow the profile of the loss. Recorded
    choices are held out in 5 folds of subjects, or of one subject's episodes.

    Args:
        agent: Anything that `score` takes. Or recorded bandit choices: a file, a DataFrame, or
            what `score_trials` returned.
        env: A task, or its name. The search starts from its options.
        options: The named task's settings.
        free: The options to fit. The others keep the task's values. By default, all that describe
            the prior and the noise. On a bandit, `discount` may be among them.
        per_arm: Whether each arm has values of its own. By default it has if the task's arms
            differ, or if that explains an agent twice as well.
        params, seed, batched: As for `score`.
        episodes: How many an agent plays. By default 1,000, or fewer if they are long.
        **reading: How to read a table: the keywords of `score_trials`, such as `forced`.

    Returns:
        The `options`, which `make_env` takes, their `intervals`, and the `gap` that is left under
        them. Recorded choices also get held-out log losses. It prints as a table.

    Raises:
        UsageError: If the task has no such options, or no exact optimum to compare with.

    Example:
        >>> def sceptic(history):
        ...     return (sum(history) + 2) / (len(history) + 7)
        >>> round(metaopt.fit_prior(sceptic, "bernoulli_uniform").options["beta"], 2)
        5.0
    """
    options = dict(options or {})
    checks.flag(batched=batched, per_arm=False if per_arm is None else per_arm)
    settings = ["fixed_horizon", *(field.name for field in dataclasses.fields(Layout))]
    for name in reading:
        checks.choice("argument of fit_prior", name, settings)
    if isinstance(agent, Recorded):
        if params is not None or episodes is not None or batched:
            raise UsageError("params, episodes and batched go with an agent, not with trials.")
        return _fit_trials(agent, env, options, free, per_arm, reading)
    if reading:
        raise UsageError(f"{' and '.join(reading)} goes with recorded trials, not with an agent.")

    task = make_env(env, **options)
    names = free_names(task, free)
    episodes = checks.whole("episodes", _default_episodes(task) if episodes is None else episodes)
    checks.count(2, MAX_EPISODES, episodes=episodes)
    checks.count(0, 2**32 - 1, seed=seed)
    play = Play(as_player(agent, params, task, batched), episodes, seed, batched)
    starts = [_start(task, names, per_arm)]
    if not task.spec.forecast:
        optimal_table(task, task.spec.horizon)  # Any refusal then comes before the agent has run.
        starts += [_start(task, names, True)] if per_arm is None else []
    forms = (FreeOptions.of(describe(task).build, start, names) for start in starts)
    return fit_played(play, task, list(dict.fromkeys(forms)))


def _default_episodes(env: Environment) -> int:
    """A search goes over them about a hundred times, and a quadrature in each step is costly."""
    episodes = _STEPS // env.spec.horizon
    if env.spec.forecast:
        optimum = optimum_of(env)
        episodes = min(episodes, optimum.episodes // (200 if optimum.trust == "numerical" else 20))
    return int(np.clip(episodes, _FEWEST_EPISODES, _MOST_EPISODES))


def free_names(env: Environment, free: Sequence[str] | str | None) -> list[str]:
    """The options to fit, if this task can be fitted at all."""
    assumed = list(describe(env).assumed)
    if free is None:
        return assumed
    names = free.split(",") if isinstance(free, str) else free
    if not isinstance(names, list | tuple | set) or not names:
        raise UsageError(f"free must name options, such as {assumed}, got {free!r}.")
    known = assumed if env.spec.forecast else [*assumed, "discount"]
    for name in names:
        checks.choice("free option", name, known)
    return [name for name in known if name in names]


def _start(env: Any, names: Sequence[str], per_arm: bool | None) -> Options:
    """The task's options, with a tuple for each free one that a bandit's arms are not to share."""
    _, options, assumed = describe(env)
    if env.spec.forecast:
        if per_arm is not None:
            raise UsageError("per_arm goes with a bandit.")
        return options
    if per_arm is None:
        per_arm = len(set(env.arms)) > 1
    for name in set(names) & set(assumed):
        each = np.broadcast_to(options[name], len(env.arms)).astype(float)
        options[name] = tuple(each.tolist()) if per_arm else float(each.mean())
    return options | ({"discount": float(env.discount)} if "discount" in names else {})


def _fit_trials(
    source: Recorded,
    task: Environment | str,
    options: Options,
    free: Sequence[str] | str | None,
    per_arm: bool | None,
    reading: dict[str, Any],
) -> PriorFit:
    warnings: Sequence[str] = ()
    if isinstance(source, TrialScores):
        env = bandit_for_trials(task, options)[1]
        trials, read = _as_read(source, env, reading), source.reading
    else:
        fixed = reading.pop("fixed_horizon", False)
        _, env, trials, remarks = read_for_task(source, task, options, Layout(**reading), fixed)
        warnings, read = remarks.warnings, remarks.reading
    names = free_names(env, free)
    start = near_rewards(_start(env, names, per_arm), names, trials["reward"])
    fit = fit_recorded(trials, env, FreeOptions.of(describe(env).build, start, names))
    return dataclasses.replace(fit, reading=read, notes=[*fit.notes, *warnings])


def _as_read(scores: TrialScores, env: Any, reading: dict[str, Any]) -> pd.DataFrame:
    if reading:
        raise UsageError(f"These trials have been read. Give {', '.join(reading)} to score_trials.")
    trials, arms = scores.trials, len(scores.trials.filter(regex=r"^p_random_").columns)
    are_wins = trials["reward"].dropna().isin([0, 1]).all()
    if arms != len(env.arms) or not (are_wins or env.arms[0].likelihood.forecast != "bernoulli"):
        raise UsageError(f"These trials were scored on another kind of bandit: {scores.task}.")
    return trials.assign(
        key=(trials["step"] == 0).cumsum(), arm=trials["arm"].fillna(-1).astype(int)
    )
