import json
import shlex
import shutil
from pathlib import Path

import pytest

from metaopt.cli.main import execute


@pytest.fixture
def unpack(tmp_path, monkeypatch):
    """Work in a fresh copy of one of the archives."""
    monkeypatch.chdir(tmp_path)
    return lambda name: shutil.unpack_archive(Path(__file__).with_name(f"{name}.zip"))


@pytest.fixture
def command():
    """Run a command in this process, which has JAX loaded already, and return its JSON."""

    def run(line):
        name, *flags = shlex.split(line)
        return json.loads(execute(name, [*flags, "--json"]))

    return run
