"""Show the built-in experiments, the tasks and the studies."""

import textwrap

from absl import flags

from metaopt.cli.common import Output
from metaopt.config import catalogue
from metaopt.envs.tasks import FAMILIES

_WIDTH = 100


def define_flags(args: flags.FlagValues) -> None:
    """It has none of its own."""


def run(args: flags.FlagValues) -> Output:
    experiments = catalogue.experiment_names()
    families = {family: list(tasks) for family, tasks in FAMILIES.items()}
    built_in = [task for tasks in families.values() for task in tasks]
    others = sorted({name.rpartition("/")[0] for name in experiments}.difference(built_in))
    data = {
        "experiments": experiments,
        "tasks": built_in + others,
        "studies": catalogue.study_names(),
        "recipes_for_any_task": catalogue.recipes_for_any_task(),
        "presets": catalogue.preset_names(),
    }
    indent = max(map(len, data["tasks"])) + 4

    def row(task: str, recipes: list[str]) -> str:
        start, rest = f"  {task}".ljust(indent), " " * indent
        text = " ".join(recipes) or "-"
        return textwrap.fill(text, _WIDTH, initial_indent=start, subsequent_indent=rest)

    lines = [
        "An experiment is a task and a recipe of settings, written TASK/RECIPE.",
        "Start from a task's first recipe, which is marked (start).",
    ]
    for family, tasks in (families | {"Other libraries' tasks, and your own": others}).items():
        lines += ["", family]
        for task in tasks:
            recipes = catalogue.recipes_for(task)
            lines.append(row(task, recipes and [recipes[0], "(start)", *recipes[1:]]))
    lines.append(row("any other task", data["recipes_for_any_task"]))
    lines.append(row("", ["Start from ppo_discrete, or from ais_fast if actions are continuous."]))
    lines += ["", textwrap.fill(f"Studies: {', '.join(data['studies'])}", _WIDTH)]
    lines += ["", "With --preset=debug, any experiment shrinks to seconds, alone or in a study."]
    lines.append("To rank a memory, give the study memory_benchmark --preset=small --entrant=NAME.")
    return Output(data, "\n".join(lines))
