"""Score every seed of a run, on episodes that neither training nor its monitor has seen."""

import contextlib
import dataclasses
import functools
import json
import logging
import math
import os
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from metaopt import rollout
from metaopt._utils import checks, programs
from metaopt._utils.checks import UsageError
from metaopt._utils.keys import Purpose, key_for
from metaopt.analysis import divergence
from metaopt.analysis.contradictions import ContradictionError
from metaopt.analysis.episodes import MAX_EPISODES, each_episode, lost_steps
from metaopt.analysis.measures import GREEDY_RETURN, Measure
from metaopt.analysis.results import Result
from metaopt.analysis.scoring import InvalidDecisionError, Scorer
from metaopt.analysis.statistics import mean_of
from metaopt.bayes.base import Optimum, Trust
from metaopt.bayes.optimum import optimum_of
from metaopt.bayes.policies import require_same_spaces
from metaopt.bayes.simple_agents import RandomActions
from metaopt.bayes.solutions import stored_optimum
from metaopt.capabilities import Capabilities
from metaopt.envs.control.physics.backends import auto_means
from metaopt.envs.host_calls import original_errors
from metaopt.envs.registry import make_env
from metaopt.envs.tasks import task_names
from metaopt.evaluation.results import PER_STEP, Entry, Evaluation, SeedEntry, task_title
from metaopt.runs.migrations import FORMAT_VERSION
from metaopt.runs.run import Run
from metaopt.types import Array, Environment, Key, Policy

_GREEDY_EPISODES = 20  # Where the greedy return only accompanies a gap.
_LOG = logging.getLogger(__name__)

Numbers = dict[str, Any]


@original_errors()
def evaluate(
    run: Run | str | os.PathLike[str],
    *,
    episodes: int | None = None,
    step: int | None = None,
    task: Environment | str | None = None,
    overrides: Mapping[str, Any] | None = None,
    references: bool = True,
    per_step: bool = False,
    gymnasium: bool = False,
    env: Any = None,
    files: str | os.PathLike[str] | None = None,
) -> Evaluation:
    """Score every seed of a run on fresh episodes, as `metaopt evaluate` does.

    The measure is the gap where the task has an optimal agent, and else the log loss or return.

    Args:
        run: A run, or its folder.
        episodes: For each seed. By default up to 20,000, and 20 on a control task.
        step: Of a snapshot; by default the latest.
        task: Another task with the same observations and actions, or its name.
        overrides: Changes to the task's options, as in `{"horizon": 40}`.
        references: Whether to play the reference agents too.
        per_step: Keep each agent's `gap_per_step`, with its standard errors.
        gymnasium: Play a control task in Gymnasium's own environment.
        env: For a folder whose run was trained on an environment object: that object.
        files: For a folder whose own Python or data files have moved: where they are now.

    Returns:
        Each seed's and each reference agent's mean and standard error, on the same episodes.
        `to_frame()` gives them as a DataFrame, and `to_json()` as the command prints them.

    Example:
        >>> result = metaopt.evaluate("runs/coin", overrides={"horizon": 40})
        >>> [seed.value for seed in result.seeds]
    """
    if not isinstance(run, Run):
        run = Run(run, env=env, files=files)
    elif env is not None or files is not None:
        raise UsageError("env and files go with a folder. To play another task, pass `task`.")
    checks.flag(references=references, per_step=per_step, gymnasium=gymnasium)
    if episodes is not None:
        episodes = checks.whole("episodes", episodes)
        checks.count(1, MAX_EPISODES, episodes=episodes)
    if gymnasium and (task or overrides):
        raise UsageError("--gymnasium plays the run's own task, so it takes no --task or --set.")
    env = task_to_play(run, task, overrides)
    step = run.steps if step is None else checks.whole("step", step)
    policies = {s: p for s, p in policies_at(run, step).items() if is_finite(p)}
    own = stored_optimum(run.env, run.path)
    optimum = own if env is run.env else stored_optimum(env, run.path)
    played = task_title(run.experiment.task if task is None else _name_of(task))
    changes = [f"{option}={value}" for option, value in (overrides or {}).items()]
    blank = Evaluation(
        experiment=run.experiment.name,
        task=played,
        changed_task=None if env is run.env else ", ".join([played, *changes]),
        steps=step,
        total_steps=run.total_steps,
        size=run.size,
    )
    trained_on = None if env is run.env else run.env
    if gymnasium and not Capabilities(env).on_host:
        method: _Greedy = _InGymnasium(run, optimum, episodes)
    elif env.spec.forecast or optimum.policy or Capabilities(env).arm_means:
        method = _Sampled(run, optimum, episodes, trained_on, per_step)
    else:
        method = _Greedy(run, optimum, episodes)
    try:
        return _with_scores(blank, run, method, policies, references)
    except ContradictionError as error:  # The run is still worth its log loss or return.
        _LOG.warning("There is no gap. %s", error)
        method = _Sampled(run, Optimum(env), method.episodes, None)
        found = _with_scores(blank, run, method, policies, references=False)
        return dataclasses.replace(found, notes=[str(error), *found.notes])


