"""Optional packages, imported when they are first needed."""

import contextlib
import importlib
import io
from types import ModuleType

from metaopt._utils.checks import UsageError


def require(module: str, extra: str) -> ModuleType:
    """Import a module that comes with one of metaopt's extras, or say how to get it."""
    try:
        # MJX, for one, prints to standard output that it found no Warp, which nothing here uses.
        with contextlib.redirect_stdout(io.StringIO()):
            return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(
            f"Cannot import {module} ({error}). It comes with the `{extra}` extra: in your clone "
            f'of metaopt, run pip install ".[{extra}]"'
        ) from error
