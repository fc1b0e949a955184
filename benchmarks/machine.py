"""The hardware and packages that figures were taken with."""

import contextlib
import importlib.metadata
import platform
import subprocess
import sys
from pathlib import Path
from typing import Any

from metaopt._utils.hardware import usable_cores

_PACKAGES = ("jax", "mujoco", "torch", "stable-baselines3", "sb3-contrib", "rejax", "envpool")
_PACKAGES += ("warp-lang", "pobax", "memorax")  # type: ignore[assignment]


def describe() -> dict[str, Any]:
    # Asked in another process, so that this one holds no accelerator.
    probe = "import jax; print(jax.default_backend(), jax.devices()[0].device_kind)"
    answer = subprocess.check_output([sys.executable, "-c", probe], text=True)
    backend, device = answer.strip().split(maxsplit=1)
    processor, versions = platform.machine(), {"python": platform.python_version()}
    with contextlib.suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        processor = next(x for x in lines if x.startswith("model name")).partition(": ")[2]
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    hardware = {"platform": backend, "device": device, "processor": processor}
    return hardware | {"cores": usable_cores(), "versions": versions, "commit": _commit()}


def _commit() -> str | None:
    """None outside a git clone."""
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        asked = ["git", "-C", str(Path(__file__).parent), "rev-parse", "--short", "HEAD"]
        return subprocess.check_output(asked, text=True, stderr=subprocess.DEVNULL).strip()
    return None
