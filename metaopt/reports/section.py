"""What a section of a report provides. The sections themselves are in `sections/`."""

import dataclasses
import enum
from collections.abc import Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from metaopt.evaluation.results import Evaluation, Json
from metaopt.evaluation.scored_run import ScoredRun
from metaopt.reports.groups import Group
from metaopt.reports.page import Page
from metaopt.types import Spec

Details = TypeVar("Details")


class Depth(enum.IntEnum):
    """How closely a report looks at each of its runs."""

    COMPARISON = 0  # Of any folders.
    STUDY = 1
    ANALYSED_STUDY = 2  # One with `analyse = true`.
    RUN = 3


@dataclasses.dataclass(frozen=True, repr=False)
class Measured(Generic[Details]):
    """What a section found in one run.

    Attributes:
        numbers: By seed, then by a dotted path such as `probe.final`: floats, or arrays of them.
            They go into the seed's entry in `results.json`, with their medians over seeds at the
            top, and the floats also into `results.csv`. A study stores them for its next report.
        details: Whatever else the page of one run draws. It is not stored.
        left_out: Sentences that say what is missing, and why.
    """

    numbers: Mapping[int, Mapping[str, Any]] = dataclasses.field(default_factory=dict)
    details: Details | None = None
    left_out: Sequence[str] = ()


class Table(NamedTuple):
    """Summaries over seeds for the terminal. Each row is a label, then a value for each column."""

    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]


class Section(Generic[Details]):
    """One question about a run. Every method is optional, and by default adds nothing.

    Attributes:
        depth: The section is measured in reports of this depth or more.
    """

    depth = Depth.RUN

    def measure(self, scored: ScoredRun) -> Measured[Details]:
        return Measured()

    def draw_run(
        self, page: Page, groups: Sequence[Group], spec: Spec, details: Details | None
    ) -> None:
        """Add to the page of one run, which has a group for each setting of its sweep."""

    def draw_study(self, page: Page, groups: Sequence[Group]) -> None:
        """Add to the page of several runs, from those `Group.numbers` that were measured."""

    def summarise(self, results: Evaluation, details: Details | None) -> Json:
        """Keys for `results.json` beyond the medians: of a run, or of one setting of its sweep."""
        return {}

    def tabulate(self, results: Evaluation) -> Table | None:
        """What `metaopt report` prints of seeds that were trained alike."""
        return None
