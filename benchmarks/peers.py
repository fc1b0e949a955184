"""Time each workload beside its peers, in alternation, on an otherwise idle machine."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from absl import app, flags

from benchmarks import machine
from benchmarks.contestant import alternate
from benchmarks.tables import peers_table
from benchmarks.workloads import MATRIX_PRODUCT, workloads
from metaopt._utils.files import to_json

Results = dict[str, Any]


def measure(names: Sequence[str], rounds: int, seconds: float, output: Path | None) -> Results:
    """Time the workloads. `output` is rewritten after each, so that a failure loses only one."""
    results: Results = {"machine": machine.describe(), "workloads": {}}
    results["matrix_product_rate"] = alternate([MATRIX_PRODUCT], 5, 0.3)[0]["median"]
    known = workloads(on_accelerator=results["machine"]["device"] != "cpu")
    for name in names:
        print(f"Timing {name} ...", file=sys.stderr)
        workload = known[name]
        ours, *peers = alternate([workload.ours, *workload.peers], rounds, seconds)
        about = {"unit": workload.unit, "target": workload.target}
        results["workloads"][name] = about | {"ours": ours, "peers": peers}
        if output:
            output.write_text(to_json(results, indent=1) + "\n")
    return results


def main(_: Sequence[str]) -> None:
    given = flags.FLAGS
    output = Path(given.output) if given.output else None
    print(peers_table(measure(given.only, given.rounds, given.seconds, output)))


if __name__ == "__main__":
    known = list(workloads(on_accelerator=False))
    flags.DEFINE_list("only", [name for name in known if name != "warp"], "The workloads to run.")
    flags.DEFINE_integer("rounds", 5, "Turns for each contestant.", lower_bound=1)
    flags.DEFINE_float("seconds", 3.0, "The least length of a turn.", lower_bound=0.01)
    flags.DEFINE_string("output", None, "A JSON file for every turn's figure.")
    flags.register_validator("only", set(known).issuperset, f"choose from {known}")
    app.run(main)
