"""What the figures show, on made-up results that need no training."""

import dataclasses
import itertools

import numpy as np
import pytest
from matplotlib.collections import PolyCollection
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.text import Text

from metaopt.analysis.measures import GREEDY_RETURN, Measure
from metaopt.analysis.probe import Probe
from metaopt.config.catalogue import load_experiment
from metaopt.evaluation.results import ConditionEvaluation, Entry, Evaluation, SeedEntry
from metaopt.reports import certificate, curves, grids, plotting, scores
from metaopt.reports.groups import by_task, recipe_of, split_by_sweep
from metaopt.reports.page import Page
from metaopt.reports.sections import beliefs, convergence, training
from metaopt.reports.sections.out_of_distribution import OutOfDistribution

GAP = Measure(name="gap", unit="reward", discounted=True)
REFERENCES = {"optimal": 0.0, "gittins": 0.0063, "qmdp": 0.0064, "ucb": 0.47, "random": 1.45}


class Kept(Page):
    """Keeps figures and tables as they are, and renders nothing."""

    def __init__(self):
        super().__init__("")
        self.figures, self.captions = {}, {}

    def figure(self, name, figure, caption):
        self.figures[name], self.captions[name] = figure, caption

    @property
    def html(self):
        return "".join(self._parts)


@pytest.fixture
def page():
    with plotting.style():
        yield Kept()


def group(values, *, measure=GAP, metric="gap", grid=None, changes=None, slack=None, digests=None):
    config = load_experiment("bandit_bernoulli_uniform/fast", changes)
    seeds = [
        SeedEntry(
            seed=seed,
            value=value,
            stderr=0.001,
            analyses={"probe.init": 0.1, "probe.final": value, "probe.shuffled": 1.0},
            **({"lower": value, "upper": value + slack} if slack else {}),
        )
        for seed, value in enumerate(values)
    ]
    results = Evaluation(
        experiment=config.name,
        task=config.task,
        steps=300,
        total_steps=300,
        episodes=10,
        measure=measure,
        seeds=seeds,
        references={name: Entry(value=value, stderr=0.0) for name, value in REFERENCES.items()},
    )
    rows = [
        {"seed": seed, "step": step, metric: 300 * value / step, "entropy": 1.0, "diverged": 0}
        for step in (100, 200, 300)
        for seed, value in enumerate(values)
    ]
    (made,) = split_by_sweep(recipe_of(config), grid or {}, config, results, rows, digests=digests)
    return made


def overlapping(texts):
    """An annotation's own extent would include its line."""
    boxes = [Text.get_window_extent(text) for text in texts if text.get_text()]
    return [pair for pair in itertools.combinations(boxes, 2) if pair[0].overlaps(pair[1])]


def test_reference_agents_are_named_on_the_plot_in_their_own_colours(page):
    curves.add_learning_curves(page, [group([0.01])])
    figure = page.figures["learning_curves"]
    plotting.fix_layout(figure)
    figure.draw_without_rendering()
    (axes,) = figure.axes
    assert [text.get_text() for text in axes.texts] == [
        "Gittins",
        "QMDP",
        "↑ UCB 0.47",
        "↑ random 1.45",
    ]
    assert 0 < axes.get_ylim()[0] < 0.0063 and 0.03 < axes.get_ylim()[1] < 0.04
    assert len({text.get_color() for text in axes.texts}) == 4 and not overlapping(axes.texts)
    assert figure.legends[0].get_texts()[0].get_text() == "fast"


@pytest.mark.parametrize(("seeds", "bands", "thin_lines"), [(1, 0, 0), (4, 0, 4), (5, 2, 0)])
def test_few_seeds_are_drawn_and_many_get_bands(page, seeds, bands, thin_lines):
    curves.add_learning_curves(page, [group(np.arange(1, seeds + 1) / 100)])
    (axes,) = page.figures["learning_curves"].axes
    assert sum(isinstance(shape, PolyCollection) for shape in axes.collections) == bands
    assert sum(line.get_linewidth() == 0.7 for line in axes.lines) == thin_lines
    assert axes.lines[0].get_ydata()[-1] == pytest.approx((seeds + 1) / 200)
    assert ("band" in page.captions["learning_curves"]) == bool(bands)


