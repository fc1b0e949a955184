"""Time the `paper` recipes' updates, beside an earlier commit's and one large matrix product."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from absl import app, flags

from benchmarks import machine, versions
from benchmarks.contestant import alternate
from benchmarks.tables import hardware, markdown
from benchmarks.workloads import MATRIX_PRODUCT, Entry
from metaopt._utils.files import to_json


class Case(NamedTuple):
    """The targets are for the share of the product's rate, and the ratio to the base's rate.

    Attributes:
        variants: The present code's settings, by a note for the table.
    """

    seeds: int
    updates: int
    share: float
    ratio: float | None
    variants: dict[str, dict[str, Any]]


CASES = {
    "bernoulli_uniform/paper": Case(10, 100, 0.72, 1.15, {"": {}}),
    "bandit_bernoulli_uniform/paper": Case(
        2, 50, 0.6, None, {"": {}, "with `learner.return_length=5`": {"learner.return_length": 5}}
    ),
}


def measure(name: str, base: Path, rounds: int, seconds: float) -> dict[str, Any]:
    """The product takes its turns with the rest, since a machine's speed drifts."""
    case = CASES[name]

    def entry(label: str, code: Path, settings: dict[str, Any]) -> Entry:
        sizes = {"experiment": name, "seeds": case.seeds, "updates": case.updates}
        return Entry(label, "ours.training", sizes | {"settings": settings}, code=code)

    present = [entry(note, versions.ROOT, settings) for note, settings in case.variants.items()]
    entries = [MATRIX_PRODUCT, entry("base", base, {}), *present]
    product, earlier, *ours = alternate(entries, rounds, seconds)
    return {"product": product, "base": earlier, "ours": ours}


def _verdict(value: float, target: float | None, text: str) -> str:
    if target is None:
        return text.format(value)
    missed = "" if value >= target else ", missed"
    return f"**{text.format(value)}** (target {text.format(target)}{missed})"


def table(results: dict[str, Any], targets: bool = False) -> str:
    rows, ceilings = [], []
    for name, found in results["cases"].items():
        case, base, ceiling = CASES[name], found["base"], found["product"]["median"]
        ratio, share = (case.ratio, case.share) if targets else (None, None)
        ceilings += found["product"]["rates"]
        for side in found["ours"]:
            rows.append(
                [
                    f"`{name}`, {side['label'] or f'{case.seeds} seeds'}",
                    f"{round(side['median'], -2):,.0f}",
                    _verdict(side["median"] / base["median"], ratio, "{:.2f}×"),
                    _verdict(side["flops_per_second"] / ceiling, share, "{:.0%}"),
                    f"{base['flops_per_second'] / ceiling:.0%}",
                ]
            )
    header = ["Experiment", "Steps a second", f"Over {results['base']}", "Share of the product"]
    peak = f"One large matrix product runs at {statistics.median(ceilings) / 1e9:.0f} GFLOP/s."
    body = markdown([*header, f"At {results['base']}"], rows)
    return f"{body}\n\n{hardware(results['machine'])} {peak}"


def main(_: Sequence[str]) -> None:
    given = flags.FLAGS
    with versions.checked_out(given.base) as base:
        cases = {name: measure(name, base, given.rounds, given.seconds) for name in given.only}
    results = {"machine": machine.describe(), "base": given.base, "cases": cases}
    if given.output:
        Path(given.output).write_text(to_json(results, indent=1) + "\n")
    print(table(results, targets=True))


if __name__ == "__main__":
    flags.DEFINE_string("base", versions.RELEASE, "The commit to compare with.")
    flags.DEFINE_list("only", list(CASES), "The experiments to time.")
    flags.DEFINE_integer("rounds", 5, "Turns for each side.", lower_bound=1)
    flags.DEFINE_float("seconds", 1.0, "The least length of a turn.", lower_bound=0.01)
    flags.DEFINE_string("output", None, "A JSON file for every turn's figure.")
    flags.register_validator("only", set(CASES).issuperset, f"choose from {list(CASES)}")
    app.run(main)
