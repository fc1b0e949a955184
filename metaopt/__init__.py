"""Train agents with memory, and measure how far from optimal they are."""

import lazy_loader

from metaopt._utils import compiler as _compiler

__version__ = "0.3.0"

_compiler.set_flags()

# The public names are in __init__.pyi. A command then loads only those that it uses.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
