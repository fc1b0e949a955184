import shutil

import jax
import numpy as np
import pytest

import metaopt
from metaopt.config.catalogue import load_experiment
from metaopt.evaluation.scores import evaluate

MODEL_BASED = {
    "network": {"deterministic": 4, "stochastic": 2, "layers": 1, "width": 4},
    "learner": {"prefill": 32, "batch_size": 2, "batch_length": 3, "gradient_steps": 2},
    "learner.action_repeat": 3,
    "learner.horizon": 2,
    "learner.capacity": 20,
}
ON_POLICY = {"network.width": 4, "network.head_width": 4, "learner.minibatch_size": 16}
TINY = {
    "planet": MODEL_BASED | {"learner.candidates": 16, "sweep.learner.free_nats": [0.0, 1.0]},
    "dreamer": MODEL_BASED | {"learner.starts": 4, "sweep.learner.exploration_noise": [0.0, 0.5]},
    "deepmdp": ON_POLICY | {"sweep.auxiliary.penalty_weight": [0.0, 1.0]},
    "varibad": ON_POLICY | {"learner.capacity": 40, "sweep.learner.kl_weight": [0.1, 1.0]},
}


@pytest.mark.slow
@pytest.mark.parametrize("recipe", TINY)
def test_swept_and_sharded_seeds_resume_exactly_and_load(tmp_path, recipe):
    changes = {"steps": 64, "seeds": 2, "shards": 2, "env.horizon": 11, "learner.num_envs": 2}
    changes |= {"learner.unroll_length": 8} | TINY[recipe]

    def train():
        return metaopt.train(
            f"pendulum/{recipe}", tmp_path, overrides=changes, checkpoint_seconds=0
        )

    run = train()
    params, rows = run.params(), run.metrics()
    assert run.steps == 64
    shutil.rmtree(tmp_path / "checkpoints" / "4")
    (tmp_path / "snapshots" / "64.npz").unlink()
    run = train()
    jax.tree.map(np.testing.assert_array_equal, run.params(), params)
    assert run.metrics() == rows

    first, second = (seed.value for seed in evaluate(run, episodes=2).seeds)
    assert -180 < min(first, second) < max(first, second) < 0
    loaded = metaopt.load(tmp_path, seed=1).params
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b[1]), loaded, params)


@pytest.mark.parametrize(
    "task", ["half_cheetah", "hopper", "walker2d", "ant", "humanoid", "swimmer"]
)
def test_the_pinned_sizes_are_the_papers(task):
    planet, dreamer, varibad, deepmdp = (
        load_experiment(f"{task}/{name}") for name in ("planet", "dreamer", "varibad", "deepmdp")
    )
    for each in (planet, dreamer):
        assert (each.network.deterministic, each.network.stochastic) == (200, 30)
        assert (each.learner.batch_size, each.learner.batch_length) == (50, 50)
        assert each.learner.free_nats == 0  # Ours: the authors' were made for images.
    search = planet.learner
    assert (search.horizon, search.candidates, search.elites, search.rounds) == (12, 1000, 100, 10)
    assert (planet.network.width, dreamer.network.width) == (256, 300)
    assert (dreamer.learner.horizon, dreamer.learner.trace_decay) == (15, 0.95)
    assert dreamer.network.continuation
    assert (varibad.network.width, varibad.network.latent, varibad.learner.kl_weight) == (
        128,
        5,
        0.1,
    )
    assert deepmdp.network.memory == "none"


@pytest.mark.slow
@pytest.mark.learning
@pytest.mark.parametrize(
    ("recipe", "budget"),
    [("planet", 5e4), ("dreamer", 5e4), ("deepmdp", 5e5), ("varibad", 5e5)],
)
def test_the_pendulum_is_swung_up_here_and_in_gymnasium(tmp_path, recipe, budget):
    pytest.importorskip("gymnasium")
    from metaopt.envs.stock_gymnasium import gymnasium_returns

    run = metaopt.train(f"pendulum/{recipe}", tmp_path, seeds=4, overrides={"seed": 4})
    assert run.steps <= budget
    returns = [seed.value for seed in evaluate(run).seeds]
    assert np.median(returns) > -250
    assert min(returns) > -500
    assert gymnasium_returns("pendulum", run.policy(), episodes=16, seed=0).mean() >= -400


@pytest.mark.slow
@pytest.mark.learning
def test_varibad_comes_close_to_the_optimal_bandit_player(tmp_path):
    run = metaopt.train("bandit_bernoulli_uniform/varibad", tmp_path, seeds=2)
    assert np.mean([seed.value for seed in evaluate(run, references=False).seeds]) <= 0.1
