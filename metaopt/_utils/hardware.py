"""The cores and devices of this process. Counting the cores imports no JAX."""

import contextlib
import os
from pathlib import Path
from typing import Any

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def on_cpu() -> bool:
    """Whether code is compiled for a CPU, whose caches and registers call for other layouts."""
    import jax

    return jax.default_backend() == "cpu"


def use_all_cores() -> None:
    """Give JAX one CPU device per core, unless it has started or the user chose a number.

    Seeds on devices of their own are much faster than XLA's threads within small operations.
    """
    import jax

    forced = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if not forced and jax.config.values["jax_num_cpu_devices"] < 0:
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
