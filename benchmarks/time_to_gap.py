"""Time `metaopt train` from a cold start to a small gap, beside an earlier commit's.

Each run is a new process that trains one seed with the recipe's defaults, and has no compiled
program in any cache. The clock stops when a row of its metrics first shows a gap within the goal.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from absl import app, flags

from benchmarks import machine, versions
from benchmarks.tables import hardware, markdown
from metaopt._utils.files import to_json

GOALS = {"bernoulli_uniform/fast": 0.001, "bandit_bernoulli_uniform/fast": 0.01}
TARGET = 0.5  # The largest share of the base's time.
_POLL_SECONDS = 0.02


def _logged(run: Path) -> list[dict[str, Any]]:
    """The rows that have been written in full."""
    path = run / "metrics.jsonl"
    return list(map(json.loads, path.read_text().split("\n")[:-1])) if path.exists() else []


def time_run(code: Path, experiment: str, seed: int, goal: float) -> dict[str, Any]:
    """The seconds to the first row and to the goal. A run that ends short of it has no `step`."""
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as errors:
        program = [sys.executable, "-c", "from metaopt.cli.main import main; main()", "train"]
        program += [f"--experiment={experiment}", f"--set=seed={seed}", "--workdir=run"]
        environment = versions.environment_for(code) | {"XDG_CACHE_HOME": scratch}
        began, start_up = time.perf_counter(), None
        process = subprocess.Popen(
            program, cwd=scratch, env=environment, stdout=subprocess.DEVNULL, stderr=errors
        )
        try:
            while True:
                status, rows = process.poll(), _logged(Path(scratch, "run"))
                seconds = time.perf_counter() - began
                start_up = start_up or (seconds if rows else None)
                step = next((row["step"] for row in rows if row["gap"] <= goal), None)
                if step is not None or status == 0:
                    return {"seed": seed, "start_up": start_up, "seconds": seconds, "step": step}
                if status is not None:
                    errors.seek(0)
                    raise RuntimeError(f"{experiment} failed in {code}:\n{errors.read()}")
                time.sleep(_POLL_SECONDS)
        finally:
            process.kill()
            process.wait()


def table(results: dict[str, Any], targets: bool = False) -> str:
    def median(runs: list[dict[str, Any]], key: str) -> float:
        return statistics.median(run[key] for run in runs)

    def cell(runs: list[dict[str, Any]]) -> str:
        each = "; ".join(
            ("over " if run["step"] is None else "") + f"{run['seconds']:.1f}" for run in runs
        )
        return f"{median(runs, 'seconds'):.1f} ({each})"

    rows = []
    for name, found in results["experiments"].items():
        ours, base = found["ours"], found["base"]
        share = median(ours, "seconds") / median(base, "seconds")
        met = share <= TARGET and all(run["step"] is not None for run in ours)
        verdict = f"**{share:.2f}**"
        verdict += f" (target {TARGET:g}{'' if met else ', missed'})" if targets else ""
        start_ups = " and ".join(f"{median(runs, 'start_up'):.1f}" for runs in (ours, base))
        rows.append([f"`{name}`", f"{found['goal']:g}", cell(ours), cell(base), verdict, start_ups])
    header = ["Experiment", "Gap", "Seconds", f"At {results['base']}", "Share", "Of them, start-up"]
    return f"{markdown(header, rows)}\n\n{hardware(results['machine'])}"


def main(_: Sequence[str]) -> None:
    given, experiments = flags.FLAGS, {}
    seeds = range(given.first_seed, given.first_seed + given.seeds)
    with versions.checked_out(given.base) as base:
        sides = {"ours": versions.ROOT, "base": base}
        for code in sides.values():  # As an installation would.
            subprocess.run([sys.executable, "-m", "compileall", "-q", code / "metaopt"], check=True)
        for name in given.only:
            turns = [
                {side: time_run(code, name, seed, GOALS[name]) for side, code in sides.items()}
                for seed in seeds
            ]
            by_side = {side: [turn[side] for turn in turns] for side in sides}
            experiments[name] = {"goal": GOALS[name], **by_side}
    results = {"machine": machine.describe(), "base": given.base, "experiments": experiments}
    if given.output:
        Path(given.output).write_text(to_json(results, indent=1) + "\n")
    print(table(results, targets=True))


if __name__ == "__main__":
    flags.DEFINE_string("base", versions.RELEASE, "The commit to compare with.")
    flags.DEFINE_list("only", list(GOALS), "The experiments to time.")
    flags.DEFINE_integer("seeds", 3, "Runs for each side, each of its own seed.", lower_bound=1)
    flags.DEFINE_integer("first_seed", 20, "The recipes were tuned on seeds from 100.")
    flags.DEFINE_string("output", None, "A JSON file for every run's figures.")
    flags.register_validator("only", set(GOALS).issuperset, f"choose from {list(GOALS)}")
    app.run(main)
