"""Find where a module that the user's script has imported differs from its file.

A run holds copies of files, so it could not be built again with a value that the script assigned.
"""

import contextlib
import functools
import logging
import pickle
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from metaopt._utils import user_modules
from metaopt._utils.checks import UsageError
from metaopt._utils.fingerprints import fingerprint
from metaopt.runs.user_files import Dependencies


def require_none(found: Mapping[str, Dependencies]) -> None:
    for needs in found.values():
        if names := changed_names(needs):
            raise UsageError(
                f"{names[0]} is not what its file makes it, so a run, which keeps copies of your "
                "files, could not be built again as it trained. If your script changed it, pass "
                "the value as an option, as in overrides={'env.NAME': VALUE}, or set it in the "
                "file. If the file was edited after its import, use importlib.reload."
            )


def changed_names(needs: Dependencies) -> list[str]:
    """As `module.NAME`. Values come before the functions and classes that use them."""
    imported = user_modules.imported_from(needs.digests)
    if not imported:
        return []
    names = tuple(module.__name__ for module in imported)
    current = _globals_of({module.__name__: module for module in imported})
    as_filed = _fingerprints(_load(names, needs.roots, needs.version, copy=0), current)
    changed = [name for name, known in as_filed.items() if fingerprint(current[name]) != known]
    if changed:  # A time or a random draw differs at every import.
        again = _fingerprints(_load(names, needs.roots, needs.version, copy=1), current)
        changed = [name for name in changed if again.get(name) == as_filed[name]]
    return sorted(changed, key=lambda name: callable(current[name]))


@functools.lru_cache(maxsize=8)
def _load(
    names: tuple[str, ...], roots: tuple[Path, ...], version: str, copy: int
) -> tuple[dict[str, ModuleType], dict[str, Any]]:
    """Modules straight from their files, and their globals as they were after that."""
    modules = {}
    with quiet(), user_modules.isolated():
        project = user_modules.Project(user_modules.Source(roots))
        for name in names:
            with contextlib.suppress(Exception):  # It may need what the script has set up.
                modules[name] = project.load(name)
    return modules, _globals_of(modules)


def _globals_of(modules: Mapping[str, ModuleType]) -> dict[str, Any]:
    return {
        f"{module_name}.{name}": value
        for module_name, module in modules.items()
        for name, value in vars(module).items()
        if not name.startswith("__")
    }


def _fingerprints(
    loaded: tuple[dict[str, ModuleType], dict[str, Any]], current: Mapping[str, Any]
) -> dict[str, str]:
    """Of fresh modules' globals. They take over the script's registries and caches first."""
    modules, original = loaded
    values = {}
    for path in (path for path in original if path in current):
        module, _, name = path.rpartition(".")
        taken_over = _was_filled(name, original[path], current[path])
        values[path] = vars(modules[module])[name] = (current if taken_over else original)[path]
    return {path: fingerprint(value) for path, value in values.items()}


def _was_filled(name: str, original: Any, current: Any) -> bool:
    """Whether it is a registry that gained functions or classes, or a cache that was filled."""
    is_private = name.startswith("_")
    if not (isinstance(original, dict) and isinstance(current, dict)):
        return (is_private and original is None) or _pickle_alike(original, current)
    kept = {key: current.get(key) for key in original}
    added = [value for key, value in current.items() if key not in original]
    only_added = fingerprint(kept) == fingerprint(dict(original))
    return only_added and (is_private or all(map(callable, added)))


def _pickle_alike(original: Any, current: Any) -> bool:
    """A library's object, such as a table of pandas, leaves its own caches out of a pickle."""
    try:
        return pickle.dumps(original) == pickle.dumps(current)
    except Exception:  # Each library refuses in its own way.
        return False


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """For a trial load of the user's code. Warnings are given when the run itself is built."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
