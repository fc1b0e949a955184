import csv
import json

import jax
import numpy as np
import pytest

import metaopt
from metaopt.analysis import episodes
from metaopt.analysis.probe import belief_episodes
from metaopt.evaluation.scores import policies_at
from metaopt.networks.registry import MEMORIES
from metaopt.reports.findings import measure_member
from metaopt.reports.sections.beliefs import Beliefs
from metaopt.rollout import prediction_percepts, replay

SMALL = {"seeds": 1, "env.horizon": 6, "network.width": 8}
PARTS = [f"layer_{n}.{part}" for n in (1, 2) for part in ("state", "output")]


@pytest.mark.slow
def test_a_stack_is_probed_layer_by_layer(make_run):
    run = make_run("mess3/fast", SMALL | {"network.memory": "gru", "network.layers": 2})
    found = measure_member(run, 20, analyse=False, keep=True)
    assert [*found.seeds[0].analyses] == [
        f"probe.{target}{part}{stage}"
        for target in ("", "predictive_state.")
        for part in ("", *(f"{part}." for part in PARTS))
        for stage in ("init", "final", "shuffled")
    ]
    shown, (policy,) = belief_episodes(run.env, 10), policies_at(run, run.steps).values()
    parts = shown.parts_of(policy)
    np.testing.assert_array_equal(np.concatenate([parts[x] for x in PARTS], -1), parts["memory"])

    stored = measure_member(run, 20, analyse=False, keep=True)
    rows = Beliefs().tabulate(stored).rows
    assert [rows[5][0], rows[-1][0]] == [
        "predictive state probe, 1 - R²",
        "predictive state from layer 2 output",
    ]
    assert rows[-1][2] == found.to_json()["probe"]["predictive_state"]["layer_2"]["output"]["final"]


def test_a_large_cache_predicts_in_parallel_as_it_does_by_steps(make_run):
    changes = {"network.memory": "transformer", "network.window": 128}
    run, key = make_run("mess3/fast", SMALL | changes), jax.random.key(0)
    (policy,) = policies_at(run, run.steps).values()
    percepts = prediction_percepts(jax.random.randint(key, (6,), 0, 3))
    assert policy.agent.cache_size >= episodes._LARGE_CACHE
    ours = jax.jit(episodes.decisions_along)(policy, key, percepts)
    np.testing.assert_allclose(ours.probs, replay(policy, key, percepts)[1].probs, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("memory", sorted(MEMORIES))
def test_a_stack_of_any_memory_gets_the_whole_report(make_run, brief_maps, read_page, memory):
    window = {"network.window": 3} if memory == "window" else {}
    run = make_run("mess3/fast", SMALL | window | {"network.memory": memory, "network.layers": 2})
    metaopt.report(run, episodes=20)
    assert {"beliefs", "predictive_state", "probe_layers"} <= {*read_page(run.path).figures}
    error = json.loads((run.path / "results.json").read_text())["probe"]["layer_2"]["output"]
    row = next(csv.DictReader((run.path / "results.csv").read_text().splitlines()))
    assert float(row["probe.layer_2.output.final"]) == pytest.approx(error["final"])


@pytest.mark.slow
def test_a_users_memory_of_100_000_numbers_gets_every_analysis(make_run, brief_maps, tmp_path):
    (tmp_path / "wide.py").write_text(WIDE)
    changes = {"network.memory": f"{tmp_path}/wide.py:Wide", "env.horizon": 2}
    found = metaopt.report(make_run("bandit_bernoulli_uniform/fast", SMALL | changes), episodes=20)
    analyses = found.seeds[0].analyses
    assert "probe.advantages.final" in analyses and np.isfinite([*analyses.values()]).all()
    assert sum("100,000 numbers" in sentence for sentence in found.left_out) == 2


WIDE = """
import flax.linen as nn
import jax.numpy as jnp
import metaopt

class Wide(metaopt.MemoryModule):
    @nn.nowrap
    def initial(self):
        return jnp.zeros(100_000)

    def update(self, memory, x):
        return 0.9 * memory + x[..., jnp.arange(100_000) % x.shape[-1]]

    def read(self, memory):
        return memory[..., : self.width]
"""
