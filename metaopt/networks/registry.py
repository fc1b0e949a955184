"""The memories that `network.memory` can name: built-in ones, or a user's own.

To add a built-in one, add a line to `MEMORIES`.
"""

import dataclasses
import functools
import typing
from typing import Any

import flax.linen as nn

from metaopt._utils import checks, plugins
from metaopt.networks.memories import MemoryModule, from_flax_cell

MEMORIES = {
    "lstm": "metaopt.networks.lstm:Lstm",
    "gru": "metaopt.networks.recurrent:Gru",
    "rnn": "metaopt.networks.recurrent:Rnn",
    "window": "metaopt.networks.memories:Window",
    "transformer": "metaopt.networks.transformer:Transformer",
    "ssm": "metaopt.networks.memories:LinearRecurrence",
    "min_gru": "metaopt.networks.min_gru:MinGru",
    "lru": "metaopt.networks.lru:Lru",
    "mamba": "metaopt.networks.mamba:Mamba",
    "delta": "metaopt.networks.delta:GatedDelta",
    "aggregate": "metaopt.networks.aggregate:Aggregate",
    "pushdown": "metaopt.networks.pushdown:Pushdown",
    "trace": "metaopt.networks.trace:Trace",
    "none": "metaopt.networks.memories:Memoryless",
}

_STORABLE = (bool, int, float, str, tuple, type(None), type(dataclasses.MISSING))


def check_name(memory: Any) -> None:
    if not (isinstance(memory, str) and plugins.is_reference(memory)):
        checks.choice("memory", memory, MEMORIES)


def memory_class(memory: str) -> type[MemoryModule]:
    check_name(memory)
    return as_memory_class(plugins.resolve(MEMORIES.get(memory, memory)), memory)


def as_memory_class(found: object, name: object) -> type[MemoryModule]:
    if isinstance(found, type) and issubclass(found, MemoryModule):
        return found
    if isinstance(found, type) and issubclass(found, nn.RNNCellBase):
        return from_flax_cell(typing.cast(type, found))
    raise checks.UsageError(
        f"memory {name!r:.200} is not a subclass of metaopt.MemoryModule or flax.linen.RNNCellBase."
    )


@functools.cache
def settings_of(cls: type[MemoryModule]) -> dict[str, tuple[Any, Any]]:
    """The type and default of each field that a memory adds to those of `MemoryModule`.

    A field whose default JSON cannot hold, such as a function, is no setting.
    """
    common = {field.name for field in dataclasses.fields(MemoryModule)}
    try:
        hints = typing.get_type_hints(cls)
    except NameError:  # Such as a name that is imported only for type checkers.
        hints = {}
    return {
        field.name: (
            hints.get(field.name, Any if isinstance(field.type, str) else field.type),
            field.default,
        )
        for field in dataclasses.fields(cls)
        if field.init
        and field.name not in common
        and field.default_factory is dataclasses.MISSING
        and isinstance(field.default, _STORABLE)
    }
