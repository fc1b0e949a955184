"""Measure a run for a report: its scores, and what each section finds."""

import contextlib
import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from metaopt._utils.checks import UsageError
from metaopt._utils.files import to_json, write_atomically
from metaopt.bayes.optimum import optimum_of
from metaopt.config import settings
from metaopt.config.conditions import Conditions
from metaopt.evaluation.out_of_distribution import check_runs, evaluate_under
from metaopt.evaluation.results import STAGES, Evaluation, Json, SeedEntry
from metaopt.evaluation.scored_run import ScoredRun
from metaopt.reports import sections
from metaopt.reports.section import Depth, Measured, Section
from metaopt.reports.sections.beliefs import ProbeErrors, probe_errors
from metaopt.runs import user_files
from metaopt.runs.run import Run
from metaopt.training.timing import seconds_per_seed

FORMAT_VERSION = 1
_CACHE, _CACHE_VERSION = "measured.json", 4
_OPTIONAL = ("seconds", "dependency", "recorded")


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Findings(Evaluation):
    """An evaluation with the analyses of a report. Each seed's own numbers are in `seeds`.

    In `results.json`, `init`, `final` and `probe` are medians over seeds, `spread` adds the mean
    and the 5% and 95% quantiles, and `size` has the agent's `parameters`, `memory_size` and
    `width`. A swept run has them for each value, in the list `sweep`. `tests.NAME` has the scores
    under a test condition, and `test_scores.NAME` their interquartile mean `iqm`, from `low` to
    `high`. `rnn_to_opt` maps the network's memory to the optimal agent's, and `opt_to_rnn` maps it
    back.

    `probe` has `final`, `init` and `shuffled` for the belief, and the same under `predictive_state`
    or `advantages`. For each layer of a stack it has them under `layer_N.state`, which is what the
    layer carries on, and `layer_N.output`, the residual stream after it. Where a task has rival
    predictors, `distance_from` has the distance from each, `nearest` the winner, and `stages` the
    course of training.

    Attributes:
        left_out: Sentences that say which analyses are missing, and why.
        untested: The same for those of a study's test conditions that can no longer be built.
        details: By its class, what each section draws beside those numbers.
        seconds: What one seed's training cost without compilation, if a study timed it.
        dependency: How far back the task's optimal agent must remember, if the task says.
        recorded: Whether these are a stored record's numbers, and not those of a run at hand.
        report: The HTML file, once it is written.
    """

    left_out: Sequence[str] = ()
    untested: Sequence[str] = ()
    details: Mapping[type[Section], Any] = dataclasses.field(default_factory=dict)
    seconds: float | None = None
    dependency: int | None = None
    recorded: bool = False
    report: Path | None = None

    @property
    def probe(self) -> ProbeErrors | None:
        """The medians over seeds. A sweep has them in `by_swept_value()`."""
        return probe_errors(self)

    def to_json(self) -> Json:
        data: Json = {"format": FORMAT_VERSION} | super().to_json() | self._summaries()
        data["left_out"] = [*self.left_out, *self.untested]
        data |= {name: value for name in _OPTIONAL if (value := vars(self)[name])}
        if self.compared_with:
            data["compared_with"] = self.compared_with
            data["analysis_episodes"] = self.analysis_episodes
        if self.is_sweep:
            data["sweep"] = [
                {**part.swept, "seeds": [entry.seed for entry in part.seeds]} | part._summaries()
                for part in self.by_swept_value()
            ]
        return data | ({"report": str(self.report)} if self.report else {})

    def _summaries(self) -> Json:
        medians = settings.merged({}, self.medians())
        data: Json = dict.fromkeys(medians) if self.is_sweep else medians
        for section in sections.SECTIONS:
            data |= section.summarise(self, self.details.get(type(section)))
        return data

    @classmethod
    def from_json(cls, data: Json, **fields: Any) -> Self:
        """A study's stored numbers, which have no `details`."""
        own = {name: data[name] for name in ("left_out", *_OPTIONAL) if name in data}
        return super().from_json(data, **own | fields)


def measure_run(run: Run, episodes: int | None = None, depth: Depth = Depth.RUN) -> Findings:
    """Score a run, and measure the sections that a report of this depth has."""
    scored = ScoredRun(run, episodes)
    measured = {type(section): section.measure(scored) for section in _sections_at(depth)}
    fields: dict[str, Any] = vars(scored.scores) | {
        "seeds": [_with_analyses(entry, [*measured.values()]) for entry in scored.scores.seeds],
        "left_out": [reason for one in measured.values() for reason in one.left_out],
        "details": {section: one.details for section, one in measured.items()},
        "seconds": seconds_per_seed(run),
        "dependency": optimum_of(run.env).dependency if scored.scores.optimum else None,
    }
    if depth >= Depth.ANALYSED_STUDY and scored.reference:
        fields |= {"compared_with": scored.reference.name, "analysis_episodes": scored.episodes}
    return Findings(**fields)


def with_tests(found: Findings, run: Run, tests: Conditions, episodes: int | None) -> Findings:
    """`found` with the run's scores under these conditions. Those that it has are kept."""
    scores, untested = {}, []
    for name, condition in tests.items() if found.seeds else ():
        known = found.tests.get(name)
        try:
            check_runs([run], {name: condition})
        except UsageError as error:  # A study's folder may have outlived the file of a test.
            untested.append(str(error))
            continue
        # A file of the user's may have been edited since.
        if (
            known
            and known.condition == condition.to_json()
            and not user_files.named(condition.flat)
        ):
            scores[name] = known
        else:
            scores[name] = evaluate_under(run, name, condition, episodes)
    return dataclasses.replace(found, tests=scores, untested=untested)


def measure_member(
    run: Run,
    episodes: int | None,
    analyse: bool,
    keep: bool,
    tests: Conditions | None = None,
    probe: bool = True,
) -> Findings:
    """Measure one run of a study, and if `analyse` its costly sections too, which imply `probe`.

    A study is reported on again and again as it runs, so with `keep` the numbers are stored.
    """
    path = run.path / _CACHE
    depth = Depth.ANALYSED_STUDY if analyse else Depth.STUDY if probe else Depth.COMPARISON
    request = [_CACHE_VERSION, run.snapshot_steps[-1:], run.seeds, run.total_steps, episodes]
    request += [type(section).__name__ for section in _sections_at(depth)]
    stored = _stored(path, request)
    plain = stored or dataclasses.replace(measure_run(run, episodes, depth), details={})
    found = with_tests(plain, run, tests or {}, episodes)
    if keep and not (stored and stored.tests == found.tests):
        results = dataclasses.replace(plain, tests=found.tests).to_json()
        write_atomically(path, to_json({"request": request, "results": results}))
    return found


def _stored(path: Path, request: list) -> Findings | None:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads(path.read_text(encoding="utf-8"))
        if stored["request"] == request:
            return Findings.from_json(stored["results"])
    return None


def _sections_at(depth: Depth) -> list[Section]:
    return [section for section in sections.SECTIONS if section.depth <= depth]


def _with_analyses(entry: SeedEntry, measured: Sequence[Measured]) -> SeedEntry:
    # The columns of the untrained and of the trained network come first, each in one block.
    nested: Json = {stage: {} for stage in STAGES}
    for one in measured:
        nested = settings.merged(nested, one.numbers.get(entry.seed, {}))
    return dataclasses.replace(entry, analyses=settings.flattened(nested))
