"""Test conditions: the changed tasks on which a report also scores its runs."""

import dataclasses
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from metaopt._utils.checks import UsageError
from metaopt.config import catalogue, settings
from metaopt.config.settings import Settings

_NAME = re.compile(r"[A-Za-z0-9][\w-]{0,63}", re.ASCII)  # It becomes part of a file's name.


@dataclasses.dataclass(frozen=True)
class Condition:
    """`flat` has the paths of an experiment's settings: `task`, and `env.NAME` for an option."""

    flat: Settings

    @property
    def task(self) -> str | None:
        """None is the run's own."""
        return self.flat.get("task")

    @property
    def options(self) -> Settings:
        return {path.removeprefix("env."): x for path, x in self.flat.items() if path != "task"}

    def moved_to(self, folder: Path) -> "Condition":
        """With those of its files that are gone taken from `folder`."""
        flat = dict(self.flat)
        for path, file in catalogue.named_files(flat).items():
            if not file.exists():
                flat[path] = catalogue.with_file(path, flat[path], folder.resolve() / file.name)
        return Condition(flat)

    def to_json(self, folder: Path | None = None) -> Settings:
        """As a user writes it, with files as seen from `folder`, or else by their last names."""
        flat = dict(self.flat)
        for path, file in catalogue.named_files(flat).items():
            place = file.name if folder is None else os.path.relpath(file, folder.resolve())
            flat[path] = catalogue.with_file(path, flat[path], Path(place))
        return {path.removeprefix("env."): value for path, value in flat.items()}


Conditions = Mapping[str, Condition]


def load_conditions(tests: Any, home: Path = Path()) -> dict[str, Condition]:
    """From `{"long": {"horizon": 80}}`. Relative paths of files start at `home`."""
    if tests is None:
        return {}
    if not isinstance(tests, Mapping):
        raise UsageError(f'tests is a table, such as {{"long": {{"horizon": 80}}}}, got {tests!r}.')
    return {name: _condition(name, given, home) for name, given in tests.items()}


def _condition(name: Any, given: Any, home: Path) -> Condition:
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise UsageError(
            f"A test's name has up to 64 letters, digits, - and _, and starts with a letter or a "
            f"digit, got {name!r}."
        )
    if not (isinstance(given, Mapping) and (flat := settings.flattened(given))):
        raise UsageError(
            f"The test {name} must be a table that sets `task` or a task's options, such as "
            f"horizon = 80, got {given!r}."
        )
    if not isinstance(flat.get("task", ""), str):
        raise UsageError(f"In the test {name}, task must be a name, or file.py:function.")
    try:
        json.dumps(flat, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"The test {name} is stored with its results, so it takes finite numbers, text and "
            f"lists: {error}. Build any other task in a function, and set task=file.py:function."
        ) from error
    paths = {p if p == "task" else f"env.{p.removeprefix('env.')}": x for p, x in flat.items()}
    return Condition(catalogue.anchored(paths, home))
