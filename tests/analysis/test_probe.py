import numpy as np
import pytest

import metaopt
from metaopt import UsageError
from metaopt.analysis.probe import belief_episodes, linear_probe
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
