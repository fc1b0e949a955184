"""Tables of numbers as users give them: read from a JSON or NPZ file, and checked.

A fault is named with its place, as `name[2][0]`. Each check returns a read-only copy.
"""

import json
import numbers
import reprlib
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from metaopt._utils.checks import UsageError, unknown

VERSION = 1
MAX_BYTES = 256 * 2**20
LIMITS = {"states": 1_000, "memories": 1_000, "actions": 1_000, "symbols": 1_000}
MAX_ENTRIES = 10_000_000
MAX_MAGNITUDE = 1e30
# Wide enough for float32, and for numbers that were printed with six digits.
TOLERANCE = 1e-5
# A row of probabilities that were rounded to three decimals may miss 1 by this much.
ROUNDING = 5e-3
_NUMBER_KEYS = ("version", "discount", "window")
_REMARK_KEYS = ("name", "description", "comment")

Axes = tuple[tuple[str, int | None], ...]  # What each axis counts, and its length if known.


def check_bytes(size: int, limit: int) -> None:
    if size > limit:
        raise UsageError(f"It holds {size / 2**20:,.0f} MiB; the limit is {limit >> 20} MiB.")


def read_file(path: Path) -> dict[str, Any]:
    """All the entries of a JSON or NPZ file."""
    check_bytes(path.stat().st_size, MAX_BYTES)
    is_archive = path.suffix.lower() == ".npz" or zipfile.is_zipfile(path)
    return _read_npz(path) if is_archive else _read_json(path)


def read_entries(path: Path, keys: Sequence[str], required: Sequence[str]) -> dict[str, Any]:
    """The entries of a JSON or NPZ file, without its version, remarks and nulls."""
    entries = read_file(path)
    version = entries.get("version", VERSION)
    if not isinstance(version, int | float) or version != VERSION:
        raise UsageError(f"version is {version!r}; this release reads only {VERSION}, a number.")
    known = ("version", *keys, *_REMARK_KEYS)
    for key in entries:
        if key not in known:
            raise unknown("key", key, known)
    for key in required:
        if entries.get(key) is None:
            raise UsageError(f"The key {key!r} is missing.")
    return {key: entries[key] for key in keys if entries.get(key) is not None}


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
            check_bytes(sum(member.file_size for member in archive.infolist()), MAX_BYTES)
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


def check_size(name: str, *axes: tuple[str, int]) -> None:
    for meaning, length in axes:
        if length > LIMITS[meaning]:
            raise UsageError(f"{name} has {length:,} {meaning}; the limit is {LIMITS[meaning]:,}.")
    if np.prod([length for _, length in axes]) > MAX_ENTRIES:
        product = " × ".join(f"{length:,} {meaning}" for meaning, length in axes)
        raise UsageError(f"{name} needs {product}; the limit is {MAX_ENTRIES:,} entries.")


def as_array(name: str, value: Any) -> np.ndarray:
    """A rectangular array of real numbers, of any shape."""
    try:
        array = np.asarray(value)
    except ValueError:
        array = np.asarray(None)
    if array.dtype.kind not in "biuf":
        _find_irregularity(name, value, {})
        raise UsageError(f"{name} must hold real numbers in rows of equal length.")
    return array


def reals(name: str, value: Any, axes: Axes) -> np.ndarray:
    """Finite float64 numbers. Axes with the same meaning must have the same length."""
    array = as_array(name, value)
    lengths = {meaning: length for meaning, length in axes if length is not None}
    fits = array.ndim == len(axes) and array.size > 0
    if not fits or any(
        lengths.setdefault(meaning, length) != length
        for (meaning, _), length in zip(axes, array.shape, strict=True)
    ):
        wanted = ", ".join(m if length is None else f"{length} {m}" for m, length in axes)
        raise UsageError(f"{name} must have the shape [{wanted}], got {list(array.shape)}.")
    check_size(name, *((meaning, lengths[meaning]) for meaning, _ in axes))
    return finite(name, array)


def finite(name: str, array: np.ndarray, limit: float = MAX_MAGNITUDE) -> np.ndarray:
    array = array.astype(np.float64)
    _refuse(name, array, ~np.isfinite(array), "it must be a finite number")
    _refuse(name, array, np.abs(array) > limit, f"the limit is ±{limit:g}")
    return _read_only(array)


