"""Load an object from a reference such as `my_file.py:name` or `my.module:name`."""

import importlib
from pathlib import Path
from typing import Any

from metaopt._utils import user_modules
from metaopt._utils.checks import UsageError, unknown


def is_reference(text: str) -> bool:
    return ":" in text


def file_of(text: str) -> Path | None:
    """The Python file that a reference names, or None for any other text."""
    source = text.rpartition(":")[0]
    return Path(source).expanduser() if source.endswith(".py") else None


def resolve(reference: str) -> Any:
    """The object that a reference names."""
    source, _, name = reference.rpartition(":")
    try:
        if path := file_of(reference):
            module = user_modules.load_file(path.resolve())
        elif all(source.split(".")):
            module = user_modules.load_module(source) or importlib.import_module(source)
        else:
            raise UsageError(f"Cannot import {reference!r}: it names no module.")
    except ModuleNotFoundError as error:
        raise UsageError(f"Cannot import {reference!r}: {error}.") from error
    if not hasattr(module, name):
        public = [known for known in vars(module) if not known.startswith("_")]
        raise unknown(f"name in {source}:", name, public)
    return getattr(module, name)
