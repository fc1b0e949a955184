"""Analyse a run: its score, what its memory holds, and how training got there."""

import dataclasses
import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from metaopt._utils import checks
from metaopt._utils.files import local_path
from metaopt._utils.keys import Purpose, key_for
from metaopt.analysis import behaviour, convergence, hidden_states, structure
from metaopt.analysis.episodes import EPISODES, MAX_EPISODES
from metaopt.analysis.measures import GREEDY_RETURN
from metaopt.analysis.probe import linear_probe
from metaopt.analysis.projection import memory_size
from metaopt.bayes.optimum import optimum_of, with_horizon
from metaopt.bayes.solving import TooLargeError
from metaopt.evaluation.results import (
    COMPARISONS,
    STAGES,
    CheckpointMap,
    Convergence,
    Findings,
    Pictures,
    ProbeErrors,
    task_title,
)
from metaopt.evaluation.scores import evaluate, policies_at, random_baseline
from metaopt.runs.run import Run
from metaopt.types import Environment, Key, Params, Policy

MAX_HORIZON = 1024
_OPENING_STEPS = 256
MAX_SEEDS = 100
_MAX_CHECKPOINTS = 20
_MAPPED_SEEDS = 3
_LOG = logging.getLogger(__name__)


class FrozenRun(Run):
    """A run as it was when opened, while its training goes on and replaces the latest snapshot."""

    def __init__(self, source: Run | str | os.PathLike[str]) -> None:
        if isinstance(source, Run):  # It may hold a task that was given as an object.
            vars(self).update(vars(source))
        else:
            super().__init__(source)
        self._steps = super().snapshot_steps
        self._latest = super().params(self._steps[-1]) if self._steps else None

    @property
    def snapshot_steps(self) -> list[int]:
        return self._steps

    def params(self, step: int | None = None) -> Params:
        return self._latest if step in (None, self.steps) else super().params(step)


def check_request(output: str | os.PathLike[str], episodes: int | None) -> Path:
    """Refuse a bad request before any work, and return the folder to write into."""
    if episodes is not None:
        checks.count(1, MAX_EPISODES, episodes=checks.whole("episodes", episodes))
    folder = local_path(output)
    if folder.exists() and not folder.is_dir():
        raise checks.UsageError(f"{folder} is a file, not a folder.")
    return folder


def measure_run(run: Run, episodes: int | None = None) -> Findings:
    """Everything that a run's report shows.

    Args:
        episodes: For the score and the comparisons. By default the score has as many as in
            `evaluate`, and each comparison 500.
    """
    found = with_comparisons(run, with_probe(run, evaluated(run, episodes)), episodes)
    return with_convergence(run, found) if found.compared_with else found


def evaluated(run: Run, episodes: int | None) -> Findings:
    """The scores alone. There are no seeds before the first snapshot."""
    if not run.snapshot_steps:
        config, total = run.experiment, run.total_steps
        return Findings(
            experiment=config.name, task=task_title(config.task), steps=0, total_steps=total
        )
    _LOG.info("Evaluating %s.", run.path)
    found = evaluate(run, episodes=episodes)
    if found.measure == GREEDY_RETURN and found.episodes:
        found = dataclasses.replace(
            found, references={"random": random_baseline(run, found.episodes)}
        )
    return Findings(
        **{field.name: getattr(found, field.name) for field in dataclasses.fields(found)}
    )


def with_probe(run: Run, found: Findings) -> Findings:
    """Add each seed's linear probe, if the task has a belief. All are shown the same episodes."""
    seeds = _analysed(found)
    if not seeds or found.optimum is None or (env := _task(run)).spec.horizon > MAX_HORIZON:
        return found
    if (optimal := optimum_of(env).policy) is None:
        return found
    stages = {
        s: _policies(run, seeds, step) for s, step in zip(STAGES, (0, run.steps), strict=True)
    }
    if not (size := memory_size(stages["final"][0])):
        return _leaving_out(found, "There is no belief probe: the agent has no memory.")
    horizon = env.spec.horizon
    episodes = hidden_states.default_episodes(horizon, max(size, memory_size(optimal)))
    errors: dict[int, dict[str, Any]] = {}
    try:
        hidden_states.check_numbers(episodes, horizon, size)
        shown = hidden_states.at_decisions(env, episodes, run.experiment.seed)
        for index, seed in enumerate(seeds):
            states = {stage: shown.states_of(policies[index]) for stage, policies in stages.items()}
            if not all(np.isfinite(x[shown.mask]).all() for x in states.values()):
                continue
            probes = {s: linear_probe(x, shown.beliefs, shown.mask) for s, x in states.items()}
            before, after = probes.values()
            errors[seed] = {"probe": ProbeErrors(before.error, after.error, after.shuffled_error)}
            if index == 0:
                pictures = Pictures(seed, probes=probes, on_simplex=shown.on_simplex)
                found = dataclasses.replace(found, pictures=pictures)
    except checks.UsageError as error:
        return _leaving_out(found, f"There is no belief probe. {error}")
    return _with_seeds(found, errors)


