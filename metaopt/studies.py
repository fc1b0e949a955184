"""Run a study from its name to its report, which is what `metaopt study` does."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from metaopt._utils import checks
from metaopt._utils.files import local_path
from metaopt.config.catalogue import load_preset
from metaopt.config.conditions import load_conditions
from metaopt.training.study import Entrant, Member, load_study

if TYPE_CHECKING:
    from metaopt.reports.study_report import Comparison


def study(
    name: str | os.PathLike[str],
    workdir: str | os.PathLike[str],
    *,
    seeds: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    preset: str | None = None,
    entrants: Sequence[Entrant] = (),
    records: bool = True,
    episodes: int | None = None,
    tests: Mapping[str, Mapping[str, Any]] | None = None,
    wait: bool = True,
    harmless_edit: bool = False,
) -> "Comparison | None":
    """Train a set of experiments, or resume them, and write one report on them all.

    Several processes may make the same call at once, on one host or on many that share `workdir`.
    Each run is then trained by one of them, and one of them writes the report.

    Args:
        name: A study from `metaopt list`, or the path of a study file.
        workdir: The study's folder. Each run gets a folder of its own under `runs/`.
        seeds: How many seeds every experiment has, if not the study's own number.
        overrides: Settings for every experiment, by dotted path. One that a grid varies replaces
            that grid's values.
        preset: `debug` shrinks each run and its scoring to seconds. The other arguments, and the
            values of a grid, win over it. A study may have presets of its own, such as `small`.
        entrants: For a study that ranks the values of a setting, more of them, such as your own
            memory. One may also be a pair of the value and a table of its own settings.
        records: Whether a study that has stored records takes them in place of training.
        episodes: The episodes behind each score and analysis, if not the default number.
        tests: Test conditions beside those of the study's file, as for `report`.
        wait: When other workers hold all the remaining runs, wait for them, and take over from
            any that dies. Without it, the call then returns at once.
        harmless_edit: Train on although your own files were edited, since no result changes.

    Returns:
        The report's numbers, as `metaopt.report` gives them. A call that did not wait for other
        workers returns None.

    Raises:
        UsageError: For a bad setting, or a folder that holds anything but this study.
        KeyboardInterrupt: After saving, on Ctrl-C or SIGTERM.

    Example:
        >>> results = metaopt.study("memories", "runs/memories", preset="debug")
        >>> results.report, results.to_frame()
    """
    path = local_path(workdir)
    checks.flag(records=records)
    if not isinstance(entrants, list | tuple):
        raise checks.UsageError(f"entrants must be a list, got {entrants!r}.")
    changes = {**(overrides or {}), **({} if seeds is None else {"seeds": seeds})}
    loaded = load_study(name, changes, preset, entrants)
    if episodes is None and "preset" in loaded.changes:
        episodes = load_preset(loaded.changes["preset"]).episodes
    episodes = None if episodes is None else checks.whole("episodes", episodes)
    loaded = dataclasses.replace(loaded, tests={**loaded.tests, **load_conditions(tests)})
    # Only now, so that a mistake in the request is refused before JAX loads.
    from metaopt.evaluation.out_of_distribution import check_experiments
    from metaopt.evaluation.scored_run import FrozenRun
    from metaopt.reports.findings import measure_member
    from metaopt.reports.outputs import check_request
    from metaopt.reports.study_report import report_study
    from metaopt.runs import locks
    from metaopt.training.study_workers import run_study

    def measure(member: Member) -> None:
        run, header = FrozenRun(path / member.folder), loaded.header
        measure_member(run, episodes, header.analyse, True, loaded.tests, header.probe)

    check_request(path, episodes)
    check_experiments((member.experiment for member in loaded.members), loaded.tests)
    if run_study(
        loaded,
        path,
        wait=wait,
        after_training=measure,
        harmless_edit=harmless_edit,
        use_records=records,
    ):
        return None
    # The first worker to arrive writes the report, and the others find it up to date.
    with locks.held(path / ".report.lock", wait=True):
        return report_study(path, episodes=episodes, keep_if_current=True)
