"""What `fit_prior` returns, and how it prints."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from metaopt.fitting.coordinates import Coordinate, FreeOptions, Options

if TYPE_CHECKING:
    import pandas as pd


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class PriorFit:
    """The task under which an agent is most nearly optimal.

    Attributes:
        options: What `make_env` takes, beside the task's name, to build that task.
        intervals: The 95% interval `(low, high)` of each free option, with ends of its shape.
        unidentified: The free options that the data do not confine. Their values mean little.
        gap: The gap per episode that is left under `options`.
        task_gap: The gap under the options that the task was given.
        temperature, lapse: On a bandit, the noise in the choices.
        log_loss: Of recorded choices that were held out of the fit, in nats for each choice.
        references: By player: its held-out `log_loss`, its `excess` over the fit's, and the ends
            `excess_low` and `excess_high` of the 95% interval of that.
        subjects: The same log losses, with a row for each subject.
        reading: How each aspect of a table of trials was read.
    """

    options: Options
    intervals: Mapping[str, tuple[Any, Any]]
    unidentified: Sequence[str]
    gap: float
    gap_stderr: float
    task_gap: float
    task_gap_stderr: float
    episodes: int
    temperature: float | None = None
    lapse: float | None = None
    log_loss: float | None = None
    references: Mapping[str, Mapping[str, float]] | None = None
    subjects: "pd.DataFrame | None" = None
    reading: Mapping[str, str] | None = None
    notes: Sequence[str] = ()

    def to_json(self) -> dict[str, Any]:
        """What the commands print under --json, where an infinite end is null."""
        found = {name: value for name, value in vars(self).items() if value is not None}
        if self.subjects is not None:
            found["subjects"] = self.subjects.to_dict("records")
        return found

    def __repr__(self) -> str:
        values = {"temperature": self.temperature, "lapse": self.lapse} | self.options
        rows = [("", "fitted", "95% interval")]
        for name, ends in self.intervals.items():
            each = np.array([values[name], *ends]).reshape(3, -1).T
            for index, (value, low, high) in enumerate(each):
                label = f"{name}[{index}]" if len(each) > 1 else name
                rows.append((label, f"{value:.4g}", f"{low:.4g} to {high:.4g}"))
        lines = [f"{label:<18}{value:>10}  {ends}" for label, value, ends in rows]
        lines.append(
            f"Gap per episode: {self.gap:.4g} ± {self.gap_stderr:.2g} under the fitted options, "
            f"{self.task_gap:.4g} ± {self.task_gap_stderr:.2g} under the task's."
        )
        if self.references:
            lines += [f"\n{'held out':<18}{'log loss':>10}  95% interval of the excess"]
            lines += [f"{'fitted':<18}{self.log_loss:>10.4f}"]
            row = "{:<18}{log_loss:>10.4f}  {excess_low:.4f} to {excess_high:.4f}"
            lines += [row.format(name, **found) for name, found in self.references.items()]
        return "\n".join([*lines, *self.notes])


def estimates(
    free: FreeOptions, coordinates: Sequence[Coordinate], x: np.ndarray, ends: np.ndarray
) -> dict[str, Any]:
    """A fit's `options`, `intervals`, `unidentified` and `notes`, from ends [2, coordinate]."""
    reported = dataclasses.replace(free, coordinates=tuple(coordinates[: ends.shape[1]]))
    low, high = map(reported.at, ends)
    each = zip(reported.coordinates, *ends, strict=True)
    loose = dict.fromkeys(one.name for one, *pair in each if not one.is_determined(*pair))
    unidentified = [name for name in loose if name in dict(free.given)]
    note = (
        f"The data do not determine {' or '.join(unidentified)}: values far from those given fit "
        "as well. Go by the intervals, and add data or leave fewer options free."
    )
    return {
        "options": free.at(x),
        "intervals": {one.name: (low[one.name], high[one.name]) for one in reported.coordinates},
        "unidentified": unidentified,
        "notes": [note] if unidentified else [],
    }