def with_comparisons(run: Run, found: Findings, episodes: int | None) -> Findings:
    """Add each seed's dissimilarities from the optimal agent, or say why there are none."""
    if reason := _why_not(run, found):
        return _leaving_out(found, f"There is no comparison with an optimal agent: {reason}.")
    env = _task(run)
    reference, seeds = behaviour.reference_agent(env), _analysed(found)
    assert reference is not None
    if env is not run.env:
        found = _leaving_out(
            found, f"The analyses cover an episode's first {_OPENING_STEPS} steps."
        )
    if (finite := sum(not entry.nan for entry in found.seeds)) > len(seeds):
        found = _leaving_out(found, f"The analyses cover the first {MAX_SEEDS} of {finite} seeds.")
    _LOG.info("Comparing behaviour and states with the %s agent's.", reference.name)
    key, episodes = _key(run), int(episodes or EPISODES)
    trained = _policies(run, seeds, run.steps)
    policies = _policies(run, seeds, 0) + trained
    terms = behaviour.shortfalls(env, reference.policy, policies, key, episodes)
    numbers = [
        dict.fromkeys(COMPARISONS, np.nan) | {"behaviour": float(abs(x))} for x in terms.sum(1)
    ]
    try:
        structures = structure.compare_states(
            env, reference.policy, policies, key, episodes, drivers=trained * 2
        )
    except (TooLargeError, structure.NoMemoryError) as error:
        structures = []
        found = _leaving_out(found, f"There is no comparison of states. {error}")
    for own, one in zip(numbers, structures, strict=False):
        own["explained_variance"] = one.explained_variance
        for name, way in ("rnn_to_opt", one.to_reference), ("opt_to_rnn", one.from_reference):
            own |= {f"{name}.state": way.state, f"{name}.output": way.output}
    by_seed = {
        seed: {"comparisons": dict(zip(STAGES, numbers[index :: len(seeds)], strict=True))}
        for index, seed in enumerate(seeds)
    }
    pictures = dataclasses.replace(
        found.pictures or Pictures(seeds[0]),
        examples=behaviour.examples(env, reference.policy, trained[0], key),
        structures=dict(zip(STAGES, structures[:: len(seeds)], strict=False)),
    )
    return dataclasses.replace(
        _with_seeds(found, by_seed),
        compared_with=reference.name,
        analysis_episodes=episodes,
        pictures=pictures,
    )


def with_convergence(run: Run, found: Findings) -> Findings:
    """Follow the checkpoints of a run that `with_comparisons` has analysed."""
    episodes, seeds, key = found.analysis_episodes or EPISODES, _analysed(found), _key(run)
    stored = run.snapshot_steps
    chosen = np.unique(np.linspace(0, len(stored) - 1, _MAX_CHECKPOINTS).round().astype(int))
    steps = [stored[index] for index in chosen]
    _LOG.info("Following %d checkpoints.", len(steps))
    longer, reference = convergence.extended(env := _task(run))
    if longer is env and env.spec.horizon > 1:
        found = _leaving_out(
            found,
            "Convergence is not shown past the trained horizon, where this optimal agent ends.",
        )
    mapped = []

    def checkpoints() -> Iterator[Policy]:  # One snapshot is in memory at a time.
        for step in steps:
            policies = _policies(run, seeds, step)
            mapped.append(policies[:_MAPPED_SEEDS])
            yield from policies

    terms = behaviour.shortfalls(longer, reference, checkpoints(), key, episodes)
    each = np.abs(terms).reshape(len(steps), len(seeds), -1)

    optimal, plane = behaviour.reference_agent(env), None
    assert optimal is not None
    agents = [optimal.policy, *(policy for path in zip(*mapped, strict=True) for policy in path)]
    distances = convergence.distances(env, agents, key, episodes)
    if np.isfinite(distances).all():
        points, kept = convergence.scale_to_plane(distances)
        plane = CheckpointMap(seeds[:_MAPPED_SEEDS], points[1:].reshape(-1, len(steps), 2), kept)
    else:
        found = _leaving_out(found, "There is no map of checkpoints: some outputs are not finite.")
    if found.is_sweep:
        by_seed = dict(zip(seeds, each.swapaxes(0, 1), strict=True))
        return dataclasses.replace(found, convergence=Convergence(steps, None, plane, by_seed))
    return dataclasses.replace(found, convergence=Convergence(steps, np.median(each, 1), plane))


def _task(run: Run) -> Environment:
    """The run's task, cut shorter if it is endless and its episodes are too long to analyse."""
    spec = run.env.spec
    if spec.horizon > MAX_HORIZON and spec.truncates and optimum_of(run.env).outlasts_horizon:
        return with_horizon(run.env, _OPENING_STEPS) or run.env
    return run.env


def _why_not(run: Run, found: Findings) -> str | None:
    if not found.seeds:
        return "the run has stored no parameters yet"
    if not _analysed(found):
        return "every seed turned NaN"
    if behaviour.reference_agent(run.env) is None:
        return "none is known for this task, or its tables would be too large"
    if found.optimum is None and optimum_of(run.env).trust == "supplied":
        return "the supplied one does not look optimal"
    if _task(run).spec.horizon > MAX_HORIZON:
        return f"it is limited to episodes of {MAX_HORIZON:,} steps"
    return None


def _leaving_out(found: Findings, reason: str) -> Findings:
    return dataclasses.replace(found, left_out=[*found.left_out, reason])


def _with_seeds(found: Findings, changes: Mapping[int, Mapping[str, Any]]) -> Findings:
    seeds = [dataclasses.replace(entry, **changes.get(entry.seed, {})) for entry in found.seeds]
    return dataclasses.replace(found, seeds=seeds)


def _analysed(found: Findings) -> list[int]:
    return [entry.seed for entry in found.seeds if not entry.nan][:MAX_SEEDS]


def _key(run: Run) -> Key:
    return key_for(run.experiment.seed, Purpose.ANALYSE)


def _policies(run: Run, seeds: list[int], step: int) -> list[Policy]:
    policies = policies_at(run, step)
    return [policies[seed] for seed in seeds]
