"""Seeds that were trained alike, which is what a report summarises and compares."""

import dataclasses
import functools
import numbers
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from metaopt.analysis import statistics
from metaopt.analysis.measures import Measure
from metaopt.config.experiment import Experiment
from metaopt.evaluation.results import ConditionEvaluation, Entry, Evaluation, SeedEntry, task_title
from metaopt.runs.metric_log import Row
from metaopt.runs.run import Run

MAX_DRAWN = 30
_NEGLIGIBLE_WIDTH = 0.01  # Of an interval, as a share of its upper end.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Group:
    """The seeds of one run that share their swept values.

    Attributes:
        label: The run's name in the JSON and CSV files. Readers see `title`.
        grid: The values of a study's grid, and the swept ones.
        results, rows: The run's results and metric rows, cut down to these seeds.
        digests: By a setting's path, a digest of the user's file that it names.
        test: The condition that `results` were scored under, if any. `task` is still training's.
    """

    label: str
    title: str
    grid: Mapping[str, Any]
    experiment: Experiment
    results: Evaluation
    rows: Sequence[Row]
    digests: Mapping[str, str]
    test: str | None = None

    @property
    def seeds(self) -> Sequence[SeedEntry]:
        return self.results.seeds

    def numbers(self, path: str) -> np.ndarray:
        """What a section measured under this dotted path: [seed, ...]."""
        return self.results.numbers(path)

    @property
    def name(self) -> str:
        return self.name_without()

    def name_without(self, *paths: str) -> str:
        others = {name: value for name, value in self.grid.items() if name not in paths}
        return ", ".join([self.title, *assignments(others)])

    @property
    def task(self) -> str:
        """The task with its options, but for those that a grid varies."""
        shown = {
            k: show_setting(k, v) if isinstance(v, str) else v for k, v in self._options.items()
        }
        return ", ".join(
            [task_title(self.experiment.task), *(f"{k}={v}" for k, v in shown.items())]
        )

    @property
    def task_title(self) -> str:
        """The task for readers: with no folders, and no word of the stock physics."""
        shown = {k: v for k, v in self._options.items() if (k, v) != ("backend", "native")}
        title = ", ".join([task_title(self.experiment.task), *assignments(shown)])
        return f"{title} → {self.test}" if self.test else title

    def task_identity(self, *ignored: str) -> str:
        """Equal for equal tasks, even where each run opens its own copy of a user's file."""
        config = self.experiment
        given = {"task": config.task} | {f"env.{name}": x for name, x in config.env.items()}
        return repr(
            [
                (path, self.digests[path], show_setting(path, x))
                if path in self.digests
                else (path, x)
                for path, x in sorted(given.items())
                if path == "task" or path not in ignored
            ]
        )

    def as_own_task(self) -> "Group":
        """With the task's options out of the grid, so that each of their values gets a panel."""
        grid = {path: x for path, x in self.grid.items() if not path.startswith("env.")}
        return dataclasses.replace(self, grid=grid)

    @property
    def _options(self) -> dict[str, Any]:
        return {k: v for k, v in self.experiment.env.items() if f"env.{k}" not in self.grid}

    @property
    def measure(self) -> Measure:
        assert self.results.measure is not None  # A run with seeds has one.
        return self.results.measure

    @property
    def values(self) -> np.ndarray:
        """Each seed's gap, return or log loss."""
        return np.array([entry.value for entry in self.seeds], float)

    @property
    def bounds(self) -> tuple[float, float] | None:
        return median_bounds(self.seeds)

    @functools.cached_property
    def estimate(self) -> statistics.Estimate:
        return self.results.estimate

    @property
    def sizes(self) -> tuple[int, ...]:
        """The parameter count and the memory's size, unless the stored results lack them."""
        size = self.results.size
        return (size.parameters, size.memory_size) if size else ()

    @property
    def counted(self) -> str:
        """How many seeds have a value, and out of how many if some have none."""
        count = int(np.sum(~np.isnan(self.values)))
        lost = len(self.seeds) - count
        return f"{count} of {len(self.seeds)} ({lost} NaN)" if lost else str(count)


def assignments(values: Mapping[str, Any]) -> list[str]:
    """Settings are named by their last part, unless two would then have the same name."""
    names = [path.rpartition(".")[2] for path in values]
    return [
        f"{path if names.count(name) > 1 else name}={show_setting(path, value)}"
        for name, (path, value) in zip(names, values.items(), strict=True)
    ]


def show_setting(path: str, value: Any) -> str:
    if isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral):
        return f"{value:g}"
    return Path(str(value)).name if path in ("path", "env.path") else task_title(str(value))


def recipe_of(experiment: Experiment) -> str:
    """The part of a pinned name after the task, or the name of a user's experiment file."""
    return experiment.name.rpartition("/")[2] or experiment.name


def distinct_names(groups: Sequence[Group]) -> list[str]:
    """The shortest of task, run or both that tells the groups apart."""
    tasks = [group.task_title for group in groups]
    if len(set(tasks)) == 1:
        return [group.name for group in groups]
    if len(set(tasks)) == len(tasks):
        return tasks
    return [f"{group.task_title}: {group.name}" for group in groups]


