"""What a run of an earlier format meant by the defaults that have changed since.

A pin is a function from a stored experiment, as flat settings by dotted path, to the settings that
keep its meaning. Pins are applied as a manifest is read, so the folder itself stays as it is. The
manifest lists them under `kept`, and the command that began the run therefore still resumes it.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from metaopt.config import settings
from metaopt.config.catalogue import load_experiment
from metaopt.config.experiment import Experiment
from metaopt.config.settings import Settings

FORMAT_VERSION = 3

Pin = Callable[[Settings], Settings]


def _transformer_heads(flat: Settings) -> Settings:
    """A transformer had as many of 4 heads as divided its width."""
    if flat.get("network.memory") != "transformer" or flat["network.width"] % 4 == 0:
        return {}
    return {"network.heads": math.gcd(flat["network.width"], 4)}


_TIMESCALES: Settings = {
    "steps": 500_000,
    "network": {"width": 256, "head_width": 32, "activation": "tanh", "initial_std": 1.0},
    "learner": {"discount": 0.99, "learning_rate": 3.5e-4, "decay_updates": 1000.0},
}
# The settings that tell a recipe's runs, and the values that it had until it was mended.
_MENDED: tuple[tuple[Settings, Settings], ...] = (
    (
        {"learner.kind": "dreamer"},
        {"steps": 30_000, "learner": {"free_nats": 3.0, "kl_weight": 1.0}},
    ),
    ({"learner.kind": "supervised"}, {"learner": {"averaging": 0.0}}),
    ({"learner.kind": "impala"}, {"learner": {"averaging": 0.0}}),
    ({"learner.kind": "impala"}, {"learner": {"return_length": 1, "schedule": "constant"}}),
    (
        {"learner.kind": "impala", "network.scale_actions": True},
        {
            "steps": 500_000,
            "network": {"activation": "tanh"},
            "learner": {
                **{"batch_size": 8, "unroll_length": 20, "discount": 0.9},
                **{"learning_rate": 1e-3, "entropy_cost": 0.0, "value_cost": 0.05},
                "scale_rewards": False,
            },
        },
    ),
    ({"learner.kind": "policy_gradient"}, _TIMESCALES),
    (
        {"learner.kind": "policy_gradient"},
        {"learner": {"num_envs": 2, "unroll_length": 1000, "baseline": False}},
    ),
    ({"learner.kind": "policy_gradient"}, {"learner": {"num_envs": 10}}),
    ({"learner.kind": "policy_gradient"}, {"learner": {"log_partial_returns": False}}),
    ({"learner.kind": "actor_critic"}, _TIMESCALES),
    (
        {"learner.kind": "actor_critic"},
        {"learner": {"num_envs": 16, "unroll_length": 16, "critic_learning_rate": 7e-4}},
    ),
    (
        {"learner.kind": "planet"},
        {"learner": {"free_nats": 3.0, "kl_weight": 1.0, "horizon": 12, "rounds": 3}},
    ),
    (
        {"learner.kind": "varibad"},
        {"steps": 200_000, "learner": {"learning_rate": 2e-3, "target_kl": None}},
    ),
    (
        {"task": "t_maze", "learner.kind": "q_lambda"},
        {
            "steps": 10_000_000,
            "network": {
                "memory": "gru",
                "encoder_layers": 0,
                "decoder_layers": 1,
                "activation": "elu",
                "sees_action": True,
            },
            "learner": {
                **{"num_envs": 32, "unroll_length": 32, "discount": None, "short_episodes": 0.9},
                **{"optimiser": "adam", "transpose_recurrent_kernels": False},
                **{"epsilon": 0.04, "exploration_fraction": 0.2, "least_exploration": 1.0},
                **{"temperature": 0.3, "final_temperature": 0.04, "explore_rare": False},
                **{"learning_rate": 7e-3, "reward_unit": "std", "averaging": 0.15},
            },
            "log": {"rows": 20, "snapshots": 10, "monitor_episodes": 64},
        },
    ),
)


def _mended_recipes(flat: Settings) -> Settings:
    """A stored value that differs from the recipe's was the user's choice, and needs no pin."""
    return {
        path: value
        for marks, former in _MENDED
        if all(flat.get(path) == value for path, value in marks.items())
        for path, value in settings.flattened(former).items()
        if flat.get(path, value) == value
    }


# For each format, the pins that the runs of all earlier formats need.
_PINS: dict[int, tuple[Pin, ...]] = {
    3: (_transformer_heads, _mended_recipes),
}


def pins(experiment: Settings, version: int) -> Settings:
    """The flat settings that an experiment needs to mean what it did in format `version`."""
    flat = settings.flattened(experiment)
    kept: Settings = {}
    for since, functions in _PINS.items():
        for pin in functions if version < since else ():
            kept |= pin(flat | kept)
    return kept


def upgraded(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """A run's manifest with all that the present format has. `format` stays as it was stored."""
    absent: dict[str, Any] = {"backend": None, "files": {}, "paths": {}, "init": None, "kept": {}}
    present = absent | {"first_format": manifest["format"]} | dict(manifest)
    added = pins(present["experiment"], present["format"])
    experiment = settings.merged(present["experiment"], added)
    return present | {"experiment": experiment, "kept": present["kept"] | added}


def keeping(asked: Experiment, kept: Mapping[str, Any]) -> Experiment:
    """`asked` with a stored run's pins, wherever the user has not chosen a value."""
    changes = {path: value for path, value in kept.items() if path not in asked.chosen}
    if not changes:
        return asked
    return dataclasses.replace(load_experiment(asked, changes), chosen=asked.chosen)


def upgraded_state(state: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Before format 3 the rollout counted no steps, so it never cuts an episode begun then."""
    ending = "percept-first"
    actors = [name.removesuffix(ending) for name in state if name.endswith(ending)]
    return {
        f"{actor}steps": np.full(state[f"{actor}episode_return"].shape, -(2**31), np.int32)
        for actor in actors
        if f"{actor}episode_return" in state
    } | state
