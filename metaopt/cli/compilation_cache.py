"""JAX's persistent cache of compiled programs, set up without importing JAX."""

import contextlib
import glob
import os
import re
import sys
import warnings
from pathlib import Path
from typing import Any

_UNREADABLE = re.compile(r"Error reading persistent compilation cache entry for '(.*?)': ")


def cache_compiled_programs() -> None:
    """Turn the cache on, unless the user has placed it or home is read-only."""
    _replace_damaged_entries()
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    with contextlib.suppress(OSError, RuntimeError):
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "metaopt"
        folder.mkdir(parents=True, exist_ok=True)
        _set_jax_option("jax_compilation_cache_dir", str(folder))
        _set_jax_option("jax_persistent_cache_min_compile_time_secs", 0.0)


def _set_jax_option(name: str, value: str | float) -> None:
    if jax := sys.modules.get("jax"):
        jax.config.update(name, value)
    else:  # JAX reads its options from the environment when it is imported.
        os.environ.setdefault(name.upper(), str(value))


def _replace_damaged_entries() -> None:
    """JAX warns of such an entry and compiles again, but stores only what has no entry yet."""
    show = warnings.showwarning

    def show_or_mend(message: Warning | str, *details: Any, **more: Any) -> None:
        unreadable = _UNREADABLE.match(str(message))
        if not (unreadable and _remove_damaged(unreadable[1])):
            show(message, *details, **more)

    warnings.showwarning = show_or_mend  # type: ignore[assignment]
    warnings.filterwarnings("always", _UNREADABLE.pattern)


def _remove_damaged(program: str) -> bool:
    """The warning names only the program, so if all its entries look whole, all of them go."""
    import jax

    folder = Path(jax.config.values["jax_compilation_cache_dir"])
    entries = list(folder.glob(f"{glob.escape(program)}-*-cache"))
    try:
        for entry in [entry for entry in entries if not _is_whole(entry)] or entries:
            entry.unlink(missing_ok=True)
    except OSError:
        return False
    return bool(entries)


def _is_whole(entry: Path) -> bool:
    from jax._src.compilation_cache import decompress_executable

    try:
        return bool(decompress_executable(entry.read_bytes()))
    except Exception:  # Each compression library has errors of its own.
        return False
