"""Locks that lapse with their process, and that notice a file system which does not share them.

Beside the system's lock, its holder keeps a beacon: a file that it rewrites every second. Whoever
gets the lock while another's beacon still changes has a lock that is local to its host.
"""

import contextlib
import glob
import hashlib
import itertools
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import filelock

from metaopt._utils.checks import UsageError

BEAT_SECONDS = 1.0
_SILENT_BEATS = 6  # After so many, a beacon's process counts as dead.
_beacons: dict[Path, Path] = {}


class InUse(UsageError):
    """Another process holds the lock."""


@contextlib.contextmanager
def held(lock: Path, *, wait: bool = False) -> Iterator[None]:
    """Hold the file `lock`. Without `wait`, raises `InUse` if another process has it."""
    lock.parent.mkdir(parents=True, exist_ok=True)
    try:
        taken = filelock.FileLock(lock).acquire(blocking=wait)
    except filelock.Timeout:
        raise InUse(f"{lock.parent} is in use by another run.") from None
    with taken, _beating(lock) as own:
        # Ours is written first, so of two that start together at least one sees the other.
        for other in set(lock.parent.glob(f"{glob.escape(lock.name)}.*.beacon")) - {own}:
            if _is_alive(other):
                raise _not_shared(lock)
            other.unlink(missing_ok=True)
        _beacons[lock] = own
        try:
            yield
        finally:
            _beacons.pop(lock, None)


def require_held(folder: Path) -> None:
    """Stop a process that stalled for so long that another took its place."""
    for lock, beacon in list(_beacons.items()):
        if folder.is_relative_to(lock.parent) and lock.parent.exists() and not beacon.exists():
            raise _not_shared(lock)


def _not_shared(lock: Path) -> UsageError:
    return UsageError(
        f"{lock.parent} is in use by another process, and its file system does not share locks "
        "between hosts. Mount NFS without nolock or local_lock, or Lustre with flock, or keep all "
        "workers on one host."
    )


@contextlib.contextmanager
def _beating(lock: Path) -> Iterator[Path]:
    beacon = lock.with_name(f"{lock.name}.{_host()}-{os.getpid()}-{uuid.uuid4().hex[:8]}.beacon")
    beacon.write_text("0")
    done = threading.Event()

    def beat() -> None:
        for count in itertools.count(1):
            if done.wait(BEAT_SECONDS):
                return
            with contextlib.suppress(OSError), beacon.open("r+") as file:  # Never made anew.
                file.write(str(count))

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield beacon
    finally:
        done.set()
        thread.join()
        beacon.unlink(missing_ok=True)


def _is_alive(beacon: Path) -> bool:
    """Its content is watched, and not its time, since the clocks of hosts may differ."""
    host, process, _ = beacon.name.split(".")[-2].split("-")
    if host == _host() and Path("/proc/self").exists() and not Path("/proc", process).exists():
        return False
    try:
        first = beacon.read_bytes()
        for _ in range(4 * _SILENT_BEATS):
            time.sleep(BEAT_SECONDS / 4)
            if beacon.read_bytes() != first:
                return True
    except FileNotFoundError:
        pass
    return False


def _host() -> str:
    """The same for processes that share their numbering: one boot, and one container."""
    parts = [socket.gethostname()]
    with contextlib.suppress(OSError):
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text())
        parts.append(str(Path("/proc/self/ns/pid").readlink()))
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:12]
