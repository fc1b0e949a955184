"""The result of scoring recorded trials."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from metaopt.analysis import statistics

FORMAT_VERSION = 1
_MAX_LISTED_MISSES = 10_000


class GapBounds(NamedTuple):
    """The true mean gap lies between these, apart from their standard errors."""

    gap_lower: float
    gap_upper: float
    gap_lower_stderr: float
    gap_upper_stderr: float

    def __str__(self) -> str:
        return (
            "The optimum is only bounded, so each choice is judged by approximate Q-values. The "
            f"true gap lies from {self.gap_lower:.4g} ± {self.gap_lower_stderr:.2g} to "
            f"{self.gap_upper:.4g} ± {self.gap_upper_stderr:.2g}. The ends are partly simulated."
        )


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class TrialScores:
    """Gaps to the Bayes-optimal player, in units of reward.

    Every table has `gap`, and `gap_NAME` for each reference player. `trials` also has the recorded
    `subject`, `episode`, `trial` and `choice`, the `row` in the file, `step` and `arm` from 0,
    `horizon`, `reward`, `status` (scored, forced or missed), `optimal` (1 for a best choice),
    `q_ARM` for each arm's Q*, and `p_PLAYER_ARM` for each player's probabilities. The other two
    count the `scored`, `forced` and `missed` trials, and have `optimal_share`.

    Beyond the exact tables, `gap`, `optimal` and `q_ARM` follow an upper bound's Q̂, and are
    approximate. `gap` plus the column `slack` sums without bias to the loss to that bound.

    Attributes:
        task: The task's name or description.
        source: The file's path, or None for a DataFrame.
        trials: One row for each trial.
        episodes: One row for each episode, with the sums over its scored trials.
        subjects: One row for each subject, with the means over their episodes.
        reading: How each aspect of the data was read.
        warnings: What looks wrong in the data, or contradicts the task.
        bounds: On the true mean gap, if the bandit is beyond the exact tables. Else None.
    """

    task: str
    source: str | None
    trials: pd.DataFrame
    episodes: pd.DataFrame
    subjects: pd.DataFrame
    reading: Mapping[str, str]
    warnings: Sequence[str]
    bounds: GapBounds | None = None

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
            **(self.bounds._asdict() if self.bounds else {}),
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
        scored = self.episodes.dropna(subset=column)
        clusters = _clusters(scored)
        gap = float(scored[column].mean())
        half = statistics.clustered_margin(scored[column], clusters)
        stderr = statistics.clustered_stderr(scored[column], clusters)
        return {"gap": gap, "gap_stderr": stderr, "gap_low": gap - half, "gap_high": gap + half}


def _clusters(episodes: pd.DataFrame) -> Any:
    """A subject's episodes are alike, so each of several subjects counts as one cluster."""
    subjects = pd.factorize(episodes["subject"])[0]
    return subjects if subjects.any() else episodes.index


def gap_bounds(
    trials: pd.DataFrame, keys: pd.Series, episodes: pd.DataFrame, margins: list[statistics.Mean]
) -> GapBounds:
    """`margins` say how far below and above the sum of `gap` and `slack` the true sum may lie."""
    slack = trials["slack"].groupby(keys).sum().to_numpy()
    scored = episodes.assign(loss=episodes["gap"] + slack).dropna(subset="gap")
    gap, loss = float(scored["gap"].mean()), float(scored["loss"].mean())
    stderr = statistics.clustered_stderr(scored["loss"], _clusters(scored))
    (below, below_error), (above, above_error) = (np.array(margins) / len(scored)).tolist()
    ends = min(max(loss - below, 0.0), gap), max(loss + above, gap)
    return GapBounds(*ends, math.hypot(stderr, below_error), math.hypot(stderr, above_error))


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
