"""The families of distributions that optimal agents return, each imported at its first use.

distrax loads TensorFlow Probability, which would be a quarter of the time of an exact `solve`.
"""

import importlib
from typing import Any

# A mixture of more components than this is taken to be a grid over one parameter.
MAX_SEPARATE_COMPONENTS = 32

_HOMES = {
    **dict.fromkeys(
        ("Bernoulli", "Categorical", "Deterministic", "MixtureSameFamily", "Normal"), "distrax"
    ),
    "Lomax": "metaopt.distributions",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