def _with_scores(
    blank: Evaluation, run: Run, method: "_Greedy", policies: dict[int, Policy], references: bool
) -> Evaluation:
    name, seeds = method.measure.name, []
    for seed in run.seeds:
        fields: Numbers = {"seed": seed, "swept": run.experiment.swept(seed)}
        if seed in policies and (numbers := method.play(policies[seed])):
            diverged = numbers.pop("diverged", None)
            seeds.append(SeedEntry.from_numbers(numbers, name, diverged=diverged, **fields))
        else:
            seeds.append(SeedEntry(value=math.nan, stderr=math.nan, nan=True, **fields))
    players = {}
    if references and policies:
        stored = {} if blank.changed_task or method.per_step else _stored_references(run, method)
        players = stored or method.play_references()
    return dataclasses.replace(
        blank,
        episodes=method.episodes,
        measure=method.measure,
        optimum=method.trust,
        seeds=seeds,
        references=players,
        notes=method.notes,
    )


def _stored_references(run: Run, method: "_Greedy") -> dict[str, Entry]:
    """Those that `metaopt train` stored, if they played the same episodes of a built-in task."""
    if run.experiment.task not in task_names() or "path" in run.experiment.env:
        return {}
    if run.manifest["format"] < FORMAT_VERSION:  # Its intervals may leave something out.
        return {}
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        data = json.loads((run.path / "evaluation.json").read_text(encoding="utf-8"))
        stored = Evaluation.from_json(data)
        same = (stored.episodes, stored.measure) == (method.episodes, method.measure)
        if same and stored.seeds[0].seed == run.experiment.seed:
            return dict(stored.references)
    return {}


def task_to_play(
    run: Run, task: Environment | str | None, overrides: Mapping[str, Any] | None
) -> Environment:
    options = {path.removeprefix("env."): value for path, value in (overrides or {}).items()}
    if task is None:
        env = run.make_env(**options) if options else run.env
    else:
        with auto_means(run.manifest["backend"]):
            env = make_env(task, **options)
    require_same_spaces(run.env, env)
    return env


def _name_of(task: Any) -> str:
    if isinstance(task, str | os.PathLike):
        return os.fspath(task)
    return getattr(task, "__name__", type(task).__name__)


def policies_at(run: Run, step: int) -> dict[int, Policy]:
    """By seed. They leave their task behind, which jit would otherwise hash at every call."""
    trained = zip(run.seeds, run.policies(step), strict=True)
    return {seed: Policy(policy.agent, policy.params) for seed, policy in trained}


def is_finite(policy: Policy) -> bool:
    return all(np.isfinite(np.asarray(x)).all() for x in jax.tree.leaves(policy.params))


def random_baseline(run: Run, episodes: int) -> Entry:
    """The undiscounted return of uniformly random actions, on the episodes of `evaluate`."""
    method = _Greedy(run, optimum_of(run.env), episodes)
    return Entry.from_numbers(
        method.play(Policy(RandomActions(run.env.spec.action))) or {}, "return"
    )


