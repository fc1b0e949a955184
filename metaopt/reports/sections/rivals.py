"""Which of some rival predictors a network is nearest, as training goes on.

On a Markov chain this shows the stages of learning (Edelman et al., 2024). On a pool of weights it
tells memorising the pool from learning ridge regression (Raventós et al., 2023).
"""

import functools
import itertools
import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

from metaopt.analysis import episodes as shared
from metaopt.bayes.optimum import optimum_of
from metaopt.evaluation.results import Evaluation, Json
from metaopt.evaluation.scored_run import ScoredRun
from metaopt.reports import plotting, seeds
from metaopt.reports.groups import Group, distinct_names
from metaopt.reports.page import Page
from metaopt.reports.references import colours, display_name
from metaopt.reports.section import Depth, Measured, Section, Table
from metaopt.types import Array, Distribution, Environment, Key, Policy, Spec

_HEADING = "Algorithm: which predictor is it nearest?"
_MEANING = (
    "The distance from a predictor is summed over an episode. For symbols it is the KL divergence "
    "from that predictor, in nats. For numbers it is the squared difference of the predicted means."
)
_PREFIX = "distance_from"
_MAX_SNAPSHOTS, _STEPS = 24, 6400


class Course(NamedTuple):
    """By task and rival, the distances [seed, snapshot] of the `seeds` at these `steps`."""

    steps: list[int]
    seeds: list[int]
    distances: Mapping[str, Mapping[str, np.ndarray]]

    def medians(self, results: Evaluation) -> dict[str, dict[str, np.ndarray]]:
        own = np.isin(self.seeds, [entry.seed for entry in results.seeds])
        return {
            task: {rival: np.median(values[own], axis=0) for rival, values in each.items()}
            for task, each in (self.distances.items() if own.any() else ())
        }