def median_bounds(seeds: Sequence[SeedEntry]) -> tuple[float, float] | None:
    """Where the median seed's true gap lies, if the optimum is bounded too loosely to ignore."""
    bounded = [(entry.lower, entry.upper) for entry in seeds if entry.lower is not None]
    lower, upper = np.median(np.array(bounded), axis=0).tolist() if bounded else (0, 0)
    is_loose = upper == np.inf or upper - lower > _NEGLIGIBLE_WIDTH * abs(upper)
    return (lower, upper) if is_loose else None


def groups_of(
    run: Run,
    results: Evaluation,
    label: str | None = None,
    grid: Mapping[str, Any] | None = None,
    title: str | None = None,
) -> list[Group]:
    """The groups of a run, which by default are named after its recipe."""
    files = run.manifest["files"]
    digests = {path: " ".join(known["sha256"].values()) for path, known in files.items()}
    label = label or recipe_of(run.experiment)
    return split_by_sweep(label, grid or {}, run.experiment, results, run.metrics(), title, digests)


def split_by_sweep(
    label: str,
    grid: Mapping[str, Any],
    experiment: Experiment,
    results: Evaluation,
    rows: Sequence[Row],
    title: str | None = None,
    digests: Mapping[str, str] | None = None,
) -> list[Group]:
    """One group for each setting of a run's sweep, and none before it has parameters."""
    groups = []
    for part in results.by_swept_value():
        seeds = {entry.seed for entry in part.seeds}
        groups.append(
            Group(
                label=label,
                title=title or label,
                grid={**grid, **part.swept},
                experiment=experiment,
                results=part,
                rows=[row for row in rows if row["seed"] in seeds],
                digests=digests or {},
            )
        )
    return groups


def by_task(groups: Sequence[Group]) -> list[list[Group]]:
    """The groups whose numbers can share an axis."""
    tasks: dict[tuple[str, Measure], list[Group]] = {}
    for group in groups:
        tasks.setdefault((group.task_identity(*group.grid), group.measure), []).append(group)
    return list(tasks.values())


def by_test(groups: Sequence[Group]) -> dict[str, list[Group]]:
    """For each test condition, the groups with their results under it."""
    tests: dict[str, list[Group]] = {}
    for group in groups:
        for name, found in group.results.tests.items():
            tested = dataclasses.replace(group, results=found, rows=(), test=name)
            tests.setdefault(name, []).append(tested)
    return tests


def first_drawn(groups: Sequence[Group]) -> list[Group]:
    """As many tasks, and runs of each, as a figure can hold. The tables and files hold them all."""
    return [group for task in by_task(groups)[:MAX_DRAWN] for group in task[:MAX_DRAWN]]


def shared_references(groups: Sequence[Group]) -> dict[str, Entry]:
    """The reference agents, unless a grid changes the task under them.

    The optimal agent is left out where the measure is the gap, since its own is 0.
    """
    if len({group.task_identity() for group in groups}) > 1:
        return {}
    found = dict(next((g.results.references for g in groups if g.results.references), {}))
    if groups[0].measure.name == "gap":
        found.pop("optimal", None)
    return found


def baselines(groups: Sequence[Group]) -> dict[str, float]:
    """The scores of those shared reference agents that can be drawn."""
    entries = shared_references(groups).items()
    return {name: entry.value for name, entry in entries if np.isfinite(entry.value)}


def csv_rows(groups: Sequence[Group], agent: str | None = None) -> Iterator[Row]:
    """A row for each seed, and for each reference agent of each distinct task.

    The rows of each test condition follow, with the changed task in `task`.

    Args:
        agent: The trained seeds' name in that column; by default their run's label.
    """
    yield from _csv_rows(groups, agent)
    for tested in by_test(groups).values():
        yield from _csv_rows(tested, agent)


def _csv_rows(groups: Sequence[Group], agent: str | None) -> Iterator[Row]:
    seen = []
    for group in groups:
        results = group.results
        task = {"task": group.task, "measure": group.measure.name, "episodes": results.episodes}
        size = dataclasses.asdict(results.size) if results.size else {}
        tested = {}
        if isinstance(results, ConditionEvaluation):
            task["task"] = _played(group, results.condition)
            tested = {"test": group.test, "trained_on": group.task}
        progress = {"steps": results.steps, "total_steps": results.total_steps}
        for entry in group.seeds:
            state = {"agent": agent or group.label, **group.grid}
            state |= {"seed": entry.seed, "nan": int(entry.nan)}
            analyses = {path: x for path, x in entry.analyses.items() if np.ndim(x) == 0}
            yield task | state | progress | _score(entry) | analyses | size | tested
        if (identity := group.task_identity()) not in seen:
            seen.append(identity)
            options = {path: x for path, x in group.grid.items() if path.startswith("env.")}
            for name, reference in results.references.items():
                yield task | {"agent": name} | options | _score(reference) | tested


def _played(group: Group, condition: Mapping[str, Any]) -> str:
    """Another task starts from its own defaults, and the run's task from the run's options."""
    own = {} if "task" in condition else {"task": group.experiment.task, **group.experiment.env}
    options = {**own, **condition}
    return ", ".join([task_title(options.pop("task")), *assignments(options)])


def _score(entry: Entry) -> Row:
    score = {
        "value": entry.value,
        "stderr": entry.stderr,
        "lower": entry.lower,
        "upper": entry.upper,
    }
    return {name: value for name, value in score.items() if value is not None}
