"""What needs no computation is answered without loading JAX."""

import subprocess
import sys

import pytest
from absl import flags

from metaopt import UsageError
from metaopt.cli import common
from metaopt.cli.main import COMMANDS, execute

PROGRAM = """
import sys
from metaopt.cli.main import main
try:
    main()
finally:
    heavy = {"jax", "matplotlib", "pandas", "scipy"}
    print("Loaded:", sorted(heavy & set(sys.modules)), file=sys.stderr)
"""


@pytest.mark.parametrize(
    ("line", "status", "shown"),
    [
        ("list", 0, "bernoulli_uniform"),
        ("--help", 0, "usage: metaopt"),
        ("trian", 2, "Did you mean train"),
        ("train --experiment=bernouli_uniform/fast --workdir=x", 2, "mean bernoulli_uniform/fast"),
        ("train --experiment=hopper/debug --workdir=x", 2, "hopper/ppo_fast. Give it as --preset="),
        ("train --experiment=hopper/ais --workdir=x --preset=debgu", 2, "Did you mean debug"),
        ("train --experimnet=x", 2, "Did you mean --experiment"),
        ("study --name=all_task --workdir=x", 2, "Did you mean all_tasks"),
        ("study --name=all_tasks --workdir=gs://bucket/x", 2, "mount"),
    ],
)
def test_an_answer_comes_without_jax(tmp_path, line, status, shown):
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM, *line.split()], capture_output=True, text=True, cwd=tmp_path
    )
    assert done.returncode == status and shown in done.stdout + done.stderr
    assert "Loaded: []" in done.stderr
    assert not any(tmp_path.iterdir())


def test_every_commands_help_comes_without_jax():
    helps = f"[print(execute(name, ['--help'])) for name in {list(COMMANDS)}]"
    program = PROGRAM.replace("import main", "import execute").replace("main()", helps)
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.count("\n  --json ") == len(COMMANDS) and "Loaded: []" in done.stderr


def test_an_exact_solve_does_without_distrax():
    program = PROGRAM.replace('"jax", ', '"distrax", ')
    line = [sys.executable, "-c", program, "solve", "--task=bandit_bernoulli_uniform"]
    done = subprocess.run(line, capture_output=True, text=True, check=True)
    assert "7.869421" in done.stdout and "Loaded: ['scipy']" in done.stderr


def test_a_family_may_be_first_used_under_jit():
    program = """
import jax
from metaopt._utils import lazy
with jax.checking_leaks():
    mean = jax.jit(lambda x: lazy.distributions.Lomax(x, 1.0).mean())(3.0)
    print(mean, lazy.distrax.Normal(2.0, 1.0).mean())
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.split() == ["0.5", "2.0"], done.stderr


def test_help_keeps_a_long_name_apart_from_its_text():
    lines = execute("train", ["--help"]).splitlines()
    assert any(line.startswith("  --checkpoint_seconds  ") for line in lines)
    assert max(map(len, lines)) <= 100


def parsed(define, text):
    args = flags.FlagValues()
    define(args, "value", "Some help.")
    args(["command", f"--value={text}"])
    return args.value


@pytest.mark.parametrize("text", ["100000", "1e5", "100000.0", "100_000"])
def test_a_whole_number_may_be_written_as_people_do(text):
    value = parsed(common.define_whole_number, text)
    assert value == 100_000 and isinstance(value, int)


@pytest.mark.parametrize("text", ["1.5", "many", "inf", "nan", "true", "1,000", ""])
def test_other_numbers_are_refused(text):
    with pytest.raises(UsageError, match=r"--episodes.*whole number"):
        execute("study", [f"--episodes={text}"])


def test_a_path_may_start_at_home(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    assert parsed(common.define_path, "~/task.py:make") == "/home/me/task.py:make"