class Rivals(Section[Course]):
    depth = Depth.ANALYSED_STUDY

    def measure(self, scored: ScoredRun) -> Measured[Course]:
        if not scored.reference or not (rivals := optimum_of(scored.env).rivals()):
            return Measured()
        logging.getLogger(__name__).info("Comparing with %s.", ", ".join(rivals.agents))
        steps = scored.spaced_steps(_MAX_SNAPSHOTS)
        count = int(np.clip(_STEPS // scored.env.spec.horizon, 1, scored.episodes))
        keys, distances = shared.episode_keys(scored.key, count), {}
        for task, env in rivals.tasks.items():
            wanted = [shared.play_batch(env, x, keys).decisions for x in rivals.agents.values()]
            found = [[_distances(env, wanted, x, keys) for x in scored.policies(n)] for n in steps]
            distances[task] = dict(zip(rivals.agents, np.array(found, float).T, strict=True))
        numbers = {
            seed: {
                f"{_PREFIX}.{task}.{rival}": float(values[index, -1])
                for task, each in distances.items()
                for rival, values in each.items()
            }
            for index, seed in enumerate(scored.seeds)
        }
        return Measured(numbers, Course(steps, scored.seeds, distances))

    def draw_run(
        self, page: Page, groups: Sequence[Group], spec: Spec, details: Course | None
    ) -> None:
        if details is None:
            return
        self.draw_study(page, groups)
        for number, group in enumerate(groups, 1):
            if len(details.steps) > 2 and (medians := details.medians(group.results)):
                page.figure(
                    f"rivals_{number}" if len(groups) > 1 else "rivals",
                    draw_course(details.steps, medians, spec),
                    " ".join(_story(details.steps, *item) for item in medians.items())
                    + " The strip along the top has its colour."
                    + " The lines are medians over seeds." * (len(group.seeds) > 1)
                    + f" This is with {group.results.swept_label}." * (len(groups) > 1),
                )

    def draw_study(self, page: Page, groups: Sequence[Group]) -> None:
        if not (groups := [group for group in groups if _final(group.results)]):
            return
        page.heading(_HEADING)
        page.paragraph(_MEANING)
        columns, rows = seeds.SeedColumns(groups), []
        for name, group in zip(distinct_names(groups), groups, strict=True):
            for task, each in _final(group.results).items():
                for rival in each:
                    names = [name if len(groups) > 1 else "", _on(task), display_name(rival)]
                    values = group.numbers(f"{_PREFIX}.{task}.{rival}")
                    rows.append([*names, *columns.cells(values), "✓" * (rival == _nearest(each))])
        page.table(["run", "episodes", "predictor", *columns.header("distance"), "nearest"], rows)

    def summarise(self, results: Evaluation, details: Course | None) -> Json:
        if results.is_sweep or not (final := _final(results)):
            return {}
        data: Json = {"nearest": {task: _nearest(each) for task, each in final.items()}}
        if details:
            data["stages"] = {"steps": details.steps, _PREFIX: details.medians(results)}
        return data

    def tabulate(self, results: Evaluation) -> Table | None:
        rows = [
            [f"from {display_name(rival)}, {_on(task)}", distance]
            for task, each in _final(results).items()
            for rival, distance in each.items()
        ]
        return Table(["distance"], rows) if rows else None


@functools.partial(jax.jit, static_argnums=0)
def _distances(env: Environment, wanted: list[Distribution], policy: Policy, keys: Key) -> Array:
    played, family = shared.play_batch(env, policy, keys), env.spec.family

    def distance(rival: Distribution, made: Distribution) -> Array:
        if family.has_quartiles:  # One Normal cannot match a mixture's shape, but can its mean.
            return jnp.square(rival.mean() - made.mean()).sum()
        return family.kl(rival, made)

    terms = [jax.vmap(jax.vmap(distance))(rival, played.decisions) for rival in wanted]
    return jnp.stack([x.sum(-1, where=played.mask).mean() for x in terms])


def _final(results: Evaluation) -> dict[str, dict[str, float]]:
    """The trained networks' median distances, by task and rival."""
    found: dict[str, dict[str, float]] = {}
    for path, median in results.medians().items():
        if path.startswith(f"{_PREFIX}."):
            _, task, rival = path.split(".")
            found.setdefault(task, {})[rival] = median
    return found


def _nearest(distances: Mapping[str, float]) -> str:
    return min(distances, key=distances.__getitem__)


def _on(task: str) -> str:
    return f"on the {task.replace('_', ' ')}"


def _story(steps: Sequence[int], task: str, distances: Mapping[str, np.ndarray]) -> str:
    nearest = [_nearest({name: x[i] for name, x in distances.items()}) for i in range(len(steps))]
    stages = itertools.groupby(zip(nearest, steps, strict=True), lambda pair: pair[0])
    told = [f"“{display_name(name)}” from step {next(run)[1]:,}" for name, run in stages]
    return f"{_on(task).capitalize()}, the nearest predictor is {', then '.join(told)}."


def draw_course(
    steps: Sequence[int], distances: Mapping[str, Mapping[str, np.ndarray]], spec: Spec
) -> Figure:
    """A panel for each task. The strip along its top has the colour of the nearest predictor."""
    figure, panels = plotting.panels(len(distances))
    unit = "squared difference of means" if spec.family.has_quartiles else "KL divergence (nats)"
    shown, logs = np.asarray(steps[1:]), np.log(steps[1:])
    edges = np.exp([logs[0], *(logs[1:] + logs[:-1]) / 2, logs[-1]])
    for axes, (task, each) in zip(panels, distances.items(), strict=True):
        colour_of, values = colours(each), np.array([x[1:] for x in each.values()])
        for row, (name, line) in enumerate(zip(each, values, strict=True)):
            axes.plot(shown, line, ".-", color=colour_of[name], label=display_name(name))
            for index in np.flatnonzero(values.argmin(0) == row):
                left, right = edges[index : index + 2]
                axes.axvspan(left, right, 0.97, 1, color=colour_of[name], linewidth=0)
        axes.set(xscale="log", ylabel=unit, title=_on(task) if len(distances) > 1 else "")
        axes.margins(y=0.1)
        plotting.scale_errors(axes.yaxis, values)
        plotting.label_decades(axes.xaxis, shown[-1] / shown[0])
        plotting.label_steps(axes.xaxis)
    plotting.shared_legend(figure)
    return figure
