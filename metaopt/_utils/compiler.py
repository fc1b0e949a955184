"""The flags that we give XLA's CPU compiler."""

import os
import time
from typing import Any

from jaxlib.version import __version__ as jaxlib_version

from metaopt._utils.hardware import on_cpu

# A source file that is younger may differ from its module. File systems' clocks lag a little.
IMPORTED_AT = time.time_ns() - 20_000_000

# Each flag, its value, and the versions of jaxlib that get it. An unknown flag would be fatal.
_FLAGS = (
    # These give wrong sums of sums in large batches, or crash (jax-ml/jax#39103, #39257).
    ("--xla_cpu_experimental_ynn_fusion_type", "-reduce", ("0.10.2", "0.11.0")),
    # The default leaves half of each AVX-512 register empty, and the tiled emitter always does.
    ("--xla_cpu_prefer_vector_width", "512", ("0.10.2",)),
    # Without that emitter and unrolled loops, compiling takes two thirds of the time.
    (
        "--xla_backend_extra_options",
        "xla_cpu_disable_tiled_emitter,xla_cpu_disable_loop_unrolling",
        ("0.10.2",),
    ),
)


def quick_options() -> dict[str, Any]:
    """For a program that costs more to compile than to run. They halve the time of compiling."""
    import jax  # Not above, as importing the package must stay quick.

    if jaxlib_version != "0.10.2" or not on_cpu():
        return {}
    level = 0 if jax.config.values["jax_disable_most_optimizations"] else 1
    return {"xla_cpu_use_fusion_emitters": False, "xla_backend_optimization_level": level}


def set_flags() -> None:
    """Add those that the user has not set. XLA reads them once, when JAX first computes.

    A flag reaches users' tasks and networks too.
    """
    for flag, value, versions in _FLAGS:
        given = os.environ.get("XLA_FLAGS", "")
        if jaxlib_version in versions and flag not in given:
            os.environ["XLA_FLAGS"] = f"{given} {flag}={value}".lstrip()
