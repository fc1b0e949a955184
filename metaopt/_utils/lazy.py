"""`lazy.distrax`, `lazy.rlax` and `lazy.distributions`: those modules, imported at their first use.

They load TensorFlow Probability, which takes as long as JAX. A stored program needs none of it.
"""

import importlib
from typing import Any

_MODULES = {"distrax": "distrax", "rlax": "rlax", "distributions": "metaopt.distributions"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(_MODULES[name])
