"""Runs on a user's own files and objects, which may change, move or be gone."""

import dataclasses
import importlib
import json
import shutil
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import metaopt
from metaopt.config import env_objects
from metaopt.config.catalogue import load_experiment
from metaopt.runs import file_copies
from metaopt.runs.file_discovery import find_dependencies
from metaopt.runs.run import Run
from metaopt.training.study import load_study
from metaopt.training.study_workers import run_study

LAZY = """
from pathlib import Path
import numpy as np
from my_task import Lever

def upload():
    return open("key.txt").read()

class Lazy(Lever):
    def step(self, key, state, action):
        import scale
        state, timestep = super().step(key, state, action)
        return state, timestep._replace(reward=timestep.reward * scale.FACTOR)

def make():
    return Lazy(payoff=float(np.loadtxt(PLACE)))
"""
BESIDE = "Path(__file__).with_name('pay' + '.csv')"


def write_lazy(place=BESIDE, payoff=2, factor=1):
    Path("lazy.py").write_text(LAZY.replace("PLACE", place))
    Path("pay.csv").write_text(str(payoff))
    Path("scale.py").write_text(f"FACTOR = {factor}")


def train(workdir="run", task="lazy.py:make", **more):
    return metaopt.train("own.toml", workdir, overrides={"task": task}, **more)


def pay(env):
    key = jax.random.key(0)
    return float(env.step(key, env.reset(key)[0], env.best)[1].reward)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_a_run_keeps_to_its_copy_and_trains_on_only_after_a_harmless_edit(project):
    trained = metaopt.train("own.toml", "run")
    before = contents("run")
    Path("my_constants.py").write_text("BEST = 0\n")
    assert metaopt.make_env("my_task.py:Lever").best == 0
    assert metaopt.load("run").env.best == trained.make_env(horizon=3).best == 1
    for more in ({}, {"seeds": 3}, {"overrides": {"steps": 512}}):
        with pytest.raises(metaopt.UsageError, match=r"my_constants\.py changed.*harmless_edit"):
            metaopt.train("own.toml", "run", **more)
    assert contents("run") == before

    Path("my_constants.py").write_text("BEST = 1  # The better lever.\n")
    assert metaopt.train("own.toml", "run", harmless_edit=True).finished
    assert metaopt.train("own.toml", "run").finished


@pytest.mark.parametrize(
    ("task", "place"),
    [pytest.param("lazy.py:make", BESIDE, marks=pytest.mark.slow), ("lazy:make", "'pay.csv'")],
)
def test_two_runs_in_one_process_have_their_own_modules_and_data(project, monkeypatch, task, place):
    monkeypatch.syspath_prepend(project)
    write_lazy(place)
    train("first", task)
    write_lazy(place, payoff=3, factor=10)
    train("second", task)
    with pytest.raises(metaopt.UsageError, match=r"pay\.csv, .*scale\.py changed"):
        train("first", task, seeds=3)
    write_lazy(place, payoff=5, factor=100)
    monkeypatch.chdir(project.parent)
    envs = [Run(project / name).env for name in ("first", "second")]
    assert [pay(env) for env in (*envs, *envs)] == [2, 30, 2, 30]


def test_only_what_is_read_is_copied_with_its_mode_and_no_path_is_absolute(project):
    write_lazy()
    Path("key.txt").write_text("secret")
    Path("pay.csv").chmod(0o600)
    run = train()
    copied = {path.name: path for path in contents("run/files")}
    code = {"lazy.py", "scale.py", "my_task.py", "my_constants.py", "my_learner.py"}
    assert copied.keys() == code | {"pay.csv"}
    assert copied["pay.csv"].stat().st_mode & 0o777 == 0o600
    assert not any(bytes(project.parent) in text for text in contents(run.path).values())


def test_a_file_too_large_to_copy_is_named_and_its_edit_is_caught(project, monkeypatch, caplog):
    write_lazy(payoff="2" + " " * 5000)
    monkeypatch.setattr(file_copies, "MAX_COPIED_BYTES", 5000)
    train()
    assert "pay.csv is too large" in caplog.text and not list(Path("run").rglob("pay.csv"))
    Path("scale.py").write_text("FACTOR = 7")
    assert pay(Run("run").env) == 2
    Path("pay.csv").write_text("3")
    with pytest.raises(metaopt.UsageError, match=r"needs \S+pay\.csv as it was"):
        metaopt.load("run")