def test_an_undiscounted_curve_has_no_discounted_references(page):
    discounted = Measure(name="return", unit="reward", discounted=True)
    curves.add_learning_curves(page, [group([1.0], measure=discounted, metric="return")])
    (axes,) = page.figures["learning_curves"].axes
    assert len(axes.lines) == 1 and not axes.texts and axes.get_ylabel() == "return per episode"

    curves.add_learning_curves(page, [group([1.0], measure=GREEDY_RETURN, metric="return")])
    assert "random" in [text.get_text() for text in page.figures["learning_curves"].axes[0].texts]


def test_a_row_of_one_episode_makes_no_spike():
    """Seed 1 has no episode in the short interval, so its own rows end a step earlier."""
    logged = [(0, 1000, 10, 99), (0, 1010, 110, 1), (0, 2000, 10, 99)]
    logged += [(1, 500, 20, 99), (1, 1000, 20, 99), (1, 2000, 20, 99)]
    rows = [dict(zip(("seed", "step", "return", "episodes"), row, strict=True)) for row in logged]
    steps, by_seed = curves.seed_curves(rows, "return")
    assert steps.tolist() == [500, 1000, 1010, 2000]
    np.testing.assert_allclose(by_seed, [[np.nan, np.nan, 11, 10], [20, 20, 20, 20]])


def test_a_metric_that_is_always_zero_gets_no_panel(page):
    training.Training().draw_run(page, [group([0.1])], None, None)
    assert [axes.get_ylabel() for axes in page.figures["diagnostics"].axes] == ["entropy"]
    assert "left out: diverged" in page.captions["diagnostics"]


def test_a_gap_of_zero_or_less_stays_in_view(page):
    scores.add_intervals(page, [group([-1e-4, 0.0, 0.1])])
    low, high = page.figures["comparison"].axes[0].get_xlim()
    assert low < -1e-4 and high > 0.1


def bars(axes):
    return [line.get_xydata() for line in axes.lines if line.get_gid() == "interval"]


def test_a_comparison_draws_intervals_and_names_far_references_at_the_edge(page):
    groups = [group([0.010, 0.011, 0.012]), group([0.02, 0.021], grid={"network.width": 2})]
    scores.add_intervals(page, groups)
    (axes,) = page.figures["comparison"].axes
    for row, (bar, one) in enumerate(zip(bars(axes), groups, strict=True)):
        assert bar.tolist() == [[one.estimate.low, row], [one.estimate.high, row]]
    dots = [line for line in axes.lines if len(line.get_xdata()) == 3]
    assert [(line.get_marker(), 0 in line.get_ydata()) for line in dots] == [("o", False)]
    low, high = axes.get_xlim()
    assert 0 < low < 0.0063 and groups[1].estimate.high < high < 0.03
    assert [text.get_text() for text in axes.texts] == ["0.47 →", "1.45 →"]


def test_an_interval_below_zero_runs_off_a_logarithmic_axis(page):
    scores.add_intervals(page, [wide := group([0.001, 0.1])])
    (axes,) = page.figures["comparison"].axes
    low, high = axes.get_xlim()
    assert axes.get_xscale() == "log" and bars(axes)[0][0, 0] < 0
    assert 1e-4 < low < 0.001 and high > wide.estimate.high


def test_a_sweep_draws_an_interval_at_each_value(page):
    groups = [group([x, x + 0.1], grid={"network.width": x}) for x in (1, 2)]
    grids.add_figures(page, groups)
    (axes,) = page.figures["sweep_1"].axes
    ends = [[[x, g.estimate.low], [x, g.estimate.high]] for x, g in enumerate(groups, 1)]
    assert [bar.tolist() for bar in bars(axes)] == ends and axes.get_ylim()[1] > ends[1][1][1]


