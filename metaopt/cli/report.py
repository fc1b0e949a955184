"""Write report.html for a run or a study, finished or not, or compare several runs."""

from collections.abc import Mapping
from typing import Any

from absl import flags

from metaopt.cli.common import Output, define_path, define_whole_number, required, table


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
    from metaopt.config import settings
    from metaopt.evaluation.results import COMPARISONS, STAGES, Findings
    from metaopt.reports.report import report

    results = report(
        required(args, "workdir"), output=args.output, episodes=args.episodes, files=args.files
    )
    if not isinstance(results, Findings):
        return joint_output(results)
    parts = [as_text(results)] if results["seeds"] else []
    for part in results.by_swept_value():
        title = f"median over seeds {part.swept_label}".rstrip()
        if part["final"]:
            before, after = (settings.flattened(part[stage]) for stage in STAGES)
            rows = [[label, before[name], after[name]] for name, label in COMPARISONS.items()]
            parts.append(table([title, "untrained", "trained"], rows))
        if probe := part.probe:
            header = [title, "untrained", "trained", "shuffled"]
            parts.append(table(header, [["belief probe, 1 - R²", *probe]]))
    parts += [*results["left_out"], f"Report: {results['report']}"]
    return Output(dict(results), "\n\n".join(parts))


def joint_output(results: Mapping[str, Any]) -> Output:
    from metaopt.evaluation.results import task_title

    rows = [
        [
            " ".join(
                [task_title(s["task"]), s["label"], *(f"{k}={v}" for k, v in s["grid"].items())]
            ),
            *(s[name] for name in ("measure", "iqm", "low", "high")),
            f"{s['count']} of {s['seeds']}",
        ]
        for s in results["scores"]
    ]
    parts = [table(["run", "measure", "interquartile mean", "2.5%", "97.5%", "seeds"], rows)]
    if unfinished := sum(run["steps"] < run["total_steps"] for run in results["runs"]):
        parts.append(f"Unfinished: {unfinished} of {len(results['runs'])} runs.")
    if changes := results.get("changes"):
        parts.append("Scaled down or altered: " + ", ".join(f"{k}={v}" for k, v in changes.items()))
    return Output(dict(results), "\n\n".join([*parts, f"Report: {results['report']}"]))
