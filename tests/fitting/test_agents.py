import dataclasses
import functools

import numpy as np
import pytest
from scipy import optimize, special, stats

import metaopt
from metaopt import UsageError, fit_prior, make_env
from metaopt.bayes.policies import reference_players
from metaopt.envs.prediction import PredictionTask
from metaopt.envs.priors import Beta, Mixture

COINS, BANDIT = "bernoulli_uniform", "bandit_bernoulli_uniform"
SHORT = {"horizon": 6}
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def bayes_agent(task, **options):
    return reference_players(make_env(task, **options))["optimal"]


def flat(options, names):
    return np.hstack([options[name] for name in names])


def forgetful(history):
    return (sum(history[-2:]) + 1) / (len(history[-2:]) + 3)


def gap_of_forgetful(histories, weights):
    """As a function of the logarithms of alpha and beta."""
    ones, count, heads = np.array([(sum(h), len(h), forgetful(h)) for h in histories]).T

    def gap(logs):
        best = (ones + np.exp(logs[0])) / (count + np.exp(logs).sum())
        return (weights * stats.entropy([best, 1 - best], [heads, 1 - heads])).sum()

    return gap


@pytest.mark.parametrize(
    ("task", "sizes", "hidden"),
    [
        ("gaussian_standard", SHORT, dict(mean=50, variance=30, noise_variance=0.4)),
        (BANDIT, SHORT, dict(alpha=(2.7, 1.2), beta=(0.6, 2))),
        slow(COINS, {}, dict(alpha=2.7, beta=0.6)),
        slow("categorical_uniform", {}, dict(concentration=(2.7, 0.6, 9))),
        slow("categorical_uniform", dict(categories=12), dict(concentration=0.3)),
        slow("exponential_broad", {}, dict(shape=3.3, rate=20)),
        slow("switching_coin", dict(horizon=32), dict(hazard=0.03, alpha=0.4, beta=2)),
        slow("regression", dict(dimension=3), dict(variance=3, noise_variance=0.05)),
        slow("regression", dict(dimension=2, pool=4, horizon=8), dict(noise_variance=0.7)),
        slow("markov_chain", dict(symbols=3, order=2), dict(concentration=0.2)),
        slow("bandit_gaussian_wide", {}, dict(mean=0.7, variance=2.3, noise_variance=0.6)),
    ],
)
def test_the_bayes_agent_gives_away_its_prior(task, sizes, hidden):
    fit = fit_prior(bayes_agent(task, **sizes, **hidden), make_env(task, **sizes))
    assert fit.options.keys() == (sizes | hidden).keys()
    assert make_env(task, **fit.options).spec == make_env(task, **sizes).spec
    truth = flat(hidden, hidden)
    np.testing.assert_allclose(flat(fit.options, hidden), truth, rtol=1e-3)
    low, high = np.hstack([np.reshape(fit.intervals[name], (2, -1)) for name in hidden])
    assert (low < truth).all() and (truth < high).all() and not fit.unidentified
    assert fit.gap < 1e-5 < 1e-3 < fit.task_gap


def test_wrong_inference_leaves_the_least_gap_that_any_prior_would():
    asked = []
    fit = fit_prior(lambda h: asked.append(h) or forgetful(h), COINS, SHORT, episodes=100)
    gap = gap_of_forgetful(asked[:600], 1 / 100)
    least = optimize.minimize(gap, [0, 0])
    np.testing.assert_allclose(flat(fit.options, ["alpha", "beta"]), np.exp(least.x), rtol=2e-3)
    assert (fit.gap, fit.task_gap) == pytest.approx((least.fun, gap([0, 0])), rel=1e-4)


def test_what_the_data_leave_open_is_said():
    never_learns = fit_prior(lambda history: 0.3, COINS, SHORT, episodes=100)
    assert never_learns.unidentified == ["alpha", "beta"] and "do not determine" in str(
        never_learns
    )
    low, high = never_learns.intervals["alpha"]
    assert low > 1000 and high == np.inf
    # One flip shows only the prior's mean, which settles either option once the other is held.
    ridge = fit_prior(lambda history: 0.3, COINS, {"horizon": 1}, episodes=2)
    assert ridge.intervals == {"alpha": (0, np.inf), "beta": (0, np.inf)}
    held = fit_prior(
        lambda history: 0.3, COINS, {"horizon": 1, "beta": 7}, free="alpha", episodes=2
    )
    assert held.options == pytest.approx({"alpha": 3, "beta": 7, "horizon": 1}, rel=1e-3)
    assert list(held.intervals) == ["alpha"] and not held.unidentified


