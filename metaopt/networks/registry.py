"""The memories that `network.memory` can name: built-in ones, or a user's own.

To add a built-in one, add a line to `MEMORIES`.
"""

import dataclasses

import flax.linen as nn

from metaopt._utils import checks, plugins
from metaopt.networks import lstm, memories, recurrent, transformer
from metaopt.networks.memories import MemoryModule

MEMORIES: dict[str, type[MemoryModule]] = {
    "lstm": lstm.Lstm,
    "gru": recurrent.Gru,
    "rnn": recurrent.Rnn,
    "window": memories.Window,
    "transformer": transformer.Transformer,
    "ssm": memories.LinearRecurrence,
    "none": memories.Memoryless,
}


def memory_class(memory: str) -> type[MemoryModule]:
    if not plugins.is_reference(memory):
        checks.choice("memory", memory, MEMORIES)
        return MEMORIES[memory]
    found = plugins.resolve(memory)
    if isinstance(found, type) and issubclass(found, nn.RNNCellBase):
        return memories.from_flax_cell(found)
    raise checks.UsageError(f"memory {memory!r} is not a flax.linen.RNNCellBase class.")


def declared_fields(cls: type[MemoryModule]) -> dict[str, dataclasses.Field]:
    """The fields that a memory adds to those of `MemoryModule`."""
    common = {field.name for field in dataclasses.fields(MemoryModule)}
    return {f.name: f for f in dataclasses.fields(cls) if f.init and f.name not in common}
