"""The one picture that training ends with: the learning curve, beside the reference agents."""

from pathlib import Path

from matplotlib.figure import Figure

from metaopt._utils.files import write_atomically
from metaopt.evaluation.results import Evaluation
from metaopt.reports import curves, outputs, plotting
from metaopt.reports.groups import groups_of
from metaopt.runs.run import Run


def write_summary(run: Run, evaluation: Evaluation) -> Path:
    path = run.path / "summary.png"
    outputs.check_replaceable(path)
    with plotting.style():
        figure = draw_summary(run, evaluation)
        plotting.finish(figure)
        write_atomically(path, plotting.as_file(figure, "png"))
    return path


def draw_summary(run: Run, evaluation: Evaluation) -> Figure:
    return curves.draw_learning_curves([groups_of(run, evaluation)])
