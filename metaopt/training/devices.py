"""The cores and devices that a run uses."""

import contextlib
import os
from pathlib import Path
from typing import Any

import jax

from metaopt._utils.cores import usable_cores

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def use_all_cores() -> None:
    """Give JAX one CPU device per core, unless it has started or the user chose a number.

    Seeds on devices of their own are much faster than XLA's threads within small operations.
    """
    forced = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if not forced and getattr(jax.config, "jax_num_cpu_devices", -1) < 0:
        with contextlib.suppress(RuntimeError):  # JAX has started, and keeps what it has.
            jax.config.update("jax_num_cpu_devices", usable_cores())


def memory_bytes(device: Any) -> int | None:
    """The device's memory, which CPU devices share; None where the system does not say."""
    if device.platform != "cpu":
        return (device.memory_stats() or {}).get("bytes_limit")
    if not hasattr(os, "sysconf"):
        return None
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError, ValueError):  # No container, or one with no limit.
        return min(installed, int(_CONTAINER_LIMIT.read_text()))
    return installed
