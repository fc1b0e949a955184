"""The result of scoring recorded trials."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from metaopt.analysis import statistics

FORMAT_VERSION = 1
_MAX_LISTED_MISSES = 10_000


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class TrialScores:
    """Gaps to the Bayes-optimal player, in units of reward. docs/trials.md lists the columns.

    Attributes:
        task: The task's name or description.
        source: The file's path, or None for a DataFrame.
        trials: One row for each trial.
        episodes: One row for each episode, with the sums over its scored trials.
        subjects: One row for each subject, with the means over their episodes.
        reading: How each aspect of the data was read.
        warnings: What looks wrong in the data, or contradicts the task.
    """

    task: str
    source: str | None
    trials: pd.DataFrame
    episodes: pd.DataFrame
    subjects: pd.DataFrame
    reading: Mapping[str, str]
    warnings: Sequence[str]

    @property
    def gap(self) -> float:
        """The mean over all episodes that have a scored trial."""
        return float(self.episodes["gap"].mean())

    @property
    def gap_stderr(self) -> float:
        """Its standard error, over subjects if there are several, and else over episodes."""
        return self._summary("gap")["gap_stderr"]

    @property
    def gap_interval(self) -> tuple[float, float]:
        """Its 95% interval, which for few subjects is far wider than two standard errors."""
        found = self._summary("gap")
        return found["gap_low"], found["gap_high"]

    @property
    def stderr_over(self) -> str:
        return "subjects" if self.subjects["gap"].count() > 1 else "episodes"

    @property
    def references(self) -> dict[str, dict[str, float]]:
        """The gap of each reference player, had it made each choice after the recorded history."""
        return {name: self._summary(f"gap_{name}") for name in players(self.trials)}

    def to_frame(self) -> pd.DataFrame:
        """The table of subjects."""
        return self.subjects.copy()

    def to_dict(self) -> dict[str, Any]:
        """What `metaopt score --json` prints."""
        status = self.trials["status"]
        missed = self.trials.loc[status == "missed", ["subject", "episode", "trial", "row"]]
        return {
            "format": FORMAT_VERSION,
            "task": self.task,
            "source": self.source,
            **self._summary("gap"),
            "stderr_over": self.stderr_over,
            "optimal_share": float(self.trials["optimal"].mean()),
            "episodes": len(self.episodes),
            "trials": len(self.trials),
            **{name: int(count) for name, count in status.value_counts(sort=False).items()},
            "references": self.references,
            "reading": dict(self.reading),
            "warnings": list(self.warnings),
            "missed_trials": missed.head(_MAX_LISTED_MISSES).to_dict("records"),
            "subjects": self.subjects.to_dict("records"),
        }

    def __repr__(self) -> str:
        low, high = self.gap_interval
        interval = f", 95% from {low:.4g} to {high:.4g}" if np.isfinite(low) else ""
        return (
            f"TrialScores(gap={self.gap:.4g}{interval}, subjects="
            f"{len(self.subjects)}, episodes={len(self.episodes)}, warnings={len(self.warnings)})"
        )

    def _summary(self, column: str) -> dict[str, float]:
        # A subject's episodes are alike, so each subject counts as one cluster.
        scored = self.episodes.dropna(subset=column)
        by_subject = self.stderr_over == "subjects"
        clusters = pd.factorize(scored["subject"])[0] if by_subject else scored.index
        gap = float(scored[column].mean())
        half = statistics.clustered_margin(scored[column], clusters)
        stderr = statistics.clustered_stderr(scored[column], clusters)
        return {"gap": gap, "gap_stderr": stderr, "gap_low": gap - half, "gap_high": gap + half}


def players(trials: pd.DataFrame) -> list[str]:
    return [name.removeprefix("gap_") for name in trials.columns if name.startswith("gap_")]


def summaries(trials: pd.DataFrame, keys: pd.Series) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The tables of episodes and of subjects. `keys` gives each trial's episode."""
    references = [f"gap_{name}" for name in players(trials)]
    counts = pd.get_dummies(trials["status"], dtype=int)
    by_episode = trials.groupby(keys)
    episodes = pd.concat(
        [
            by_episode[["subject", "episode", "horizon"]].first(),
            counts.groupby(keys).sum(),
            by_episode["optimal"].mean().rename("optimal_share"),
            by_episode[["gap", *references]].sum(min_count=1),
        ],
        axis=1,
    ).reset_index(drop=True)
    by_subject = episodes.groupby("subject", sort=False)
    subjects = pd.concat(
        [
            by_subject.size().rename("episodes"),
            by_subject[list(counts.columns)].sum(),
            trials.groupby("subject", sort=False)["optimal"].mean().rename("optimal_share"),
            by_subject["gap"].mean(),
            by_subject["gap"].sem().rename("gap_stderr"),
            by_subject[references].mean(),
        ],
        axis=1,
    ).reset_index()
    return episodes, subjects
