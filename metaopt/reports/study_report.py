"""One report on many runs: a study's, or any folders to compare."""

import dataclasses
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from metaopt._utils.checks import UsageError
from metaopt._utils.files import local_path, to_json
from metaopt.analysis.statistics import Estimate
from metaopt.config.conditions import Conditions, load_conditions
from metaopt.config.experiment import Experiment
from metaopt.evaluation.out_of_distribution import check_runs
from metaopt.evaluation.results import Json
from metaopt.evaluation.scored_run import FrozenRun
from metaopt.reports import outputs, plotting, ranking_page, scores, sections
from metaopt.reports.findings import (
    FORMAT_VERSION,
    Findings,
    measure_member,
    measure_run,
    with_tests,
)
from metaopt.reports.groups import Group, by_test, csv_rows, groups_of, recipe_of, split_by_sweep
from metaopt.reports.page import Page, results_text
from metaopt.reports.ranking import Ranking, rank
from metaopt.reports.section import Depth
from metaopt.runs import manifests
from metaopt.runs.run import Run
from metaopt.training import records
from metaopt.training.study import MANIFEST, StoredMember, read_study

if TYPE_CHECKING:
    import pandas as pd

Folder = str | os.PathLike[str]


class GroupScore(NamedTuple):
    """The seeds of one run that were trained alike."""

    task: str
    label: str
    grid: Mapping[str, Any]
    measure: str
    estimate: Estimate
    seeds: int
    parameters: int | None = None
    memory_size: int | None = None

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
class Comparison:
    """Several runs side by side.

    Attributes:
        scores: The interquartile mean over seeds of each run, or of each setting of its sweep.
        test_scores: The same under each test condition, by its name.
        study: The study's name, if the runs are one.
        changes: The settings by which that study departs from its file.
        ranking: Of the entrants, if the study has any.
        report: The HTML file, once it is written.
    """

    runs: Sequence[MeasuredRun]
    scores: Sequence[GroupScore] = ()
    test_scores: Mapping[str, Sequence[GroupScore]] = dataclasses.field(default_factory=dict)
    study: str | None = None
    changes: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    ranking: Ranking = dataclasses.field(default_factory=Ranking)
    report: Path | None = None

    @classmethod
    def of(
        cls, runs: Sequence[MeasuredRun], groups: Sequence[Group], **fields: Any
    ) -> "Comparison":
        tested = {name: _scores(some) for name, some in by_test(groups).items()}
        return cls(runs=runs, scores=_scores(groups), test_scores=tested, **fields)

    @property
    def unfinished(self) -> list[MeasuredRun]:
        return [run for run in self.runs if run.findings.steps < run.findings.total_steps]

    @property
    def changes_label(self) -> str:
        return ", ".join(f"{path}={value}" for path, value in self.changes.items())

    def to_json(self) -> Json:
        """The content of results.json."""
        data: Json = {"format": FORMAT_VERSION, "scores": [one.to_json() for one in self.scores]}
        if tested := self.test_scores.items():
            data["test_scores"] = {name: [one.to_json() for one in some] for name, some in tested}
        data |= {} if self.study is None else {"study": self.study, "changes": self.changes}
        if standings := self.ranking.standings:
            data["ranking"] = [standing.to_json() for standing in standings]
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


def compare_runs(
    workdirs: Sequence[Run | Folder],
    output: Folder,
    episodes: int | None = None,
    tests: Conditions | None = None,
) -> Comparison:
    """Write into `output` a report that compares some run folders, and return its numbers."""
    folder = outputs.check_request(output, episodes)
    outputs.check_report(folder)
    opened = [FrozenRun(workdir) for workdir in workdirs]
    paths = [run.path.resolve() for run in opened]
    if len(set(paths)) < len(paths):
        raise UsageError("The same run folder is given twice.")
    check_runs(opened, tests or {})
    page, measured, groups = Page(f"Comparison of {len(opened)} runs"), [], []
    for run, label in zip(opened, _shortest_names(paths), strict=True):
        results = with_tests(
            measure_run(run, episodes, Depth.COMPARISON), run, tests or {}, episodes
        )
        measured.append(MeasuredRun(label, results))
        recipe = recipe_of(run.experiment)
        title = label if recipe in label else f"{recipe} ({label})"
        groups += groups_of(run, results, label, title=title)
    return _write_page(page, folder, Comparison.of(measured, groups), groups)


def _shortest_names(paths: Sequence[Path]) -> list[str]:
    """The fewest last parts that tell the paths apart."""
    length = 1
    while len({path.parts[-length:] for path in paths}) < len(paths):
        length += 1
    return [Path(*path.parts[-length:]).as_posix() for path in paths]


