import itertools

import numpy as np
import pytest
from scipy import special, stats

import metaopt
from metaopt import UsageError
from metaopt.analysis.probe import belief_episodes, linear_probe
from metaopt.analysis.probe_targets import _symbols
from metaopt.analysis.state_maps import StateMap
from metaopt.analysis.structure import compare_hidden_states
from metaopt.bayes.optimum import optimum_of
from tests.own_tasks import Doors

RNG = np.random.default_rng(0)
BELIEFS = RNG.normal(size=(400, 10, 2))


def test_the_error_is_that_of_the_best_linear_decoder():
    # A unit Gaussian seen through noise of variance ¼ keeps a fifth of its variance unexplained.
    noisy = BELIEFS + 0.5 * RNG.normal(size=BELIEFS.shape)
    states = np.concatenate([noisy @ RNG.normal(size=(2, 5)), np.ones((400, 10, 1))], -1) + 7
    found = linear_probe(states, BELIEFS)
    assert found.error == pytest.approx(0.2, abs=0.02)
    assert found.shuffled_error == pytest.approx(1, abs=0.03)
    assert np.square(found.true - found.decoded).mean() == pytest.approx(found.mse, rel=1e-4)
    assert found.to_frame()["r2"][0] == found.r2 and len(repr(found)) < 80


def test_memorising_the_fitting_episodes_earns_nothing():
    beliefs = np.repeat(BELIEFS[:60, :1], 10, axis=1)
    which_episode = np.repeat(RNG.normal(size=(60, 1, 100)), 10, axis=1)
    assert linear_probe(which_episode, beliefs).error > 0.8


def test_steps_after_the_end_are_ignored():
    mask = np.arange(10) < RNG.integers(1, 11, (400, 1))
    states = np.where(mask[..., None], 3 * BELIEFS - 1, np.nan)
    assert linear_probe(states, BELIEFS, mask).error < 1e-8
    with pytest.raises(UsageError, match="states holds NaN"):
        linear_probe(states, BELIEFS)
    with pytest.raises(UsageError, match=r"states \(10, 400, 2\) and beliefs \(400, 10, 2\)"):
        linear_probe(BELIEFS.swapaxes(0, 1), BELIEFS)


def test_a_models_own_counts_decode_the_coins_belief():
    shown = belief_episodes("bernoulli_uniform", 100)
    heads = shown.observations.cumsum(1)
    time = np.broadcast_to(np.arange(1, 21), heads.shape)
    np.testing.assert_array_equal(shown.beliefs, np.stack([1 + heads, 1 + time - heads], -1))
    counts, clock = np.stack([heads, time], -1), time[..., None]
    assert linear_probe(counts, shown.beliefs).error < 1e-8
    assert linear_probe(clock, shown.beliefs).error > 0.3

    brief = StateMap(updates=300)
    same = compare_hidden_states(np.sqrt(counts), shown.beliefs, state_map=brief)
    assert same.to_reference.state < 0.05 and same.from_reference.state < 0.05
    assert compare_hidden_states(clock, shown.beliefs, state_map=brief).to_reference.state > 0.3


def test_every_input_is_data_and_the_belief_follows_it():
    env = metaopt.make_env("bernoulli_uniform", alpha=1e4, beta=1e-4, horizon=3)
    shown = belief_episodes(env, 10)
    assert shown.observations.shape == (10, 3) and shown.observations.all()
    np.testing.assert_array_equal(shown.states_of(optimum_of(env).policy), shown.beliefs)

    shown = belief_episodes(metaopt.make_env("bandit_bernoulli_uniform", horizon=3), 10)
    pulls = np.eye(2)[shown.actions]
    counts = np.stack([pulls * x[..., None] for x in (shown.rewards, 1 - shown.rewards)], -1)
    np.testing.assert_array_equal(shown.beliefs, 1 + counts.cumsum(1).reshape(10, 3, 4))


def test_decision_histories_explore_and_end():
    shown = belief_episodes(Doors(), 1000)
    # It opens a door at once only by a random action: one time in five, two actions of three.
    assert 1 - shown.mask[:, 1].mean() == pytest.approx(0.2 * 2 / 3, abs=0.04)
    assert (shown.actions[:, 0] == -1).all() and (shown.actions[:, 1:] >= 0).all()
    states = shown.states_of(Doors().optimal())
    np.testing.assert_array_equal(states[shown.mask], shown.beliefs[shown.mask])


def test_a_coins_predictive_state_is_the_beta_binomial():
    shown = belief_episodes("bernoulli_uniform", 100, target="predictive_state")
    heads = 1 + shown.observations.cumsum(1)[..., None]
    tails = 2 + np.arange(1, 21)[:, None] - heads
    ones = np.array([sum(string) for string in itertools.product((0, 1), repeat=3)])
    exact = special.beta(heads + ones, tails + 3 - ones) / special.beta(heads, tails)
    np.testing.assert_allclose(shown.beliefs, exact, rtol=1e-4)
    with pytest.raises(UsageError, match="predictive_state"):
        belief_episodes("bernoulli_uniform", target="advantages")


def test_a_hidden_markov_models_predictive_state_is_linear_in_its_belief():
    env = metaopt.make_env("rrxor", horizon=8)  # It rules some strings out.
    belief, future = (belief_episodes(env, 100, target=x) for x in ("belief", "predictive_state"))
    assert (future.beliefs == 0).any()
    np.testing.assert_allclose(future.beliefs.sum(-1), 1, atol=1e-5)
    assert linear_probe(belief.beliefs, future.beliefs).error < 1e-8


def test_a_gaussians_predictive_state_holds_joint_densities():
    env = metaopt.make_env("gaussian_standard", horizon=3)
    shown, points = belief_episodes(env, 10, target="predictive_state"), np.ravel(_symbols(env))
    # After three observations the mean is N(sum / 4, 1 / 4), and the next two share it.
    pairs = list(itertools.product(points, repeat=2))
    exact = [
        stats.multivariate_normal([seen.sum() / 4] * 2, np.eye(2) + 1 / 4).pdf(pairs)
        for seen in shown.observations
    ]
    np.testing.assert_allclose(shown.beliefs[:, -1], exact, rtol=1e-3)
    assert len(set(points)) == 5


def test_the_advantages_of_a_last_pull_are_the_centred_posterior_means():
    env = metaopt.make_env("bandit_bernoulli_uniform", horizon=3)
    shown = belief_episodes(env, 20, target="advantages")
    pulls = np.eye(2)[shown.actions[:, :2]]
    means = (1 + (pulls * shown.rewards[:, :2, None]).sum(1)) / (2 + pulls.sum(1))
    np.testing.assert_allclose(shown.beliefs[:, 1], means - means.mean(1, keepdims=True), atol=1e-5)


def test_a_state_too_large_for_the_regression_is_sketched():
    states = BELIEFS[:20, :4] @ RNG.normal(size=(2, 9000))
    assert linear_probe(states, BELIEFS[:20, :4]).error < 1e-6
