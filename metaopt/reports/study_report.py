"""One report on many runs: a study's, or any folders to compare."""

import dataclasses
import logging
import os
from collections.abc import Sequence
from pathlib import Path

from metaopt._utils.checks import UsageError
from metaopt._utils.files import local_path, to_json
from metaopt.evaluation import findings
from metaopt.evaluation.comparisons import Comparison, GroupScore, MeasuredRun, measure_member
from metaopt.evaluation.findings import FrozenRun
from metaopt.evaluation.results import Findings
from metaopt.reports import beliefs, comparisons, curves, dissimilarities, grids, outputs, plotting
from metaopt.reports.groups import Group, by_task, csv_rows, groups_of, recipe_of
from metaopt.reports.page import Page, results_text
from metaopt.runs import manifests
from metaopt.runs.run import Run
from metaopt.training.study import MANIFEST, read_study

Folder = str | os.PathLike[str]
# With more on one task, a figure cannot be read. The tables and files hold them all.
_MAX_DRAWN = 30
_LOG = logging.getLogger(__name__)


def compare_runs(
    workdirs: Sequence[Run | Folder], output: Folder, episodes: int | None = None
) -> Comparison:
    """Write into `output` a report that compares some run folders, and return its numbers."""
    folder = findings.check_request(output, episodes)
    outputs.check_report(folder)
    opened = [FrozenRun(workdir) for workdir in workdirs]
    paths = [run.path.resolve() for run in opened]
    if len(set(paths)) < len(paths):
        raise UsageError("The same run folder is given twice.")
    page, measured, groups = Page(f"Comparison of {len(opened)} runs"), [], []
    for run, label in zip(opened, _shortest_names(paths), strict=True):
        results = findings.evaluated(run, episodes)
        measured.append(MeasuredRun(label, results))
        recipe = recipe_of(run.experiment)
        title = label if recipe in label else f"{recipe} ({label})"
        groups += groups_of(run, results, label, title=title)
    return _write(page, folder, Comparison(runs=measured, scores=_scores(groups)), groups)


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
    files: Folder | None = None,
    keep_if_current: bool = False,
) -> Comparison:
    """Write a study's report, however far it has run, and return its numbers.

    Args:
        files: A folder to which the runs' own Python or data files have moved.
        keep_if_current: Write nothing if the folder's report already shows these numbers.
    """
    folder = findings.check_request(output or workdir, episodes)
    outputs.check_report(folder)
    study, measured, groups = read_study(workdir), [], []
    for member in study.members:
        path = local_path(workdir) / member.folder
        config = member.experiment
        results = Findings(
            experiment=config["name"], task=config["task"], steps=0, total_steps=config["steps"]
        )
        if (path / manifests.FILE).exists():
            run = FrozenRun(Run(path, files=files))
            results = measure_member(run, episodes, study.header.analyse, keep=output is None)
            groups += groups_of(run, results, member.label, member.grid)
        measured.append(MeasuredRun(member.label, results, member.grid, member.folder))
    summary = Comparison(
        study=study.name, changes=study.changes, runs=measured, scores=_scores(groups)
    )
    if keep_if_current and _is_current(folder, summary):
        return dataclasses.replace(summary, report=folder / "report.html")
    page = Page(study.header.title)
    if study.header.about:
        page.paragraph(study.header.about)
    if study.changes:
        changes = ", ".join(f"{path}={value}" for path, value in study.changes.items())
        page.notice(
            f"Scaled down or altered: these are not the study's own settings, but {changes}."
        )
    return _write(page, folder, summary, groups)


def _scores(groups: Sequence[Group]) -> list[GroupScore]:
    return [
        GroupScore(g.task, g.label, g.grid, g.measure.name, g.estimate, len(g.seeds))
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


def _write(page: Page, folder: Path, summary: Comparison, groups: Sequence[Group]) -> Comparison:
    _LOG.info("Writing the report.")
    measured = summary.runs
    _add_progress(page, measured)
    if lost := [f"{g.task_title}, {g.name}" for g in groups if any(e.nan for e in g.seeds)]:
        page.notice(
            f"Some seeds turned NaN, in: {'; '.join(lost)}. They have no score, so the summaries "
            "cover the others, and flatter these runs."
        )
    if groups:
        with plotting.style():
            _add_scores(page, groups)
            beliefs.add_comparison(page, groups)
            _add_analyses(page, groups, measured)
    _add_notes(page, measured)
    changed = {"changes": to_json(dict(summary.changes))} if summary.changes else {}
    path = page.write(folder, summary.to_json(), [row | changed for row in csv_rows(groups)])
    return dataclasses.replace(summary, report=path)


def _add_notes(page: Page, measured: Sequence[MeasuredRun]) -> None:
    """Each remark once, with the experiments that it is about."""
    about: dict[str, dict[str, None]] = {}
    for run in measured:
        for note in (*run.findings.notes, *run.findings.left_out):
            about.setdefault(note, {})[run.findings.title] = None
    if about:
        page.heading("Notes")
    for note, titles in about.items():
        page.paragraph(f"{', '.join(titles)}: {note}")


def _add_progress(page: Page, measured: Sequence[MeasuredRun]) -> None:
    unfinished = [run for run in measured if run.findings.steps < run.findings.total_steps]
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


def _add_scores(page: Page, groups: Sequence[Group]) -> None:
    page.heading("Scores")
    captions = " ".join(dict.fromkeys(group.measure.caption for group in groups))
    episodes = " or ".join(f"{n:,}" for n in sorted({g.results.episodes or 0 for g in groups}))
    sentences = [
        f"Each seed is scored on {episodes} episodes that training has not seen.",
        captions,
    ]
    if any(group.results.references for group in groups):
        sentences.append("Reference agents are in brackets.")
    if any(len(group.seeds) > 1 for group in groups):
        sentences.append(comparisons.INTERVAL_METHOD)
    if any(group.bounds for group in groups):
        sentences.append("Where the optimal value is only bounded, so is the median seed's gap.")
    page.paragraph(" ".join(sentences))
    comparisons.add_table(page, groups)
    grids.add_figures(page, groups)
    tasks = by_task(groups)
    if len(tasks) > _MAX_DRAWN or max(map(len, tasks)) > _MAX_DRAWN:
        page.paragraph(
            f"Figures of single runs show the first {_MAX_DRAWN} tasks and runs of each."
        )
    drawn = [group for task in tasks[:_MAX_DRAWN] for group in task[:_MAX_DRAWN]]
    comparisons.add_intervals(page, drawn)
    page.heading("Training")
    curves.add_learning_curves(page, drawn)
    curves.add_ais_errors(page, drawn)


def _add_analyses(page: Page, groups: Sequence[Group], measured: Sequence[MeasuredRun]) -> None:
    analysed = [group for group in groups if any(entry.comparisons for entry in group.seeds)]
    if not analysed:
        return
    page.heading("Behaviour and structure")
    episodes = max(run.findings.analysis_episodes or 0 for run in measured)
    text = (
        f"These compare each network with the optimal agent, on {episodes:,} held-out episodes: in "
        "its outputs, and in how well each agent's state can be mapped to the other's."
    )
    if any(run.findings.compared_with == "gittins" for run in measured):
        text += (
            " As in Mikulik et al., the Gittins agent counts as optimal on bandits that have one."
        )
    page.paragraph(text)
    dissimilarities.add_figure(page, analysed[: 4 * _MAX_DRAWN])
    dissimilarities.add_table(page, analysed, dissimilarities.DISSIMILARITIES, "The numbers")
    dissimilarities.add_explained_variance(page, analysed)
