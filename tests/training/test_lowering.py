"""Each learner's chunk lowers for GPUs and TPUs with nothing in it that would slow them."""

import re

import jax
import pytest

from metaopt._utils import hardware
from metaopt.config.catalogue import load_experiment
from metaopt.config.methods import LEARNERS
from metaopt.training.seeds import SeedGroup

EXPERIMENTS = [
    *("mess3/fast", "bandit_gaussian_wide/fast", "toy/ais", "tiger/fast", "pendulum/varibad"),
    *("pendulum/planet", "pendulum/dreamer", "delayed_reward/ais_pg"),
    *("delayed_reward/ais_actor_critic", "pendulum/ais_fast", "lqg/fast"),
]
# Most of their code is that of another one here.
ALIKE = ("pendulum/planet", "pendulum/varibad", "delayed_reward/ais_pg", "toy/ais")
HOST_CALLS = re.compile("callback|infeed|outfeed|stablehlo.send|stablehlo.recv")


def lowered(config, platforms):
    group = SeedGroup(config, config.make_env(), jax.devices()[:1], batch_seeds=True)
    return group.traced_chunk().lower(lowering_platforms=platforms).as_text()


@pytest.fixture
def as_on_an_accelerator(monkeypatch):
    monkeypatch.setattr(hardware, "on_cpu", lambda: False)


def test_every_learner_is_covered():
    assert {load_experiment(name).kind for name in EXPERIMENTS} == set(LEARNERS)


@pytest.mark.parametrize(
    ("experiment", "settings"),
    [
        *(pytest.param(x, {}, marks=pytest.mark.slow if x in ALIKE else ()) for x in EXPERIMENTS),
        pytest.param("hopper/deepmdp", {"env.backend": "mjx"}, marks=pytest.mark.slow),
    ],
)
def test_a_chunk_has_no_float64_and_no_host_callback(as_on_an_accelerator, experiment, settings):
    text = lowered(load_experiment(experiment, settings | {"seeds": 2}), ("cuda", "tpu"))
    assert "stablehlo.dot_general" in text
    assert not re.search(r"[<x]f64>", text)
    assert not HOST_CALLS.search(text)
