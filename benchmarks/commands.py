"""Time whole commands beside an earlier commit's, in alternation, with warm caches.

It also times a second `train` in one process, as a search over learning rates makes it.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from absl import app, flags

from benchmarks import machine, versions
from benchmarks.tables import commands_table
from metaopt._utils.files import to_json

_MAIN = "from metaopt.cli.main import main; main()"
_SEARCH = """
import json, tempfile, time
import metaopt

def first_row(rate):
    began, rows = time.perf_counter(), []
    settings = {"steps": 2e5, "learner.learning_rate": rate}
    metaopt.train(
        "bernoulli_uniform/fast",
        tempfile.mkdtemp(dir="."),
        overrides=settings,
        callback=lambda row: rows.append(time.perf_counter()),
    )
    return rows[0] - began

print(json.dumps([first_row(rate) for rate in (1e-3, 2e-3, 3e-3, 4e-3)]))
"""


class Command(NamedTuple):
    """One row of the table.

    Attributes:
        target: The largest share of the base's time.
        is_long: Whether `--long_rounds` counts its turns.
    """

    label: str
    words: str
    target: float | None = None
    is_long: bool = False


def groups(cheetah_steps: int) -> dict[str, list[Command]]:
    """An `evaluate` scores the run of the `train` before it."""
    train, evaluate = "train --workdir={new} --experiment=", "evaluate --workdir={last}"
    return {
        "prediction": [
            Command(
                "`train`, 2 seeds of 1,000,000 steps of `bernoulli_uniform/fast`",
                f"{train}bernoulli_uniform/fast --seeds=2 --set=steps=1e6",
                0.8,
            ),
            Command("`evaluate` on that run", evaluate),
        ],
        "hopper": [
            Command(
                "`train`, 20,000 steps of `hopper/ppo_fast`",
                f"{train}hopper/ppo_fast --set=steps=2e4",
                0.5,
                is_long=True,
            ),
            Command("`evaluate` on that run", evaluate, 0.5),
        ],
        "half_cheetah": [
            Command(
                f"`train`, {cheetah_steps:,} steps of `half_cheetah/ais_fast`",
                f"{train}half_cheetah/ais_fast --set=steps={cheetah_steps}",
                0.75,
                is_long=True,
            )
        ],
        "solve": [Command("`solve` on a bandit", "solve --task=bandit_bernoulli_uniform")],
        "list": [Command("`list`", "list")],
    }


class Checkout:
    """One version of the code, with a compilation cache and run folders of its own."""

    def __init__(self, code: Path, scratch: Path) -> None:
        scratch.mkdir()
        self._scratch, self._runs = scratch, 0
        self._environment = versions.environment_for(code) | {"XDG_CACHE_HOME": str(scratch)}

    def seconds(self, words: str) -> float:
        self._runs += "{new}" in words
        folder = f"run{self._runs}"
        began = time.perf_counter()
        self.output(_MAIN, *words.format(new=folder, last=folder).split())
        return time.perf_counter() - began

    def output(self, program: str, *words: str) -> str:
        done = subprocess.run(
            [sys.executable, "-c", program, *words],
            cwd=self._scratch,
            env=self._environment,
            capture_output=True,
            text=True,
            check=False,
        )
        if done.returncode:
            raise RuntimeError(f"{' '.join(words) or program} failed:\n{done.stderr}")
        return done.stdout


def _compare(command: Command, sides: dict[str, Checkout]) -> dict[str, Any]:
    """The first turn fills the caches."""
    print(f"Timing {command.label} ...", file=sys.stderr)
    rounds = flags.FLAGS.long_rounds if command.is_long else flags.FLAGS.rounds
    turns = [
        {name: side.seconds(command.words) for name, side in sides.items()}
        for _ in range(1 + rounds)
    ]
    warm = {name: [turn[name] for turn in turns[1:]] for name in sides}
    return {"label": command.label, "target": command.target, "first": turns[0], **warm}


def main(_: Sequence[str]) -> None:
    given = flags.FLAGS
    results: dict[str, Any] = {"machine": machine.describe(), "base": given.base}
    known = groups(given.cheetah_steps)
    with tempfile.TemporaryDirectory() as scratch, versions.checked_out(given.base) as earlier:
        codes = {"ours": versions.ROOT, "base": earlier}
        sides = {name: Checkout(code, Path(scratch, name)) for name, code in codes.items()}
        results["commands"] = [_compare(one, sides) for name in given.only for one in known[name]]
        results["search"] = json.loads(sides["ours"].output(_SEARCH))
    if given.output:
        Path(given.output).write_text(to_json(results, indent=1) + "\n")
    print(commands_table(results, targets=True))


if __name__ == "__main__":
    names = list(groups(0))
    flags.DEFINE_string("base", versions.RELEASE, "The commit to compare with.")
    flags.DEFINE_list("only", names, "The groups of commands to time.")
    flags.DEFINE_integer("rounds", 3, "Timed turns for each side.", lower_bound=1)
    flags.DEFINE_integer("long_rounds", 3, "The same for training on MuJoCo.", lower_bound=1)
    flags.DEFINE_integer("cheetah_steps", 1_000_000, "Fewer make compilation weigh more.")
    flags.DEFINE_string("output", None, "A JSON file for every turn's figure.")
    flags.register_validator("only", set(names).issuperset, f"choose from {names}")
    app.run(main)