def distributions(name: str, value: Any, axes: Axes) -> np.ndarray:
    """Probabilities along the last axis, scaled to sum to 1 where rounding kept them from it."""
    array = reals(name, value, axes)
    sums = row_sums(name, array)
    # Rows that are right to the last digits stay as they are, so a second check changes nothing.
    return _read_only(array / np.where(np.abs(sums - 1) > 1e-14, sums, 1)[..., None])


def row_sums(name: str, probabilities: np.ndarray) -> np.ndarray:
    """The sums along the last axis, which must be 1 but for rounding."""
    refuse_negative(name, probabilities)
    sums = probabilities.sum(-1)
    _refuse(name, sums, np.abs(sums - 1) > ROUNDING, "probabilities must sum to 1", verb="sums to")
    return sums


def refuse_negative(name: str, probabilities: np.ndarray) -> None:
    _refuse(name, probabilities, probabilities < 0, "a probability cannot be negative")


def indices(name: str, value: Any, axes: Axes, size: int | None = None) -> np.ndarray:
    """Whole numbers from 0 to `size` - 1. By default `size` is the length of the first axis."""
    array = reals(name, value, axes)
    size = len(array) if size is None else size
    wrong = (array != np.round(array)) | (array < 0) | (array >= size)
    _refuse(name, array, wrong, f"it must be a whole number from 0 to {size - 1}")
    return _read_only(array.astype(np.int32))


def metric(name: str, value: Any, axis: tuple[str, int | None]) -> np.ndarray:
    """Distances between all points. Breaches of the triangle inequality by rounding are closed."""
    array = _symmetric(name, value, axis)
    same = np.eye(len(array), dtype=bool)
    _refuse(name, array, same & (array != 0), "a point's distance to itself must be 0")
    _refuse(name, array, ~same & (array <= 0), "distinct points need a positive distance")
    from scipy.sparse import csgraph  # Every command would wait 0.2 s for it.

    shortest = csgraph.floyd_warshall(csgraph.csgraph_from_masked(np.ma.masked_array(array, same)))
    rule = "a way through other points is shorter, against the triangle inequality"
    _refuse(name, array, array > shortest * (1 + TOLERANCE), rule)
    return _read_only(shortest)


def kernel(name: str, value: Any, axis: tuple[str, int | None]) -> np.ndarray:
    """A positive semi-definite Gram matrix."""
    array = _symmetric(name, value, axis)
    eigenvalues = np.linalg.eigvalsh(array)
    if eigenvalues[0] < -TOLERANCE * eigenvalues[-1]:
        raise UsageError(
            f"{name} must be positive semi-definite, but has the eigenvalue {eigenvalues[0]:.6g}."
        )
    return _read_only(array)


def _symmetric(name: str, value: Any, axis: tuple[str, int | None]) -> np.ndarray:
    array = reals(name, value, (axis, axis))
    lopsided = np.abs(array - array.T) > TOLERANCE * np.abs(array).max()
    _refuse(name, array, lopsided, "the matrix must be symmetric")
    return (array + array.T) / 2


def _refuse(name: str, array: np.ndarray, wrong: np.ndarray, rule: str, verb: str = "is") -> None:
    if wrong.any():
        index = np.unravel_index(wrong.argmax(), wrong.shape)
        place = name + "".join(f"[{i}]" for i in index)
        raise UsageError(f"{place} {verb} {array[index]:.10g}; {rule}.")


def _find_irregularity(place: str, value: Any, first: dict[int, tuple], depth: int = 0) -> None:
    """Raise at the first entry that is no number, or unlike the `first` one at its depth."""
    value = value.tolist() if isinstance(value, np.ndarray) else value
    is_row = isinstance(value, list | tuple)
    if not is_row and not isinstance(value, numbers.Real):
        shown = "null" if value is None else reprlib.repr(value)
        raise UsageError(f"{place} is {shown}; it must be a number.")
    form = f"has length {len(value)}" if is_row else "is a number"
    first_place, first_form = first.setdefault(depth, (place, form))
    if form != first_form:
        raise UsageError(f"{place} {form}, but {first_place} {first_form}; the shapes must agree.")
    for index, entry in enumerate(value if is_row and depth < 4 else ()):
        _find_irregularity(f"{place}[{index}]", entry, first, depth + 1)


def _read_only(array: np.ndarray) -> np.ndarray:
    array.setflags(write=False)
    return array