class _Greedy:
    """The undiscounted return of the most likely action, as is usual in control."""

    measure = GREEDY_RETURN
    trust: Trust | None = None
    per_step = False

    def __init__(self, run: Run, optimum: Optimum, episodes: int | None) -> None:
        self._run, self._optimum, self._env, self._asked = run, optimum, optimum.env, episodes
        self.episodes = episodes or optimum.episodes
        self._charge: divergence.Charge | None = None

    def play(self, policy: Policy) -> Numbers | None:
        """By their keys in the JSON. None if the policy's decisions are not valid."""
        return self._greedy(policy, self.episodes)

    def play_references(self) -> dict[str, Entry]:
        return {}

    @property
    def notes(self) -> list[str]:
        """Warnings about all that has been played."""
        return [] if self._charge is None else [divergence.note(self._env, self._charge, False)]

    def _greedy(self, policy: Policy, episodes: int) -> Numbers:
        key = key_for(self._run.experiment.seed, Purpose.EVALUATE)
        play = functools.partial(_greedy_returns, self._env, policy)
        returns, lost, lowest = each_episode(play, key, episodes, self._env.spec.horizon)
        if lost.any():
            self._charge = self._charge or divergence.charge_for(self._env, None)
            returns = returns + lost * np.minimum(lowest, self._charge.reward)
        return _mean_return(returns) | {"diverged": int(np.count_nonzero(lost))}


class _InGymnasium(_Greedy):
    def play(self, policy: Policy) -> Numbers:
        from metaopt.envs.stock_gymnasium import gymnasium_returns

        config = self._run.experiment
        options = {name: value for name, value in config.env.items() if name != "backend"}
        return _mean_return(
            gymnasium_returns(
                config.task, policy, episodes=self.episodes, seed=config.seed, **options
            )
        )


class _Sampled(_Greedy):
    """The gap, or else the task's own objective, with actions sampled from the policy."""

    def __init__(
        self,
        run: Run,
        optimum: Optimum,
        episodes: int | None,
        trained_on: Environment | None,
        per_step: bool = False,
    ) -> None:
        super().__init__(run, optimum, episodes)
        self.per_step = per_step
        self._scorer = Scorer(optimum, self.episodes, run.experiment.seed, trained_on)
        self._total, self.trust = Measure.total(self._env.spec), self._scorer.trust
        self.measure = Measure.gap(self._env.spec) if optimum.policy else self._total

    def play(self, policy: Policy) -> Numbers | None:
        try:
            numbers = self._named(self._scorer.measure(policy))
        except InvalidDecisionError:  # Finite parameters can still overflow.
            return None
        if self._optimum.reports_greedy_return:
            return numbers | self._greedy(policy, self._asked or _GREEDY_EPISODES)
        if self._env.spec.forecast and not Capabilities(self._env).sample_observations:
            return numbers | {"diverged": numbers.get("diverged", 0)}
        return numbers

    def play_references(self) -> dict[str, Entry]:
        results, name = self._scorer.references(), self.measure.name
        return {agent: Entry.from_numbers(self._named(r), name) for agent, r in results.items()}

    @property
    def notes(self) -> list[str]:
        return self._scorer.notes

    def _named(self, result: Result) -> Numbers:
        beside_greedy = self._optimum.reports_greedy_return
        named: Numbers = result.numbers("discounted_return" if beside_greedy else self._total.name)
        if self.per_step and result.gap_per_step is not None:
            named |= {name: vars(result)[name] for name in PER_STEP}
        return named


def _mean_return(returns: Any) -> Numbers:
    return dict(zip(("return", "return_stderr"), mean_of(returns), strict=True))


@functools.partial(programs.Jitted, static=1)
def _greedy_returns(env: Environment, policy: Policy, keys: Key) -> tuple[Array, Array, Array]:
    """Each episode's return, the steps that it lost by diverging, and its lowest reward."""

    def play(key: Key) -> tuple[Array, Array, Array]:
        rewards, diverged, running = rollout.greedy_rewards(env, policy, key)
        lost = lost_steps(diverged, running)
        return rewards.sum(where=running), lost.sum(), rewards.min(where=running, initial=0.0)

    return jax.vmap(play)(keys)
