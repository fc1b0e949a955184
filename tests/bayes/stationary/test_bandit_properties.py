"""The bandits' optima and gaps, against a slow recursion over every history."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import metaopt
from metaopt.analysis.gap import gap_function
from metaopt.bayes import gittins
from metaopt.bayes.agent import regrets
from metaopt.bayes.expected import expected_return
from metaopt.bayes.optimum import optimum_of
from metaopt.types import Percept

KEY = jax.random.key(0)
_EDGES = stats.norm.ppf(np.linspace(0, 1, 401))
NODES = -np.diff(stats.norm.pdf(_EDGES)) * 400  # The means of equally likely slices.
SAFE_AND_RISKY = dict(mean=(0, 0), variance=(100, 0), noise_variance=(10, 0))


def slow_q(means, variances, noises, left, discount, choose=None):
    """Q [arm, ...] for `means` [arm, ...], with a new axis for each reward to come."""
    q = np.array(means, float)
    for arm in range(2 if left > 1 else 0):
        total = variances[arm] + noises[arm]
        move = variances[arm] / total**0.5 if variances[arm] else 0
        later = np.repeat(np.asarray(means, float)[..., None], len(NODES) if move else 1, -1)
        later[arm] += move * NODES if move else 0
        narrower = [v - move**2 * (i == arm) for i, v in enumerate(variances)]
        after = slow_q(later, np.round(narrower, 12), noises, left - 1, discount, choose)
        value = after.max(0) if choose is None else (choose(later) * after).sum(0)
        q[arm] += discount * value.mean(-1)
    return q


def greedy(means):
    return 0.5 + 0.5 * np.sign(means - means[::-1])


@pytest.mark.parametrize(
    "arms",
    [
        SAFE_AND_RISKY,
        dict(mean=(0.3, -0.4), variance=(1, 4), noise_variance=(0.2, 9)),
        dict(mean=(1, 0.5), variance=(0, 2), noise_variance=(5, 0)),
        dict(mean=(0, 0.2), variance=(1, 3), noise_variance=(0, 0)),
        dict(mean=(1, 3), variance=(0, 0), noise_variance=(0, 1)),
    ],
)
def test_arms_of_any_variances_equal_the_slow_recursion(arms):
    optimum = optimum_of(metaopt.make_env("bandit_gaussian_wide", **arms, horizon=3, discount=0.9))
    optimal, task = optimum.policy, (*arms.values(), 3, 0.9)
    close = functools.partial(pytest.approx, abs=3e-4 * optimal.agent.scale)
    q = optimal.agent.q_values(optimal.params, optimal.initial_memory())
    assert np.asarray(q) == close(slow_q(*task))
    expected = greedy(np.array(arms["mean"])) @ slow_q(*task, greedy)
    assert expected_return(optimum.references["greedy"], 3, 0.9) == close(expected)
    assert optimum.trust == "numerical"


def test_recorded_pulls_of_a_safe_arm_use_up_their_turns():
    frame = pd.DataFrame(dict(choice=[2, 1, 2, 1], reward=[0, 3.0, 0, 5.0]))
    found = metaopt.score_trials(frame, "bandit_gaussian_wide", SAFE_AND_RISKY).trials
    after = (30 / 11, 0), (100 / 11, 0), (10, 0)
    steps = slow_q((0, 0), (100, 0), (10, 0), 3, 1), slow_q(*after, 2, 1), slow_q(*after, 1, 1)
    expected = [q.max() - q[arm] for q, arm in zip(steps, (0, 1, 0), strict=True)]
    np.testing.assert_allclose(found["gap"][1:], expected, atol=1e-3)
    assert np.isfinite(found.filter(like="gap")).all(axis=None)


def test_each_arm_pays_with_its_own_noise():
    env = metaopt.make_env("bandit_gaussian_wide", mean=(2, 5), variance=0, noise_variance=(0, 9))
    state, keys = env.reset(KEY)[0], jax.random.split(KEY, 4000)
    safe, risky = (jax.vmap(env.step, (0, None, None))(keys, state, a)[1].reward for a in (0, 1))
    assert (safe == 2).all()
    assert (risky.mean(), risky.std()) == pytest.approx((5, 3), abs=0.15)


def test_the_noiseless_index_is_the_limit_of_the_noisy_ones():
    limit = gittins.gaussian_table(1e-6, 0.9, 1)[0] * 1e-3
    assert gittins.noiseless_index(0.9) == pytest.approx(limit, abs=1e-4)


@pytest.mark.parametrize("option", ["variance", "noise_variance"])
def test_a_prediction_task_needs_its_variances(option):
    with pytest.raises(metaopt.UsageError, match=f"{option} must be a positive"):
        metaopt.make_env("gaussian_standard", **{option: 0})


@pytest.mark.parametrize("seed", range(4))
def test_any_bernoulli_players_gap_is_the_difference_of_two_values(seed):
    rng = np.random.default_rng(seed)
    prior, discount = rng.uniform(0.2, 5, (2, 2)), (0.5, 0.99, 0.9999, 1.0)[seed]
    alpha, beta = map(tuple, prior.T.tolist())
    options = dict(alpha=alpha, beta=beta, horizon=4, discount=discount)
    optimal = optimum_of(metaopt.make_env("bandit_bernoulli_uniform", **options)).policy
    look_up = jax.jit(functools.partial(regrets, optimal))

    def play(belief, left):
        """The optimal value, and the value and the gap of a player with random habits."""
        if not left:
            return np.zeros(3)
        by_arm = np.zeros((2, 3))
        for arm, lost in np.ndindex(2, 2):
            later = play(belief + np.outer(np.eye(2)[arm], np.eye(2)[lost]), left - 1)
            paid = np.array([1 - lost, 1 - lost, 0])
            by_arm[arm] += belief[arm, lost] / belief[arm].sum() * (paid + discount * later)
        by_arm[:, 2] += np.asarray(look_up(belief.astype(np.float32)))
        return np.array([by_arm[:, 0].max(), *rng.dirichlet([1, 1]) @ by_arm[:, 1:]])

    best, own, gap = play(prior, 4)
    assert gap == pytest.approx(best - own, rel=1e-6)


@pytest.mark.parametrize(
    ("shift", "scale", "discount"),
    [
        pytest.param(1e4, 1, 1.0, marks=pytest.mark.slow),
        (0, 1e-10, 0.99),
        pytest.param(-1e9, 1e6, 0.9999, marks=pytest.mark.slow),
        pytest.param(0, 1, 0.5, marks=pytest.mark.slow),
    ],
)
def test_gaussian_gaps_match_values_at_any_shift_and_scale(shift, scale, discount):
    rng = np.random.default_rng(int(discount * 100))
    means, variances, noises = rng.normal(0, 0.5, 2), rng.uniform(1, 3, 2), rng.uniform(0.1, 3, 2)
    noises[0] *= shift == 0
    env = metaopt.make_env(
        "bandit_gaussian_wide",
        mean=tuple((shift + scale * means).tolist()),
        variance=tuple((scale**2 * variances).tolist()),
        noise_variance=tuple((scale**2 * noises).tolist()),
        horizon=3,
        discount=discount,
    )
    optimum, keys = optimum_of(env), jax.random.split(KEY, 40_000)
    task = means, variances, noises, 3, discount
    lost = slow_q(*task).max() - greedy(means) @ slow_q(*task, greedy)
    gaps = jax.jit(jax.vmap(gap_function(env), (None, 0)))
    assert not gaps(optimum.policy, keys).any()
    found = np.asarray(gaps(optimum.references["greedy"], keys), float).sum(1) / scale
    assert found.mean() == pytest.approx(lost, abs=4 * stats.sem(found) + 1e-3)


def test_a_memory_stays_finite_after_pulls_of_certain_arms():
    env = metaopt.make_env("bandit_gaussian_wide", variance=(4, 0), noise_variance=0, horizon=4)
    players = optimum_of(env).references
    memory = players["gittins"].initial_memory()
    for arm, reward in (0, -1.5), (1, 0.0), (0, -1.5):
        percept = Percept(
            observation=jnp.zeros(0), action=arm, reward=jnp.float32(reward), first=jnp.array(False)
        )
        memory = players["gittins"].observe(KEY, memory, percept)
    np.testing.assert_array_equal(memory, [[-1.5, 2], [0, 1]])
    for name in "optimal", "gittins", "thompson", "ucb":
        np.testing.assert_array_equal(players[name].decide(KEY, memory).probs, [0, 1])


def test_means_that_float32_could_not_move_are_refused():
    with pytest.raises(metaopt.UsageError, match="float32"):
        optimum_of(metaopt.make_env("bandit_gaussian_wide", mean=1e4, variance=1e-4)).references  # noqa: B018
