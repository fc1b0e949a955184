"""Write report.html for a run or a study, finished or not, or compare several runs."""

from typing import TYPE_CHECKING

from absl import flags

from metaopt.cli.common import Output, define_path, define_whole_number, required, table

if TYPE_CHECKING:
    from metaopt.reports.study_report import Comparison


def define_flags(args: flags.FlagValues) -> None:
    flags.DEFINE_multi_string(
        "workdir", [], "A run's or a study's folder. Repeat it to compare runs.", flag_values=args
    )
    define_path(args, "output", "The folder to write into; by default the one workdir.")
    define_path(args, "files", "A folder to which the runs' own Python or data files have moved.")
    define_episodes(args)


def define_episodes(args: flags.FlagValues) -> None:
    define_whole_number(
        args,
        "episodes",
        "The episodes behind every measure. By default the score has as many as in `evaluate`, and "
        "each analysis 500.",
    )


def run(args: flags.FlagValues) -> Output:
    from metaopt.cli.results import as_text
    from metaopt.reports.report import report

    results = report(
        required(args, "workdir"), output=args.output, episodes=args.episodes, files=args.files
    )
    from metaopt.reports.findings import Findings
    from metaopt.reports.sections import SECTIONS

    if not isinstance(results, Findings):
        return joint_output(results)
    parts = [as_text(results)] if results.seeds else []
    for part in results.by_swept_value():
        title = f"median over seeds {part.swept_label}".rstrip()
        tables = filter(None, (section.tabulate(part) for section in SECTIONS))
        parts += [table([title, *columns], rows) for columns, rows in tables]
    parts += [*results.left_out, f"Report: {results.report}"]
    return Output(results.to_json(), "\n\n".join(parts))


def joint_output(results: "Comparison") -> Output:
    from metaopt.evaluation.results import task_title

    rows = []
    for task, label, grid, measure, (iqm, low, high, count), seeds in results.scores:
        name = " ".join([task_title(task), label, *(f"{k}={v}" for k, v in grid.items())])
        rows.append([name, measure, iqm, low, high, f"{count} of {seeds}"])
    parts = [table(["run", "measure", "interquartile mean", "2.5%", "97.5%", "seeds"], rows)]
    if results.unfinished:
        parts.append(f"Unfinished: {len(results.unfinished)} of {len(results.runs)} runs.")
    if results.changes:
        parts.append(f"Scaled down or altered: {results.changes_label}")
    return Output(results.to_json(), "\n\n".join([*parts, f"Report: {results.report}"]))
