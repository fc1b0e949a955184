"""Running another commit's code beside the present one. This needs a git clone."""

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parents[1]
RELEASE = "26dc640"
# Importing metaopt sets XLA's flags, which each version must choose for itself.
_NOT_INHERITED = ("XLA_FLAGS", "JAX_COMPILATION_CACHE_DIR", "PYTHONDONTWRITEBYTECODE")


@contextlib.contextmanager
def checked_out(commit: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["git", "clone", "--quiet", "--no-checkout", ROOT, folder], check=True)
        subprocess.run(["git", "-C", folder, "checkout", "--quiet", commit], check=True)
        yield Path(folder)


def environment_for(code: Path) -> dict[str, str]:
    """The variables of a process that imports the version in `code`."""
    inherited = {name: x for name, x in os.environ.items() if name not in _NOT_INHERITED}
    return inherited | {"PYTHONPATH": str(code)}
