"""The tables of RockSample."""

import numpy as np

from benchmarks.tables import markdown
from metaopt.envs.registry import make_env
from metaopt.evaluation.solving import solve
from results.records import groups


def values() -> str:
    rows = []
    for size, rocks in ((7, 8), (11, 11), (15, 15)):
        solved = solve(make_env("rock_sample", size=size, rocks=rocks), "rock_sample")
        found = *(solved.bounds or ()), solved.values["memoryless"], solved.values["exit"]
        rows.append([f"({size}, {rocks})", *(f"{value:.2f}" for value in found)])
    return markdown(
        ["Size and rocks", "Lower bound", "Upper bound", "`memoryless`", "`exit`"], rows
    )


def returns() -> str:
    rows = {recipe: ["not run", "", "", ""] for recipe in ("fast", "ais")}
    for group in groups("rock_sample"):
        earned = [seed.others["return"] for seed in group.seeds]
        rows[group.experiment.name.rpartition("/")[2]] = [
            f"**{np.median(earned):.1f}**",
            "; ".join(f"{x:.1f}" for x in earned),
            f"{np.median(group.numbers('probe.final')):.2f}",
            f"{group.results.to_json()['seconds']:.0f}",
        ]
    header = ["Recipe", "Median return", "By seed", "Probe error", "CPU seconds a seed"]
    return markdown(header, [[f"`{recipe}`", *cells] for recipe, cells in rows.items()])
