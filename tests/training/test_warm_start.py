"""A run that starts from the parameters of another."""

import functools
import shutil

import jax
import numpy as np
import pytest

import metaopt
from metaopt.config.catalogue import load_experiment
from metaopt.training import warm_start
from metaopt.training.seeds import SeedGroup

pytestmark = pytest.mark.cpu


def test_init_starts_each_seed_from_its_own_and_records_it(project, shared_programs):
    source = metaopt.train("own.toml", "source", seeds=3)
    tune = functools.partial(metaopt.train, "own.toml", "tuned", overrides={"env.best": 0})
    run = tune(init="source")
    np.testing.assert_equal(run.params(0), source.params()[:2])
    assert run.params()[0, 0] > source.params()[0, 0] + 0.2
    assert run.manifest["init"]["path"] == "../source"
    np.testing.assert_equal(tune(seeds=3).params(0), source.params())
    with pytest.raises(metaopt.UsageError, match="ends at seed 2"):
        tune(seeds=4)
    assert tune(seeds=3, init=shutil.move("source", "moved")).finished
    with pytest.raises(metaopt.UsageError, match="init is"):
        tune(seeds=3, init="tuned")


def test_init_refuses_other_shapes_by_name(tiny, unbroken, tmp_path):
    with pytest.raises(metaopt.UsageError, match=r"actor-\S+ is of shape \(4,\) there and"):
        metaopt.train(tiny, tmp_path / "run", init=unbroken, overrides={"network.head_width": 5})
    assert not (tmp_path / "run").exists()
    with pytest.raises(metaopt.UsageError, match="would act otherwise"):
        metaopt.train(
            tiny, tmp_path / "run", init=unbroken, overrides={"network.activation": "elu"}
        )


def test_init_refuses_parameters_that_are_nan(project):
    metaopt.train("own.toml", "source", overrides={"learner.rate": np.inf})
    with pytest.raises(metaopt.UsageError, match=r"seed 0 of .* NaN"):
        metaopt.train("own.toml", "run", init="source")


def test_init_reaches_every_copy_of_the_parameters_but_not_the_optimiser():
    settings = {"seeds": 2, "network.width": 2, "learner.actor_lag": 2, "learner.batch_size": 2}
    config = load_experiment("bandit_bernoulli_uniform/paper", settings)
    group = SeedGroup(config, config.make_env())
    params = jax.tree.map(lambda x: np.full(x.shape, 7, x.dtype), group.param_shapes)
    state = group.fetch(warm_start.initial_state(group, params))
    assert all((x == 7).all() for x in jax.tree.leaves((state.params, state.past_params)))
    assert not any(x.any() for x in jax.tree.leaves(state.optimiser))
