import json
import shutil
import struct
from pathlib import Path

import jax
import numpy as np
import pytest
from tensorboardX.proto import event_pb2
from tensorboardX.record_writer import RecordWriter

import metaopt
from metaopt import rollout
from metaopt.config.catalogue import load_experiment
from metaopt.config.experiment import LogConfig
from metaopt.envs.control.physics import backends
from metaopt.evaluation.scores import evaluate
from metaopt.runs import checkpoints, metric_log, named_arrays, snapshots
from metaopt.runs.run import Run
from metaopt.training import loop


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_manifest_records_config_versions_and_device(unbroken):
    manifest = json.loads((unbroken.path / "run.json").read_text())
    assert manifest["format"] == 3
    assert manifest["experiment"]["learner"]["gae_lambda"] == 0.95
    assert manifest["versions"]["jax"] == jax.__version__
    assert manifest["device"]["platform"] == jax.default_backend()


@pytest.mark.parametrize(
    ("change", "named"),
    [({"steps": 2560}, "steps is 1280"), ({"seeds": 2}, "seeds"), ({"env.horizon": 9}, "horizon")],
)
def test_a_changed_config_is_refused_and_nothing_is_touched(tiny, unbroken, change, named):
    before = files(unbroken.path)
    with pytest.raises(metaopt.UsageError, match=f"{named}.*--init"):
        metaopt.train(tiny, unbroken.path, overrides=change)
    assert files(unbroken.path) == before


@pytest.mark.parametrize("name", ["thesis.tex", "run.json"])
def test_a_folder_with_other_files_is_refused_and_nothing_is_touched(tiny, tmp_path, name):
    (tmp_path / name).write_text("precious")
    with pytest.raises(metaopt.UsageError, match=name):
        metaopt.train(tiny, tmp_path)
    assert files(tmp_path) == {tmp_path / name: b"precious"}


def test_a_later_format_is_refused(unbroken, tmp_path):
    (tmp_path / "run.json").write_text(json.dumps(unbroken.manifest | {"format": 4}))
    with pytest.raises(metaopt.UsageError, match="format 4"):
        Run(tmp_path)


def test_a_state_too_large_for_memory_is_refused_with_its_size(tmp_path):
    with pytest.raises(metaopt.UsageError, match=r"takes [\d,.]+ GB"):
        metaopt.train(
            "bernoulli_uniform/fast",
            tmp_path / "run",
            seeds=9000,
            overrides={"network.width": 8192},
        )
    assert not (tmp_path / "run").exists()


def test_tensorboard_gets_every_row(unbroken, tmp_path):
    content = next(unbroken.path.glob("tensorboard/seed_1/*tfevents*")).read_bytes()
    library_writer, events, at = RecordWriter(str(tmp_path / "events")), [], 0
    while at < len(content):
        (size,) = struct.unpack_from("<Q", content, at)
        body, at = content[at + 12 : at + 12 + size], at + 16 + size
        library_writer.write(body)
        events.append(event_pb2.Event.FromString(body))
    library_writer.close()
    assert (tmp_path / "events").read_bytes() == content
    rows = [row for row in unbroken.metrics() if row["seed"] == 1]
    assert [event.step for event in events] == [row["step"] for row in rows]
    last = {value.tag: value.simple_value for value in events[-1].summary.value}
    assert last["return"] == pytest.approx(rows[-1]["return"])


def test_tensorboard_gets_a_later_file_with_each_row_once_after_a_resume(tmp_path):
    rows = [{"seed": 0, "step": step, "update": step, "return": 1.0} for step in (1, 2, 3)]
    metric_log.append(tmp_path, rows)
    (first,) = tmp_path.glob("tensorboard/seed_0/*")
    size = first.stat().st_size
    metric_log.rewrite(tmp_path, rows[:2])
    metric_log.append(tmp_path, rows[2:])
    (second,) = tmp_path.glob("tensorboard/seed_0/*")
    assert second.name > first.name and second.stat().st_size == size


