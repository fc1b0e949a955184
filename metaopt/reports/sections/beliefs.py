"""Linear probes: how well what the optimal agent knows can be read from a network's memory."""

import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from metaopt._utils.checks import UsageError
from metaopt.analysis import statistics
from metaopt.analysis.probe import WHOLE, BeliefEpisodes, at_decisions, is_sketched
from metaopt.analysis.probe_targets import Target
from metaopt.analysis.progress import with_progress
from metaopt.analysis.projection import memory_size
from metaopt.analysis.reduction import SKETCH_SIZE
from metaopt.analysis.ridge import Probe, Ridge
from metaopt.bayes.optimum import optimum_of
from metaopt.evaluation.results import STAGES, Evaluation, Json
from metaopt.evaluation.scored_run import MAX_HORIZON, ScoredRun
from metaopt.reports import plotting, seeds
from metaopt.reports.groups import MAX_DRAWN, Group, by_task, distinct_names, first_drawn
from metaopt.reports.page import Page, show_range
from metaopt.reports.section import Depth, Measured, Section, Table
from metaopt.reports.sections.probe_figures import Decoded, draw_beliefs
from metaopt.types import Policy, Spec

_HEADING = "Probes: what does its memory hold?"
_METHOD = (
    "A linear probe is a ridge regression from the network's memory to a target. Its error is "
    "1 − R² on held-out episodes, so 0 is perfect, and 1 is no better than guessing the mean. An "
    "untrained network can also remember its inputs, so compare with that. The control pairs "
    "memories with targets at random, and should score about 1."
)
_NOUNS: dict[Target, str] = {
    "belief": "belief",
    "predictive_state": "predictive state",
    "advantages": "advantage vector",
}
_MEANINGS: dict[Target, str] = {
    "belief": "is what the optimal agent knows about the task's hidden state or parameters. That "
    "can be more than the task needs, and a good network may drop the rest.",
    "predictive_state": "is the optimal agent's probability of each short run of next "
    "observations. A network needs it in order to predict well, now and in the next steps.",
    "advantages": "is the optimal agent's value of each action, less their mean: what its next "
    "decision depends on.",
}
_ERROR = "probe error, 1 − R²"


class ProbeErrors(NamedTuple):
    """Held-out errors of the linear probe, as shares of the belief's variance: 1 − R².

    Attributes:
        init, final: Of the untrained and of the trained network.
        shuffled: Of the trained network, with states and beliefs paired at random.
    """

    init: float
    final: float
    shuffled: float

    def __repr__(self) -> str:
        return "ProbeErrors(init={:.3g}, final={:.3g}, shuffled={:.3g})".format(*self)


class _Reading(NamedTuple):
    """One target, decoded from the whole memory or from a part such as `layer_1.state`."""

    target: Target
    part: str = WHOLE

    def path(self, stage: str) -> str:
        names = [name for name in self if name not in ("belief", WHOLE)]
        return ".".join(["probe", *names, stage])

    @property
    def place(self) -> str:
        return self.part.replace("_", " ").replace(".", " ")


