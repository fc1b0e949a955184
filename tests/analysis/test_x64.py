import jax
import numpy as np
import pytest

import metaopt
from metaopt.analysis.behaviour import reference_agent
from metaopt.analysis.probe import belief_episodes, linear_probe
from metaopt.analysis.state_maps import StateMap
from metaopt.analysis.structure import compare_states
from metaopt.bayes.optimum import optimum_of
from metaopt.envs import likelihoods, priors
from metaopt.envs.density import Density
from metaopt.envs.prediction import PredictionTask

pytestmark = pytest.mark.slow
TASKS = {
    **{
        name: lambda name=name: metaopt.make_env(name, horizon=3)
        for name in (
            *("categorical_skewed", "exponential_broad", "gaussian_standard", "toy"),
            *("bandit_bernoulli_skewed", "bandit_gaussian_wide"),
        )
    },
    "mixture": lambda: PredictionTask(priors.Mixture([priors.Beta(9, 2), priors.Beta(2, 5)]), 3),
    "density": lambda: PredictionTask(Density(likelihoods.Gaussian(), lambda x: -x * x, -4, 4), 3),
}


@pytest.fixture(autouse=True)
def x64(lenient):
    """Float32 states then meet float64 tables, which JAX's usual promotion is meant to join."""
    with jax.enable_x64(True):
        yield


@pytest.mark.parametrize("name", TASKS)
def test_the_optimum_has_no_gap_and_the_others_have_one(name):
    env = TASKS[name]()
    found = metaopt.score(optimum_of(env).policy, env, episodes=100, worst=0)
    assert found.gap == pytest.approx(0, abs=1e-5)
    assert max(result.gap for result in found.references.values()) > 0.01


def test_functions_and_analyses():
    env = TASKS["toy"]()
    assert metaopt.score(lambda history: 0, env, episodes=10, references=False).gap > 1
    shown, optimal = belief_episodes(env, 20), reference_agent(env).policy
    assert linear_probe(shown.states_of(optimal), shown.beliefs).error < 1e-6
    brief = StateMap(width=16, updates=300)
    (found,) = compare_states(env, optimal, [optimal], jax.random.key(0), state_map=brief)
    assert np.isfinite(found.to_reference.output) and found.to_reference.state < 0.2
