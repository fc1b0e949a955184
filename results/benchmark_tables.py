"""The tables of the manual's page on the memory benchmarks."""

import numpy as np

from benchmarks.tables import markdown
from metaopt.bayes.optimum import optimum_of
from metaopt.envs.benchmarks.levels import LEVELS
from metaopt.envs.registry import make_env
from metaopt.reports.ranking import rank
from metaopt.training.study import load_study
from results.records import Record, groups, records

_GAMES = ("repeat_previous", "repeat_first", "count_recall", "autoencode", "higher_lower")

# The median return that a recipe is held to, by task and by level or length.
TARGETS: dict[tuple[str, str | int], float] = {
    **{(task, level): 0.95 for task in _GAMES[:2] for level in LEVELS},
    ("count_recall", "easy"): 0.9,
    ("autoencode", "easy"): 0.9,
    ("higher_lower", "easy"): 0.52,
    ("many_armed_bandit", "easy"): 0.69,
    ("passive_t_maze", 500): 0.95,
    ("t_maze", 50): 0.95 * 4 * 0.99**51,
}


def card_values() -> str:
    rows = []
    for name in _GAMES:
        envs = [make_env(name, level=level) for level in LEVELS]
        values = [found.agents for env in envs if (found := optimum_of(env).values())]
        columns: list[list[float]] = [[env.spec.horizon for env in envs]]
        columns += [[round(one[agent], 4) for one in values] for agent in ("optimal", "memoryless")]
        shown = [column if len(set(column)) > 1 else column[:1] for column in columns]
        cells = ["; ".join(f"{x:g}" for x in column) for column in shown]
        rows.append([f"`{name}`", *(cell.replace("-", "−") for cell in cells)])
    return markdown(["Task", "Steps", "Optimal return", "Best memoryless return"], rows)


def returns(record: Record) -> np.ndarray:
    return np.array([seed["return"] for seed in record["results"]["seeds"]])


def recipe_returns() -> str:
    def shown(value: float) -> str:
        return f"{value:.3f}".replace("-", "−")

    rows, stored = [], {member.folder: record for member, record in records("benchmark_recipes")}
    for member in load_study("benchmark_recipes").members:
        config, (size,) = member.experiment, member.grid.values()
        names = [f"`{config.task}`, {size}", f"`{config.network.memory}`"]
        steps = f"{config.steps / 1e6:g}"
        if record := stored.get(member.folder):
            results, found = record["results"], returns(record)
            span = f"**{shown(np.median(found))}** ({shown(found.min())} to {shown(found.max())})"
            gap = shown(np.median([seed["gap"] for seed in results["seeds"]]))
            seconds = f"{results['seconds']:.0f}" if "seconds" in results else "not timed"
            rows.append([*names, span, gap, steps, seconds])
        else:
            rows.append([*names, "not run", "", steps, ""])
    header = ["Task", "Memory", "Return", "Gap", "Million steps", "CPU seconds a seed"]
    return markdown(header, rows)


def memory_ranking() -> str:
    ranking = rank(groups("memory_benchmark_small"), "network.memory")
    rows = []
    for one in ranking.standings:
        played = [one.played.get(task.title) for task in ranking.tasks]
        cells = [f"{x.estimate.iqm:.2f}" if x else "not run" for x in played]
        overall = [f"**{one.gap:.2f}** ({one.low:.2f} to {one.high:.2f})", f"{one.seconds:.1f}"]
        rows.append([f"`{one.entrant}`", *cells, *(overall if all(played) else ["", ""])])
    titles = [f"`{task.title}`" for task in ranking.tasks]
    return markdown(["Memory", *titles, "Overall", "CPU seconds a seed"], rows)
