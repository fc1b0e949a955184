"""Train agents with memory, and measure how far from optimal they are."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from metaopt._utils.checks import UsageError
    from metaopt.analysis.probe import belief_episodes, linear_probe
    from metaopt.analysis.scoring import score
    from metaopt.config.catalogue import make_learner
    from metaopt.envs.registry import make_env
    from metaopt.evaluation.scores import evaluate
    from metaopt.families import Family
    from metaopt.reports.report import report, report_trials
    from metaopt.runs.run import Run, load
    from metaopt.studies import study
    from metaopt.training.runner import train
    from metaopt.trials.scoring import score_trials
    from metaopt.types import (
        Agent,
        Box,
        Discrete,
        Environment,
        Learner,
        MultiDiscrete,
        Percept,
        Policy,
        Spec,
        TimeStep,
    )

__version__ = "0.3.0"

__all__ = [
    "Agent",
    "Box",
    "Discrete",
    "Environment",
    "Family",
    "Learner",
    "MultiDiscrete",
    "Percept",
    "Policy",
    "Run",
    "Spec",
    "TimeStep",
    "UsageError",
    "belief_episodes",
    "evaluate",
    "linear_probe",
    "load",
    "make_env",
    "make_learner",
    "report",
    "report_trials",
    "score",
    "score_trials",
    "study",
    "train",
]

# Imported on first use, so that a command loads only what it needs. The rest is in `types`.
_HOMES = {
    "Family": "families",
    "Run": "runs.run",
    "UsageError": "_utils.checks",
    "belief_episodes": "analysis.probe",
    "evaluate": "evaluation.scores",
    "linear_probe": "analysis.probe",
    "load": "runs.run",
    "make_env": "envs.registry",
    "make_learner": "config.catalogue",
    "report": "reports.report",
    "report_trials": "reports.report",
    "score": "analysis.scoring",
    "score_trials": "trials.scoring",
    "study": "studies",
    "train": "training.runner",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'metaopt' has no attribute {name!r}")
    return getattr(importlib.import_module(f"metaopt.{_HOMES.get(name, 'types')}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
