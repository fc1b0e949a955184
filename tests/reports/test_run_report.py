import csv
import json
import textwrap

import numpy as np
import pytest

import metaopt
from metaopt.cli.main import execute
from metaopt.config import settings
from metaopt.evaluation.scored_run import FrozenRun
from metaopt.reports.run_report import report_run
from metaopt.reports.sections.structure import COMPARISONS, PAPER_EXPLAINED_VARIANCE
from metaopt.runs import snapshots

ANALYSES = {"examples", "convergence", "paths", "states_trained", "states_untrained", "beliefs"}
SMALL = {"network.width": 4}


@pytest.mark.slow
def test_an_unfinished_run_with_a_nan_seed(make_run, read_page, brief_maps):
    name = r"<script>alert(1)</script> $\broken{$"
    changes = SMALL | {"name": name, "seeds": 3}
    run = make_run("bernoulli_uniform/fast", changes, snapshots=(0, 40), nan=[0], logged=["gap"])
    data = json.loads(execute("report", [f"--workdir={run.path}", "--episodes=300", "--json"]))

    lost, *sound = data["seeds"]
    assert lost["nan"] and lost["gap"] is None and "final" not in lost
    for stage in ("init", "final"):
        flat = settings.flattened(data[stage])
        assert flat.keys() == COMPARISONS.keys()
        for path, value in flat.items():
            each = [settings.flattened(seed[stage])[path] for seed in sound]
            assert value == pytest.approx(np.median(each))
    for seed in sound:  # One quantity, on two sets of episodes.
        assert seed["final"]["behaviour"] == pytest.approx(seed["gap"], abs=6 * seed["gap_stderr"])
        assert seed["init"]["behaviour"] != seed["final"]["behaviour"]
    assert np.shape(data["convergence"]["dissimilarity"]) == (2, 30)

    page = read_page(run.path)
    assert name in page.text and "script" not in page.tags
    assert "Unfinished: at step 40 of 100" in page.text and "progress" in page.tags
    assert "Turned NaN: seed 0" in page.text and "2 of 3 (1 NaN)" in page.text
    assert page.text.index("The gap is") < page.text.index("prior") < page.text.index("Behaviour")
    assert all(address.startswith("data:") for address in page.addresses)
    assert set(page.figures) == ANALYSES | {"learning_curves", "predictive_state"}
    for figure in page.figures:
        assert (run.path / f"figures/{figure}.png").read_bytes().startswith(b"\x89PNG")
        assert (run.path / f"figures/{figure}.pdf").read_bytes().startswith(b"%PDF")
    assert json.loads((run.path / "results.json").read_text())["final"] == data["final"]
    rows = list(csv.DictReader((run.path / "results.csv").read_text().splitlines()))
    assert [(r["agent"], r["nan"]) for r in rows[:2]] == [("network", "1"), ("network", "0")]
    assert float(rows[1]["final.behaviour"]) == pytest.approx(sound[0]["final"]["behaviour"])
    assert [row["agent"] for row in rows[3:]] == ["optimal", "prior"]


def test_a_control_run_with_a_sweep(make_run, read_page):
    changes = SMALL | {"seeds": 4, "sweep.learner.learning_rate": (1e-4, 1e-2)}
    logged = ["return", "reward_error", "transition_error"]
    run = make_run("pendulum/ais", changes, logged=logged)
    results, page = report_run(run.path, episodes=2).to_json(), read_page(run.path)
    assert results["final"] is None and results["measure"] == "return"
    assert page.figures == ["comparison", "sweep_1", "learning_curves", "ais_errors"]
    assert "learning_rate=0.01" in page.text and "none is known for this task" in page.text


def test_runs_with_nothing_to_score(make_run, read_page):
    fresh = make_run("bernoulli_uniform/fast", SMALL, folder="fresh", snapshots=())
    assert "no parameters yet" in execute("report", [f"--workdir={fresh.path}"])
    assert "step 0 of 100" in read_page(fresh.path).text
    lost = make_run("bernoulli_uniform/fast", SMALL, folder="lost", nan=[0])
    assert report_run(lost.path, episodes=300).to_json()["final"] is None
    assert "No seed has a score" in read_page(lost.path).text


