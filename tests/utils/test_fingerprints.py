import collections
import dataclasses
import functools
import subprocess
import sys
import threading
import types

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from metaopt._utils.fingerprints import fingerprint, notice_changes

SETTINGS = {"pay": 1}
helpers = types.ModuleType("my_helpers")
helpers.inner = types.ModuleType("my_helpers.inner")
helpers.inner.BONUS, helpers.inner.UNUSED = 0, 0


@dataclasses.dataclass(slots=True)
class Slotted:
    depth: int = 1


@dataclasses.dataclass
class Loaded:
    def __post_init__(self):
        self._table = np.zeros(2)


class Plain:
    scale = 1

    def __init__(self):
        cell = [1]
        self.biases, self.inner, self.names = np.zeros(5000), Slotted(), {"a", "b", "c"}
        self.table, self.key, self._secret = jnp.ones(2), jax.random.key(0), 1
        self.cell, self.rule = lambda: cell, functools.partial(max, 1)
        self.queue, self.generator = collections.deque([1]), np.random.default_rng(0)
        self.me, self.lock, self.layer = self, threading.Lock(), nn.Dense(3)
        self.loaded = Loaded()

    @classmethod
    def bonus(cls):
        return helpers.inner.BONUS

    @functools.cached_property
    def total(self):
        return self.biases.sum()

    @functools.partial(jax.jit, static_argnums=0)
    def pay(self):
        return SETTINGS["pay"] * self.total


CHANGES = {
    "array in place": lambda x, _: x.biases.__setitem__(2500, 1e-9),
    "nested slot": lambda x, _: setattr(x.inner, "depth", 2),
    "set": lambda x, _: x.names.add("d"),
    "jax array": lambda x, _: setattr(x, "table", jnp.zeros(2)),
    "key": lambda x, _: setattr(x, "key", jax.random.key(1)),
    "private": lambda x, _: setattr(x, "_secret", 2),
    "closure": lambda x, _: x.cell().append(2),
    "partial": lambda x, _: setattr(x, "rule", functools.partial(max, 2)),
    "deque": lambda x, _: x.queue.append(2),
    "generator": lambda x, _: x.generator.random(),
    "module": lambda x, _: setattr(x, "layer", nn.Dense(4)),
    "class attribute": lambda _, patch: patch.setattr(Plain, "scale", 2),
    "method": lambda _, patch: patch.setattr(Plain, "pay", lambda self: 0),
    "global": lambda _, patch: patch.setitem(SETTINGS, "pay", 2),
    "private in a dataclass": lambda x, _: x.loaded._table.fill(1),
    "class method": lambda _, patch: patch.setattr(Plain.bonus.__func__, "__defaults__", (1,)),
    "another module's global": lambda _, patch: patch.setattr(helpers.inner, "BONUS", 1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_every_change_shows(change, monkeypatch):
    value = Plain()
    before = fingerprint(value)
    assert value.total == 0
    assert fingerprint(value) == fingerprint(Plain()) == before
    CHANGES[change](value, monkeypatch)
    assert fingerprint(value) != before


def test_what_the_code_does_not_name_makes_no_difference(monkeypatch):
    before = fingerprint(Plain())
    monkeypatch.setattr(helpers.inner, "UNUSED", 1)
    assert fingerprint(Plain()) == before


def test_a_change_drops_compiled_programs_and_cached_properties():
    value = Plain()
    notice_changes(value)
    assert value.pay() == 0
    value.biases[0] = 5
    notice_changes(value)
    assert value.pay() == 5


@pytest.mark.slow
def test_another_process_gives_the_same():
    program = f"import runpy; m = runpy.run_path({__file__!r}); "
    program += "print(m['fingerprint'](m['Plain']()))"
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed.strip() == fingerprint(Plain())
