"""What measuring a run gives. Each result also reads as the JSON that its command prints."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from metaopt.analysis import statistics
from metaopt.analysis.measures import TRAINING_RETURN, Measure
from metaopt.bayes.optimum import Trust
from metaopt.config import settings

if TYPE_CHECKING:
    import pandas as pd

    from metaopt.analysis.behaviour import Examples
    from metaopt.analysis.probe import Probe
    from metaopt.analysis.structure import Structure

FORMAT_VERSION = 1
STAGES = ("init", "final")
# The comparisons with the optimal agent, by their path in the JSON.
COMPARISONS = {
    "behaviour": "behavioural dissimilarity",
    "rnn_to_opt.state": "state, network → optimal",
    "rnn_to_opt.output": "output, network → optimal",
    "opt_to_rnn.state": "state, optimal → network",
    "opt_to_rnn.output": "output, optimal → network",
    "explained_variance": "explained variance",
}

Json = dict[str, Any]


class ReadsAsJson(Mapping[str, Any]):
    """`result["seeds"]` is that key of `result.to_json()`."""

    def to_json(self) -> Json:
        raise NotImplementedError

    @functools.cached_property
    def _json(self) -> Json:
        return self.to_json()

    def __getitem__(self, key: str) -> Any:
        return self._json[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._json)

    def __len__(self) -> int:
        return len(self._json)


class ProbeErrors(NamedTuple):
    """Held-out errors of the linear probe, as shares of the belief's variance: 1 − R².

    Attributes:
        init, final: Of the untrained and of the trained network.
        shuffled: Of the trained network, with states and beliefs paired at random.
    """

    init: float
    final: float
    shuffled: float

    def __repr__(self) -> str:
        return "ProbeErrors(init={:.3g}, final={:.3g}, shuffled={:.3g})".format(*self)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Entry:
    """One agent's mean per episode, in the evaluation's `measure`.

    Attributes:
        lower, upper: The interval that holds a gap whose optimum is only bounded.
        others: Its other means and their standard errors, by their keys in the JSON.
    """

    value: float
    stderr: float
    lower: float | None = None
    upper: float | None = None
    others: Mapping[str, float] = dataclasses.field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, numbers: Mapping[str, Any], measure: str, **fields: Any) -> Any:
        """From numbers that are named as in the JSON, where NaN is null."""
        others = {name: _number(value) for name, value in numbers.items()}
        own = {name: others.pop(f"{measure}_{name}", None) for name in ("stderr", "lower", "upper")}
        if own["upper"] is not None and numbers[f"{measure}_upper"] is None:
            own["upper"] = math.inf
        return cls(value=others.pop(measure), **own, others=others, **fields)  # type: ignore[arg-type]

    def numbers(self, measure: str) -> Json:
        own = {measure: self.value, f"{measure}_stderr": self.stderr}
        if self.lower is not None:
            own |= {f"{measure}_lower": self.lower, f"{measure}_upper": self.upper}  # type: ignore[dict-item]
        return own | dict(self.others)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SeedEntry(Entry):
    """A trained agent's entry.

    Attributes:
        swept: The values that this seed takes from the experiment's sweep.
        nan: Its parameters or its decisions turned NaN, so it has no score.
        diverged: The episodes in which the simulation broke down, where they are counted.
        comparisons: For each of `STAGES`, the values of `COMPARISONS`. Empty if not analysed.
    """

    seed: int
    swept: Mapping[str, float] = dataclasses.field(default_factory=dict)
    nan: bool = False
    diverged: int | None = None
    comparisons: Mapping[str, Mapping[str, float]] = dataclasses.field(
        default_factory=dict, repr=False
    )
    probe: ProbeErrors | None = None

    def analyses(self) -> Json:
        found = {stage: settings.merged({}, dict(x)) for stage, x in self.comparisons.items()}
        return found | ({} if self.probe is None else {"probe": self.probe._asdict()})

    def to_json(self, measure: str) -> Json:
        state = {"nan": True} if self.nan else {}
        counted = {} if self.diverged is None else {"diverged": self.diverged}
        scores = self.numbers(measure) | state | counted
        return {"seed": self.seed, **self.swept} | scores | self.analyses()

    @classmethod
    def from_json(cls, data: Json, measure: str) -> "SeedEntry":
        data = dict(data)
        fields: Json = {key: data.pop(key) for key in ("seed", "nan", "diverged") if key in data}
        fields["swept"] = {path: data.pop(path) for path in list(data) if "." in path}
        fields["comparisons"] = {
            stage: {name: _number(x) for name, x in settings.flattened(data.pop(stage)).items()}
            for stage in STAGES
            if stage in data
        }
        if probe := data.pop("probe", None):
            fields["probe"] = ProbeErrors(*(_number(probe[name]) for name in ProbeErrors._fields))
        return cls.of(data, measure, **fields)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Evaluation(ReadsAsJson):
    """Every seed of a run and the reference agents, all on the same episodes.

    Attributes:
        task: The task that was played.
        steps: Of the snapshot that was evaluated, out of `total_steps`.
        measure: What each entry's `value` is. None if the run has no parameters yet.
        optimum: How far the gaps can be trusted, as in `Score`.
        notes: Warnings about the gaps.
        changed_task: That task with its changed options, if it is not the run's own.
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

    @property
    def title(self) -> str:
        return f"{self.experiment} on {self.changed_task}" if self.changed_task else self.experiment

    def by_swept_value(self) -> list[Self]:
        """One result for each setting of the run's sweep. Only such seeds may be summarised."""
        alike: dict[tuple, list[SeedEntry]] = {}
        for entry in self.seeds:
            alike.setdefault(tuple(entry.swept.items()), []).append(entry)
        return [dataclasses.replace(self, seeds=seeds) for seeds in alike.values()]

    @property
    def is_sweep(self) -> bool:
        return any(entry.swept != self.seeds[0].swept for entry in self.seeds)

    @property
    def swept(self) -> Mapping[str, float]:
        """The swept values, if all seeds share them."""
        return self.seeds[0].swept if self.seeds and not self.is_sweep else {}

    @property
    def swept_label(self) -> str:
        return ", ".join(f"{path}={value:g}" for path, value in self.swept.items())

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
        name = self.measure.name if self.measure else ""
        return {
            "experiment": self.experiment,
            "task": self.task,
            "steps": self.steps,
            "total_steps": self.total_steps,
            "episodes": self.episodes,
            "measure": name or None,
            **{key: getattr(self.measure, key, None) for key in ("unit", "discounted", "greedy")},
            "optimum": self.optimum,
            "seeds": [entry.to_json(name) for entry in self.seeds],
            "references": {agent: entry.numbers(name) for agent, entry in self.references.items()},
            "notes": list(self.notes),
        }

    def to_frame(self) -> "pd.DataFrame":
        """A row for each seed, then one for each reference agent."""
        import pandas as pd

        rows = [{"agent": "network"} | settings.flattened(entry) for entry in self["seeds"]]
        rows += [{"agent": name, "seed": None} | one for name, one in self["references"].items()]
        frame = pd.DataFrame(rows)
        return frame.astype({"seed": "Int64"}) if rows else frame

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


