"""The results of many runs: a study's, or any folders that are compared."""

import contextlib
import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from metaopt._utils.files import to_json, write_atomically
from metaopt.analysis.statistics import Estimate
from metaopt.evaluation import findings
from metaopt.evaluation.results import FORMAT_VERSION, Findings, Json, ReadsAsJson
from metaopt.runs.run import Run

if TYPE_CHECKING:
    import pandas as pd

_CACHE, _CACHE_VERSION = "measured.json", 3


class GroupScore(NamedTuple):
    """The seeds of one run that were trained alike."""

    task: str
    label: str
    grid: Mapping[str, Any]
    measure: str
    estimate: Estimate
    seeds: int

    def to_json(self) -> Json:
        data = self._asdict()
        return data | data.pop("estimate")._asdict()


class MeasuredRun(NamedTuple):
    """`grid` and `folder` are those of a study's member."""

    label: str
    findings: Findings
    grid: Mapping[str, Any] | None = None
    folder: str | None = None

    def to_json(self) -> Json:
        place = {} if self.folder is None else {"grid": self.grid, "folder": self.folder}
        return {"label": self.label} | place | self.findings.to_json()


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Comparison(ReadsAsJson):
    """Several runs side by side.

    Attributes:
        scores: The interquartile mean over seeds of each run, or of each setting of its sweep.
        study: The study's name, if the runs are one.
        changes: The settings by which that study departs from its file.
        report: The HTML file, once it is written.
    """

    runs: Sequence[MeasuredRun]
    scores: Sequence[GroupScore] = ()
    study: str | None = None
    changes: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    report: Path | None = None

    def to_json(self) -> Json:
        data: Json = {"format": FORMAT_VERSION, "scores": [one.to_json() for one in self.scores]}
        data |= {} if self.study is None else {"study": self.study, "changes": self.changes}
        data["runs"] = [run.to_json() for run in self.runs]
        return data | ({"report": str(self.report)} if self.report else {})

    def to_frame(self) -> "pd.DataFrame":
        """A row for each seed of each run, and for each of its reference agents."""
        import pandas as pd

        rows = [
            {"task": run.findings.task, "label": run.label, **(run.grid or {})} | row
            for run in self.runs
            for row in run.findings.to_frame().to_dict("records")
        ]
        return pd.DataFrame(rows)

    def __repr__(self) -> str:
        tasks = len({run.findings.task for run in self.runs})
        name = f"{self.study}: " if self.study else ""
        return f"Comparison({name}{len(self.runs)} run(s) on {tasks} task(s))"


def measure_member(run: Run, episodes: int | None, analyse: bool, keep: bool) -> Findings:
    """The scores and the probe of one run of a study, and if `analyse` the costly comparisons.

    A study is reported on again and again as it runs, so with `keep` the numbers are stored.
    """
    path = run.path / _CACHE
    request = [_CACHE_VERSION, run.snapshot_steps[-1:], run.seeds, run.total_steps]
    request += [episodes, analyse]
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads(path.read_text(encoding="utf-8"))
        if stored["request"] == request:
            return Findings.from_json(stored["results"])
    found = findings.with_probe(run, findings.evaluated(run, episodes))
    if analyse:
        found = findings.with_comparisons(run, found, episodes)
    if keep:
        write_atomically(path, to_json({"request": request, "results": found.to_json()}))
    return dataclasses.replace(found, pictures=None)
