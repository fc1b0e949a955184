"""Time a supervised update of each memory beside its peers, on an otherwise idle machine."""

import os
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from absl import app, flags

from benchmarks import machine
from benchmarks.sides import Side, memories
from benchmarks.tables import hardware, markdown
from metaopt._utils.files import to_json

LENGTHS, SHORT, LONG = (64, 1024), 256, 4096
OVER_PEER, OVER_LOOP, MOST_GROWTH = 1.5, 1.0, 1.2
_ROUNDS, _SECONDS_A_SIDE = 5, 1.0

Results = dict[str, Any]


class Case(NamedTuple):
    """`peers` are timed at `LENGTHS`. A case that `scales` is timed at `SHORT` and `LONG`."""

    settings: dict[str, Any]
    peers: tuple[str, ...] = ()
    scales: bool = False


CASES = {
    "min_gru": Case({"memory": "min_gru"}, ("loop", "memorax"), scales=True),
    "lru": Case({"memory": "lru"}, ("loop", "memorax"), scales=True),
    "mamba": Case({"memory": "mamba"}, ("loop", "memorax"), scales=True),
    "delta": Case({"memory": "delta"}, ("loop",), scales=True),
    "transformer": Case({"memory": "transformer"}, ("loop", "pytorch")),
    "rotary": Case(
        {"memory": "transformer", "positions": "rotary"}, ("loop", "memorax", "pytorch")
    ),
    "sliding": Case({"memory": "transformer", "window": 64}, scales=True),
}


def build(side: str, length: int, settings: dict[str, Any]) -> Side:
    if side == "pytorch":
        from benchmarks.sides import memories_pytorch

        return memories_pytorch.transformer(length, **settings)
    builders: dict[str, Callable[..., Side]] = {
        "ours": memories.ours,
        "loop": memories.loop,
        "memorax": memories.memorax,
    }
    return builders[side](length, **settings)


def rates(sides: dict[str, Side], clock: Callable[[], float]) -> dict[str, float]:
    """Each side's best steps a second, over turns in alternation. A slow side gets fewer turns."""
    best, spent = dict.fromkeys(sides, 0.0), dict.fromkeys(sides, 0.0)
    for turn in range(_ROUNDS):
        for name, side in sides.items():
            if spent[name] < _SECONDS_A_SIDE * (2 if turn < 2 else 1):
                began = clock()
                steps = side.run()
                seconds = clock() - began
                best[name], spent[name] = max(best[name], steps / seconds), spent[name] + seconds
    return best


def measure(names: Sequence[str], cpu_time: bool, output: Path) -> Results:
    """`output` is rewritten after each case, so that a failure loses only one."""
    clock = time.process_time if cpu_time else time.perf_counter
    if cpu_time:  # PyTorch's threads spin while they wait for a busy core, which would count.
        os.environ["OMP_NUM_THREADS"] = "1"
    results: Results = {"machine": machine.describe(), "cpu_time": cpu_time}
    results |= {"speed": {}, "scaling": {}}
    for name in names:
        print(f"Timing {name} ...", file=sys.stderr)
        settings, peers, scales = CASES[name]
        contests = {
            str(length): {side: build(side, length, settings) for side in ("ours", *peers)}
            for length in (LENGTHS if peers else ())
        }
        lengths = {str(n): build("ours", n, settings) for n in ((SHORT, LONG) if scales else ())}
        memories.finish_compiling()
        if peers:
            results["speed"][name] = {n: rates(sides, clock) for n, sides in contests.items()}
        if scales:
            results["scaling"][name] = rates(lengths, clock)
        output.write_text(to_json(results, indent=1) + "\n")
    return results


def table(results: Results, targets: bool = False) -> str:
    def verdict(ratio: float, met: bool) -> str:
        return f"{ratio:.2f}×" + (", missed" if targets and not met else "")

    def titled(title: str, target: str) -> str:
        return f"{title} ({target}×)" if targets else title

    speed, scaling = [], []
    for name, by_length in results["speed"].items():
        for length, rate in by_length.items():
            over_loop, beside = rate["ours"] / rate["loop"], ""
            if peer := max(rate.keys() - {"ours", "loop"}, key=rate.get, default=None):
                ratio = rate["ours"] / rate[peer]
                beside = f"{verdict(ratio, ratio >= OVER_PEER)} ({peer})"
            ours = f"{round(rate['ours'], -2):,.0f}"
            speed.append([name, length, ours, beside, verdict(over_loop, over_loop >= OVER_LOOP)])
    for name, rate in results["scaling"].items():
        growth = rate[str(SHORT)] / rate[str(LONG)]
        scaling.append([name, verdict(growth, growth <= MOST_GROWTH)])
    header = ["Memory", "Length", "Steps a CPU second" if results["cpu_time"] else "Steps a second"]
    header += [
        titled("Over the fastest peer", f"≥ {OVER_PEER:g}"),
        titled("Over our loop", f"≥ {OVER_LOOP:g}"),
    ]
    growth_header = [
        "Memory",
        titled(f"A step's time at {LONG:,} over that at {SHORT}", f"≤ {MOST_GROWTH}"),
    ]
    parts = markdown(header, speed), markdown(growth_header, scaling), hardware(results["machine"])
    return "\n\n".join(parts)


def main(_: Sequence[str]) -> None:
    given = flags.FLAGS
    print(table(measure(given.only, given.cpu_time, Path(given.output)), targets=True))


if __name__ == "__main__":
    stored = Path(__file__).parent / "measured" / "memories.json"
    flags.DEFINE_list("only", list(CASES), "The cases to run.")
    flags.DEFINE_bool("cpu_time", False, "Count CPU seconds, which a busy machine disturbs less.")
    flags.DEFINE_string("output", str(stored), "The JSON file for the results.")
    flags.register_validator("only", set(CASES).issuperset, f"choose from {list(CASES)}")
    app.run(main)
