"""Metric rows as TensorBoard's event files, one for each seed.

The few bytes of an event are encoded here. tensorboardX would add its import and protobuf's to
every run, and its writer keeps a thread and a file open for each seed and hides errors in a queue.
"""

import collections
import math
import struct
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np

FOLDER = "tensorboard"
_STEM = "events.out.tfevents.metaopt"
_INDEX = ("seed", "step", "update")
_CRC_MASK = 0xA282EAD8
# Protocol buffer wire types.
_VARINT, _DOUBLE, _BYTES, _FLOAT = 0, 1, 2, 5


def append(run: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    for folder, content in _by_seed(run, rows).items():
        with (max(folder.glob(f"{_STEM}*"), default=None) or _new_file(folder)).open("ab") as file:
            file.write(content)


def rewrite(run: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    """Make these the only events. A running TensorBoard reads on only under a later name."""
    old = list((run / FOLDER).glob(f"seed_*/{_STEM}*"))
    new = {_new_file(folder): content for folder, content in _by_seed(run, rows).items()}
    for path in old:
        path.unlink()
    for path, content in new.items():
        path.write_bytes(content)


def _by_seed(run: Path, rows: Iterable[Mapping[str, Any]]) -> dict[Path, bytes]:
    records = collections.defaultdict(list)
    for row in rows:
        records[run / FOLDER / f"seed_{row['seed']}"].append(_record(_event(row)))
    return {folder: b"".join(own) for folder, own in records.items()}


def _new_file(folder: Path) -> Path:
    """Its name sorts after the others', even if this host's clock is behind."""
    folder.mkdir(parents=True, exist_ok=True)
    taken = [int(path.suffix[1:]) for path in folder.glob(f"{_STEM}.{'[0-9]' * 20}")]
    return folder / f"{_STEM}.{max([time.time_ns(), *taken]) + 1:020}"


def _event(row: Mapping[str, Any]) -> bytes:
    """Event { wall_time = 1, step = 2, summary = 5 { value = 1 { tag = 1, simple_value = 2 } } }"""
    summary = b"".join(
        _field(1, _BYTES, _field(1, _BYTES, name.encode()) + _field(2, _FLOAT, _float32(value)))
        for name, value in row.items()
        if name not in _INDEX
    )
    return (
        _field(1, _DOUBLE, struct.pack("<d", time.time()))
        + _field(2, _VARINT, _varint(row["step"]))
        + _field(5, _BYTES, summary)
    )


def _float32(value: float | None) -> bytes:
    return np.array(math.nan if value is None else value, "<f4").tobytes()


def _field(number: int, wire_type: int, content: bytes) -> bytes:
    length = _varint(len(content)) if wire_type == _BYTES else b""
    return _varint(number << 3 | wire_type) + length + content


def _varint(number: int) -> bytes:
    rest, low = divmod(number, 128)
    return bytes([low + 128]) + _varint(rest) if rest else bytes([low])


def _record(event: bytes) -> bytes:
    """TFRecord's framing: the length and the content, each followed by a masked checksum."""

    def checked(part: bytes) -> bytes:
        crc = google_crc32c.value(part)
        return part + struct.pack("<I", ((crc >> 15 | crc << 17) + _CRC_MASK) % 2**32)

    return checked(struct.pack("<Q", len(event))) + checked(event)