def test_a_keyword_that_numpy_stored_as_an_array_is_ignored(tmp_path):
    arrays = {"weights": np.ones((2, 3))}
    named_arrays.write(tmp_path / "0.npz", arrays | {"allow_pickle": np.array(False)})
    np.testing.assert_equal(snapshots.read(tmp_path / "0.npz", 2), arrays)


def test_missing_physics_is_never_replaced_unasked(unbroken, tmp_path, monkeypatch):
    def require(module, extra):
        if module == "mujoco.mjx":
            raise metaopt.UsageError("MJX is not installed.")

    monkeypatch.setattr(backends, "require", require)
    stored = load_experiment("swimmer/ppo").to_settings()
    manifest = unbroken.manifest | {"experiment": stored, "backend": "warp"}
    (tmp_path / "run.json").write_text(json.dumps(manifest))
    run = Run(tmp_path)
    assert run.env.spec == run.make_env(backend="native").spec
    with pytest.raises(metaopt.UsageError, match=r"not installed.*env\.backend=native"):
        run.env.step(None, None, None)


def test_rows_count_every_episode_once(unbroken):
    rows = [row for row in unbroken.metrics() if row["seed"] == 0]
    assert sum(row.get("episodes", 0) for row in rows) == 4 * (320 // 11)


def test_snapshots_start_at_zero_and_show_early_learning():
    rows, snapshots = loop.milestones(3906, LogConfig())
    assert {0, 3906} <= snapshots <= set(rows)
    assert sum(0 < update < 391 for update in snapshots) >= 5


def test_a_loaded_policy_acts_as_the_trained_one_on_raw_observations(unbroken, tiny_group):
    arrays = checkpoints.restore(unbroken.path / "checkpoints").state
    state = named_arrays.from_named(arrays, tiny_group.state_shapes)
    trained = metaopt.Policy(
        tiny_group.learner.agent, jax.tree.map(lambda x: x[2, 0], state.params)
    )
    loaded = metaopt.load(unbroken.path, 2.0)
    assert loaded.params["normaliser"].count == 1280
    play = jax.jit(lambda p: rollout.run_episode(loaded.env, p, jax.random.key(0))[0].action)
    np.testing.assert_array_equal(play(loaded), play(trained))
    assert not np.allclose(play(loaded), play(metaopt.load(unbroken.path, seed=2, step=0)))


@pytest.mark.parametrize("wrong", [{"seed": 3}, {"step": 5}, {"seed": 0.5}])
def test_a_missing_seed_or_step_is_named(unbroken, wrong):
    with pytest.raises(metaopt.UsageError, match=next(iter(wrong))):
        metaopt.load(unbroken.path, **wrong)


def test_a_damaged_snapshot_is_named(unbroken, tmp_path):
    workdir = shutil.copytree(unbroken.path, tmp_path / "run")
    (workdir / "snapshots" / "1280.npz").write_bytes(b"PK\x03\x04 cut off")
    with pytest.raises(metaopt.UsageError, match=r"1280\.npz is damaged"):
        metaopt.load(workdir)


def test_a_seed_that_turns_nan_is_reported_and_harms_no_other(tmp_path, caplog):
    def train(name, rates):
        settings = {"steps": 8000, "network.width": 4, "learner.batch_size": 8}
        settings |= {"sweep.learner.learning_rate": rates, "log.monitor_episodes": 0}
        return metaopt.train("gaussian_standard/fast", tmp_path / name, seeds=3, overrides=settings)

    sound, poisoned = train("sound", [1e-3, 1e-2, 1e-2]), train("poisoned", [1e-3, 1e30, 1e-2])
    assert "Seed 1 turned NaN" in caplog.text
    assert [row for row in poisoned.metrics() if row["seed"] == 1][-1]["nan"] == 1
    wanted, found = (evaluate(run, episodes=50, references=False) for run in (sound, poisoned))
    assert found.seeds[1].nan and np.isnan(found.seeds[1].value)
    np.testing.assert_equal(found.seeds[::2], wanted.seeds[::2])


def test_harmless_files_in_a_new_folder_are_left_alone(project):
    names = ".DS_Store", ".gitkeep", "slurm-123.out", "train.log", "job.o4711", "stdout.txt"
    Path("run").mkdir()
    for name in names:
        Path("run", name).write_text("mine")
    assert metaopt.train("own.toml", "run").finished
    assert {Path("run", name).read_text() for name in names} == {"mine"}


@pytest.mark.parametrize("workdir", ["gs://bucket/run", Path("s3://bucket/run")])
def test_a_remote_address_is_refused(project, workdir):
    before = set(project.iterdir())
    with pytest.raises(metaopt.UsageError, match="Mount the storage"):
        metaopt.train("own.toml", workdir)
    assert set(project.iterdir()) == before


def test_activations_too_large_for_memory_are_refused(project):
    with pytest.raises(metaopt.UsageError, match="GB are activations"):
        metaopt.train("own.toml", "run", overrides={"learner.episodes": 1e9, "env.horizon": 1000})
    assert not Path("run").exists()


def test_a_folder_in_which_nothing_was_trained_is_used_again(project):
    with pytest.raises(ZeroDivisionError):
        metaopt.train("own.toml", "run", callback=lambda row: 1 / 0)
    assert Run("run").steps == 0
    assert metaopt.train("own.toml", "run", seeds=1, overrides={"learner.rate": 0.5}).finished


def test_a_stray_file_is_no_snapshot(unbroken, tmp_path):
    workdir = Path(shutil.copytree(unbroken.path, tmp_path / "run"))
    for stray in ("1280.old.npz", "1280.npz.npz", "9999 copy.npz", "01280.npz"):
        shutil.copy(workdir / "snapshots" / "0.npz", workdir / "snapshots" / stray)
    assert Run(workdir).snapshot_steps == unbroken.snapshot_steps
    np.testing.assert_equal(Run(workdir).named_params(), unbroken.named_params())


def test_defaults_spelt_out_or_added_later_are_the_same_config(tiny, unbroken, tmp_path):
    workdir = Path(shutil.copytree(unbroken.path, tmp_path / "run"))
    manifest = json.loads((workdir / "run.json").read_text())
    del manifest["experiment"]["learner"]["clip"]
    (workdir / "run.json").write_text(json.dumps(manifest))
    spelt_out = {"env.hide_velocities": False, "env.horizon": 11.0, "env.backend": "auto"}
    assert metaopt.train(tiny, workdir, overrides=spelt_out).finished
    for path, value in {"env.hide_velocities": True, "learner.target_kl": 0.1}.items():
        with pytest.raises(metaopt.UsageError, match=path):
            metaopt.train(tiny, workdir, overrides={path: value})


@pytest.mark.slow
def test_a_run_is_scored_on_the_physics_that_it_trained_on(unbroken, tmp_path, caplog):
    stored = load_experiment("hopper/ppo").to_settings()
    manifest = unbroken.manifest | {"experiment": stored, "backend": "mjx"}
    (tmp_path / "run.json").write_text(json.dumps(manifest))
    run = Run(tmp_path)
    assert run.env.backend == run.make_env(horizon=5).backend == "mjx"
    assert run.make_env(backend="native").backend == "native" and not caplog.text


def test_a_row_of_few_episodes_is_pooled_with_the_one_before():
    logged = [(100, 10, 1.0), (200, 9, 2.0), (201, 1, 12.0), (300, 10, 3.0)]
    rows = [
        {"seed": 0, "step": step, "episodes": episodes, "return": value, "gap": value}
        for step, episodes, value in logged
    ]

    def curve(name):
        return {row["step"]: row[name] for row in metric_log.pooled(rows, name)}

    assert curve("return") == pytest.approx({100: 1.0, 201: 3.0, 300: 3.0})
    assert curve("episodes") == {100: 10, 201: 10, 300: 10}
    assert len(curve("gap")) == 4


def test_a_run_that_learns_nothing_says_so_early(project, caplog):
    def note(row):
        warned.append("diverged in" in caplog.text)

    warned = []
    metaopt.train("own.toml", "diverges", overrides={"env.payoff": np.inf}, callback=note)
    assert warned[2]
    metaopt.train("own.toml", "idle", overrides={"env.payoff": 0.0})
    assert "a return of 0" in caplog.text and "No parameter has changed" in caplog.text
