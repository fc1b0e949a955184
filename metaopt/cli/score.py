"""Score bandit choices that people, animals or language models made, from a file of trials.

It prints how the file was read and the gap to the Bayes-optimal player, and writes a report and
CSV files with the gap of each trial, episode and subject.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from absl import flags

from metaopt._utils.checks import UsageError
from metaopt.cli.common import (
    Output,
    define_path,
    define_set,
    define_whole_number,
    parse_settings,
    required,
    table,
)
from metaopt.cli.fitting import define_fit_flags, fit_settings

_MAX_PRINTED_SUBJECTS = 50


def define_flags(args: flags.FlagValues) -> None:
    define_path(args, "trials", "A CSV or TSV file with one row for each trial.")
    define_path(args, "task", "The bandit that was played, such as bandit_gaussian_wide.")
    define_set(args, "--set=variance=64")
    flags.DEFINE_multi_string(
        "column",
        [],
        "ROLE=NAME, for a column that lacks a usual name. The roles are subject, episode, trial, "
        "choice, reward, forced, free and forced_arm. With no NAME, no column has that role.",
        flag_values=args,
    )
    flags.DEFINE_list("arms", None, "The arms' labels, in the task's order.", flag_values=args)
    flags.DEFINE_list("missed", [], "Choices that stand for a missed trial.", flag_values=args)
    define_whole_number(args, "forced", "This many trials at each episode's start were forced.", 0)
    flags.DEFINE_bool(
        "fixed_horizon",
        False,
        "Episodes shorter than the task's horizon were cut short. By default each episode's "
        "horizon is its own length.",
        flag_values=args,
    )
    flags.DEFINE_string("encoding", None, "If the file is not UTF-8 or UTF-16.", flag_values=args)
    decimal = "The decimal mark, `.` or `,`, where a number could be read in two ways."
    flags.DEFINE_string("decimal", None, decimal, flag_values=args)
    flags.DEFINE_float("win", None, "The reward that stands for a win.", flag_values=args)
    flags.DEFINE_float("empty_reward", None, "What an empty reward stands for.", flag_values=args)
    accept = "Doubtful readings that are right for this file, as a refusal names them."
    flags.DEFINE_multi_string("accept", [], accept, flag_values=args)
    define_path(args, "output", "The folder to write into. By default FILE_scores, here.")
    define_fit_flags(args)


def run(args: flags.FlagValues) -> Output:
    path, task = required(args, "trials"), required(args, "task")
    columns = _parse_columns(args.column)
    options = {name.removeprefix("env."): x for name, x in parse_settings(args.set).items()}

    from metaopt.fitting.fit import fit_prior
    from metaopt.reports import trial_report
    from metaopt.trials.scoring import score_trials

    folder = trial_report.checked_folder(args.output or f"{Path(path).stem}_scores", path)
    scores = score_trials(
        path,
        task,
        options,
        columns=columns,
        arms=args.arms,
        missed=args.missed,
        forced=args.forced,
        fixed_horizon=args.fixed_horizon,
        encoding=args.encoding,
        decimal=args.decimal,
        win=args.win,
        empty_reward=args.empty_reward,
        accept=[name for names in args.accept for name in names.split(",")],
    )
    settings = fit_settings(args)
    fit = None if settings is None else fit_prior(scores, task, options, **settings)
    data: dict[str, Any] = scores.to_dict() | {
        "report": str(trial_report.write_trial_report(scores, folder))
    }
    data["csv"] = {name: str(folder / file) for name, file in trial_report.TABLES.items()}
    text = _as_text(data, scores.bounds)
    if fit is None:
        return Output(data, text)
    data["fit"] = fit.to_json()
    parts, rows = [text, f"What the choices assume:\n{fit}"], data["fit"]["subjects"]
    if 1 < len(rows) <= _MAX_PRINTED_SUBJECTS:
        header = [name.removeprefix("log_loss_") for name in rows[0]]
        parts.append(
            f"Held-out log loss:\n{table(header, [list(row.values()) for row in rows], 4)}"
        )
    return Output(data, "\n\n".join(parts))


def _parse_columns(assignments: Iterable[str]) -> dict[str, list[str]]:
    columns: dict[str, list[str]] = {}
    for assignment in assignments:
        role, equals, name = assignment.partition("=")
        if not equals:
            raise UsageError(f"A column is given as --column=ROLE=NAME, got {assignment!r}.")
        columns.setdefault(role.strip().lower(), []).append(name)
    return columns


def _as_text(data: dict[str, Any], bounds: object) -> str:
    parts = ["\n".join(f"{aspect + ':':<10}{how}" for aspect, how in data["reading"].items())]
    if 1 < len(data["subjects"]) <= _MAX_PRINTED_SUBJECTS:
        names = ["subject", "episodes", "scored", "missed", "gap", "gap_stderr"]
        parts.append(table(names, [[row[name] for name in names] for row in data["subjects"]]))
    players = {"recorded choices": data} | data["references"]
    keys = "gap", "gap_stderr", "gap_low", "gap_high"
    header = ["player", "gap per episode", f"stderr over {data['stderr_over']}", "95% from", "to"]
    parts.append(table(header, [[name, *map(row.get, keys)] for name, row in players.items()]))
    if bounds:
        parts.append(str(bounds))
    if data["warnings"]:
        parts.append(f"Mind the warnings above ({len(data['warnings'])}). The report repeats them.")
    files = [f"Report: {data['report']}", *(f"CSV: {path}" for path in data["csv"].values())]
    return "\n\n".join([*parts, "\n".join(files)])