def test_final_scores_sit_on_their_curves(page):
    def dots():
        lines = page.figures["learning_curves"].axes[0].lines
        found = {x.get_color(): x.get_xydata().tolist() for x in lines if x.get_marker() == "o"}
        return {colour: points for colour, points in found.items() if points}

    curves.add_learning_curves(page, [group([x], grid={"network.width": x}) for x in (1, 2)])
    assert dots() == {plotting.COLOURS[0]: [[300, 1]], plotting.COLOURS[1]: [[300, 2]]}

    curves.add_learning_curves(page, [group([1.0], measure=GREEDY_RETURN, metric="return")])
    assert not dots()

    unmonitored = group([0.1], measure=Measure(name="gap", unit="nats"), metric="log_loss")
    unmonitored.seeds[0].others["log_loss"] = 11.0
    curves.add_learning_curves(page, [unmonitored])
    assert dots() == {plotting.COLOURS[0]: [[300, 11]]}


def test_the_gap_at_each_step_is_undiscounted_and_marks_the_training_horizon(page):
    trained = group([0.1])
    seeds = [dataclasses.replace(trained.seeds[0], gap_per_step=np.array([4, 1, 1.0]))]
    long = ConditionEvaluation(
        **vars(trained.results) | {"seeds": seeds},
        condition={"horizon": 3},
        horizon=3,
        training_horizon=2,
        discount=0.5,
    )
    results = dataclasses.replace(trained.results, tests={"long": long})
    OutOfDistribution().draw_study(page, [dataclasses.replace(trained, results=results)])
    curve, mark = page.figures["test_steps_long"].axes[0].lines
    assert curve.get_xydata().tolist() == [[1, 4], [2, 2], [3, 4]]
    assert (mark.get_label(), *mark.get_xdata()) == ("training horizon", 2, 2)


def test_a_bounded_gap_is_an_interval(page):
    bounded = group([0.1, 0.2, 0.3], slack=0.05)
    assert "between 0.2 and 0.25" in scores.headline(bounded.results)
    scores.add_table(page, [bounded])
    assert "0.2 to 0.25" in page.html


def test_one_seed_has_no_columns_that_repeat_it(page):
    scores.add_table(page, [group([0.123])])
    beliefs.Beliefs().draw_run(page, [group([0.456])], None, None)
    assert page.html.count("0.123") == page.html.count("0.456") == 1
    assert not any(word in page.html for word in ("median", "interval", "95%", ">seeds<"))


def test_a_panel_is_named_by_its_task_and_holds_copies_of_its_file(page):
    def on(folder, digest):
        return group([0.1], changes={"task": f"/{folder}/coin.py:make"}, digests={"task": digest})

    groups = [on("a", "same"), on("b", "same"), on("c", "other")]
    assert [len(task) for task in by_task(groups)] == [2, 1]
    curves.add_learning_curves(page, groups)
    assert [axes.get_title() for axes in page.figures["learning_curves"].axes] == [
        "coin.py:make"
    ] * 2


def test_a_grid_over_two_settings_is_a_heat_map(page):
    def at(width, memory, value):
        return group([value], grid={"network.memory": memory, "network.width": width})

    cells = [(w, m, w / 100 + (m == "gru")) for w in (8, 2, 4) for m in ("lstm", "gru")]
    grids.add_figures(page, [at(*cell) for cell in cells[1:]])
    assert list(page.figures) == ["grid"]
    axes = page.figures["grid"].axes[0]
    shown = axes.images[0].get_array().filled(np.nan)
    np.testing.assert_allclose(shown, [[1.02, 1.04, 1.08], [0.02, 0.04, np.nan]])
    assert [label.get_text() for label in axes.get_yticklabels()] == ["gru", "lstm"]
    assert [label.get_text() for label in axes.get_xticklabels()] == ["2", "4", "8"]


