"""A report tells which rival predictor a network is nearest."""

import pytest

import metaopt

pytestmark = [pytest.mark.slow, pytest.mark.learning]
SMALL = {"network.layers": 1, "network.width": 16, "log.rows": 2, "log.monitor_episodes": 0}


def test_a_network_on_a_chain_passes_from_the_lower_orders_to_the_optimum(tmp_path):
    task = {"env.symbols": 3, "env.order": 2, "env.concentration": 0.3, "env.horizon": 24}
    metaopt.train("markov_chain/fast", tmp_path, seeds=1, overrides=SMALL | task | {"steps": 6e5})
    found = metaopt.report(tmp_path, episodes=100).to_json()
    course = found["stages"]["distance_from"]["task"]
    assert list(course) == ["optimal", "order_1", "order_0", "prior"]
    assert min(course, key=lambda name: course[name][0]) == "prior"
    assert found["nearest"] == {"task": "optimal"}
    gap = found["seeds"][0]["gap"]
    assert found["distance_from"]["task"]["optimal"] == pytest.approx(gap, rel=0.3)
    assert (tmp_path / "figures" / "rivals.png").exists()


def test_a_network_on_a_small_pool_memorises_it(tmp_path):
    task = {"env.dimension": 3, "env.pool": 2, "env.horizon": 8}
    metaopt.train("regression/fast", tmp_path, seeds=1, overrides=SMALL | task | {"steps": 2e5})
    found = metaopt.report(tmp_path, episodes=100).to_json()
    assert found["nearest"] == {"pool": "pool_posterior", "new_weights": "pool_posterior"}
    assert found["probe"]["final"] < found["probe"]["init"]
