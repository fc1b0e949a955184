"""`python -m results.render` redraws the manual's figures and rewrites its generated tables.

A table stands between `<!-- generated: NAME -->` and `<!-- end -->`.
"""

import functools
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks import memories, steady, time_to_gap
from benchmarks import tables as speed
from manual import tables as reference
from metaopt.reports import curves, grids, plotting
from metaopt.reports.page import Page
from metaopt.reports.sections import structure
from results import (
    belief_tables,
    benchmark_tables,
    headlines,
    linear_tables,
    memory_tables,
    rock_sample_tables,
    tables,
)
from results.records import groups

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
_BLOCK = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def _timed(name: str, table: Callable[[dict[str, Any]], str]) -> Callable[[], str]:
    path = ROOT / "benchmarks" / "measured" / f"{name}.json"
    return lambda: table(json.loads(path.read_text())) if path.exists() else "It has not been run."


TABLES: dict[str, Callable[[], str]] = {
    **reference.TABLES,
    "headlines": headlines.headlines,
    "prediction_gaps": tables.prediction_gaps,
    "bandit_gaps": tables.bandit_gaps,
    "explained_variance": tables.explained_variance,
    "control": tables.control_returns,
    "control_fast": tables.fast_control_returns,
    "control_ablations": tables.ablations,
    "control_variants": lambda: tables.side_by_side("control_variants", ["half_cheetah", "hopper"]),
    "baselines": lambda: tables.every_run("baseline_checks", "control_world_models"),
    "recipe_checks": lambda: tables.every_run("gymnasium", "control_checks", "recipe_checks"),
    "bandit_returns": lambda: tables.every_run("bandit_returns"),
    "memory_gaps": memory_tables.gaps,
    "precision": memory_tables.precision,
    "pomdp_gaps": belief_tables.pomdp_gaps,
    "pomdp_probes": belief_tables.pomdp_probes,
    "source_gaps": belief_tables.source_gaps,
    "in_context_gaps": belief_tables.in_context_gaps,
    "source_probes": belief_tables.source_probes,
    "card_values": benchmark_tables.card_values,
    "rock_sample_values": rock_sample_tables.values,
    "rock_sample_returns": rock_sample_tables.returns,
    "recipe_returns": benchmark_tables.recipe_returns,
    "memory_ranking": benchmark_tables.memory_ranking,
    "lqg_fast": linear_tables.fast,
    "lqg_memories": linear_tables.memories,
    "lqg_correlations": linear_tables.correlations,
    "speed_cpu": _timed("cpu", functools.partial(speed.peers_table, targets=False)),
    "speed_gpu": _timed("gpu", functools.partial(speed.peers_table, targets=False)),
    "speed_memories": _timed("memories", memories.table),
    "speed_steady": _timed("steady", steady.table),
    "time_to_gap": _timed("time_to_gap", time_to_gap.table),
    "commands": _timed("commands", speed.commands_table),
}
FIGURES = {
    "all_tasks": structure.add_dissimilarities,
    "window_sweep": grids.add_figures,
    "width_sweep": grids.add_figures,
    "control": curves.add_learning_curves,
    "control_fast": curves.add_learning_curves,
    "lqg_memories": linear_tables.add_gap_against_errors,
}


class _FigureFile(Page):
    """Keeps a report's figure, and nothing else."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._path = ROOT / "docs" / "figures" / f"{name}.png"

    def figure(self, name: str, figure: Figure, caption: str) -> None:
        plotting.fix_layout(figure)
        figure.savefig(self._path, dpi=110)


def with_tables(text: str) -> str:
    return _BLOCK.sub(lambda match: f"{match[1]}{TABLES[match[2]]()}\n{match[3]}", text)


def main() -> None:
    for page in PAGES:
        page.write_text(with_tables(page.read_text(encoding="utf-8")), encoding="utf-8")
    with plotting.style():
        for study, draw in FIGURES.items():
            draw(_FigureFile(study), groups(study))


if __name__ == "__main__":
    main()
