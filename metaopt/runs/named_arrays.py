"""Pytrees as flat dicts of named arrays, and those as NPZ files: how run folders store them."""

import collections
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from metaopt._utils.files import replacing

Named = dict[str, np.ndarray]


def is_key(x: Any) -> bool:
    return jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def plain(x: Any) -> Any:
    """An array as it is, but random keys as their bits, which NumPy can hold."""
    return jax.random.key_data(x) if is_key(x) else x


def names(tree: Any) -> list[str]:
    """The path of each leaf. Where two paths read alike, the later gets a number."""
    seen: collections.Counter[str] = collections.Counter()
    result = []
    for path, _ in jax.tree.leaves_with_path(tree):
        name = jax.tree_util.keystr(path, simple=True, separator="-")
        seen[name] += 1
        result.append(name if seen[name] == 1 else f"{name}#{seen[name]}")
    return result


def leaves(tree: Any) -> dict[str, Any]:
    """By name. Empty arrays are left out, as they hold nothing."""
    return {name: x for name, x in zip(names(tree), jax.tree.leaves(tree), strict=True) if x.size}


def to_named(tree: Any) -> Named:
    return {name: np.asarray(plain(x)) for name, x in leaves(tree).items()}


def from_named(arrays: Mapping[str, np.ndarray], shapes: Any) -> Any:
    """Fill a pytree of shapes. Raises ValueError, naming an array, if they do not fit it."""

    def fill(name: str, wanted: Any) -> Any:
        if not wanted.size:
            return np.zeros(wanted.shape, wanted.dtype)
        if name not in arrays:
            raise ValueError(f"it has no array {name}")
        found: Any = arrays[name]
        if is_key(wanted):
            found = jax.random.wrap_key_data(found, dtype=wanted.dtype)
        if found.shape != wanted.shape:
            raise ValueError(f"its array {name} has shape {found.shape}, not {wanted.shape}")
        if is_key(wanted):
            return found
        # NPZ files keep the bits of a type such as bfloat16, but not its name.
        is_raw = found.dtype.kind == "V"
        return found.view(wanted.dtype) if is_raw else found.astype(wanted.dtype, copy=False)

    wanted, structure = jax.tree.flatten(shapes)
    return jax.tree.unflatten(structure, map(fill, names(shapes), wanted))


def stacked(shapes: Any, seeds: int) -> Any:
    """The shapes of one seed's arrays, with a first axis of seeds."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((seeds, *x.shape), x.dtype), shapes)


def with_seeds(shapes: Any, seeds: int) -> Any:
    """The shapes of stacked arrays, for another number of seeds."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((seeds, *x.shape[1:]), x.dtype), shapes)


def checksum(arrays: Mapping[str, np.ndarray], start: int = 0) -> int:
    for name in sorted(arrays):
        start = zlib.crc32(np.ascontiguousarray(arrays[name]).view(np.uint8).data, start)
    return start


def write(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """As `np.savez`, but atomic, and for any names: that function reserves some."""
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def read(path: Path, only: Iterable[str] | None = None) -> Named:
    """Raises ValueError if the file is damaged: the format has a checksum for each array."""
    arrays = {}
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                stored = [name.removesuffix(".npy") for name in archive.namelist()]
                for name in stored if only is None else only:
                    with archive.open(f"{name}.npy") as member:
                        arrays[name] = np.lib.format.read_array(member, allow_pickle=False)
                        member.read()  # The checksum is compared at the end.
        except MemoryError:
            raise
        except Exception as error:  # A broken archive raises errors of many kinds.
            raise ValueError(str(error) or type(error).__name__) from error
    # NumPy 2.0 and 2.1 took that keyword of `np.savez` for an array, and stored it.
    return {name: x for name, x in arrays.items() if name != "allow_pickle" or x.ndim}
