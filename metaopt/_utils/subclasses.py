"""Tell whether what a class knows about itself still holds for a user's subclass or wrapper."""

import functools
import inspect
from typing import Any


def follows(instance: Any, protocol: type) -> bool:
    """As `isinstance`, which from Python 3.12 misses what a wrapper's `__getattr__` forwards."""
    return all(hasattr(instance, name) for name in vars(protocol) if not name.startswith("_"))


def overridden(instance: Any, base: type) -> list[str]:
    """The methods and properties of `base` that the class of `instance` replaces."""
    kinds = (property, functools.cached_property, staticmethod, classmethod)
    return [
        name
        for name, member in inspect.getmembers_static(base)
        if not name.startswith("__")
        and (inspect.isfunction(member) or isinstance(member, kinds))
        and inspect.getattr_static(type(instance), name) is not member
    ]