def report_study(
    workdir: Folder,
    *,
    output: Folder | None = None,
    episodes: int | None = None,
    tests: Conditions | None = None,
    files: Folder | None = None,
    keep_if_current: bool = False,
) -> Comparison:
    """Write a study's report, however far it has run, and return its numbers.

    Args:
        tests: Conditions beside the study's own, or in the place of those with the same names.
        files: A folder to which the runs' own Python or data files have moved.
        keep_if_current: Write nothing if the folder's report already shows these numbers.
    """
    folder = outputs.check_request(output or workdir, episodes)
    outputs.check_report(folder)
    study, measured, groups = read_study(workdir), [], []
    header = study.header
    if tests:
        paths = [local_path(workdir) / member.folder for member in study.members]
        check_runs((Run(x, files=files) for x in paths if (x / manifests.FILE).exists()), tests)
    own = load_conditions(study.tests, local_path(workdir))
    if files is not None:
        own = {name: condition.moved_to(local_path(files)) for name, condition in own.items()}
    tests = {**own, **(tests or {})}
    for member in study.members:
        path = local_path(workdir) / member.folder
        config = member.experiment
        results = Findings(
            experiment=config["name"], task=config["task"], steps=0, total_steps=config["steps"]
        )
        if (path / manifests.FILE).exists():
            run = FrozenRun(Run(path, files=files))
            results = measure_member(
                run, episodes, header.analyse, output is None, tests, header.probe
            )
            groups += groups_of(run, results, member.label, member.grid)
        elif recorded := _recorded(member, local_path(workdir)):
            experiment, record = recorded
            untested = ["A stored record has no test scores. --norecords trains it."] * bool(tests)
            results = Findings.from_json(record["results"], recorded=True, untested=untested)
            rows = records.metric_rows(record)
            groups += split_by_sweep(member.label, member.grid, experiment, results, rows)
        measured.append(MeasuredRun(member.label, results, member.grid, member.folder))
    ranking = rank(groups, header.rank) if header.rank else Ranking()
    summary = Comparison.of(
        measured, groups, study=study.name, changes=study.changes, ranking=ranking
    )
    if keep_if_current and _is_current(folder, summary):
        return dataclasses.replace(summary, report=folder / "report.html")
    page = Page(header.title)
    if header.about:
        page.paragraph(header.about)
    if study.changes:
        changes = summary.changes_label
        page.notice(
            f"Scaled down or altered: these are not the study's own settings, but {changes}."
        )
    return _write_page(page, folder, summary, groups)


def _recorded(member: StoredMember, study: Path) -> tuple[Experiment, records.Record] | None:
    if not (file := records.path_in(study / records.COPIES, member.folder)).is_file():
        return None
    experiment = Experiment.from_settings(member.experiment)
    record = records.record_of(experiment, file)
    return (experiment, record) if record else None


def _scores(groups: Sequence[Group]) -> list[GroupScore]:
    return [
        GroupScore(g.task, g.label, g.grid, g.measure.name, g.estimate, len(g.seeds), *g.sizes)
        for g in groups
    ]


def _is_current(folder: Path, summary: Comparison) -> bool:
    """The page is written last, so one that is older than its sources is left from before."""
    files = [folder / name for name in (*outputs.REPORT_FILES, MANIFEST)]
    if not all(path.exists() for path in files):
        return False
    page, *sources = (path.stat().st_mtime_ns for path in files)
    stored = (folder / "results.json").read_bytes()
    return page >= max(sources) and stored == results_text(summary.to_json()).encode()


def _write_page(
    page: Page, folder: Path, summary: Comparison, groups: Sequence[Group]
) -> Comparison:
    logging.getLogger(__name__).info("Writing the report.")
    _add_progress(page, summary)
    if lost := [f"{g.task_title}, {g.name}" for g in groups if any(e.nan for e in g.seeds)]:
        page.notice(
            f"Some seeds turned NaN, in: {'; '.join(lost)}. They have no score, so the summaries "
            "cover the others, and flatter these runs."
        )
    drawn = [group.as_own_task() for group in groups] if summary.ranking else groups
    if drawn:
        with plotting.style():
            ranking_page.add_ranking(page, summary.ranking)
            scores.add_study_scores(page, drawn)
            for section in sections.SECTIONS:
                section.draw_study(page, drawn)
    _add_notes(page, summary.runs)
    changed = {"changes": to_json(dict(summary.changes))} if summary.changes else {}
    path = page.write(folder, summary.to_json(), [row | changed for row in csv_rows(groups)])
    return dataclasses.replace(summary, report=path)


def _add_notes(page: Page, measured: Sequence[MeasuredRun]) -> None:
    """Each remark once, with the experiments that it is about."""
    about: dict[str, dict[str, None]] = {}
    for run in measured:
        for note in (*run.findings.notes, *run.findings.left_out, *run.findings.untested):
            about.setdefault(note, {})[run.findings.title] = None
    if about:
        page.heading("Notes")
    for note, titles in about.items():
        page.paragraph(f"{', '.join(titles)}: {note}")


def _add_progress(page: Page, summary: Comparison) -> None:
    measured, unfinished = summary.runs, summary.unfinished
    if not unfinished:
        return
    done = sum(run.findings.steps for run in measured)
    total = sum(run.findings.total_steps for run in measured)
    text = (
        f"Unfinished: {len(unfinished)} of {len(measured)} runs are short of their steps, and "
        f"{done / total:.0%} of all steps are done."
    )
    page.progress(text, done, total)
    rows = [
        [run.folder or run.label, f"{run.findings.steps:,}", f"{run.findings.total_steps:,}"]
        for run in unfinished
    ]
    page.table(["run", "step", "of"], rows, folded="The unfinished runs")
