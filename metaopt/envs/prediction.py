"""Prediction tasks: a parameter is drawn from a prior, then observations are drawn given it."""

import dataclasses
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from metaopt._utils import checks
from metaopt.envs import likelihoods, priors
from metaopt.types import Array, Key, Spec, TimeStep

MAX_HORIZON = 100_000


class PredictionState(NamedTuple):
    parameter: Array
    time: Array


@dataclasses.dataclass(frozen=True)
class PredictionTask:
    """Predict each of `horizon` observations from those before it. Actions are ignored."""

    prior: priors.Prior
    horizon: int = 20

    optimum_class: ClassVar[str] = "metaopt.bayes.stationary.optima:PredictionOptimum"

    def __post_init__(self) -> None:
        likelihood = priors.likelihood_of("prior", self.prior)
        if isinstance(likelihood, likelihoods.Gaussian):  # Without noise there is no log loss.
            checks.positive(noise_variance=likelihood.noise_variance)
        prior = self.prior
        for part in prior.components if isinstance(prior, priors.Mixture) else [prior]:
            if isinstance(part, priors.Normal):
                checks.positive(variance=part.variance)
        checks.count(1, MAX_HORIZON, horizon=self.horizon)

    @property
    def spec(self) -> Spec:
        likelihood = self.prior.likelihood
        return Spec(
            observation=likelihood.space,
            action=likelihood.space,
            horizon=self.horizon,
            truncates=False,
            forecast=likelihood.forecast,
        )

    def reset(self, key: Key) -> tuple[PredictionState, TimeStep]:
        state = PredictionState(self.prior.sample(key), jnp.zeros((), jnp.int32))
        return state, TimeStep.make(self.spec.observation.zeros())

    def step(
        self, key: Key, state: PredictionState, action: Array
    ) -> tuple[PredictionState, TimeStep]:
        observation = self.prior.likelihood.sample(key, state.parameter)
        state = state._replace(time=state.time + 1)
        return state, TimeStep.make(observation, terminated=state.time >= self.horizon)

    def sample_observations(self, key: Key) -> Array:
        """A whole episode [horizon] in one draw."""
        prior_key, observation_key = jax.random.split(key)
        parameter = self.prior.sample(prior_key)
        return self.prior.likelihood.sample(observation_key, parameter, (self.horizon,))


def bernoulli(*, alpha: float, beta: float, horizon: int = 20) -> PredictionTask:
    """Predict the flips of a coin whose bias is drawn from Beta(`alpha`, `beta`)."""
    return PredictionTask(priors.Beta(alpha, beta), horizon)


def categorical(
    *, concentration: float | tuple[float, ...], categories: int | None = None, horizon: int = 20
) -> PredictionTask:
    """Predict the rolls of a die drawn from a Dirichlet prior, by default with three faces."""
    each = priors.spread("categories", categories, 3, concentration=concentration)
    return PredictionTask(priors.Dirichlet(tuple(one["concentration"] for one in each)), horizon)


def exponential(*, shape: float, rate: float, horizon: int = 20) -> PredictionTask:
    """Predict exponential draws, whose rate is drawn from Gamma(`shape`, `rate`).

    The shape is at least 0.1. To keep observations within float32, a hidden rate counts as at least
    1e-30, which affects one episode in 1,000 at that shape, and one in a million at 0.2.
    """
    return PredictionTask(priors.Gamma(shape=shape, rate=rate), horizon)


def gaussian(
    *, mean: float, variance: float, noise_variance: float, horizon: int = 20
) -> PredictionTask:
    """Predict Gaussian draws, whose mean is drawn from Normal(`mean`, `variance`)."""
    prior = priors.Normal(mean=mean, variance=variance, noise_variance=noise_variance)
    return PredictionTask(prior, horizon)
