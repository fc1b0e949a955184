"""A family that the package does not know trains, scores and is drawn."""

import dataclasses
import shutil

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import metaopt
from metaopt import Box, Policy, Spec, TimeStep
from metaopt.families import Family, Normal

RATE, HORIZON = 3.0, 4
COUNT = Box((), low=0.0)


class Counts(distrax.Distribution):
    event_shape = ()

    def __init__(self, rate):
        self.rate = rate

    def _sample_n(self, key, n):
        return jax.random.poisson(key, self.rate, (n, *self.rate.shape)).astype(jnp.float32)

    def log_prob(self, value):
        return jax.scipy.stats.poisson.logpmf(value, self.rate)

    def mean(self):
        return self.rate


class Poisson(Family):
    parameters = ("rate",)

    def head(self, outputs, space):
        return self.distribution(jnp.exp(outputs(1)))

    def distribution(self, values):
        return Counts(values[..., 0])

    def kl(self, p, q):
        return p.rate * jnp.log(p.rate / q.rate) - p.rate + q.rate


@dataclasses.dataclass(frozen=True)
class KnowsTheRate:
    def initial_memory(self):
        return jnp.float32(RATE)

    def observe(self, params, key, memory, percept):
        return memory

    def decide(self, params, key, memory):
        return Counts(memory)


@dataclasses.dataclass(frozen=True)
class Arrivals:
    spec = Spec(observation=COUNT, action=COUNT, horizon=HORIZON, forecast=Poisson())

    def reset(self, key):
        return jnp.int32(0), TimeStep.make(jnp.float32(0))

    def step(self, key, time, action):
        count = (jax.random.exponential(key, (20,)).cumsum() < RATE).sum().astype(jnp.float32)
        return time + 1, TimeStep.make(count, 0.0, time + 1 >= HORIZON)

    def optimal(self):
        return Policy(KnowsTheRate())


def masses(rate):
    return stats.poisson.pmf(np.arange(40), rate)


def test_a_network_learns_to_predict_in_it(fit):
    settings = {"learner.batch_size": 16, "learner.learning_rate": 0.03, "network.width": 4}
    learner = metaopt.make_learner(
        "gaussian_standard/fast", env=Arrivals(), overrides=settings | {"steps": 200 * 16 * HORIZON}
    )
    state, metrics = jax.jit(fit, static_argnums=0)(learner, jax.random.key(0))
    trained = Policy(learner.agent, learner.params(state))
    found = metaopt.score(trained, Arrivals(), episodes=200, references=False, worst=0)
    assert metrics["log_loss"][0] > found.total + 3  # It began by predicting a rate of 1.
    assert 0 <= found.gap < 0.05
    entropy = HORIZON * stats.poisson.entropy(RATE)
    assert found.total == pytest.approx(entropy, abs=4 * found.total_stderr)


def test_a_function_is_read_and_scored_in_it():
    settings = {"episodes": 200, "references": False}
    found = metaopt.score(lambda history: {"rate": 2}, Arrivals(), **settings)
    assert found.gap == pytest.approx(HORIZON * stats.entropy(masses(RATE), masses(2)), rel=1e-5)
    assert (found.worst[0].decision, found.worst[0].optimal_decision) == ({"mean": 2}, {"mean": 3})
    for output, message in [(2.0, "a dict of 'rate'"), ({"rate": 0}, "rate must be positive")]:
        with pytest.raises(metaopt.UsageError, match=f"step 0: .*{message}"):
            metaopt.score(lambda history, output=output: output, Arrivals(), **settings)


def test_what_reports_draw_is_estimated_from_its_samples(lenient):
    family, p, q = Poisson(), Counts(jnp.float32(RATE)), Counts(jnp.float32(1))
    quartiles, js = jax.jit(lambda: (family.read_out(p), family.jensen_shannon(p, q)))()
    np.testing.assert_array_equal(quartiles, stats.poisson.ppf([0.25, 0.5, 0.75], RATE))
    both = np.stack([masses(RATE), masses(1)])
    assert js == pytest.approx(special.rel_entr(both, both.mean(0)).sum() / 2, abs=0.025)


def test_a_built_in_family_is_held_by_its_name_and_a_class_is_refused():
    assert dataclasses.replace(Arrivals.spec, forecast=Normal()).forecast == "normal"
    with pytest.raises(metaopt.UsageError, match=r"write Poisson\(\)"):
        dataclasses.replace(Arrivals.spec, forecast=Poisson)


@pytest.mark.slow
def test_a_run_in_it_is_stored_and_reported(tmp_path):
    tiny = {"steps": 4096, "network.width": 4, "log.rows": 2, "log.snapshots": 2}
    run = metaopt.train("gaussian_standard/fast", tmp_path / "run", env=Arrivals(), overrides=tiny)
    metaopt.report(run, episodes=50)
    assert "quartiles" in next(run.path.rglob("*.html")).read_text(encoding="utf-8")
    elsewhere = shutil.copytree(run.path, tmp_path / "copy")
    with pytest.raises(metaopt.UsageError, match=r"your own family, Poisson\(\)"):
        metaopt.load(elsewhere)
    policy = metaopt.load(elsewhere, env=Arrivals())
    assert isinstance(policy.decide(jax.random.key(0), policy.initial_memory()), Counts)
