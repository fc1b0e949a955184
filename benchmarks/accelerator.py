"""Check an accelerator in under 10 minutes: parity, resuming, learning, and then speed.

It writes the records `DEVICE_checks.json` and `DEVICE.json`, from which the manual's performance
page is made. It runs on a CPU too.
"""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from absl import app, flags

from benchmarks import machine, peers
from benchmarks.checks import CHECKS
from benchmarks.tables import checks_table, peers_table
from metaopt._utils.files import to_json
from metaopt._utils.hardware import usable_cores

_OUTPUT = flags.DEFINE_string("output", "runs/accelerator", "The folder for the records.")
_SKIP = flags.DEFINE_list("skip", [], "Checks and workloads to leave out, by name.")
_WORKLOADS = ("prediction", "bandit", "pendulum", "warp", "mjx")


def run_check(name: str) -> dict[str, Any]:
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}  # Checks share a GPU.
    command = [sys.executable, "-m", "benchmarks.checks", name]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        print(f"The check {name} crashed:\n{done.stderr[-4000:]}", file=sys.stderr)
        return {"verdict": "crashed"}
    print(f"Checked {name}.", file=sys.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def main(_: Sequence[str]) -> int:
    folder, described = Path(_OUTPUT.value).expanduser(), machine.describe()
    folder.mkdir(parents=True, exist_ok=True)
    platform = described["platform"]
    # Warp has no TPU kernels, and a CPU takes minutes to build its own.
    skipped = {*_SKIP.value, *([] if platform == "gpu" else ["warp"])}
    names = [name for name in CHECKS if name not in skipped]
    # A TPU admits one process at a time, and the peers need several.
    with ThreadPoolExecutor(1 if platform == "tpu" else usable_cores()) as pool:
        checks = dict(zip(names, pool.map(run_check, names), strict=True))
    results = {"machine": described, "checks": checks}
    (folder / f"{platform}_checks.json").write_text(to_json(results, indent=1) + "\n")
    print(checks_table(results), flush=True)
    if platform != "tpu":
        timed = [name for name in _WORKLOADS if name not in skipped]
        print("\n" + peers_table(peers.measure(timed, 3, 1.0, folder / f"{platform}.json")))
    return int(any(check["verdict"] != "passed" for check in checks.values()))


if __name__ == "__main__":
    app.run(main)
