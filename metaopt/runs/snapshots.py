"""A run's snapshots: every seed's parameters at some steps, as NPZ files."""

import re
from pathlib import Path

from metaopt._utils.checks import UsageError
from metaopt.runs import named_arrays
from metaopt.runs.named_arrays import Named

FOLDER = "snapshots"
_NAME = re.compile(r"(0|[1-9][0-9]*)(\.latest)?\.npz")


def find(run: Path) -> dict[int, Path]:
    """The snapshots by step, in order. Any other file in their folder is ignored."""
    matches = ((_NAME.fullmatch(path.name), path) for path in sorted((run / FOLDER).glob("*.npz")))
    return dict(sorted({int(match[1]): path for match, path in matches if match}.items()))


def is_lasting(path: Path) -> bool:
    return not path.name.endswith(".latest.npz")


def save(run: Path, step: int, arrays: Named, *, lasting: bool) -> None:
    """A snapshot that is not `lasting` gives way to the next one."""
    (run / FOLDER).mkdir(exist_ok=True)
    path = run / FOLDER / f"{step}{'' if lasting else '.latest'}.npz"
    named_arrays.write(path, arrays)
    for other in path.parent.glob("*.latest.npz*"):
        if other != path:
            other.unlink()


def read(path: Path, seeds: int) -> Named:
    """The first `seeds` seeds. It holds more while new seeds are being merged into the run."""
    try:
        return {name: x[:seeds] for name, x in named_arrays.read(path).items()}
    except (ValueError, IndexError) as error:
        raise UsageError(
            f"The snapshot {path} is damaged: {error}. If it is the run's last, the command that "
            "trained the run rebuilds it from the checkpoint."
        ) from error
