"""Programs are traced and compiled once, and never serve anything but what they were made for."""

import contextlib
import dataclasses
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import metaopt
from metaopt._utils import program_keys, program_store, programs
from metaopt._utils.keys import Purpose, key_for
from metaopt.config.catalogue import load_experiment
from metaopt.learners import optimiser, supervised
from metaopt.runs.named_arrays import to_named
from metaopt.spaces import Box
from metaopt.training.seeds import SeedGroup

pytestmark = pytest.mark.cpu

TINY = {"steps": 480, "network.width": 4, "learner.batch_size": 8, "log.monitor_episodes": 0}
TINY |= {"network.memory": "none", "network.encoder_layers": 0, "network.decoder_layers": 0}


@contextlib.contextmanager
def compilations():
    """The names of the programs that are compiled, or taken from JAX's own cache."""
    names = []

    def note(event, seconds, fun_name=None, **_):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(note)
    yield names
    jax.monitoring.unregister_event_duration_listener(note)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A store of its own."""
    place = program_store.place_of
    if place("any", "key") is None:
        pytest.skip("there is no compilation cache")
    monkeypatch.setattr(program_keys, "_UNTRACED", (*program_keys._UNTRACED, "metaopt._utils"))
    monkeypatch.setattr(program_store, "place_of", lambda *x: tmp_path / place(*x).name)
    return tmp_path


def forget():
    programs._kept().clear()


def builds(about):
    """Whether a value has to be built for it."""
    built = []
    programs.reused("test", about, lambda: built.append(1))
    return bool(built)


def test_another_learning_rate_or_seed_compiles_nothing_and_takes_effect(tmp_path):
    def trained(name, **changes):
        run = metaopt.train("bernoulli_uniform/fast", tmp_path / name, overrides=TINY | changes)
        return run.named_params()

    first = trained("first", **{"learner.learning_rate": 0.01})
    with compilations() as names:
        faster = trained("faster", **{"learner.learning_rate": 0.02})
        other = trained("other", seed=1)
    assert not names
    for found in faster, other:
        with pytest.raises(AssertionError):
            np.testing.assert_equal(found, first)
    # The learner alone, whose rate is a constant.
    config = load_experiment("bernoulli_uniform/fast", TINY | {"learner.learning_rate": 0.02})

    learner = config.make_learner(config.make_env())
    state, step = jax.jit(learner.init)(key_for(0, Purpose.INIT)), jax.jit(learner.step)
    for update in range(learner.updates):
        state, _ = step(jax.random.fold_in(key_for(0, Purpose.TRAIN), update), state)
    for name, wanted in to_named(learner.params(state)).items():
        np.testing.assert_allclose(faster[name][0], wanted, atol=1e-5)


def test_every_other_setting_and_the_task_give_another_key():
    changes = [
        {},
        {"steps": 960},
        {"seeds": 2},
        {"shards": 2},
        {"network.width": 5},
        {"network.activation": "tanh"},
        {"learner.schedule": "linear"},
        {"learner.max_gradient_norm": 0.5},
        {"learner.optimiser": "optax:sgd"},
        {"sweep.learner.max_gradient_norm": [0.5]},
        {"env.horizon": 10},
        {"task": "bernoulli_skewed"},
    ]
    configs = [load_experiment("bernoulli_uniform/fast", TINY | change) for change in changes]
    keys = {program_keys.key_of(SeedGroup(x, x.make_env())._about) for x in configs}
    assert len(keys) == len(changes)


def test_keys_tell_apart_what_tracing_would():
    values = [1, 1.0, True, "1", np.float32(1), np.ones(1), np.ones((1, 1)), jnp.ones(1), (1,), [1]]
    values += [{1: 1}, {1}, Box((1,)), Box((1,), 0.0, 1.0), jax.nn.relu, jax.nn.elu, 0.0, -0.0]
    values += [jax.nn.initializers.normal(1.0), jax.nn.initializers.normal(2.0)]
    keys = set()
    for value in values:
        with contextlib.suppress(program_keys.ForeignError):  # To refuse is safe as well.
            key = program_keys.key_of(value)
            assert key not in keys, value
            keys.add(key)
    assert len(keys) >= len(values) - 4
    with jax.default_matmul_precision("bfloat16"):
        assert program_keys.key_of(1) not in keys


class OwnBox(Box):
    pass


@pytest.mark.parametrize(
    "own",
    [OwnBox((1,)), forget, "tasks.py:make", "optax.py:sgd", "my_package:Memory", Path(), object()],
    ids=lambda own: type(own).__name__,
)
def test_whatever_holds_a_users_code_is_built_every_time(folder, own):
    assert [builds({"deep": [own]}), builds({"deep": [own]})] == [True, True]
    assert not list(folder.iterdir())


def test_an_object_that_was_changed_in_place_is_built_again(folder):
    table = np.zeros(3)
    assert [builds(table), builds(table)] == [True, False]
    table[1] = 1
    assert builds(table)


@pytest.mark.parametrize(
    ("owner", "name", "replacement"),
    [
        (supervised.Supervised, "loss", lambda *_: 0.0),
        (supervised, "_LONG_HORIZON", 3),
        (optimiser, "annealed", optimiser.interpolated),
        (optimiser.optax, "scale_by_adam", lambda: None),
    ],
)
@pytest.mark.parametrize("from_disk", [False, True])
def test_replaced_code_neither_uses_a_program_nor_leaves_one(
    folder, monkeypatch, owner, name, replacement, from_disk
):
    about = name, from_disk
    assert builds(about)
    between = forget if from_disk else lambda: None
    between()
    assert not builds(about)
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, replacement)
        between()
        assert builds(about)
        assert builds((about, "new"))
    between()
    assert builds((about, "new"))


def test_a_damaged_entry_is_replaced(folder):
    assert builds("damaged")
    (entry,) = folder.iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    for wanted in True, False:
        forget()
        assert builds("damaged") is wanted


def test_a_program_that_came_from_jaxs_own_cache_is_stored_whole(folder):
    def program(about):
        def wave(x):
            return jnp.sin(x).sum() + 1

        return programs.Jitted(wave, about=about)(np.ones(3, np.float32))

    before = jax.config.values["jax_persistent_cache_min_compile_time_secs"]
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)
    try:
        program("compiled"), program("loaded")
    finally:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", before)
    forget()
    with compilations() as names:
        assert program("loaded") == pytest.approx(3 * np.sin(1) + 1)
    assert not names


def test_a_stored_program_calls_its_own_physics(folder):
    pytest.importorskip("mujoco")
    from metaopt.envs.control.physics.native import NativePhysics

    def fall(physics, qpos):
        return physics.advance(physics.place(qpos, 0 * qpos)[0], jnp.zeros(3))[1]["qvel"]

    scene = metaopt.make_env("hopper", backend="native").physics.scene
    moon = dataclasses.replace(scene, model=scene.model_with({"gravity": [0, 0, -1.62]}))
    qpos, stored = np.float32(scene.model.qpos0), programs.Jitted(fall, 1, about="fall")
    first = [stored(NativePhysics(x), qpos) for x in (scene, moon)]
    np.testing.assert_allclose([x[1] for x in first], [-9.81 * 0.008, -1.62 * 0.008], rtol=1e-4)
    moon.model.opt.gravity[2] = 0  # It must not reach the program that was made from it.
    again = dataclasses.replace(scene, model=scene.model_with({"gravity": [0, 0, -1.62]}))
    with compilations() as names:
        np.testing.assert_array_equal(stored(NativePhysics(again), qpos), first[1])
        forget()
        for one, wanted in zip((scene, again), first, strict=True):
            np.testing.assert_array_equal(stored(NativePhysics(one), qpos), wanted)
    assert not names


def command(code, cache, *words):
    """The names of what a command compiles. It runs the package in the folder `code`."""
    env = {name: x for name, x in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    env |= {"PYTHONPATH": str(code), "XDG_CACHE_HOME": str(cache), "JAX_LOG_COMPILES": "1"}
    program = [sys.executable, "-c", "from metaopt.cli.main import main; main()"]
    done = subprocess.run([*program, *words], cwd=cache, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    started = [line.split()[-1] for line in done.stderr.split(" with global shapes")[:-1]]
    return {name for name in started if any(x in name for x in ("program", "returns", "play"))}


@pytest.mark.slow
def test_a_second_command_on_mujoco_compiles_nothing_and_gives_the_same_run(tmp_path):
    pytest.importorskip("mujoco")
    root = Path(metaopt.__file__).parents[1]
    train = "train", "--experiment=hopper/ppo_fast", "--preset=debug"
    assert command(root, tmp_path, *train, "--workdir=cold")
    assert not command(root, tmp_path, *train, "--workdir=warm")
    assert not command(root, tmp_path, "evaluate", "--workdir=warm", "--episodes=8")
    for name in "metrics.jsonl", "evaluation.json":
        assert (tmp_path / "warm" / name).read_text() == (tmp_path / "cold" / name).read_text()


@pytest.mark.slow
def test_an_edit_of_the_package_or_of_a_task_file_takes_effect(tmp_path):
    root, code = Path(metaopt.__file__).parents[1], tmp_path / "code"
    for part in "metaopt", "experiments":
        shutil.copytree(root / part, code / part, ignore=shutil.ignore_patterns("__pycache__"))
    task = tmp_path / "task.py"
    source = "import metaopt\ndef make():\n    return metaopt.make_env({!r})\n"
    task.write_text(source.format("bernoulli_uniform"))
    words = ["train", "--experiment=bernoulli_uniform/fast", "--set=task=task.py:make"]
    words += [f"--set={path}={value}" for path, value in TINY.items()]

    def trained(name):
        compiled = command(code, tmp_path, *words, f"--workdir={name}")
        return bool(compiled), (tmp_path / name / "metrics.jsonl").read_text()

    first = trained("first")[1]
    assert trained("again") == (False, first)
    edited = code / "metaopt" / "learners" / "optimiser.py"
    edited.write_text(edited.read_text().replace("0.5 * (1 + jnp.cos", "0.7 * (1 + jnp.cos"))
    second = trained("package")[1]
    task.write_text(source.format("bernoulli_skewed"))
    assert len({first, second, trained("task")[1]}) == 3