@pytest.mark.slow
def test_an_agent_that_knows_only_its_own_prior_is_fitted_on_episodes_from_that():
    def narrow(history):  # It expects flips of 1, and is at a loss after two of 0.
        return 0.5 if history.count(0) > 1 else (sum(history) + 30) / (len(history) + 31)

    fit = fit_prior(narrow, COINS, SHORT, episodes=100)
    assert fit.options["alpha"] / fit.options["beta"] == pytest.approx(30, rel=0.1)
    assert "drawn from the fitted prior" in fit.notes[-1]


@dataclasses.dataclass(frozen=True)
class WithoutValues:
    """Shows only its choices, and breaks ties for the first arm."""

    agent: object

    def initial_memory(self):
        return self.agent.initial_memory()

    def observe(self, *args):
        return self.agent.observe(*args)

    def decide(self, *args):
        decision = self.agent.decide(*args)
        return type(decision)(probs=(np.arange(2) == decision.probs.argmax()).astype("float32"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "hidden"),
    [
        (BANDIT, dict(alpha=2.7, beta=0.6)),
        (BANDIT, dict(alpha=3.3, beta=4.1)),
        ("bandit_gaussian_wide", dict(mean=0.7, variance=2.3, noise_variance=0.6)),
    ],
)
def test_optimal_choices_alone_confine_the_prior(task, hidden):
    optimal = bayes_agent(task, **hidden)
    fit = fit_prior(WithoutValues(optimal.agent), task, params=optimal.params)
    print(fit)
    for name, value in hidden.items():
        low, high = fit.intervals[name]
        assert 0.7 * value < low < value < high < 1.3 * value
    assert fit.gap < 1e-4 and fit.lapse < 1e-3


@pytest.mark.slow
def test_a_predictors_intervals_cover():
    env = make_env(COINS, alpha=1.5, beta=3, **SHORT)
    flips = np.array(list(np.ndindex((2,) * 6)))
    chances = stats.betabinom.pmf(flips.sum(1), 6, 1.5, 3) / special.comb(6, flips.sum(1))
    histories = [list(one[:step]) for one in flips for step in range(6)]
    least = optimize.minimize(gap_of_forgetful(histories, chances.repeat(6)), [0, 0], tol=1e-9)
    truth = dict(zip(("alpha", "beta"), np.exp(least.x), strict=True))
    fits = [fit_prior(forgetful, env, episodes=100, seed=seed) for seed in range(100)]
    covered = [[a < truth[name] < b for name, (a, b) in fit.intervals.items()] for fit in fits]
    print("Coverage:", np.mean(covered, 0))
    assert 0.88 <= np.mean(covered) <= 0.99


@pytest.mark.slow
@pytest.mark.learning
@pytest.mark.parametrize(
    ("task", "hidden"),
    [
        (COINS, dict(alpha=2.5, beta=6.0)),
        ("gaussian_standard", dict(mean=2.0, variance=0.5, noise_variance=0.3)),
    ],
)
def test_a_network_gives_away_the_prior_of_its_training(tmp_path, task, hidden):
    overrides = {f"env.{name}": value for name, value in hidden.items()} | {"steps": 5e6}
    run = metaopt.train(f"{task}/fast", tmp_path, seeds=4, overrides=overrides)
    found = [flat(fit_prior(policy, task).options, hidden) for policy in run.policies()]
    errors = np.abs(np.array(found) / flat(hidden, hidden) - 1)
    print("Relative errors by seed:", errors.round(4).tolist(), "Median:", np.median(errors, 0))
    assert np.median(errors, 0).max() < 0.1


@pytest.mark.parametrize(
    ("agent", "task", "settings", "message"),
    [
        (forgetful, "mess3", {}, "no prior that can be fitted"),
        (forgetful, PredictionTask(Mixture((Beta(1, 2), Beta(2, 1)))), {}, "no prior that can be"),
        (forgetful, COINS, dict(free=["alfa"]), "Did you mean alpha"),
        (forgetful, COINS, dict(free=[]), "free must name"),
        (forgetful, COINS, dict(per_arm=True), "goes with a bandit"),
        (forgetful, COINS, dict(forced=2), "goes with recorded trials"),
        (forgetful, COINS, dict(episode=2), "Unknown argument"),
        (forgetful, COINS, dict(episodes=1), "episodes must be"),
        (lambda history: 1.0, COINS, dict(options=SHORT, episodes=100), "rules out a possible"),
        (lambda history: 0, BANDIT, dict(options={"arms": 9}), "needs the exact optimum"),
        (lambda history: 0, "bandit_gaussian_wide", dict(options={"arms": 3}), "2 Gaussian arms"),
    ],
)
def test_refusals(agent, task, settings, message):
    with pytest.raises(UsageError, match=message):
        fit_prior(agent, task, **settings)