def test_edited_data_that_is_read_by_its_full_path_is_refused(project):
    write_lazy(repr(str(project / "pay.csv")))
    train()
    Path("pay.csv").write_text("3")
    with pytest.raises(metaopt.UsageError, match=r"pay\.csv has changed"):
        metaopt.load("run")


def test_an_edited_data_file_that_a_setting_names_is_taken_from_the_copy(project):
    Path("paid.py").write_text(
        "from my_task import Lever\n"
        "import numpy\n"
        "def make(path):\n    return Lever(payoff=float(numpy.loadtxt(path)))"
    )
    Path("pay.csv").write_text("2")
    settings = {"task": "paid.py:make", "env.path": "pay.csv"}
    metaopt.train("own.toml", "run", overrides=settings)
    Path("pay.csv").write_text("3")
    assert Run("run").env.payoff == 2
    with pytest.raises(metaopt.UsageError, match=r"pay\.csv changed"):
        metaopt.train("own.toml", "run", overrides=settings)


def test_a_folder_or_an_unread_file_that_an_option_names_is_stored_relative(project, tmp_path):
    Path("paid.py").write_text(
        "from my_task import Lever\n"
        "def make(data, log):\n    return Lever(payoff=float(open(data + 'pay.csv').read()))"
    )
    for folder in ("data", "other/data"):
        Path(folder).mkdir(parents=True)
        Path(folder, "pay.csv").write_text("2")
    Path("notes.txt").touch()

    def options(home, data="data"):
        paths = {"env.data": f"{home}/{data}/", "env.log": f"{home}/notes.txt"}
        return {"task": "paid.py:make"} | paths

    metaopt.train("own.toml", "run", overrides=options(project))
    assert not any(bytes(tmp_path) in text for text in contents("run").values())
    with pytest.raises(metaopt.UsageError, match=r"env\.data is \S+project/data' there"):
        metaopt.train("own.toml", "run", overrides=options(project, "other/data"))
    moved = project.rename(tmp_path / "moved")
    assert metaopt.train("own.toml", "run", overrides=options(moved)).env.payoff == 2

    alone = shutil.copytree("run", tmp_path / "alone" / "run")
    with pytest.raises(metaopt.UsageError, match=r"env\.log was at .*--files"):
        metaopt.load(alone)
    assert metaopt.load(alone, files=moved).env.payoff == 2
    alone.with_name("notes.txt").touch()
    assert metaopt.load(alone).env.payoff == 2  # From the copy of the file that it read.


def test_files_that_compiled_code_reads_are_found(project):
    Path("arm.xml").write_text('<mujoco><include file="gravity.xml"/></mujoco>')
    Path("gravity.xml").write_text('<mujoco><option gravity="0 0 4"/></mujoco>')
    Path("arm.py").write_text(
        "import mujoco, pathlib, my_task\n"
        "def make():\n"
        "    path = str(pathlib.Path(__file__).with_name('arm.xml'))\n"
        "    return my_task.Lever(payoff=float(mujoco.MjModel.from_xml_path(path).opt.gravity[2]))"
    )
    train(task="arm.py:make")
    Path("gravity.xml").write_text("<mujoco/>")
    assert Run("run").env.payoff == 4


def test_a_package_and_a_module_imported_by_name_are_the_runs_own(project, monkeypatch):
    monkeypatch.syspath_prepend(project)
    Path("levers").mkdir()
    Path("levers/__init__.py").write_text("PAYOFF = 3.0")
    Path("levers/main.py").write_text(
        "import importlib\nfrom . import PAYOFF\n"
        "def make():\n    return importlib.import_module('my_task').Lever(payoff=PAYOFF)"
    )
    train(task="levers.main:make")
    Path("levers/__init__.py").write_text("PAYOFF = 4.0")
    Path("my_constants.py").write_text("BEST = 0")
    assert (Run("run").env.payoff, Run("run").env.best) == (3, 1)


