"""Keep XLA from a fusion that some versions get wrong."""

import os
import time

from jaxlib.version import __version__ as jaxlib_version

# A source file that is younger may differ from its module. File systems' clocks lag a little.
IMPORTED_AT = time.time_ns() - 20_000_000

_FUSIONS = "--xla_cpu_experimental_ynn_fusion_type"
# On a CPU these give wrong sums of sums in large batches, or crash (jax-ml/jax#39103, #39257).
_FAULTY = ("0.10.2", "0.11.0")


def avoid_faulty_fusions() -> None:
    """A flag reaches users' tasks and networks too. XLA reads it once, when JAX first computes."""
    flags = os.environ.get("XLA_FLAGS", "")
    if jaxlib_version in _FAULTY and _FUSIONS not in flags:
        os.environ["XLA_FLAGS"] = f"{flags} {_FUSIONS}=-reduce".lstrip()