class Beliefs(Section[Mapping[Target, Decoded]]):
    """Its details are the first seed's probes of the whole memory."""

    depth = Depth.STUDY

    def measure(self, scored: ScoredRun) -> Measured[Mapping[Target, Decoded]]:
        """Probe each seed, if the task has a belief. All are shown the same episodes."""
        if not scored.seeds or scored.scores.optimum is None:
            return Measured()
        env, horizon = scored.env, scored.env.spec.horizon
        if horizon > MAX_HORIZON or (optimal := optimum_of(env).policy) is None:
            return Measured()
        untrained, trained = scored.policies(0), scored.policies(scored.run.steps)
        if not (size := memory_size(trained[0])):
            return Measured(left_out=["There is no belief probe: the agent has no memory."])
        logging.getLogger(__name__).info("Probing a memory of %s numbers.", f"{size:,}")
        try:
            shown = at_decisions(env, optimal, trained[0], scored.run.experiment.seed)
        except UsageError as error:
            return Measured(left_out=[f"There is no belief probe. {error}"])
        if not np.isfinite(shown["belief"].beliefs).all():
            return Measured(left_out=["There is no belief probe: the belief is not finite."])

        errors, decoded, left_out = {}, {}, []
        each = zip(scored.seeds, untrained, trained, strict=True)
        for seed, *policies in with_progress(each, "Seeds", len(trained)):
            before, after = (_probe(shown, x) for x in with_progress(policies, "Networks", 2))
            if not (before and after):
                continue
            errors[seed] = {
                reading.path(name): error
                for reading, probe in after.items()
                for name, error in zip(
                    ProbeErrors._fields,
                    (before[reading].error, probe.error, probe.shuffled_error),
                    strict=True,
                )
            }
            for target in shown if seed == scored.seeds[0] else ():
                probes = {"init": before[_Reading(target)], "final": after[_Reading(target)]}
                if np.isfinite(probes["final"].error):
                    decoded[target] = Decoded(
                        seed, probes, shown[target].on_simplex, _NOUNS[target]
                    )
        if is_sketched(trained[0], horizon):
            left_out.append(
                f"The memory has {size:,} numbers. Probes read it, and any layer's state of over "
                f"{SKETCH_SIZE:,}, through a fixed random projection to {SKETCH_SIZE:,}, so it may "
                "hold more than they find."
            )
        return Measured(errors, decoded, left_out)

    def draw_run(
        self,
        page: Page,
        groups: Sequence[Group],
        spec: Spec,
        details: Mapping[Target, Decoded] | None,
    ) -> None:
        if not (groups := _introduce(page, groups)):
            return
        columns = seeds.SeedColumns(groups)
        labels = {"final": "trained", "init": "untrained", "shuffled": "shuffled control"}
        rows = [
            [
                group.name if len(groups) > 1 else "",
                _NOUNS[reading.target],
                label,
                *columns.cells(group.numbers(reading.path(stage))),
            ]
            for group in groups
            for reading in _readings(group.results)
            for stage, label in labels.items()
            if reading.part == WHOLE
        ]
        page.table(["run", "target", "network", *columns.header(_ERROR)], rows)
        for target, found in (details or {}).items():
            figure, how_to_read = draw_beliefs(found)
            page.figure(
                "beliefs" if target == "belief" else target,
                figure,
                f"The true and the decoded {found.noun} of seed {found.seed}, with a dot for each "
                f"step of the held-out episodes. {how_to_read}",
            )
        _add_layers(page, groups)

    def draw_study(self, page: Page, groups: Sequence[Group]) -> None:
        if not (groups := _introduce(page, groups)):
            return
        _add_table(page, groups, layers=False)
        caption = "Further left, the memory holds the target more exactly."
        figure = _draw_errors(by_task(first_drawn(groups)))
        page.figure("probes", figure, f"{caption} {seeds.how_scores_are_drawn(groups)}")
        _add_layers(page, groups)

    def summarise(self, results: Evaluation, details: Mapping[Target, Decoded] | None) -> Json:
        return {} if probe_errors(results) else {"probe": None}

    def tabulate(self, results: Evaluation) -> Table | None:
        if not probe_errors(results):
            return None
        medians, rows = results.medians(), []
        for reading in _readings(results):
            noun = _NOUNS[reading.target]
            label = f"{noun} probe, 1 - R²"
            errors = (medians[reading.path(name)] for name in ProbeErrors._fields)
            rows.append(
                [label if reading.part == WHOLE else f"{noun} from {reading.place}", *errors]
            )
        return Table(["untrained", "trained", "shuffled"], rows) if rows else None


def _probe(shown: Mapping[Target, BeliefEpisodes], policy: Policy) -> dict[_Reading, Probe]:
    """Every target from every part of the memory. Empty if the memory is not finite."""
    mask, parts = shown["belief"].mask, shown["belief"].parts_of(policy)
    if not all(np.isfinite(states[mask]).all() for states in parts.values()):
        return {}
    probes: dict[_Reading, Probe] = {}
    for part, states in with_progress(parts.items(), "Parts of the memory", len(parts)):
        ridge = Ridge(states, mask)
        probes |= {_Reading(name, part): ridge.probe(x.beliefs) for name, x in shown.items()}
    return {one: probes[one] for target in shown for one in probes if one.target == target}


def probe_errors(results: Evaluation) -> ProbeErrors | None:
    """The medians over seeds, if they were probed and trained alike."""
    if results.is_sweep or "probe.final" not in (medians := results.medians()):
        return None
    return ProbeErrors(*(medians[f"probe.{name}"] for name in ProbeErrors._fields))