@pytest.mark.slow
def test_what_a_gymnasium_environment_reads_as_it_resets_is_found(project):
    Path("pay.csv").write_text("2")
    Path("pole.py").write_text(
        "import gymnasium, pathlib\n"
        "class Reads(gymnasium.Wrapper):\n"
        "    def reset(self, **options):\n"
        "        pathlib.Path(__file__).with_name('pay.csv').read_text()\n"
        "        return self.env.reset(**options)\n"
        "def make():\n"
        "    return Reads(gymnasium.make('CartPole-v1'))"
    )
    found = find_dependencies(load_experiment("pole.py:make/ppo_discrete"))
    assert [file.name for file in found["task"].digests] == ["pole.py", "pay.csv"]


@pytest.fixture
def script_import(project, monkeypatch):
    """Writes a module, and imports it as the user's script would."""
    monkeypatch.syspath_prepend(project)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write_and_import(name, text):
        Path(f"{name}.py").write_text(text)
        importlib.invalidate_caches()
        return importlib.import_module(name)

    yield write_and_import
    for file in project.glob("*.py"):
        sys.modules.pop(file.stem, None)


BIASED = """
import pandas, time
from my_task import Lever
BIAS, STARTED, _cache = 0.5, time.time_ns(), None
TABLE = pandas.DataFrame({"pay": [1, 2]})
def make():
    global _cache
    _cache = TABLE["pay"].sum()
    return Lever(payoff=BIAS)
"""


def test_a_value_that_the_script_assigns_is_refused_and_never_reaches_a_run(script_import):
    module = script_import("biased", BIASED)
    module.make()
    assert train(task="biased:make").env.payoff == 0.5
    module.BIAS = 0.9
    assert metaopt.make_env("biased:make").payoff == 0.9
    assert Run("run").env.payoff == 0.5
    for task in ("biased:make", "biased.py:make"):
        with pytest.raises(metaopt.UsageError, match=r"biased\.BIAS is not what its file"):
            train("other", task)
    Path("biased.py").write_text(BIASED.replace("0.5", "0.7"))
    assert metaopt.make_env("biased:make").payoff == 0.7


def test_a_module_that_the_script_imported_is_not_trained_on_after_an_edit(script_import):
    script_import("scale", "FACTOR = 1.0")
    text = "import my_task, scale\ndef make():\n    return my_task.Lever(payoff=scale.FACTOR)"
    script_import("scaled", text)
    experiment = load_experiment("own.toml", {"task": "scaled:make"})
    for factor in (1.0, 2.0):
        Path("scale.py").write_text(f"FACTOR = {factor}")
        find_dependencies(experiment)
        assert experiment.make_env().payoff == factor


def test_a_script_shares_classes_and_a_registry_with_the_task(script_import):
    shared = script_import("levers", "from my_task import Lever\nKINDS = {}")
    shared.KINDS["double"] = lambda: shared.Lever(payoff=2.0)
    Path("task.py").write_text("import levers\ndef make():\n    return levers.KINDS['double']()")
    assert type(metaopt.make_env("task.py:make")) is shared.Lever
    assert train(task="task.py:make").env == shared.Lever(payoff=2.0)
    assert list(Path("run/files").rglob("levers.py"))


@pytest.mark.slow
def test_an_environment_that_the_script_registers_with_gymnasium_trains(script_import, monkeypatch):
    import gymnasium

    monkeypatch.setitem(gymnasium.registry, "Pole-v0", None)
    del gymnasium.registry["Pole-v0"]
    text = (
        "import gymnasium\nfrom gymnasium.envs.classic_control import CartPoleEnv\n"
        "class Pole(CartPoleEnv):\n    pass\n"
        "gymnasium.register('Pole-v0', Pole, max_episode_steps=5)"
    )
    script_import("poles", text)
    Path("task.py").write_text("import gymnasium, poles\nmake = lambda: gymnasium.make('Pole-v0')")
    assert train(task="task.py:make").env.spec.horizon == 5


