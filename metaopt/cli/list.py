"""Show the pinned experiments, the tasks and the studies."""

import textwrap

from absl import flags

from metaopt.cli.common import Output
from metaopt.config.catalogue import experiment_names, recipes_for_any_task, study_names
from metaopt.envs.tasks import task_names

_WIDTH = 100


def define_flags(args: flags.FlagValues) -> None:
    """It has none of its own."""


def run(args: flags.FlagValues) -> Output:
    experiments, tasks, general = experiment_names(), task_names(), recipes_for_any_task()
    # Some experiments are pinned on another library's tasks.
    tasks = list(dict.fromkeys([*tasks, *(name.rpartition("/")[0] for name in experiments)]))
    indent = max(map(len, tasks)) + 4

    def row(first: str, names: list[str]) -> str:
        start, rest = f"  {first}".ljust(indent), " " * indent
        text = " ".join(names) or "-"
        return textwrap.fill(text, _WIDTH, initial_indent=start, subsequent_indent=rest)

    lines = ["An experiment is a task and a recipe of settings, written TASK/RECIPE.", ""]
    lines.append(row("task", ["recipes"]))
    for task in tasks:
        own = [name.removeprefix(f"{task}/") for name in experiments if name.startswith(f"{task}/")]
        lines.append(row(task, own))
    if general:
        lines.append(row("any other task", general))
    lines += ["", textwrap.fill(f"Studies: {', '.join(study_names())}", _WIDTH)]
    data = {"experiments": experiments, "tasks": tasks, "studies": study_names()}
    return Output(data | {"recipes_for_any_task": general}, "\n".join(lines))
