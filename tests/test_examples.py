"""Every example runs: the manual's Python and shell blocks, the docstrings' and examples/.

The notebook and the language model have tests of their own.
"""

import doctest
import importlib
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pandas
import pytest

import metaopt
from metaopt.cli.main import execute

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")])
QUICK_PAGES = ("tasks.md", "recorded-choices.md")
BLOCK = re.compile(r"(?:<!-- file: \S+ -->\n)?^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
SHELLS = ("sh", "bash", "shell", "console")
# The last value of a flag counts, so these shrink any command.
SMALL = {
    "train": ["--preset=debug"],
    "study": ["--preset=debug"],
    "evaluate": ["--episodes=8"],
    "report": ["--episodes=32"],
}
MODULES = [
    ".".join(file.relative_to(ROOT).with_suffix("").parts)
    for file in sorted((ROOT / "metaopt").rglob("*.py"))
    if b">>> " in file.read_bytes()
]


def blocks(page):
    return list(BLOCK.finditer(page.read_text(encoding="utf-8")))


def commands(block):
    lines = block[2].replace("\\\n", "").splitlines() if block[1] in SHELLS else []
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def run_command(program, *arguments):
    if program == "metaopt":
        execute(arguments[0], [*arguments[1:], *SMALL.get(arguments[0], [])])
    elif program == "scripts/quickstart":
        workdir = f"--workdir={Path.cwd() / 'runs' / 'quickstart'}"
        subprocess.run([ROOT / program, workdir, "--preset=debug"], check=True)
    else:
        assert program == "scripts/test", f"Teach this test to run {program}."


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[] if page.name in QUICK_PAGES else pytest.mark.slow)
        for page in PAGES
        if any(block[1] in ("python", *SHELLS) for block in blocks(page))
    ],
)
def test_a_pages_examples_run_in_order(page, run_examples):
    for block in blocks(page):
        run_examples(block[0], page.name)
        for words in commands(block):
            run_command(*words)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_code_compiles_and_its_flags_exist(page, monkeypatch):
    def stop(args):
        raise StopIteration

    for block in blocks(page):
        if block[1] == "python":
            compile(block[2], page.name, "exec")
        assert block[1] in SHELLS or not re.search("^metaopt ", block[2], re.MULTILINE)
        for program, *arguments in commands(block):
            if program == "metaopt":
                monkeypatch.setattr(f"metaopt.cli.{arguments[0]}.run", stop)
                with pytest.raises(StopIteration):
                    execute(arguments[0], arguments[1:])


@pytest.fixture(scope="module")
def docstring_folder(tmp_path_factory):
    """What the docstrings take for granted."""
    folder = tmp_path_factory.mktemp("docstrings")
    (folder / "choices.csv").write_text("choice,reward\nleft,1\nright,0\n")
    metaopt.train("bernoulli_uniform/fast", folder / "runs" / "coin", seeds=2, preset="debug")
    return folder


class ShownOutput(doctest.OutputChecker):
    """An example that shows no output may have any."""

    def check_output(self, want, got, optionflags):
        return not want or super().check_output(want, got, optionflags)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODULES)
def test_the_docstrings_examples_run(name, docstring_folder, monkeypatch, lenient):
    monkeypatch.chdir(docstring_folder)
    known = {"metaopt": metaopt, "jax": jax, "jnp": jnp, "pandas": pandas}
    runner = doctest.DocTestRunner(ShownOutput())
    for test in doctest.DocTestFinder().find(importlib.import_module(name), extraglobs=known):
        runner.run(test)
    assert runner.tries and not runner.failures


@pytest.mark.slow
def test_the_table_of_rl2_has_the_exact_optimum(monkeypatch, capsys, lenient):
    monkeypatch.setattr(sys, "argv", ["rl2_table.py", "--pulls=10", "--episodes=200"])
    runpy.run_path(str(ROOT / "examples" / "rl2_table.py"), run_name="__main__")
    totals = dict(re.findall(r"^ +10 +(\w+) .*?(\d\.\d{4})", capsys.readouterr().out, re.MULTILINE))
    assert float(totals["optimal"]) == pytest.approx(6.66, abs=1e-4)  # Duan et al. print 6.7.
    assert float(totals["random"]) == pytest.approx(5, abs=0.1)


def test_each_file_in_examples_has_a_test():
    tests = b"".join(file.read_bytes() for file in (ROOT / "tests").rglob("test_*.py"))
    files = [file.name for file in (ROOT / "examples").iterdir() if file.is_file()]
    assert [name for name in files if f'"{name}"'.encode() not in tests] == []