def test_a_study_is_refused_after_an_edit_even_between_its_runs(project):
    def edit(member):
        Path("my_constants.py").write_text("BEST = 1  # Edited.")

    grid = f'grid.task = ["{project}/my_task.py:Lever"]\ngrid.seed = [0, 2]'
    Path("study.toml").write_text(f'[[runs]]\nexperiments = ["own.toml"]\n{grid}')
    study = load_study("study.toml")
    for _ in range(2):
        with pytest.raises(metaopt.UsageError, match=r"my_constants\.py changed"):
            run_study(study, Path("out"), after_training=edit)
    assert len(list(Path("out/runs").iterdir())) == 1
    assert run_study(study, Path("out"), harmless_edit=True) == run_study(study, Path("out")) == []
    assert not any(bytes(project.parent) in text for text in contents("out").values())


def test_two_projects_each_get_their_own_helper(project, tmp_path):
    other = shutil.copytree(project, tmp_path / "other")
    (other / "my_constants.py").write_text("BEST = 0\n")
    assert [metaopt.make_env(f"{p}/my_task.py:Lever").best for p in (project, other)] == [1, 0]


def test_a_moved_project_and_a_lone_run_folder_open_and_go_on(project, monkeypatch, caplog):
    trained = metaopt.train("own.toml", "runs/a").params()
    moved = project.rename(project.with_name("renamed"))
    monkeypatch.chdir(moved)
    assert Run("runs/a").experiment.task == f"{moved / 'my_task.py'}:Lever"
    assert metaopt.train("own.toml", "runs/a").finished

    laptop = shutil.copytree("runs/a", moved.with_name("laptop"))
    monkeypatch.chdir(laptop)
    shutil.rmtree(moved)
    np.testing.assert_array_equal(metaopt.load(laptop, 1).params, trained[1])
    assert not caplog.text


def test_a_run_of_format_1_is_pointed_at_its_moved_file(project, unbroken, tmp_path, caplog):
    workdir = Path(shutil.copytree(unbroken.path, tmp_path / "elsewhere" / "run"))
    manifest = json.loads((workdir / "run.json").read_text()) | {"format": 1}
    del manifest["files"]
    manifest["experiment"]["task"] = "/cluster/project/tasks/swing.py:make"
    (workdir / "run.json").write_text(json.dumps(manifest))
    with pytest.raises(metaopt.UsageError, match=r"swing\.py, which is gone"):
        metaopt.load(workdir)
    text = "import metaopt\ndef make(horizon):\n    return metaopt.make_env('pendulum')\n"
    (tmp_path / "kept").mkdir()
    (tmp_path / "kept" / "swing.py").write_text(text)
    assert metaopt.load(workdir, files=tmp_path / "kept").env.spec.horizon == 200
    (tmp_path / "kept").rename(tmp_path / "elsewhere" / "tasks")
    with pytest.raises(metaopt.UsageError, match="--files"):
        metaopt.load(workdir)


def test_the_home_folder_and_paths_are_understood(project, monkeypatch):
    monkeypatch.setenv("HOME", str(project))
    changes = {"task": Path("~/my_task.py:Lever"), "env.path": "~/data.json"}
    config = load_experiment("~/own.toml", changes)
    assert config.task == f"{project}/my_task.py:Lever"
    assert config.env["path"] == f"{project}/data.json"


def test_a_run_on_an_object_resumes_and_opens_with_or_without_it(project, monkeypatch):
    env = metaopt.make_env("my_task.py:Lever", best=0)
    run = metaopt.train("own.toml", "run", env=env)
    assert run.params()[0, 0] > 0.5 and metaopt.load("run").env is env
    assert repr(run) == "<Run own in run: 2 seed(s) of 256 steps, finished>"
    assert repr(run.policy()) == "<TrainedPolicy: Softmax with 2 parameters, on Lever>"
    assert metaopt.train("own.toml", "run", env=dataclasses.replace(env)).finished
    with pytest.raises(metaopt.UsageError, match=r"best=0.* there, not .*best=1"):
        metaopt.train("own.toml", "run", env=dataclasses.replace(env, best=1))

    monkeypatch.setattr(env_objects, "_trained_here", {})  # As in a new process.
    policy = metaopt.load("run")
    assert policy.env.spec == env.spec and policy.decide(jax.random.key(0), ()).mode() == 0
    with pytest.raises(metaopt.UsageError, match="env="):
        metaopt.score(policy, policy.env, episodes=2)
    assert metaopt.load("run", env=env).env is env
