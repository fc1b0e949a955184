"""Bayes-optimal predictors. Each one's memory is a float32 vector of sufficient statistics."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from metaopt._utils import lazy
from metaopt.bayes.agent import BayesAgent
from metaopt.bayes.stationary import conjugate
from metaopt.envs import priors
from metaopt.envs.density import Density
from metaopt.types import Array, Distribution, Key, Params, Percept, Policy

# A Lomax of this shape is an exponential, to within a part in a million.
_EXPONENTIAL_SHAPE = 2.0**20


@dataclasses.dataclass(frozen=True)
class _Predictor(BayesAgent):
    prior: priors.Prior
    predicts = True

    @property
    def family(self) -> conjugate.Family:
        return conjugate.family_of(self.prior.likelihood)

    def initial_memory(self) -> Array:
        return jnp.zeros(self.family.size, jnp.float32)

    def observe(self, params: Params, key: Key, memory: Array, percept: Percept) -> Array:
        absorbed = self._absorb(memory, self.family.statistics(percept.observation))
        return jnp.where(percept.first, memory, absorbed)

    def nearest_valid(self, memory: Array) -> Array:
        return conjugate.project(self.family, memory, self.initial_memory())

    def _absorb(self, memory: Array, data: Array) -> Array:
        return memory + data


@dataclasses.dataclass(frozen=True)
class ConjugatePredictor(_Predictor):
    """Remembers the posterior's parameters: (α, β), the concentrations, or (mean, precision)."""

    prior: priors.Conjugate

    def initial_memory(self) -> Array:
        return jnp.asarray(conjugate.belief_of(self.prior), jnp.float32)

    def decide(self, params: Params, key: Key, memory: Array) -> Distribution:
        return self.family.predictive(memory)

    def _absorb(self, memory: Array, data: Array) -> Array:
        return self.family.posterior(memory, data)


@dataclasses.dataclass(frozen=True)
class MixturePredictor(_Predictor):
    """Exact. Remembers the data's counts and sum, which give each component and its weight."""

    prior: priors.Mixture

    def decide(self, params: Params, key: Key, memory: Array) -> Distribution:
        beliefs = np.array([conjugate.belief_of(one) for one in self.prior.components], np.float32)
        log_prior = np.log(self.prior.weights, dtype=np.float32)
        log_weights = self.family.log_evidence(beliefs, memory) + log_prior
        return _mix(log_weights, self.family.predictive(self.family.posterior(beliefs, memory)))


@dataclasses.dataclass(frozen=True)
class QuadraturePredictor(_Predictor):
    """Numerical. Remembers the data's counts and sum, and weighs a grid of parameters by them."""

    prior: Density
    horizon: int

    def __post_init__(self) -> None:
        self.prior.quadrature(self.horizon)

    def decide(self, params: Params, key: Key, memory: Array) -> Distribution:
        # Constants, so that the components do not vary by episode, which `kl` gains from.
        grid, log_prior = self.prior.quadrature(self.horizon)

        def single(values: np.ndarray) -> Array:
            return jnp.asarray(values, jnp.float32)

        if isinstance(self.family, conjugate.NormalNormal):
            fit = self.family.log_likelihood(single(grid), memory)
            noise = np.full_like(grid, self.family.noise_variance**0.5)
            components = lazy.distrax.Normal(single(grid), single(noise))
        elif isinstance(self.family, conjugate.GammaExponential):
            fit = memory[0] * single(np.log(grid)) - memory[1] * single(grid)
            components = lazy.distributions.Lomax(
                _EXPONENTIAL_SHAPE, single(_EXPONENTIAL_SHAPE / grid)
            )
        else:
            heads, tails = single(np.log(grid)), single(np.log1p(-grid))
            fit = memory[0] * heads + memory[1] * tails
            components = lazy.distrax.Bernoulli(logits=heads - tails)
        return _mix(single(log_prior) + fit, components)


def optimal_predictor(prior: priors.Prior, horizon: int) -> Policy | None:
    """The posterior predictive under `prior`, or None if that is known only by its samples."""
    if isinstance(prior, priors.Conjugate):
        return Policy(ConjugatePredictor(prior))
    if isinstance(prior, priors.Mixture):
        return Policy(MixturePredictor(prior))
    return Policy(QuadraturePredictor(prior, horizon)) if isinstance(prior, Density) else None


def _mix(log_weights: Array, components: Distribution) -> Distribution:
    if isinstance(components, lazy.distrax.Bernoulli):
        one = jax.nn.logsumexp(log_weights + jax.nn.log_sigmoid(components.logits))
        zero = jax.nn.logsumexp(log_weights + jax.nn.log_sigmoid(-components.logits))
        return lazy.distrax.Bernoulli(logits=one - zero, dtype=jnp.int32)
    if isinstance(components, lazy.distrax.Categorical):
        logits = jax.nn.logsumexp(log_weights[:, None] + components.logits, axis=0)
        return lazy.distrax.Categorical(logits=logits, dtype=jnp.int32)
    return lazy.distrax.MixtureSameFamily(lazy.distrax.Categorical(logits=log_weights), components)
