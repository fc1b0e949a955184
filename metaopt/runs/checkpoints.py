"""Checkpoints of a run's whole state. They hold host arrays, so any devices can open them."""

import contextlib
import json
import logging
import shutil
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from metaopt._utils.checks import UsageError
from metaopt._utils.files import PARTIAL_SUFFIX, to_json
from metaopt.runs import migrations, named_arrays
from metaopt.runs.metric_log import Row
from metaopt.runs.named_arrays import Named

FOLDER = "checkpoints"
_FILE = "state.npz"
_STATE = "state/"
_KEPT = 2
_LOG = logging.getLogger(__name__)


class Checkpoint(NamedTuple):
    """All that a run needs to go on. Each array and list has one entry for each seed.

    Attributes:
        state: The learner's.
        sums: The totals of each metric since the last row.
        alive: Whether the seed's parameters are still finite.
        rows: The metric rows so far. A checkpoint of format 1 has None.
    """

    update: int
    state: Named
    sums: dict[str, list[list[float]]]
    alive: list[bool]
    rows: list[Row] | None

    def of_seeds(self, seeds: range) -> "Checkpoint":
        """Without the seeds of a merge that was cut short."""
        count = len(seeds)
        return Checkpoint(
            self.update,
            {name: x[:count] for name, x in self.state.items()},
            {name: x[:count] for name, x in self.sums.items()},
            self.alive[:count],
            self.rows and [row for row in self.rows if row["seed"] in seeds],
        )


def saved_updates(folder: Path) -> list[int]:
    """Newest first."""
    names = (path.name for path in folder.glob("*") if path.is_dir())
    return sorted((int(name) for name in names if name.isdecimal()), reverse=True)


def save(folder: Path, checkpoint: Checkpoint, *, kept: int = _KEPT) -> None:
    """The checkpoint gets its name only once whole, and older ones go only after that."""
    final = folder / str(checkpoint.update)
    target = final if final.exists() else final.with_name(final.name + PARTIAL_SUFFIX)
    progress = json.dumps({"sums": checkpoint.sums, "alive": checkpoint.alive})
    texts = {"progress": progress, "rows": to_json(checkpoint.rows)}
    arrays = {name: np.frombuffer(text.encode(), np.uint8) for name, text in texts.items()}
    arrays |= {_STATE + name: x for name, x in checkpoint.state.items()}
    try:
        for unfinished in folder.glob(f"*{PARTIAL_SUFFIX}"):
            shutil.rmtree(unfinished)
        target.mkdir(parents=True, exist_ok=True)
        named_arrays.write(target / _FILE, arrays)
        target.rename(final)
    except OSError as error:
        raise OSError(
            f"Could not write {final}: {error.strerror}. The earlier checkpoints are intact."
        ) from error
    for update in saved_updates(folder)[kept:]:
        old = folder / str(update)
        shutil.rmtree(old.rename(old.with_name(old.name + PARTIAL_SUFFIX)))


def restore(folder: Path) -> Checkpoint | None:
    """The newest sound checkpoint, if any was saved. Damaged ones after it are set aside."""
    damaged: list[Path] = []
    for update in saved_updates(folder):
        try:
            checkpoint = read(folder, update)
        except (ValueError, FileNotFoundError) as error:
            damaged.append(folder / str(update))
            _LOG.warning("Checkpoint %s is damaged (%.200s).", damaged[-1], error)
            continue
        for path in damaged:
            shutil.rmtree(path.with_suffix(".damaged"), ignore_errors=True)
            path.rename(path.with_suffix(".damaged"))
        if damaged:
            _LOG.warning("Falling back to checkpoint %s.", folder / str(update))
        return checkpoint
    if damaged:
        raise UsageError(
            f"Every checkpoint in {folder} is damaged. Move that folder away to train again from "
            "step 0, or use another --workdir."
        )
    return None


def read(folder: Path, update: int) -> Checkpoint:
    """Raises ValueError or FileNotFoundError if it is damaged."""
    path = folder / str(update)
    if not (path / _FILE).exists() and (path / "progress.json").exists():
        return _read_format_1(path)
    arrays = named_arrays.read(path / _FILE)
    if not {"progress", "rows"} <= arrays.keys():
        raise ValueError("it lacks the run's progress")
    progress, rows = (json.loads(arrays.pop(name).tobytes()) for name in ("progress", "rows"))
    state = {name.removeprefix(_STATE): x for name, x in arrays.items()}
    state = migrations.upgraded_state(state)
    return Checkpoint(update, state, progress["sums"], progress["alive"], rows)


def saved_rows(folder: Path) -> list[Row]:
    """The newest checkpoint's copy of the metric rows, if it has one that can be read."""
    with contextlib.suppress(IndexError, ValueError, OSError):
        path = folder / str(saved_updates(folder)[0]) / _FILE
        return json.loads(named_arrays.read(path, ["rows"])["rows"].tobytes()) or []
    return []


def _read_format_1(path: Path) -> Checkpoint:
    """Orbax wrote these: Zarr arrays in a TensorStore database.

    Orbax itself cannot read one that it saved under a path with `[` in it, as it then failed to
    index the database of the writing process. That database is always whole, so it is read here.
    """
    import tensorstore

    files = {"driver": "file", "path": f"{path.resolve()}/state/ocdbt.process_0/"}
    database = tensorstore.KvStore.open({"driver": "ocdbt", "base": files}).result()
    keys = [key.decode() for key in database.list().result()]
    names = [key.removesuffix("/.zarray") for key in keys if key.endswith("/.zarray")]
    state = {}
    for name in names:
        array = tensorstore.open({"driver": "zarr"}, kvstore=database / f"{name}/").result()
        state[name] = array.read().result()
    match json.loads((path / "progress.json").read_bytes()):
        case {"progress": progress, "checksum": checksum}:
            start = zlib.crc32(json.dumps(progress, sort_keys=True).encode())
            if named_arrays.checksum(state, start) == checksum:
                state = migrations.upgraded_state(state)
                return Checkpoint(int(path.name), state, progress["sums"], progress["alive"], None)
    raise ValueError("its checksum does not match")
