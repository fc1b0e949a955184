"""Benchmark results as Markdown, for the terminal and the manual alike."""

import statistics
from collections.abc import Iterable, Sequence
from typing import Any


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _rounded(value: float) -> str:
    return f"{float(f'{value:.3g}'):,.0f}" if value >= 100 else f"{value:.3g}"


def hardware(machine: dict[str, Any]) -> str:
    accelerator = "" if machine["device"] == "cpu" else f"One {machine['device']} and "
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    cores = f"{machine['cores']} cores ({machine['processor']})"
    commit = f" Timed at commit {machine['commit']}." if machine.get("commit") else ""
    return f"{accelerator}{cores}; {versions}.{commit}"


def peers_table(results: dict[str, Any], targets: bool = True) -> str:
    ceiling, rows = results["matrix_product_rate"], []
    for name, workload in results["workloads"].items():
        ours, peers = workload["ours"], workload["peers"]
        best = max((peer for peer in peers if peer["rival"]), key=lambda peer: peer["median"])
        ratios = [a / b for a, b in zip(ours["rates"], best["rates"], strict=True)]
        ratio = statistics.median(ratios)
        verdict = f"**{ratio:.2f}×** ({min(ratios):.2f}–{max(ratios):.2f})"
        wanted = workload["target"]
        target = f"{wanted:g}×" + ("" if ratio >= wanted else ", missed") if wanted else ""
        for side in (ours, *peers):
            rates, flops = side["rates"], side["flops_per_second"]
            spread = f"{_rounded(min(rates))}–{_rounded(max(rates))}"
            unit = "" if workload["unit"] == "steps" else f" {workload['unit']}"
            rows.append(
                [
                    f"`{name}`" if side is ours else "",
                    side["label"],
                    f"{_rounded(side['median'])}{unit} ({spread})",
                    verdict if side is ours else "",
                    target if side is ours else "",
                    f"{side['compile_seconds']:.0f}",
                    f"{side['peak_bytes'] / 1e9:.1f}",
                    f"{100 * flops / ceiling:.2g}%" if flops else "",
                ]
            )
    header = ["Workload", "Side", "Steps a second", "Ratio", "Target"]
    header += ["Set-up, s", "Host memory, GB", "Share of peak matmul FLOP/s"]
    peak = f"One large matrix product runs at {_rounded(ceiling / 1e9)} GFLOP/s."
    about = f"{hardware(results['machine'])} {peak}"
    return f"{_with_targets(header, rows, targets)}\n\n{about}"


def checks_table(results: dict[str, Any]) -> str:
    rows = [
        [check["about"], f"{check['value']:.2g}", f"{check['limit']:g}", check["verdict"]]
        if "value" in check
        else [name, "", "", check["verdict"]]
        for name, check in results["checks"].items()
    ]
    table = markdown(["Check", "Found", "At most", "Verdict"], rows)
    return f"{table}\n\n{hardware(results['machine'])}"


def commands_table(results: dict[str, Any], targets: bool = False) -> str:
    rows = []
    for command in results["commands"]:
        ours, base = (statistics.median(command[side]) for side in ("ours", "base"))
        wanted, share = command["target"], ours / base
        target = f"{wanted:g}" + ("" if share <= wanted else ", missed") if wanted else ""
        seconds = [f"{x:.1f}" for x in (command["first"]["ours"], ours, base)]
        rows.append([command["label"], *seconds, f"**{share:.2f}**", len(command["ours"]), target])
    header = ["Command", "First, s", "Again, s", f"Again at {results['base']}, s", "Share"]
    table = _with_targets([*header, "Repetitions", "Target"], rows, targets)
    first, *later = results["search"]
    search = (
        f"In one Python process, `train` on `bernoulli_uniform/fast` logs its first row after "
        f"{first:.1f} s. With another learning rate, it then takes at most **{max(later):.2f} s**."
    )
    return f"{table}\n\n{search}\n\n{hardware(results['machine'])}"


def _with_targets(header: list[str], rows: list[list[Any]], targets: bool) -> str:
    """Targets are for whoever tunes the code, so the manual leaves their column out."""
    shown = [index for index, name in enumerate(header) if targets or name != "Target"]
    header, *lines = ([str(line[index]) for index in shown] for line in (header, *rows))
    return markdown(header, lines)
