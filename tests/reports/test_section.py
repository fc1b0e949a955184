"""A section of one's own needs only its class and a place in the list."""

import csv
import json

import numpy as np
import pytest

import metaopt
from metaopt.cli.main import execute
from metaopt.reports import findings, plotting, sections
from metaopt.reports.section import Depth, Measured, Section, Table


class Steps(Section):
    """Numbers that can be told from the seed: a float and an array, under a named condition."""

    depth = Depth.COMPARISON

    def measure(self, scored):
        numbers = {
            seed: {"own.long.total": seed**2 / 2, "own.long.by_step": np.array([seed, np.nan, 7])}
            for seed in scored.seeds
        }
        return Measured(numbers, "Drawn for one run.", ["There is no short condition."])

    def draw_run(self, page, groups, spec, details):
        figure, (axes,) = plotting.panels(1, height=0.1)
        axes.plot(groups[0].numbers("own.long.by_step").T)
        page.figure("own_steps", figure, details)

    def draw_study(self, page, groups):
        page.table(["run", "sum"], [[g.name, g.numbers("own.long.total").sum()] for g in groups])

    def tabulate(self, results):
        return Table(["total"], [["long condition", results.medians()["own.long.total"]]])


@pytest.fixture
def run(make_run, monkeypatch):
    monkeypatch.setattr(sections, "SECTIONS", [Steps()])
    return make_run("bernoulli_uniform/fast", {"network.width": 4, "seeds": 4}, nan=[2])


def test_its_numbers_and_its_figure_are_in_a_runs_report(run, read_page):
    text = execute("report", [f"--workdir={run.path}", "--episodes=300"])
    assert "long condition 0.50000" in " ".join(text.split())
    data = json.loads((run.path / "results.json").read_text())
    assert data["own"] == {"long": {"total": 0.5, "by_step": [1, None, 7]}}
    assert data["seeds"][3]["own"] == {"long": {"total": 4.5, "by_step": [3, None, 7]}}
    assert "own" not in data["seeds"][2] and data["left_out"] == ["There is no short condition."]
    rows = list(csv.DictReader((run.path / "results.csv").read_text().splitlines()))
    assert [row["own.long.total"] for row in rows[:4]] == ["0", "0.5", "", "4.5"]
    assert "own.long.by_step" not in rows[0]
    page = read_page(run.path)
    assert page.figures == ["own_steps"] and (run.path / "figures/own_steps.pdf").is_file()
    assert "Drawn for one run." in page.text and "no short condition" in page.text


def test_it_is_drawn_across_runs(run, make_run, read_page, tmp_path):
    other = make_run("bernoulli_uniform/fast", {"network.width": 4, "seeds": 4}, folder="other")
    metaopt.report([run, other], output=tmp_path / "both", episodes=300)
    assert "fast (run) 5 fast (other) 7" in " ".join(read_page(tmp_path / "both").text.split())


def test_a_study_stores_its_numbers_and_measures_again_for_a_new_section(run, monkeypatch):
    def measured():
        return findings.measure_member(run, 300, analyse=False, keep=True)

    own = sections.SECTIONS.pop()
    assert not measured().medians()
    sections.SECTIONS.append(own)
    first = measured()
    monkeypatch.setattr(Steps, "measure", lambda *_: pytest.fail("It was measured again."))
    for found in first, measured():
        by_step = [[seed, np.nan, 7] for seed in (0, 1, 3)]
        np.testing.assert_equal(found.numbers("own.long.by_step"), by_step)
