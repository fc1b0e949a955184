"""`lazy.distrax` and `lazy.distributions`: those modules, imported at their first use.

distrax loads TensorFlow Probability, which would be a quarter of the time of an exact `solve`.
"""

import importlib
from typing import Any

_MODULES = {"distrax": "distrax", "distributions": "metaopt.distributions"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(_MODULES[name])
