import dataclasses
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from metaopt._utils import plugins
from metaopt._utils.checks import UsageError
from metaopt.agents.network import NetworkAgent
from metaopt.config import settings
from metaopt.networks.budget import count_parameters, fit_to_budget
from metaopt.networks.checking import check_memory
from metaopt.networks.config import NetworkConfig
from metaopt.networks.trunk import make_trunk
from metaopt.types import Box, Discrete, Spec

KEY = jax.random.key(0)
SPEC = Spec(observation=Box((3,)), action=Discrete(2), horizon=9)


def own(name):
    return f"{Path(__file__).with_name('own_memories.py')}:{name}"


def configured(memory, **table):
    return settings.build(NetworkConfig.for_memory(memory), {"memory": memory} | table, "network.")


@pytest.mark.parametrize("name", [pytest.param("OnlyAStep", marks=pytest.mark.slow), "Sum"])
def test_a_right_memory_passes(name):
    check_memory(plugins.resolve(own(name)), width=4)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("Scaled", "parallel form differs from the steps: by up to .*, first at step 0"),
        ("NeverResets", "an episode leaks into the next"),
        ("SeesAhead", "the future leaks into the past"),
        ("StartsEmpty", "ignores the memory that it is given"),
        ("KeepsTheOldMemory", "the memory that it returns is not the last one"),
        pytest.param("CutsTheGradient", "gradient for `input` is not", marks=pytest.mark.slow),
        ("MixesTheBatch", "sequences of a batch leak"),
        ("NeedsFirst", r"first=None fails at own_memories.py:\d+.*None where no episode starts"),
        ("BatchFirst", r"shape or type changes.*\[3, 67, 4\].*should be.*\[67, 3, 4\]"),
        ("Grows", r"`update` gives is float32\[8\], and should be float32\[4\]"),
        ("Halves", r"float16\[4\], and should be float32\[4\]"),
        ("Unbatched", r"`update` of float32\[3, 4\] fails at own_memories.py.*leading batch axes"),
        ("ReadsAMatrix", "`read` must give one vector"),
        ("HasLayers", "clashes with the setting network.layers"),
        ("HasItsOwnActivation", "clashes with the setting network.activation"),
        ("Told", "needed has no default"),
    ],
)
def test_a_wrong_memory_is_told_what_is_wrong(name, words):
    with pytest.raises(UsageError, match=words):
        check_memory(own(name), width=4)


def test_training_refuses_a_wrong_shape_at_once_and_a_wrong_parallel_form_before_using_it():
    with pytest.raises(UsageError, match="leading batch axes"):
        NetworkAgent(SPEC, NetworkConfig(memory=own("Unbatched")))
    trunk = make_trunk(configured(own("NeverResets"), width=4, layers=2), 3, 9)

    def unroll(x):
        params = trunk.init(KEY, trunk.initial(), x[0, 0])
        empty = jax.vmap(trunk.initial, axis_size=2)()
        return trunk.apply(params, empty, x, None, False, method="unroll")

    with pytest.raises(UsageError, match="an episode leaks into the next"):
        jax.jit(unroll)(jnp.zeros((5, 2, 3)))


def test_a_memorys_fields_are_settings():
    config = configured(own("Sum"), copies=3, scale=2)
    memory = make_trunk(config, 3, 9).memory
    assert (memory.copies, memory.scale) == (3, 2.0)
    stored = dataclasses.asdict(config)
    assert stored.keys() - vars(NetworkConfig()).keys() == {"copies", "scale"}
    assert configured(**stored) == config == pickle.loads(pickle.dumps(config))


def test_a_memory_keeps_its_own_defaults_until_a_shared_setting_is_given():
    memory = make_trunk(configured(own("Told"), needed=1), 3, 9).memory
    assert (memory.horizon, memory.heads, memory.window) == (9, 2, 7)
    memory = make_trunk(configured(own("Told"), needed=1, heads=8, window=3), 3, 9).memory
    assert (memory.heads, memory.window) == (8, 3)


@pytest.mark.parametrize(
    ("memory", "table", "words"),
    [
        ("Sum", {"copys": 2}, "Did you mean network.copies"),
        ("Sum", {"copies": 1.5}, "network.copies must be a whole number"),
        ("Sum", {"kernel_init": 1}, "Unknown setting"),
        ("gru", {"state_size": 2}, "Unknown setting"),
        ("gru", {"layers": 0}, "network.layers must be"),
        ("transformer", {"positions": "sine"}, "Unknown network.positions"),
        ("transformer", {"width": 6}, r"network.heads \(4\) must divide network.width \(6\)"),
        ("transformer", {"width": 12, "positions": "rotary"}, "multiple of twice"),
        ("lru", {"min_radius": 0.9, "max_radius": 0.5}, "must not exceed"),
        ("math:pi", {}, "MemoryModule"),
    ],
)
def test_bad_settings_are_refused(memory, table, words):
    with pytest.raises(UsageError, match=words):
        make_trunk(configured(own(memory) if memory == "Sum" else memory, **table), 3, 9)


def count(config):
    return count_parameters(NetworkAgent(SPEC, config))


def gru_count(w):
    """An encoder of 3 inputs, the GRU, a decoder, 2 logits and a value."""
    return 4 * w + 3 * w * (2 * w + 1) + w * (w + 1) + 3 * (w + 1)


@pytest.mark.parametrize("budget", [150, 1_000_000])
def test_a_budget_picks_the_nearest_width(budget):
    config = NetworkConfig(memory="gru", parameters=budget, normalise_observations=True)
    fitted = fit_to_budget(config, count)
    assert fitted.width == np.abs(gru_count(np.arange(1, 999)) - budget).argmin() + 1
    assert count(fitted) == gru_count(fitted.width)


def test_a_budget_passes_over_widths_that_the_heads_do_not_divide_and_must_be_within_reach():
    config = NetworkConfig(memory="delta", heads=5, parameters=44**2)
    assert fit_to_budget(config, lambda config: config.width**2).width == 45
    assert fit_to_budget(config, lambda config: config.width).width == 1935
    with pytest.raises(UsageError, match="No width comes near"):
        fit_to_budget(config, lambda config: 10_000 * config.width)


@pytest.mark.parametrize(
    ("memory", "table", "carried"),
    [
        ("Sum", {"copies": 2}, 8),
        ("flax.linen:LSTMCell", {}, 16),
        ("lru", {}, 16),
        ("mamba", {"state_size": 3}, 3 * 16 + 3 * (16 + 6)),
        ("transformer", {"sees_change": True, "heads_see_input": True}, 9 * (8 + 8 + 1)),
    ],
)
def test_a_stack_shows_each_layer_and_the_size_of_its_state(memory, table, carried):
    memory = own(memory) if memory == "Sum" else memory
    trunk = NetworkAgent(SPEC, configured(memory, width=8, layers=3, **table))._trunk

    def layers():
        params = trunk.init(KEY, trunk.initial(), jnp.zeros(3))
        return trunk.apply(params, jax.vmap(trunk.initial, axis_size=5)(), method="probed_layers")

    shown = jax.eval_shape(layers)
    assert [layer.output.shape for layer in shown] == [(5, 8)] * 3
    assert sum(x.size for x in jax.tree.leaves(shown[1].state)) == 5 * carried
    assert trunk.memory.carried == 3 * carried
