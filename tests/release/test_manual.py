"""A program that follows the last release's manual still works."""

import pkgutil
import re
import zipfile
from pathlib import Path

import pytest

HERE = Path(__file__).parent
with zipfile.ZipFile(HERE / "manual_examples.zip") as archive:
    PAGES = {name: archive.read(name).decode() for name in sorted(archive.namelist())}


def test_every_documented_name_imports():
    for line in (HERE / "documented_names.txt").read_text().splitlines():
        module, names = line.split(": ")
        namespace = {}
        exec(f"from {module} import {', '.join(names.split())}", namespace)
        assert pkgutil.resolve_name(module) and set(names.split()) <= namespace.keys()


@pytest.mark.slow
@pytest.mark.parametrize("page", [name for name, text in PAGES.items() if "```python" in text])
def test_the_python_examples_run(page, run_examples):
    run_examples(PAGES[page], page)


def commands(text):
    return re.findall(r"^metaopt (.+?)(?: +#.*)?$", text.replace("\\\n", ""), re.MULTILINE)


@pytest.mark.parametrize("line", [line for text in PAGES.values() for line in commands(text)])
def test_the_commands_keep_their_flags(line, command, monkeypatch):
    module = pkgutil.resolve_name(f"metaopt.cli.{line.split()[0]}")

    def stop(args):
        raise StopIteration

    monkeypatch.setattr(module, "run", stop)
    with pytest.raises(StopIteration):
        command(line)
