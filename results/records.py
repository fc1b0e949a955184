"""One small JSON file for each finished run of a study: `results/STUDY/RUN.json`."""

import json
from pathlib import Path
from typing import Any

from metaopt._utils.files import to_json
from metaopt.evaluation.scored_run import FrozenRun
from metaopt.reports.findings import Findings, measure_member
from metaopt.reports.groups import Group, split_by_sweep
from metaopt.training.records import Record, metric_rows, path_in
from metaopt.training.study import Member, Study, load_study

FOLDER = Path(__file__).parent
FORMAT_VERSION = 1
_CURVES = ("gap", "return", "log_loss", "reward_error", "transition_error")


def path_of(study: Study, member: Member, folder: Path = FOLDER) -> Path:
    return path_in(folder / study.name, member.folder)


def store(study: Study, member: Member, run: FrozenRun, folder: Path = FOLDER) -> None:
    rows = run.metrics()
    steps = sorted({row["step"] for row in rows})
    by_place = {(row["seed"], row["step"]): row for row in rows}
    curves = {
        name: [[by_place.get((seed, step), {}).get(name) for step in steps] for seed in run.seeds]
        for name in _CURVES
        if any(name in row for row in rows)
    }
    found = measure_member(run, None, study.header.analyse, True, study.tests, study.header.probe)
    record = {name: run.manifest[name] for name in ("experiment", "backend", "device", "versions")}
    record |= {
        "results": _rounded(found.to_json(), 6),
        "steps": steps,
        "curves": _rounded(curves, 4),
    }
    if "transition_error" in curves and (moments := run.params().get("normaliser")):
        # The unit of each seed's `transition_error`, as a root mean square over the entries.
        record["observation_spread"] = _rounded(moments.variance.mean(-1) ** 0.5, 4)
    lines = [f' "{name}": {to_json(value)}' for name, value in record.items()]
    path = path_of(study, member, folder)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'{{\n "format": {FORMAT_VERSION},\n' + ",\n".join(lines) + "\n}\n")


def _rounded(data: Any, digits: int) -> Any:
    return json.loads(to_json(data), parse_float=lambda text: float(f"{float(text):.{digits}g}"))


def records(name: str) -> list[tuple[Member, Record]]:
    """Those of a pinned study's runs that have been stored."""
    study = load_study(name)
    paths = [(member, path_of(study, member)) for member in study.members]
    return [(member, json.loads(path.read_text())) for member, path in paths if path.exists()]


def groups(name: str) -> list[Group]:
    """The records as a report takes them."""
    found = []
    for member, record in records(name):
        found += split_by_sweep(
            member.label,
            member.grid,
            member.experiment,
            Findings.from_json(record["results"]),
            metric_rows(record),
        )
    return found
