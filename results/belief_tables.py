"""The tables of gaps and probe errors on POMDPs, sources and in-context tasks."""

import numpy as np

from benchmarks.tables import markdown
from metaopt.analysis.statistics import Estimate, interquartile_mean
from metaopt.reports.groups import Group, by_task
from results.records import groups


def _number(value: float) -> str:
    return np.format_float_positional(value, 2, fractional=False, trim="-").replace("-", "−")


def _shown(estimate: Estimate) -> str:
    return f"**{_number(estimate.iqm)}** ({_number(estimate.low)} to {_number(estimate.high)})"


def pomdp_gaps() -> str:
    references = ("qmdp", "memoryless", "random")
    rows = [
        [
            f"`{ais.task}`",
            _shown(ais.estimate),
            _shown(ppo.estimate),
            *(_number(ais.results.references[name].value) for name in references),
        ]
        for ais, ppo in by_task(groups("ais_and_beliefs"))
    ]
    return markdown(["Task", "`ais`", "`ppo_gru`", "QMDP", "Memoryless", "Random"], rows)


def pomdp_probes() -> str:
    rows = [
        [
            f"`{ais.task}`",
            *(
                _shown(interquartile_mean(group.numbers(f"probe.{stage}")))
                for group, stage in ((ais, "final"), (ppo, "final"), (ppo, "init"))
            ),
            f"{np.mean([group.numbers('probe.shuffled') for group in (ais, ppo)]):.2f}",
        ]
        for ais, ppo in by_task(groups("ais_and_beliefs"))
    ]
    return markdown(["Task", "`ais`", "`ppo_gru`", "Untrained", "Shuffled"], rows)


def _median_and_range(values: np.ndarray) -> str:
    return f"**{_number(np.median(values))}** ({_number(min(values))} to {_number(max(values))})"


def _untrained_gap(group: Group) -> float:
    return float(np.median([row["gap"] for row in group.rows if row["step"] == 0]))


def source_gaps() -> str:
    references = ("counting", "window")
    rows = [
        [
            f"`{group.task}`",
            f"{group.experiment.steps / 1e6:g} million",
            _median_and_range(group.values),
            _number(_untrained_gap(group)),
            f"{_number(100 * np.median(group.values) / _untrained_gap(group))}%",
            *(_number(group.results.references[name].value) for name in references),
        ]
        for group in groups("sources")
    ]
    header = ["Task", "Steps", "Trained", "Untrained", "Ratio", "`counting`", "`window`"]
    return markdown(header, rows)


def in_context_gaps() -> str:
    rows = []
    for group in groups("in_context"):
        others = {n: x.value for n, x in group.results.references.items() if n != "optimal"}
        best = min(others, key=others.__getitem__)
        rows.append(
            [
                f"`{group.task}`",
                f"{group.experiment.steps / 1e6:g} million",
                _median_and_range(group.values),
                _number(_untrained_gap(group)),
                f"{_number(others[best])} (`{best}`)",
                *(_number(np.median(group.numbers(f"probe.{x}"))) for x in ("final", "init")),
            ]
        )
    header = ["Task", "Steps", "Trained", "Untrained", "Best reference", "Probe error"]
    return markdown([*header, "Probe error, untrained"], rows)


def source_probes() -> str:
    rows = [
        [
            f"`{group.task}`",
            *(_median_and_range(group.numbers(f"probe.{stage}")) for stage in ("final", "init")),
            f"{np.median(group.numbers('probe.shuffled')):.2f}",
        ]
        for group in groups("sources")
    ]
    return markdown(["Task", "Trained", "Untrained", "Shuffled"], rows)