class CheckpointMap(NamedTuple):
    """Checkpoints as `points` [seed, checkpoint, 2], which keep that share of their distances."""

    seeds: list[int]
    points: np.ndarray
    kept: float


class Convergence(NamedTuple):
    """`dissimilarity` [checkpoint, time] is a median over seeds, at the checkpoints' `steps`.

    For a sweep it is None, and `by_seed` has each seed's own.
    """

    steps: list[int]
    dissimilarity: np.ndarray | None
    map: CheckpointMap | None
    by_seed: Mapping[int, np.ndarray] | None = None

    def of(self, seeds: Sequence[SeedEntry]) -> "Convergence | None":
        """That of some seeds of a sweep, if any of them was followed."""
        if self.by_seed is None:
            return self
        own = [self.by_seed[entry.seed] for entry in seeds if entry.seed in self.by_seed]
        return Convergence(self.steps, np.median(own, axis=0), None) if own else None

    def to_json(self) -> Json:
        plane = self.map and self.map._asdict()
        return {"steps": self.steps, "dissimilarity": self.dissimilarity, "map": plane}


@dataclasses.dataclass(frozen=True, repr=False)
class Pictures:
    """Arrays to draw, of the first seed that is not NaN. Each dict has `STAGES`, or nothing."""

    seed: int
    examples: "Examples | None" = None
    structures: "Mapping[str, Structure]" = dataclasses.field(default_factory=dict)
    probes: "Mapping[str, Probe]" = dataclasses.field(default_factory=dict)
    on_simplex: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Findings(Evaluation):
    """An evaluation with the analyses of a report. Each seed's own numbers are in `seeds`.

    Attributes:
        compared_with: The reference agent of the comparisons: `optimal` or `gittins`.
        left_out: Sentences that say which analyses are missing, and why.
        pictures: Not part of the JSON.
        report: The HTML file, once it is written.
    """

    compared_with: str | None = None
    analysis_episodes: int | None = None
    convergence: Convergence | None = None
    left_out: Sequence[str] = ()
    pictures: Pictures | None = None
    report: Path | None = None

    @property
    def probe(self) -> ProbeErrors | None:
        """The medians over seeds. A sweep has them in `by_swept_value()`."""
        probed = [entry.probe for entry in self.seeds if entry.probe]
        medians = (statistics.spread(errors).median for errors in zip(*probed, strict=True))
        return ProbeErrors(*medians) if probed and not self.is_sweep else None

    def by_swept_value(self) -> list[Self]:
        whole = self.convergence
        return [
            dataclasses.replace(part, convergence=whole and whole.of(part.seeds))
            for part in super().by_swept_value()
        ]

    def to_json(self) -> Json:
        data: Json = {"format": FORMAT_VERSION} | super().to_json() | self._summaries()
        data["left_out"] = list(self.left_out)
        if self.compared_with:
            data |= {name: getattr(self, name) for name in ("compared_with", "analysis_episodes")}
        if self.is_sweep:
            data["sweep"] = [
                {**part.swept, "seeds": [entry.seed for entry in part.seeds]} | part._summaries()
                for part in self.by_swept_value()
            ]
        return data | ({"report": str(self.report)} if self.report else {})

    def _summaries(self) -> Json:
        data: Json = dict.fromkeys(STAGES) | {"probe": self.probe and self.probe._asdict()}
        if self.compared_with:
            data["spread"] = dict.fromkeys(STAGES)
            for stage in () if self.is_sweep else STAGES:
                each = {name: spread_of(self.seeds, stage, name) for name in COMPARISONS}
                data[stage] = settings.merged({}, {n: s.median for n, s in each.items()})
                data["spread"][stage] = settings.merged(
                    {}, {n: s._asdict() for n, s in each.items()}
                )
        return data | ({"convergence": self.convergence.to_json()} if self.convergence else {})

    @classmethod
    def from_json(cls, data: Json) -> "Findings":
        """A study's stored numbers, which have no `convergence`."""
        name, players = data["measure"], data["references"]
        # Files without these two keys have sampled actions and a discount only on bandits.
        sampled = name != "return" or bool(players)
        measure = name and Measure(
            name=name,
            unit=data["unit"],
            discounted=data.get("discounted", sampled and data["unit"] == "reward"),
            greedy=data.get("greedy", not sampled),
        )
        plain = ("experiment", "task", "steps", "total_steps", "episodes", "optimum", "notes")
        plain += ("compared_with", "analysis_episodes", "left_out")  # type: ignore[assignment]
        return cls(
            **{key: data[key] for key in plain if key in data},
            measure=measure,
            seeds=[SeedEntry.from_json(entry, name) for entry in data["seeds"]],
            references={agent: Entry.of(entry, name) for agent, entry in players.items()},
        )


def spread_of(entries: Sequence[SeedEntry], stage: str, name: str) -> statistics.Spread:
    """One of `COMPARISONS`, over those of the seeds that have it."""
    return statistics.spread([e.comparisons[stage][name] for e in entries if e.comparisons])


def task_title(task: str) -> str:
    """A task's name, without the folders of a user's file."""
    source, _, name = task.rpartition(":")
    return f"{Path(source).name}:{name}" if source.endswith(".py") else task


def _number(value: float | None) -> float:
    return math.nan if value is None else value