def test_settings_that_advance_together_are_no_grid(page):
    grids.add_figures(page, [group([x], grid={"learner.a": x, "learner.b": x}) for x in (1, 2)])
    assert list(page.figures) == ["sweep_1", "sweep_2"]


def test_the_convergence_map_is_logarithmic_without_near_duplicates(page):
    steps = [0, 100, 215, 250, 464, 500, 750, 1000]
    values = np.outer(np.arange(1, 9), np.ones(3))
    axes, untrained, _ = convergence.draw_heat_map(steps, values, LogNorm(), 2, "nats", "").axes
    mesh, kept = axes.collections[0], [100, 250, 500, 750, 1000]
    assert axes.get_yscale() == "log" and mesh.get_array()[:, 0].tolist() == [2, 4, 6, 7, 8]
    edges = mesh.get_coordinates()[:, 0, 1]
    assert (edges[:-1] < kept).all() and (kept < edges[1:]).all()
    assert untrained.get_yticklabels()[0].get_text() == "untrained"


def test_a_sweeps_convergence_maps_are_named_and_share_their_colours(page):
    whole = group([1.0, 100.0])
    seeds = [dataclasses.replace(e, swept={"learner.rate": e.seed}) for e in whole.seeds]
    groups = split_by_sweep(
        "", {}, whole.experiment, dataclasses.replace(whole.results, seeds=seeds), []
    )
    by_seed = {entry.seed: np.full((2, 3), entry.value) for entry in seeds}
    found = convergence.Snapshots([0, 100], by_seed, None, is_sweep=True)
    convergence.Convergence().draw_run(page, groups, whole.experiment.make_env().spec, found)
    for seed, figure in enumerate(page.figures.values()):
        axes = figure.axes[0]
        assert axes.get_title() == f"learner.rate={seed}"
        assert axes.collections[0].get_clim() == pytest.approx((1, 100 / 0.95**2))
    assert list(page.figures) == ["convergence_1", "convergence_2"]


def test_crowded_ticks_are_thinned_out(page):
    figure = Figure(figsize=(3, 2), layout="constrained")
    axes = figure.subplots()
    axes.set_xticks(range(12), [f"value {index}" for index in range(12)])
    plotting.fix_layout(figure)
    labels = axes.get_xticklabels()
    assert 1 < len(labels) < 12 and not overlapping(labels)
    assert all(label.get_text() == f"value {label.get_position()[0]:g}" for label in labels)


@pytest.mark.parametrize(
    ("size", "simplex", "reading"),
    [
        (3, True, "simplex"),
        (2, True, "diagonal"),
        (1, False, "diagonal"),
        (3, False, "principal components"),
        (40, True, "principal components"),
    ],
)
def test_beliefs_of_any_size_are_drawn(page, size, simplex, reading):
    rng = np.random.default_rng(0)
    true = rng.dirichlet(np.ones(size), 50) if simplex else rng.normal(size=(50, size))
    probes = {
        stage: Probe(error=0.1, mse=0.1, shuffled_error=1.0, true=true, decoded=decoded)
        for stage, decoded in {"init": true[::-1], "final": true}.items()
    }
    figure, text = beliefs.draw_beliefs(beliefs.Decoded(0, probes, simplex))
    *truth, trained, untrained = (axes.collections[0].get_offsets() for axes in figure.axes)
    assert reading in text and not np.allclose(trained, untrained)
    np.testing.assert_allclose(trained, truth[0] if truth else trained[:, ::-1])


def test_a_certificate_leaves_out_what_is_always_zero(page):
    exact = {name: dict(epsilon=0.0, delta=0.0, bound=0.0) for name in ("tv", "wasserstein", "mmd")}
    row = dict(bounds=exact, true_gap=0.0, quantised_actor_gap=2.0, actor_gap=1.0)
    rows = [row | {"step": step} for step in (0, 100)]
    figure = certificate.draw_certificate(
        dict(experiment="toy", memories=4, trivial_bound=9, checkpoints=rows)
    )
    assert len(figure.axes) == 1 and "Always 0: ε; δ" in figure.get_suptitle()
