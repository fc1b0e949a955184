"""The tables of docs/pomdps.md."""

from collections.abc import Callable, Sequence

import numpy as np

from benchmarks.tables import markdown
from metaopt.analysis.statistics import Estimate, interquartile_mean
from metaopt.reports.groups import Group, by_task
from results.records import groups

_STUDY = "ais_and_beliefs"


def _number(value: float) -> str:
    return np.format_float_positional(value, 2, fractional=False, trim="-").replace("-", "−")


def _shown(estimate: Estimate) -> str:
    return f"**{_number(estimate.iqm)}** ({_number(estimate.low)} to {_number(estimate.high)})"


def _interval(values: Sequence[float]) -> str:
    return _shown(interquartile_mean(values))


def _probe(group: Group, stage: str) -> list[float]:
    return group.numbers(f"probe.{stage}").tolist()


def gaps() -> str:
    references = ("qmdp", "memoryless", "random")
    rows = [
        [
            f"`{ais.task}`",
            _shown(ais.estimate),
            _shown(ppo.estimate),
            *(_number(ais.results.references[name].value) for name in references),
        ]
        for ais, ppo in by_task(groups(_STUDY))
    ]
    return markdown(["Task", "`ais`", "`ppo_gru`", "QMDP", "Memoryless", "Random"], rows)


def probes() -> str:
    rows = [
        [
            f"`{ais.task}`",
            _interval(_probe(ais, "final")),
            _interval(_probe(ppo, "final")),
            _interval(_probe(ppo, "init")),
            f"{np.mean(_probe(ais, 'shuffled') + _probe(ppo, 'shuffled')):.2f}",
        ]
        for ais, ppo in by_task(groups(_STUDY))
    ]
    return markdown(["Task", "`ais`", "`ppo_gru`", "Untrained", "Shuffled"], rows)


TABLES: dict[str, Callable[[], str]] = {"pomdp_gaps": gaps, "pomdp_probes": probes}