def test_training_may_replace_the_latest_snapshot_meanwhile(make_run):
    run = make_run("bernoulli_uniform/fast", SMALL, snapshots=(0,))
    snapshots.save(run.path, 10, run.named_params(0), lasting=False)
    frozen = FrozenRun(run.path)
    snapshots.save(run.path, 20, run.named_params(0), lasting=False)
    assert frozen.steps == 10 and frozen.params(10).keys() == run.params(0).keys()


@pytest.fixture
def own_tasks(tmp_path):
    source = """
        import jax
        from metaopt.envs import density
        from metaopt.envs import likelihoods
        from metaopt.envs import priors
        from metaopt.envs.prediction import PredictionTask

        def sampled():
            return PredictionTask(priors.Sampled(likelihoods.Bernoulli(), jax.random.uniform))

        def mixture():
            parts = priors.Gamma(shape=5.0, rate=1.0), priors.Gamma(shape=2.0, rate=9.0)
            return PredictionTask(priors.Mixture(parts))

        def numerical():
            return PredictionTask(density.Density(likelihoods.Gaussian(), lambda x: -abs(x), -4, 4))
    """
    (tmp_path / "own.py").write_text(textwrap.dedent(source))
    return tmp_path / "own.py"


@pytest.mark.slow
def test_a_prior_with_no_optimal_agent(make_run, read_page, own_tasks):
    run = make_run("bernoulli_uniform/fast", SMALL | {"task": f"{own_tasks}:sampled"})
    assert report_run(run.path, episodes=10).to_json()["measure"] == "log_loss"
    assert "none is known for this task" in read_page(run.path).text


def test_bad_requests_are_refused(tmp_path):
    (tmp_path / "file").touch()
    here = f"--workdir={tmp_path}"
    for flags, cause in [
        ([], "--workdir is required"),
        ([here], "not a run folder"),
        ([here, "--episodes=0"], "episodes must be"),
        ([here, here], "needs --output"),
        ([here, f"--output={tmp_path / 'file'}"], "is a file"),
    ]:
        with pytest.raises(metaopt.UsageError, match=cause):
            execute("report", flags)
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def check_complete(run, read_page):
    results = report_run(run.path, episodes=50).to_json()
    assert np.isfinite(list(settings.flattened(results["final"]).values())).all()
    assert np.isfinite(results["convergence"]["dissimilarity"]).all()
    assert set(read_page(run.path).figures) >= ANALYSES


@pytest.mark.slow
@pytest.mark.parametrize(
    ("experiment", "changes"),
    [
        *((f"{task}/fast", {}) for task in PAPER_EXPLAINED_VARIANCE),
        *(("bernoulli_uniform/fast", {"network.memory": m}) for m in ("transformer", "ssm", "rnn")),
        ("bandit_gaussian_wide/ais", {"network.memory": "window", "network.window": 1}),
        ("bandit_bernoulli_uniform/fast", {"env.discount": 1.0, "env.arms": 3, "env.horizon": 5}),
    ],
    ids=str,
)
def test_every_task_and_memory(make_run, read_page, brief_maps, experiment, changes):
    check_complete(make_run(experiment, SMALL | changes), read_page)


@pytest.mark.slow
@pytest.mark.parametrize("prior", ["mixture", "numerical"])
def test_a_users_own_prior(make_run, read_page, brief_maps, own_tasks, prior):
    run = make_run("bernoulli_uniform/fast", SMALL | {"task": f"{own_tasks}:{prior}"})
    check_complete(run, read_page)


@pytest.mark.slow
def test_a_finite_mdp(make_run, read_page):
    run = make_run("toy/ais", {}, logged=["return", "reward_error"])
    assert report_run(run.path).measure.name == "gap"
    assert set(read_page(run.path).figures) >= ANALYSES | {"learning_curves", "ais_errors"}


@pytest.mark.slow
def test_each_swept_value_has_its_own_analyses(make_run, read_page, brief_maps):
    changes = {"seeds": 4, "env.horizon": 4, "sweep.learner.learning_rate": (1e-4, 1e-2)}
    run = make_run("bernoulli_uniform/fast", changes)
    for _ in range(2):  # The second report replaces the first.
        found = metaopt.report(run.path, episodes=20).to_json()
    assert {"convergence_1", "convergence_2"} <= set(read_page(run.path).figures)
    assert found["final"] is None and len(found["sweep"]) == 2
    for part in found["sweep"]:
        own = [
            seed["final"]["behaviour"] for seed in found["seeds"] if seed["seed"] in part["seeds"]
        ]
        assert part["final"]["behaviour"] == pytest.approx(sum(own) / 2)
