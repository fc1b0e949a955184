"""A run with its scores, and with what the analyses of a report share."""

import dataclasses
import functools
import logging
import os

import numpy as np

from metaopt._utils.keys import Purpose, key_for
from metaopt.analysis import behaviour
from metaopt.analysis.episodes import EPISODES
from metaopt.analysis.measures import GREEDY_RETURN
from metaopt.bayes.base import with_horizon
from metaopt.bayes.optimum import optimum_of
from metaopt.evaluation.results import Evaluation, task_title
from metaopt.evaluation.scores import evaluate, policies_at, random_baseline
from metaopt.runs.run import Run
from metaopt.types import Discrete, Environment, Params, Policy

MAX_HORIZON = 1024
_OPENING_STEPS = 256
_MAX_SEEDS = 100


class FrozenRun(Run):
    """A run as it was when opened, while its training goes on and replaces the latest snapshot."""

    def __init__(self, source: Run | str | os.PathLike[str]) -> None:
        if isinstance(source, Run):  # It may hold a task that was given as an object.
            vars(self).update(vars(source))
        else:
            super().__init__(source)
        self._steps = super().snapshot_steps
        self._latest = super().params(self._steps[-1]) if self._steps else None

    @property
    def snapshot_steps(self) -> list[int]:
        return self._steps

    def params(self, step: int | None = None) -> Params:
        return self._latest if step in (None, self.steps) else super().params(step)


class ScoredRun:
    """What a section of a report measures on.

    Attributes:
        scores: They have no seeds before the run's first snapshot.
        seeds: Those to analyse: the first ones that are not NaN.
        episodes, key: For an analysis to draw its episodes from.
    """

    def __init__(self, run: Run, episodes: int | None) -> None:
        self.run, self.scores = run, _score_run(run, episodes)
        self._finite = [entry.seed for entry in self.scores.seeds if not entry.nan]
        self.seeds = self._finite[:_MAX_SEEDS]
        self.episodes = int(episodes or EPISODES)
        self.key = key_for(run.experiment.seed, Purpose.ANALYSE)

    def spaced_steps(self, most: int) -> list[int]:
        """Those of at most so many snapshots, picked evenly from the first to the last."""
        stored = self.run.snapshot_steps
        places = np.unique(np.linspace(0, len(stored) - 1, most).round().astype(int))
        return [stored[place] for place in places]

    def policies(self, step: int) -> list[Policy]:
        """Those of `seeds` at a snapshot."""
        policies = policies_at(self.run, step)
        return [policies[seed] for seed in self.seeds]

    @functools.cached_property
    def env(self) -> Environment:
        """The run's task, cut shorter if it is endless and its episodes are too long to analyse."""
        env, spec = self.run.env, self.run.env.spec
        if spec.horizon > MAX_HORIZON and spec.truncates and optimum_of(env).outlasts_horizon:
            return with_horizon(env, _OPENING_STEPS) or env
        return env

    @functools.cached_property
    def reference(self) -> behaviour.Reference | None:
        """The agent to compare the networks with. If there is none, `limits` says why."""
        return None if self._why_no_reference() else behaviour.reference_agent(self.env)

    def limits(self) -> list[str]:
        """Sentences on what the comparisons with `reference` leave out."""
        if self.reference is None:
            return [f"There is no comparison with an optimal agent: {self._why_no_reference()}."]
        limits = []
        if self.env is not self.run.env:
            limits.append(f"The analyses cover an episode's first {_OPENING_STEPS} steps.")
        if (finite := len(self._finite)) > _MAX_SEEDS:
            limits.append(f"The analyses cover the first {_MAX_SEEDS} of {finite} seeds.")
        return limits

    def _why_no_reference(self) -> str | None:
        if not self.scores.seeds:
            return "the run has stored no parameters yet"
        if not self.seeds:
            return "every seed turned NaN"
        if behaviour.reference_agent(self.run.env) is None:
            return "none is known for this task, or its tables would be too large"
        if not (self.env.spec.forecast or isinstance(self.env.spec.action, Discrete)):
            return "behaviour and structure are compared only for predictions and discrete actions"
        if self.scores.optimum is None and optimum_of(self.run.env).trust == "supplied":
            return "the supplied one does not look optimal"
        if self.env.spec.horizon > MAX_HORIZON:
            return f"it is limited to episodes of {MAX_HORIZON:,} steps"
        return None


def _score_run(run: Run, episodes: int | None) -> Evaluation:
    if not run.snapshot_steps:
        config, total = run.experiment, run.total_steps
        return Evaluation(
            experiment=config.name, task=task_title(config.task), steps=0, total_steps=total
        )
    logging.getLogger(__name__).info("Evaluating %s.", run.path)
    found = evaluate(run, episodes=episodes)
    if found.measure == GREEDY_RETURN and found.episodes:
        references = {"random": random_baseline(run, found.episodes)}
        return dataclasses.replace(found, references=references)
    return found
