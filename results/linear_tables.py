"""The tables and the figure of docs/results/linear-systems.md."""

import functools
from collections.abc import Sequence

import numpy as np
from scipy import stats

from benchmarks.tables import markdown
from metaopt.analysis.statistics import Estimate, interquartile_mean
from metaopt.reports import plotting
from metaopt.reports.groups import Group
from metaopt.reports.page import Page
from results.records import groups, records

_ERRORS = {"reward_error": "reward error", "transition_error": "transition error"}


def _number(value: float) -> str:
    return np.format_float_positional(value, 2, fractional=False, trim="-").replace("-", "−")


def _shown(estimate: Estimate, scale: float = 1.0) -> str:
    middle, low, high = (_number(scale * x) for x in (estimate.iqm, estimate.low, estimate.high))
    return f"**{middle}** ({low} to {high})"


def _system(group: Group) -> str:
    return group.experiment.env.get("system", "cart")


def _percent(group: Group) -> float:
    """What turns a gap into a percentage of the optimal cost."""
    return 100 / group.experiment.make_env().plan.cost  # type: ignore[attr-defined]


def _gaps(group: Group) -> np.ndarray:
    return _percent(group) * np.array([seed.others["mean_action_gap"] for seed in group.seeds])


def _last(group: Group, metric: str) -> np.ndarray:
    """An error in the task's units. A poor controller's own unit of observations is larger."""
    logged = np.array([row[metric] for row in group.rows if row["step"] == group.results.steps])
    return logged * _spreads()[group.label, _system(group)] if "transition" in metric else logged


@functools.cache
def _spreads() -> dict[tuple[str, str], list[float]]:
    return {
        (member.label, member.grid["env.system"]): record["observation_spread"]
        for member, record in records("lqg_memories")
        if "observation_spread" in record
    }


def _by_system(found: Sequence[Group]) -> dict[str, list[Group]]:
    return {name: [x for x in found if _system(x) == name] for name in map(_system, found)}


def fast() -> str:
    rows = [
        [
            f"`{_system(group)}`",
            f"{100 / _percent(group):.4f}",
            "**{}%** ({} to {})".format(*map(_number, np.quantile(_gaps(group), [0.5, 0, 1]))),
        ]
        for group in groups("lqg_fast")
    ]
    return markdown(["System", "Optimal cost", "Gap as a share of it: median of 4 seeds"], rows)


def memories() -> str:
    rows = [
        [
            f"`{name}`",
            f"`{group.label}`",
            _shown(group.results.mean_action_estimate, _percent(group)),  # type: ignore[arg-type]
            _shown(group.estimate, _percent(group)),
            _shown(interquartile_mean(group.numbers("probe.final"))),
        ]
        for name, agents in _by_system(groups("lqg_memories")).items()
        for group in agents
    ]
    return markdown(["System", "Agent", "Mean action, %", "Sampled action, %", "Probe error"], rows)


def correlations() -> str:
    """Spearman's, over all the seeds of a system, and over those of the agents with a memory."""

    def correlation(agents: Sequence[Group], metric: str) -> str:
        errors, gaps = np.hstack([(_last(group, metric), _gaps(group)) for group in agents])
        return f"{stats.spearmanr(errors, gaps).statistic:.2f}".replace("-", "−")

    rows = []
    for name, agents in _by_system(groups("lqg_memories")).items():
        remembering = [group for group in agents if group.label != "no_memory"]
        cells = (f"{correlation(agents, x)} ({correlation(remembering, x)})" for x in _ERRORS)
        rows.append([f"`{name}`", *cells])
    return markdown(["System", "Reward error", "Transition error"], rows)


def add_gap_against_errors(page: Page, found: Sequence[Group]) -> None:
    systems = _by_system(found)
    figure, panels = plotting.panels(2 * len(systems), height=2.4, columns=len(systems))
    for axes, (metric, name) in zip(
        panels, ((m, n) for m in _ERRORS for n in systems), strict=True
    ):
        for group, marker in zip(systems[name], "os^D", strict=False):
            axes.plot(_last(group, metric), _gaps(group), marker, ms=4, label=group.label)
        axes.set(title=name, xlabel=_ERRORS[metric], ylabel="gap, % of optimal cost", yscale="log")
    plotting.shared_legend(figure)
    page.figure("gap_against_errors", figure, "")
