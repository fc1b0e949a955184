"""The report on whatever some folders hold, or on recorded choices."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from metaopt._utils.addresses import is_address
from metaopt._utils.checks import UsageError
from metaopt._utils.files import local_path
from metaopt.config.conditions import load_conditions
from metaopt.runs.run import Run
from metaopt.training import study

if TYPE_CHECKING:
    from metaopt.reports.findings import Findings
    from metaopt.reports.study_report import Comparison
    from metaopt.trials.scores import TrialScores

Source = Run | str | os.PathLike[str]


def report(
    workdir: Source | Sequence[Source],
    *,
    output: str | os.PathLike[str] | None = None,
    episodes: int | None = None,
    tests: Mapping[str, Mapping[str, Any]] | None = None,
    files: str | os.PathLike[str] | None = None,
) -> "Findings | Comparison":
    """Write `report.html`, with its figures and numbers, as `metaopt report` does.

    The analyses cover episodes of up to 1,024 steps, or the first 256 of a longer MDP or POMDP, the
    first 100 seeds and 20 snapshots. Scores cover every seed. Joint figures show 30 tasks and 30
    runs of each, and the tables show all.

    Args:
        workdir: A run, its folder or address, a study's folder, or a list of runs to compare.
        output: The folder to write into; by default the one `workdir`. An earlier report there is
            replaced, and a file of the same name that metaopt did not write is refused.
        episodes: For the score and the comparisons. By default the score has as many as in
            `evaluate`, and each comparison 500.
        tests: Conditions under which to score the runs too, by name. Each sets options of the task,
            or another `task`, as in `{"long": {"horizon": 80}}`. They add to a study's own.
        files: A folder to which the runs' own Python or data files have moved, if they are not
            found without it.

    Returns:
        The report's numbers. `report` is the path of the HTML file, `to_frame()` gives a
        DataFrame, and `to_json()` what the command prints.

    Example:
        >>> found = metaopt.report("runs/coin")
        >>> found.report, found.probe
    """
    conditions = load_conditions(tests)
    from metaopt.reports import run_report, study_report  # Matplotlib loads slowly.

    given = [workdir] if isinstance(workdir, Run | str | os.PathLike) else list(workdir)
    if not given:
        raise UsageError("There is nothing to report on: the list of runs is empty.")
    if output:
        output = local_path(output)

    def opened(source: Source) -> Source:
        return source if files is None or isinstance(source, Run) else Run(source, files=files)

    if len(given) > 1:
        if not output:
            raise UsageError("Comparing several folders needs --output, a folder for the report.")
        return study_report.compare_runs([*map(opened, given)], output, episodes, conditions)
    (one,) = given
    if isinstance(one, str) and is_address(one):
        one = Run(one, files=files)
    if not isinstance(one, Run) and (local_path(one) / study.MANIFEST).exists():
        return study_report.report_study(
            one, output=output, episodes=episodes, tests=conditions, files=files
        )
    return run_report.report_run(opened(one), output=output, episodes=episodes, tests=conditions)


def report_trials(scores: "TrialScores", output: str | os.PathLike[str]) -> Path:
    """Write a page, and CSV files with the gap of each trial, episode and subject.

    Args:
        scores: What `score_trials` returned.
        output: The folder to write into. An earlier report on trials there is replaced.

    Returns:
        The path of the page.

    Example:
        >>> scores = metaopt.score_trials("choices.csv", "bandit_bernoulli_uniform")
        >>> metaopt.report_trials(scores, "scores")
    """
    from metaopt.reports.trial_report import write_trial_report  # Matplotlib loads slowly.

    return write_trial_report(scores, output)
