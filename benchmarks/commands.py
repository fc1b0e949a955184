"""Time whole commands beside an earlier commit's, in alternation, with warm caches.

It also finds the steady rate of a whole `train` command, beside PyTorch's. Run it in a git clone.
"""

import contextlib
import functools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from absl import app, flags

from benchmarks import machine
from benchmarks.contestant import Contestant
from benchmarks.tables import commands_table
from benchmarks.workloads import workloads
from metaopt._utils.files import to_json

_BASE = flags.DEFINE_string("base", "19cf0cd", "The commit to compare with.")
_ROUNDS = flags.DEFINE_integer("rounds", 3, "Timed turns for each side.", lower_bound=1)
_OUTPUT = flags.DEFINE_string("output", None, "A JSON file for the figures.")
_ROOT = Path(__file__).parents[1]
_STEADY_SEEDS, _STEADY_STEPS = 10, (1_000_000, 5_000_000)
_PEER_SECONDS = 10.0


class Command(NamedTuple):
    """`target` is the largest share of the base's time; that of `beside`, if it is another."""

    words: str
    target: float
    beside: str | None = None
    status: int = 0


COMMANDS = {
    "`train`, 2 seeds of 1e6 steps of `bernoulli_uniform/fast`": Command(
        "train --experiment=bernoulli_uniform/fast --seeds=2 --set=steps=1e6 --workdir={new}", 0.6
    ),
    "`evaluate` on that run": Command("evaluate --workdir={last}", 0.6),
    "`solve` on a bandit": Command("solve --task=bandit_bernoulli_uniform", 0.6),
    "`list`": Command("list", 0.2),
    "`train --help`, beside the earlier `list`": Command("train --help", 0.2, "list"),
    "A misspelt experiment, beside the same": Command(
        "train --experiment=bernouli_uniform/fast --workdir={new}", 0.2, "list", status=2
    ),
}


class Checkout:
    """One version of the code, with a compilation cache and run folders of its own."""

    def __init__(self, code: Path, scratch: Path) -> None:
        scratch.mkdir()
        self._scratch, self._runs = scratch, 0
        inherited = os.environ.keys() - {"JAX_COMPILATION_CACHE_DIR", "PYTHONDONTWRITEBYTECODE"}
        self._environment = {name: os.environ[name] for name in inherited}
        self._environment |= {"PYTHONPATH": str(code), "XDG_CACHE_HOME": str(scratch)}

    def seconds(self, words: str, status: int = 0) -> float:
        self._runs += "{new}" in words
        folder = f"run{self._runs}"
        program = [sys.executable, "-c", "from metaopt.cli.main import main; main()"]
        began = time.perf_counter()
        done = subprocess.run(
            [*program, *words.format(new=folder, last=folder).split()],
            cwd=self._scratch,
            env=self._environment,
            capture_output=True,
            text=True,
            check=False,
        )
        if done.returncode != status:
            raise RuntimeError(f"metaopt {words} failed:\n{done.stderr}")
        return time.perf_counter() - began


def _compare(command: Command, ours: Checkout, base: Checkout) -> dict[str, Any]:
    sides = {
        "ours": functools.partial(ours.seconds, command.words, command.status),
        "base": functools.partial(base.seconds, command.beside or command.words),
    }
    turns = [{name: run() for name, run in sides.items()} for _ in range(1 + _ROUNDS.value)]
    return {name: [turn[name] for turn in turns[1:]] for name in sides} | {"target": command.target}


def _steady_rates(ours: Checkout) -> dict[str, Any]:
    """The extra steps of a longer run over its extra time, so logging and checkpoints count."""
    words = f"train --experiment=bernoulli_uniform/paper --seeds={_STEADY_SEEDS} --workdir={{new}}"
    ours.seconds(f"{words} --set=steps={_STEADY_STEPS[0]}")
    extra_steps = _STEADY_SEEDS * (_STEADY_STEPS[1] - _STEADY_STEPS[0])
    workload = workloads(on_accelerator=False)["prediction"]
    rates = []
    with contextlib.closing(Contestant(workload.peers[0])) as peer:
        peer.wait_until_ready()
        for _ in range(_ROUNDS.value):
            short, long = (ours.seconds(f"{words} --set=steps={steps}") for steps in _STEADY_STEPS)
            rates.append(extra_steps / (long - short))
            peer.take_turn(_PEER_SECONDS)
    return {"ours": rates, "peer": peer.rates, "target": workload.target}


def main(_: Sequence[str]) -> None:
    results: dict[str, Any] = {"machine": machine.describe(), "base": _BASE.value}
    with tempfile.TemporaryDirectory() as scratch:
        earlier = Path(scratch, "code")
        subprocess.run(["git", "clone", "--quiet", _ROOT, earlier], check=True)
        subprocess.run(["git", "-C", earlier, "checkout", "--quiet", _BASE.value], check=True)
        ours = Checkout(_ROOT, Path(scratch, "ours"))
        base = Checkout(earlier, Path(scratch, "base"))
        results["commands"] = {name: _compare(one, ours, base) for name, one in COMMANDS.items()}
        results["steady"] = _steady_rates(ours)
    if _OUTPUT.value:
        Path(_OUTPUT.value).write_text(to_json(results, indent=1) + "\n")
    print(commands_table(results))


if __name__ == "__main__":
    app.run(main)
