"""What evaluating a run gives: an entry for each seed and for each reference agent."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from metaopt.agents.size import AgentSize
from metaopt.analysis import statistics
from metaopt.analysis.measures import TRAINING_RETURN, Measure
from metaopt.bayes.base import Trust
from metaopt.config import settings

if TYPE_CHECKING:
    import pandas as pd

STAGES = ("init", "final")  # The untrained and the trained network, by their keys in the JSON.
_OF_CONDITION = ("condition", "horizon", "training_horizon", "discount")
PER_STEP = ("gap_per_step", "gap_per_step_stderr")

Json = dict[str, Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Entry:
    """One agent's mean per episode, in the evaluation's `measure`.

    Attributes:
        value, stderr: The mean, and its standard error.
        lower, upper: The interval that holds a gap whose optimum is only bounded.
        others: Its other means and their standard errors, by their keys in the JSON.
        gap_per_step, gap_per_step_stderr: [horizon], if asked for. The first sums to the gap.
    """

    value: float
    stderr: float
    lower: float | None = None
    upper: float | None = None
    others: Mapping[str, float] = dataclasses.field(default_factory=dict, repr=False)
    gap_per_step: np.ndarray | None = dataclasses.field(default=None, repr=False, compare=False)
    gap_per_step_stderr: np.ndarray | None = dataclasses.field(
        default=None, repr=False, compare=False
    )

    @classmethod
    def from_numbers(cls, numbers: Mapping[str, Any], measure: str, **fields: Any) -> Self:
        """From numbers that are named as in the JSON, where NaN is null."""
        others = {name: _number(value) for name, value in numbers.items()}
        own = {name: others.pop(f"{measure}_{name}", None) for name in ("stderr", "lower", "upper")}
        if own["upper"] is not None and numbers[f"{measure}_upper"] is None:
            own["upper"] = math.inf
        own |= {name: others.pop(name, None) for name in PER_STEP}
        return cls(value=others.pop(measure), **own, others=others, **fields)  # type: ignore[arg-type]

    def to_json(self, measure: str) -> Json:
        own = {measure: self.value, f"{measure}_stderr": self.stderr}
        if self.lower is not None:
            own |= {f"{measure}_lower": self.lower, f"{measure}_upper": self.upper}  # type: ignore[dict-item]
        per_step = {name: x.tolist() for name in PER_STEP if (x := vars(self)[name]) is not None}
        return own | dict(self.others) | per_step


@dataclasses.dataclass(frozen=True, kw_only=True)
class SeedEntry(Entry):
    """One seed's `Entry`.

    Attributes:
        swept: The values that this seed takes from the experiment's sweep.
        nan: Its parameters or its decisions turned NaN, so it has no score.
        diverged: The episodes in which the simulation broke down, where they are counted.
        analyses: What a report's sections measured, by dotted path in the JSON: `probe.final`.
    """

    seed: int
    swept: Mapping[str, float] = dataclasses.field(default_factory=dict)
    nan: bool = False
    diverged: int | None = None
    analyses: Mapping[str, Any] = dataclasses.field(default_factory=dict, repr=False)

    def to_json(self, measure: str) -> Json:
        state = {"nan": True} if self.nan else {}
        counted = {} if self.diverged is None else {"diverged": self.diverged}
        scores = super().to_json(measure) | state | counted
        return {"seed": self.seed, **self.swept} | scores | settings.merged({}, self.analyses)

    @classmethod
    def from_json(cls, data: Json, measure: str) -> Self:
        data = dict(data)
        fields: Json = {key: data.pop(key) for key in ("seed", "nan", "diverged") if key in data}
        swept = {path: data.pop(path) for path in list(data) if "." in path}
        nested = {key: data.pop(key) for key in list(data) if isinstance(data[key], dict)}
        analyses = {path: _number(x) for path, x in settings.flattened(nested).items()}
        return cls.from_numbers(data, measure, swept=swept, analyses=analyses, **fields)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Evaluation:
    """Every seed of a run and the reference agents, all on the same episodes.

    Attributes:
        task: The task that was played.
        steps: Of the snapshot that was evaluated, out of `total_steps`.
        measure: What each entry's `value` is. None if the run has no parameters yet.
        optimum: How far the gaps can be trusted, as in `Score`.
        notes: Warnings about the gaps.
        changed_task: That task with its changed options, if it is not the run's own.
        compared_with: In a report, the agent that the networks were compared with, on
            `analysis_episodes` episodes: `optimal` or `gittins`.
        size: The agent's number of parameters, and the size of its memory.
        tests: In a report, the scores under each test condition, by its name.
    """

    experiment: str
    task: str
    steps: int
    total_steps: int
    episodes: int | None = None
    measure: Measure | None = None
    optimum: Trust | None = None
    seeds: Sequence[SeedEntry] = ()
    references: Mapping[str, Entry] = dataclasses.field(default_factory=dict)
    notes: Sequence[str] = ()
    changed_task: str | None = None
    compared_with: str | None = None
    analysis_episodes: int | None = None
    size: AgentSize | None = None
    tests: Mapping[str, "ConditionEvaluation"] = dataclasses.field(default_factory=dict)

    @property
    def title(self) -> str:
        return f"{self.experiment} on {self.changed_task}" if self.changed_task else self.experiment

    def by_swept_value(self) -> list[Self]:
        """One result for each setting of the run's sweep. Only such seeds may be summarised."""
        distinct = dict.fromkeys(tuple(entry.swept.items()) for entry in self.seeds)
        return [self._with(dict(swept)) for swept in distinct]

    def _with(self, swept: Mapping[str, float]) -> Self:
        seeds = [entry for entry in self.seeds if entry.swept == swept]
        tests = {name: found._with(swept) for name, found in self.tests.items()}
        return dataclasses.replace(self, seeds=seeds, tests=tests)

    @property
    def median(self) -> float:
        return _median(np.array([entry.value for entry in self.seeds]))

    @property
    def estimate(self) -> statistics.Estimate:
        """The interquartile mean of the seeds' scores, with its 95% interval."""
        values, stderrs = [e.value for e in self.seeds], [e.stderr for e in self.seeds]
        return statistics.interquartile_mean(values, stderrs, self.episodes)

    @property
    def mean_action_estimate(self) -> statistics.Estimate | None:
        """`estimate` for the gap of the mean action, if actions are continuous."""
        if not any("mean_action_gap" in entry.others for entry in self.seeds):
            return None
        values, stderrs = (
            [entry.others.get(name, math.nan) for entry in self.seeds]
            for name in ("mean_action_gap", "mean_action_gap_stderr")
        )
        return statistics.interquartile_mean(values, stderrs, self.episodes)

    @property
    def is_sweep(self) -> bool:
        return any(entry.swept != self.seeds[0].swept for entry in self.seeds)

    @property
    def swept(self) -> Mapping[str, float]:
        """The swept values, if all seeds share them."""
        return self.seeds[0].swept if self.seeds and not self.is_sweep else {}

    @property
    def swept_label(self) -> str:
        return swept_label(self.swept)

    def numbers(self, path: str) -> np.ndarray:
        """One of the `analyses`, of each seed that has it: [seed, ...]."""
        return np.array([one.analyses[path] for one in self.seeds if path in one.analyses], float)

    def medians(self) -> dict[str, Any]:
        """Each of the `analyses` as its median over seeds. That of an array is elementwise."""
        paths = dict.fromkeys(path for entry in self.seeds for path in entry.analyses)
        return {
            path: np.apply_along_axis(_median, 0, self.numbers(path)).tolist() for path in paths
        }

    def curve_measure(self, rows: Sequence[Mapping[str, Any]]) -> Measure | None:
        """What a learning curve from these metric rows shows, under the key `metric`.

        Draw final scores and reference agents beside it only if it `shares_axis_with(measure)`.
        """
        if self.measure is None:
            return None
        total = TRAINING_RETURN
        if self.measure.unit == "nats":
            total = dataclasses.replace(self.measure, name="log_loss")
        for measure in (dataclasses.replace(self.measure, greedy=False), total):
            if any(row.get(measure.metric) is not None for row in rows):
                return measure
        return None

    def to_json(self) -> Json:
        """What `metaopt evaluate --json` prints."""
        measure = self.measure
        name = measure.name if measure else ""
        tests = {test: found.to_json() for test, found in self.tests.items()}
        return {
            "experiment": self.experiment,
            "task": self.task,
            "steps": self.steps,
            "total_steps": self.total_steps,
            "size": self.size and dataclasses.asdict(self.size),
            "episodes": self.episodes,
            "measure": name or None,
            "unit": measure and measure.unit,
            "discounted": measure and measure.discounted,
            "greedy": measure and measure.greedy,
            "optimum": self.optimum,
            "seeds": [entry.to_json(name) for entry in self.seeds],
            "references": {agent: entry.to_json(name) for agent, entry in self.references.items()},
            "notes": list(self.notes),
        } | ({"tests": tests} if tests else {})

    @classmethod
    def from_json(cls, data: Json, **fields: Any) -> Self:
        """Read stored numbers."""
        name, players = data["measure"], data["references"]
        # Files without these two keys have sampled actions and a discount only on bandits.
        sampled = name != "return" or bool(players)
        measure = name and Measure(
            name=name,
            unit=data["unit"],
            discounted=data.get("discounted", sampled and data["unit"] == "reward"),
            greedy=data.get("greedy", not sampled),
        )
        plain = ["experiment", "task", "steps", "total_steps", "episodes", "optimum", "notes"]
        plain += ["compared_with", "analysis_episodes"]
        return cls(
            **{key: data[key] for key in plain if key in data},
            measure=measure,
            size=AgentSize(**data["size"]) if data.get("size") else None,
            tests={n: ConditionEvaluation.from_json(x) for n, x in data.get("tests", {}).items()},
            seeds=[SeedEntry.from_json(entry, name) for entry in data["seeds"]],
            references={agent: Entry.from_numbers(entry, name) for agent, entry in players.items()},
            **fields,
        )

    def to_frame(self) -> "pd.DataFrame":
        """A row for each seed, then one for each reference agent, and the same for each test."""
        import pandas as pd

        rows = self._rows()
        rows += [row | {"test": name} for name, one in self.tests.items() for row in one._rows()]
        frame = pd.DataFrame(rows).drop(columns=list(PER_STEP), errors="ignore")
        return frame.astype({"seed": "Int64"}) if rows else frame

    def _rows(self) -> list[Json]:
        name = self.measure.name if self.measure else ""
        rows = [{"agent": "network"} | settings.flattened(e.to_json(name)) for e in self.seeds]
        others = self.references.items()
        return rows + [{"agent": a, "seed": None} | e.to_json(name) for a, e in others]

    def __repr__(self) -> str:
        text = f"{type(self).__name__}({self.title} at step {self.steps:,}"
        if self.measure is None:
            return f"{text})"
        summaries = "; ".join(part._summary() for part in self.by_swept_value())
        return f"{text}: {self.measure.label} {summaries})"

    def _summary(self) -> str:
        found = statistics.spread([entry.value for entry in self.seeds])
        seeds = f"median of {found.count} seeds" if found.count != 1 else "one seed"
        return f"{found.median:.4g}, {seeds}" + (f" with {self.swept_label}" if self.swept else "")


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ConditionEvaluation(Evaluation):
    """A run's scores under one test condition.

    Attributes:
        condition: The task and the options that it sets.
        horizon, discount: Those of the changed task. Prediction has a discount of 1.
    """

    condition: Mapping[str, Any]
    horizon: int
    training_horizon: int
    discount: float

    @property
    def condition_label(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.condition.items())

    def to_json(self) -> Json:
        return {key: vars(self)[key] for key in _OF_CONDITION} | super().to_json()

    @classmethod
    def from_json(cls, data: Json, **fields: Any) -> Self:
        own = {key: data[key] for key in _OF_CONDITION}
        own["condition"] = settings.flattened(own["condition"])  # Its lists were tuples.
        return super().from_json(data, **own, **fields)


def swept_label(swept: Mapping[str, float]) -> str:
    return ", ".join(f"{path}={value:g}" for path, value in swept.items())


def task_title(task: str) -> str:
    """A task's name, without the folders of a user's file."""
    source, _, name = task.rpartition(":")
    return f"{Path(source).name}:{name}" if source.endswith(".py") else task


def _median(values: np.ndarray) -> float:
    return statistics.spread(values).median


def _number(value: Any) -> Any:
    """A number or an array from JSON, where NaN is null."""
    if isinstance(value, list | tuple):
        return np.array(value, float)
    return math.nan if value is None else value
