"""Read a finite MDP from a JSON or NPZ file. docs/bounds.md describes the format."""

import contextlib
import dataclasses
import json
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from metaopt._utils.checks import UsageError, unknown
from metaopt.envs.finite_mdp import FiniteMDP

VERSION = 1
MAX_BYTES = 256 * 2**20
_MDP_KEYS = (*(field.name for field in dataclasses.fields(FiniteMDP)), "axes")
_REQUIRED_KEYS = ("transitions", "rewards", "discount")
_ABSTRACTION_KEYS = (
    "features",
    "window",
    "first_memory",
    "update",
    "memory_metric",
    "approximate_rewards",
    "approximate_transitions",
)
_NUMBER_KEYS = ("version", "discount", "window")
_REMARK_KEYS = ("name", "description", "comment")


@contextlib.contextmanager
def naming(path: str | Path) -> Iterator[None]:
    """Put the file's name before any complaint about what it holds."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from error


def read(path: str | Path) -> tuple[FiniteMDP, dict[str, Any]]:
    """The MDP in a file, and the file's entries about an abstraction, still unchecked."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise UsageError(f"There is no MDP file at {path}.")
    with naming(path):
        entries = read_entries(path, (*_MDP_KEYS, *_ABSTRACTION_KEYS), _REQUIRED_KEYS)
        mdp = FiniteMDP(**_given(entries, _MDP_KEYS))
    return mdp, _given(entries, _ABSTRACTION_KEYS)


def read_entries(path: Path, keys: Iterable[str], required: Iterable[str]) -> dict[str, Any]:
    """The entries of a JSON or NPZ file of tables, without its version, remarks and nulls."""
    _check_bytes(path.stat().st_size)
    is_archive = path.suffix.lower() == ".npz" or zipfile.is_zipfile(path)
    entries = _read_npz(path) if is_archive else _read_json(path)
    version = entries.get("version", VERSION)
    if not isinstance(version, int | float) or version != VERSION:
        raise UsageError(f"version is {version!r}; this release reads only {VERSION}, a number.")
    keys = tuple(keys)
    known = ("version", *keys, *_REMARK_KEYS)
    for key in entries:
        if key not in known:
            raise unknown("key", key, known)
    for key in required:
        if entries.get(key) is None:
            raise UsageError(f"The key {key!r} is missing.")
    return _given(entries, keys)


def _given(entries: dict[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    return {key: entries[key] for key in keys if entries.get(key) is not None}


def _check_bytes(size: int) -> None:
    if size > MAX_BYTES:
        raise UsageError(f"It holds {size / 2**20:,.0f} MiB; the limit is {MAX_BYTES >> 20} MiB.")


def _read_json(path: Path) -> dict[str, Any]:
    try:
        # Given bytes, the parser detects UTF-8, -16 and -32, with or without a byte-order mark.
        entries = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        found = error.doc[error.pos : error.pos + 12]
        raise UsageError(
            f"Invalid JSON at {place}: {error.msg}, near {found!r}."
            " JSON allows no comments and no comma after a last item."
        ) from error
    except UnicodeDecodeError as error:
        raise UsageError(
            f"It is neither NPZ nor JSON in UTF-8 or UTF-16 (see byte {error.start})."
        ) from error
    except RecursionError as error:
        raise UsageError("Its lists are nested too deeply.") from error
    if not isinstance(entries, dict):
        raise UsageError("It must hold one JSON object, with a key for each table.")
    return entries


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries = {}
    for key, value in pairs:
        if key in entries:
            raise UsageError(f"The key {key!r} appears twice.")
        entries[key] = value
    return entries


def _read_npz(path: Path) -> dict[str, Any]:
    entries = {}
    try:
        with zipfile.ZipFile(path) as archive:
            _check_bytes(sum(member.file_size for member in archive.infolist()))
            for name in archive.namelist():
                key = name.removesuffix(".npy")
                with archive.open(name) as file:
                    try:
                        array = np.lib.format.read_array(file, allow_pickle=False)
                    except (ValueError, MemoryError) as error:
                        raise UsageError(
                            f"{key} is not a plain array, and pickles are never loaded ({error})."
                        ) from error
                is_number = array.ndim == 0 or (array.size == 1 and key in _NUMBER_KEYS)
                entries[key] = array.item() if is_number else array
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise UsageError(f"It is not a sound NPZ archive ({error}).") from error
    return entries
