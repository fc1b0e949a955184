"""The report on one run."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from metaopt.analysis import statistics
from metaopt.analysis.results import TRUST_NOTES
from metaopt.analysis.structure import FITTING_EPISODES
from metaopt.config import settings
from metaopt.evaluation import findings
from metaopt.evaluation.results import Entry, Findings, Pictures, SeedEntry
from metaopt.reports import (
    beliefs,
    comparisons,
    convergence,
    curves,
    dissimilarities,
    examples,
    grids,
    outputs,
    plotting,
    states,
)
from metaopt.reports.groups import Group, csv_rows, groups_of, median_bounds
from metaopt.reports.page import Page, show, show_range
from metaopt.reports.references import display_name
from metaopt.reports.seed_tables import SeedColumns
from metaopt.runs.run import Run
from metaopt.types import Spec

_BOUNDS = "bounds on the true gap"


def report_run(
    workdir: Run | str | os.PathLike[str],
    *,
    output: str | os.PathLike[str] | None = None,
    episodes: int | None = None,
) -> Findings:
    """Write a run's report, by default into its own folder, and return its numbers.

    Args:
        episodes: For every measure. By default the score has as many as in `evaluate`, and each
            analysis 500.
    """
    own_folder = workdir.path if isinstance(workdir, Run) else workdir
    folder = findings.check_request(output or own_folder, episodes)
    outputs.check_report(folder)
    run = findings.FrozenRun(workdir)
    results = findings.measure_run(run, episodes)
    return dataclasses.replace(results, report=write_page(run, results, folder))


def write_page(run: Run, results: Findings, folder: Path) -> Path:
    groups = groups_of(run, results)
    page = Page(results.title)
    with plotting.style():
        _add_answer(page, results, groups)
        beliefs.add_run(page, groups, results.pictures)
        if results.compared_with and (pictures := results.pictures):
            analysed = [group for group in groups if any(e.comparisons for e in group.seeds)]
            spec, reference = run.env.spec, display_name(results.compared_with)
            episodes = results.analysis_episodes or 0
            _add_behaviour(page, spec, reference, episodes, analysed, pictures)
            convergence.add_section(page, results, spec, reference)
            _add_structure(page, spec, reference, episodes, analysed, pictures)
        page.heading("Training")
        curves.add_ais_errors(page, groups)
        curves.add_diagnostics(page, groups)
    _add_record(page, run)
    return page.write(folder, results.to_json(), list(csv_rows(groups, agent="network")))


def _add_answer(page: Page, results: Findings, groups: Sequence[Group]) -> None:
    steps, total, seeds = results.steps, results.total_steps, results.seeds
    lost = [str(entry.seed) for entry in seeds if entry.nan]
    if seeds:
        page.answer(headline(results))
    if steps < total:
        text = f"Unfinished: at step {steps:,} of {total:,} ({steps / total:.0%})."
        if seeds:
            text += " Below, “trained” means this step."
        page.progress(text, steps, total)
    if lost:
        page.notice(
            f"Turned NaN: seed {', '.join(lost)}. Such a seed has no score, and the summaries and "
            "analyses cover the others."
        )
    if seeds:
        _add_scores(page, results, groups)
    if len(groups) > 1:
        comparisons.add_intervals(page, groups)
        grids.add_figures(page, groups)
    curves.add_learning_curves(page, groups)
    for reason in results.left_out:
        page.paragraph(reason)


def headline(results: Findings) -> str:
    text = " ".join(_score_sentence(part) for part in results.by_swept_value())
    others = [
        f"{display_name(name)} {show(entry.value)}"
        for name, entry in _best_first(results)
        if name != "optimal"
    ]
    return f"{text} Reference agents: {', '.join(others)}." if others else text


def _score_sentence(part: Findings) -> str:
    measure, among = part.measure, f" with {part.swept_label}" if part.swept else ""
    spread = statistics.spread([entry.value for entry in part.seeds])
    if measure is None or not spread.count:
        return f"No seed{among} has a score: all turned NaN."
    unit = " nats" if measure.unit == "nats" else ""
    score = show(spread.median)
    if bounds := median_bounds(part.seeds):
        score = f"between {show(bounds[0])} and {show(bounds[1])}"
    seeds = f"as the median of {spread.count} seeds" if spread.count > 1 else "with one seed"
    return f"The {measure.title}{among} is {score}{unit} per episode, {seeds}."


def _best_first(results: Findings) -> list[tuple[str, Entry]]:
    rising = sorted(results.references.items(), key=lambda item: item[1].value)
    return rising if results.measure and results.measure.lower_is_better else rising[::-1]


def _add_scores(page: Page, results: Findings, groups: Sequence[Group]) -> None:
    measure, columns = groups[0].measure, SeedColumns(groups)
    trust = TRUST_NOTES[results.optimum] if results.optimum else ""
    page.paragraph(
        f"{measure.caption} It is measured at step {results.steps:,}, on "
        f"{results.episodes:,} episodes that training has not seen. {trust}".rstrip()
    )
    for warning in results.notes:
        page.notice(warning)
    rows: list[list[Any]] = []
    for group in groups:
        # With several seeds, each one's standard error is in the next table.
        stderr = group.seeds[0].stderr if columns.most == 1 else ""
        bounds = show_range(*group.bounds) if group.bounds else ""
        own = [*columns.cells(group.values), stderr, bounds, columns.count(group.counted)]
        rows.append([group.name, *own, _note(group.seeds[0]) if columns.most == 1 else ""])
    for name, entry in _best_first(results):
        stderr = entry.stderr if columns.most == 1 else ""
        bounds = _bounds(entry) if any(group.bounds for group in groups) else ""
        rows.append([display_name(name), *columns.single(entry.value), stderr, bounds, "", ""])
    header = ["agent", *columns.header(measure.label), "standard error", _BOUNDS, "seeds", "note"]
    page.table(header, rows)
    if columns.most > 1:
        each = [
            [entry.seed, group.name, entry.value, entry.stderr, _bounds(entry), _note(entry)]
            for group in groups
            for entry in group.seeds
        ]
        header = ["seed", "agent", measure.label, "standard error", _BOUNDS, "note"]
        page.table(header, each, folded="Each seed")


def _bounds(entry: Entry) -> str:
    return "" if entry.lower is None else show_range(entry.lower, entry.upper)


def _note(entry: SeedEntry) -> str:
    if entry.nan:
        return "turned NaN"
    return f"{entry.diverged} episodes diverged" if entry.diverged else ""


def _add_behaviour(
    page: Page,
    spec: Spec,
    reference: str,
    episodes: int,
    groups: Sequence[Group],
    pictures: Pictures,
) -> None:
    page.heading("Behaviour: does it act like the optimal agent?")
    meaning = "the KL divergence from the optimal prediction, in nats, summed over an episode"
    if not spec.forecast:
        meaning = (
            f"the absolute difference between the network's and the {reference} agent's expected "
            "discounted return, on the same random draws"
        )
    page.paragraph(
        f"Behavioural dissimilarity is {meaning}. It is a mean of {episodes:,} episodes."
    )
    if reference == "Gittins":
        page.paragraph(
            "As in Mikulik et al., the analyses from here on take the Gittins agent as optimal. It "
            "ignores the episode's end, so a network can beat it. The gap above is to the true "
            "optimum."
        )
    dissimilarities.add_table(page, groups, ["behaviour"])
    if pictures.examples:
        examples.add_figure(
            page, pictures.examples, spec, groups[0].title, reference, pictures.seed
        )


def _add_structure(
    page: Page,
    spec: Spec,
    reference: str,
    episodes: int,
    groups: Sequence[Group],
    pictures: Pictures,
) -> None:
    if not pictures.structures:
        return
    page.heading("Structure: does it compute the same thing?")
    page.paragraph(
        "A small MLP maps each agent's state to the other's, and the result is implanted in that "
        "other agent. The state error is the map's mean squared error, where always guessing the "
        "mean scores 1. The output error is the behavioural dissimilarity between the first "
        "agent's own decisions and those that the implanted state gives. The maps are fitted on "
        f"{FITTING_EPISODES} episodes and measured on {episodes:,} "
        "others. An untrained network can also remember its inputs, so compare with that."
    )
    if spec.forecast == "lomax":
        page.paragraph(
            "The optimal state holds the sum of the observations. Where that has a heavy tail, a "
            "few episodes set its whitened scale, and these errors stay large for a good network."
        )
    dissimilarities.add_table(page, groups, dissimilarities.DISSIMILARITIES[1:])
    for stage, label in ("final", "trained"), ("init", "untrained"):
        states.add_figure(page, pictures.structures[stage], spec, reference, label, pictures.seed)
    dissimilarities.add_explained_variance(page, groups)


def _add_record(page: Page, run: Run) -> None:
    record = {name: run.manifest.get(name) for name in ("backend", "device", "versions")}
    rows = settings.flattened(run.experiment.to_settings() | record).items()
    shown = [(name, str(value)) for name, value in rows if value is not None]
    page.table(["setting", "value"], shown, folded="Settings, hardware and versions")