def _readings(results: Evaluation) -> list[_Reading]:
    """Those that were measured. A target that never varies leaves nothing to decode."""
    readings = []
    for path in dict.fromkeys(path for entry in results.seeds for path in entry.analyses):
        first, *names = path.split(".")
        if first == "probe" and names.pop() == "final" and np.isfinite(results.numbers(path)).any():
            target: Target = next((x for x in _NOUNS if x in names), "belief")
            readings.append(_Reading(target, ".".join(x for x in names if x != target) or WHOLE))
    return readings


def _targets(groups: Sequence[Group]) -> list[Target]:
    found = {reading.target for group in groups for reading in _readings(group.results)}
    return [target for target in _NOUNS if target in found]


def _introduce(page: Page, groups: Sequence[Group]) -> Sequence[Group]:
    """Open the section, if any of the groups was probed, and return those."""
    if groups := [group for group in groups if _readings(group.results)]:
        page.heading(_HEADING)
        page.paragraph(_METHOD)
        page.paragraph(" ".join(f"The {_NOUNS[x]} {_MEANINGS[x]}" for x in _targets(groups)))
    return groups


def _add_table(page: Page, groups: Sequence[Group], *, layers: bool) -> None:
    several, rows = any(len(group.seeds) > 1 for group in groups), []
    for name, group in zip(distinct_names(groups), groups, strict=True):
        for reading in _readings(group.results):
            if (reading.part != WHOLE) == layers:
                numbers = (group.numbers(reading.path(stage)) for stage in ProbeErrors._fields)
                before, after, control = map(statistics.interquartile_mean, numbers)
                interval = show_range(after.low, after.high) if several else ""
                names = [name, _NOUNS[reading.target], reading.place if layers else ""]
                rows.append([*names, after.iqm, interval, before.iqm, control.iqm])
    trained = "trained: interquartile mean" if several else "trained"
    header = [
        "run",
        "target",
        "read from",
        trained,
        "95% interval",
        "untrained",
        "shuffled control",
    ]
    page.table(header, rows, "The numbers" if layers else "")


def _add_layers(page: Page, groups: Sequence[Group]) -> None:
    stacks = [g for g in groups if any(one.part != WHOLE for one in _readings(g.results))]
    if not stacks:
        return
    page.figure(
        "probe_layers",
        _draw_layers(stacks[:MAX_DRAWN]),
        "Each layer of the stack, probed alone. Its state is what it carries to the next step, and "
        "its output is the residual stream after it. Further left, it holds the target more "
        f"exactly. {seeds.how_scores_are_drawn(stacks)}",
    )
    _add_table(page, stacks, layers=True)


def _draw_errors(tasks: Sequence[Sequence[Group]]) -> Figure:
    shown = [(task, target) for task in tasks for target in _targets(task)]
    figure, panels = plotting.panels(len(shown), 1.0 + 0.38 * max(map(len, tasks)), columns=2)
    for axes, (task, target) in zip(panels, shown, strict=True):
        path = _Reading(target).path("{stage}")
        seeds.draw_stages(axes, task, path, statistics.interquartile_mean)
        seeds.label_rows(axes, [group.name for group in task])
        axes.set(title=plotting.literal(f"{task[0].task_title}: {_NOUNS[target]}"), xlabel=_ERROR)
    plotting.shared_legend(figure)
    return figure


def _draw_layers(groups: Sequence[Group]) -> Figure:
    shown = [
        (name, group, [one for one in _readings(group.results) if one.target == target])
        for name, group in zip(distinct_names(groups), groups, strict=True)
        for target in _targets([group])
    ]
    height = 1.0 + 0.38 * max(len(readings) for *_, readings in shown)
    figure, panels = plotting.panels(len(shown), height, columns=2)
    looks = list(zip(STAGES, (plotting.UNTRAINED, "C0"), (-0.18, 0.18), strict=True))
    for axes, (name, group, readings) in zip(panels, shown, strict=True):
        errors = []
        for row, reading in enumerate(readings):
            for stage, colour, shift in looks:
                values, label = group.numbers(reading.path(stage)), seeds.STAGE_LABELS[stage]
                summary = statistics.interquartile_mean(values)
                seeds.draw_seeds(axes, row + shift, values, summary, colour, label)
                errors += values.tolist()
        seeds.frame_intervals(axes.xaxis, errors, is_error=True)
        seeds.label_rows(axes, ["whole memory", *(reading.place for reading in readings[1:])])
        axes.set(title=plotting.literal(f"{name}: {_NOUNS[readings[0].target]}"), xlabel=_ERROR)
    plotting.shared_legend(figure)
    return figure
