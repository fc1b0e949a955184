"""The report on recorded trials: a page, and CSV files by trial, episode and subject."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator

from metaopt._utils.checks import UsageError
from metaopt._utils.files import local_path, replacing
from metaopt.reports import outputs, plotting
from metaopt.reports.page import Page, show, show_range
from metaopt.trials.scores import TrialScores, players

TABLES = {name: f"gaps_by_{name[:-1]}.csv" for name in ("trials", "episodes", "subjects")}
_MAX_NAMED_SUBJECTS = 50
_MAX_LISTED_ROWS = 1000
_MAX_HORIZON_PANELS = 4


def write_trial_report(scores: TrialScores, output: str | os.PathLike[str]) -> Path:
    folder = checked_folder(output, scores.source)
    page = Page(f"Recorded choices{f' in {Path(scores.source).name}' if scores.source else ''}")
    _add_summary(page, scores)
    with plotting.style():
        _add_trials(page, scores)
        _add_subjects(page, scores)
    _add_misses(page, scores)
    page.paragraph(f"All the numbers are beside this page, in {', '.join(TABLES.values())}.")
    results = scores.to_dict()
    keys = "gap", "gap_stderr", "gap_low", "gap_high"
    gaps = {"recorded": {name: results[name] for name in keys}} | scores.references
    page.check(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for name, file in TABLES.items():
        _write_csv(getattr(scores, name), folder / file)
    return page.write(folder, results, [{"player": name} | row for name, row in gaps.items()])


def checked_folder(output: str | os.PathLike[str], source: str | None) -> Path:
    """Refuse a folder in which the report would replace the data, or another kind of report."""
    folder = local_path(output)
    outputs.check_report(folder, TABLES.values())
    names = [*outputs.REPORT_FILES, *TABLES.values()]
    there = [folder / name for name in names if (folder / name).exists()]
    is_data = source and any(path.resolve() == local_path(source).resolve() for path in there)
    if is_data or (there and not (folder / TABLES["trials"]).exists()):
        raise UsageError(f"The report would replace {there[0]}. Give it another folder.")
    return folder


def _write_csv(table: pd.DataFrame, path: Path) -> None:
    # The optimum's tables have no more digits than float32, which is also quicker to write.
    computed = [name for name in table.columns if name.startswith(("gap", "slack", "q_", "p_"))]
    table = table.astype(dict.fromkeys(computed, "float32"))
    for name in table.columns.intersection(["subject", "episode", "choice"]):
        # A spreadsheet would run such text as a formula.
        texts = pd.Series(table[name].unique())
        formulas = texts[texts.str.match("[=+@-]") & ~texts.str.fullmatch(r"[+-]\d+(\.\d+)?")]
        if len(formulas):
            table[name] = table[name].mask(table[name].isin(formulas), "'" + table[name])
    with replacing(path) as file:
        table.to_csv(file, index=False, encoding="utf-8")


def _add_summary(page: Page, scores: TrialScores) -> None:
    interval = show_range(*scores.gap_interval)
    error = f", with a 95% interval over {scores.stderr_over} of {interval}"
    page.answer(
        f"{scores.trials['optimal'].mean():.0%} of the choices were optimal. "
        f"An episode loses {show(scores.gap)} to the Bayes-optimal player"
        f"{error if np.isfinite(scores.gap_stderr) else ''}."
    )
    if scores.bounds:
        page.notice(str(scores.bounds))
    for warning in scores.warnings:
        page.notice(warning)
    page.paragraph(
        "A trial's gap is the expected reward that its choice gives up, against the best choice "
        "after the same history, if play is optimal from then on. It is summed over an episode, "
        "with the discount given below. A reference player's gap is what it would have "
        "given up by choosing after each of the same recorded histories."
    )
    rows = [["recorded choices", scores.gap, scores.gap_stderr, interval]]
    for name, row in scores.references.items():
        rows.append(
            [name, row["gap"], row["gap_stderr"], show_range(row["gap_low"], row["gap_high"])]
        )
    page.table(["player", "gap per episode", "standard error", "95% interval"], rows)
    page.heading("How the data were read")
    for aspect, how in scores.reading.items():
        page.paragraph(f"{aspect.capitalize()}: {how}.")


def _add_trials(page: Page, scores: TrialScores) -> None:
    trials = scores.trials[scores.trials["status"] == "scored"]
    groups = {f"horizon {horizon}": part for horizon, part in trials.groupby("horizon")}
    if len(groups) > _MAX_HORIZON_PANELS:
        groups = {"all horizons": trials}
    figure, panels = plotting.panels(len(groups))
    for axes, (title, part) in zip(panels, groups.items(), strict=True):
        by_trial = part.groupby(part["step"] + 1)
        means, errors = by_trial["gap"].mean(), by_trial["gap"].sem()
        axes.fill_between(means.index, means - errors, means + errors, alpha=0.25, linewidth=0)
        axes.plot(means, marker="o", markersize=3, zorder=3, label="recorded choices")
        for name in players(trials):
            lone: dict = {"marker": "_", "markersize": 30} if len(means) == 1 else {}
            axes.plot(by_trial[f"gap_{name}"].mean(), label=name, **_style(name), **lone)
        axes.set(title=title, xlabel="trial within the episode", ylabel="mean gap", ylim=(0, None))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    plotting.shared_legend(figure)
    page.heading("By trial")
    caption = "The mean gap at each trial, with a band of one standard error over episodes."
    page.figure("gap_by_trial", figure, f"{caption} The optimal player's gap is 0.")


def _add_subjects(page: Page, scores: TrialScores) -> None:
    page.heading("By subject")
    subjects = scores.subjects.dropna(subset="gap").sort_values("gap", ignore_index=True)
    if len(subjects) > 1:
        figure, (axes,) = plotting.panels(1)
        named = len(subjects) <= _MAX_NAMED_SUBJECTS
        errors = subjects["gap_stderr"] if named else None
        axes.errorbar(
            subjects.index, subjects["gap"], errors, fmt="o", markersize=3, label="subject"
        )
        for name, row in scores.references.items():
            axes.axhline(row["gap"], label=name, **_style(name))
        if named:
            labels = [plotting.literal(name) for name in subjects["subject"]]
            axes.set_xticks(subjects.index, labels, rotation=90, fontsize=7)
        axes.set(xlabel="subjects, by gap", ylabel="gap per episode", ylim=(0, None))
        plotting.shared_legend(figure)
        caption = "Each subject's mean gap" + (", with its standard error" if named else "")
        page.figure("gap_by_subject", figure, f"{caption}. Lines are means over all episodes.")
    _add_table(page, scores.subjects, "subjects")


def _add_misses(page: Page, scores: TrialScores) -> None:
    missed = scores.trials[scores.trials["status"] == "missed"]
    if len(missed):
        page.heading("Missed trials")
        _add_table(page, missed[["subject", "episode", "trial", "row"]], "missed trials")


def _add_table(page: Page, table: pd.DataFrame, what: str) -> None:
    shown = table.head(_MAX_LISTED_ROWS)
    summary = f"{'All' if len(shown) == len(table) else 'The first'} {len(shown):,} {what}"
    header = [name.replace("_", " ") for name in table.columns]
    page.table(header, shown.to_dict("split")["data"], folded=summary if len(shown) > 10 else "")


def _style(player: str) -> dict:
    order = ("gittins", "greedy", "thompson", "ucb", "random")
    dashes = ("--", ":", "-.", (0, (5, 1, 1, 1, 1, 1)), (0, (5, 3)))
    place = order.index(player)
    return {"color": plotting.COLOURS[place + 1], "linestyle": dashes[place], "linewidth": 1.2}
