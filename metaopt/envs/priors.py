"""Priors over a task's hidden parameter. Each names the likelihood that it is a prior for."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np

from metaopt._utils import checks
from metaopt._utils.checks import UsageError
from metaopt._utils.subclasses import follows
from metaopt.envs import likelihoods, sampling
from metaopt.envs.likelihoods import Likelihood
from metaopt.families.continuous import MAX_SEPARATE_COMPONENTS
from metaopt.types import Array, Key

MIN_GAMMA_SHAPE = 0.1


@runtime_checkable
class Prior(Protocol):
    """Hashable, as the tasks that hold it are."""

    @property
    def likelihood(self) -> Likelihood: ...

    def sample(self, key: Key) -> Array:
        """One draw of the hidden parameter."""


@dataclasses.dataclass(frozen=True)
class Beta:
    """A prior over the bias of a coin."""

    alpha: float
    beta: float

    def __post_init__(self) -> None:
        checks.positive(alpha=self.alpha, beta=self.beta)

    @property
    def likelihood(self) -> likelihoods.Bernoulli:
        return likelihoods.Bernoulli()

    def sample(self, key: Key) -> Array:
        return sampling.beta(key, self.alpha, self.beta)


@dataclasses.dataclass(frozen=True)
class Dirichlet:
    """A prior over the probabilities of some categories."""

    concentration: tuple[float, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "concentration", tuple(self.concentration))
        checks.count(2, likelihoods.MAX_CATEGORIES, categories=len(self.concentration))
        for value in self.concentration:
            checks.positive(concentration=value)

    @property
    def likelihood(self) -> likelihoods.Categorical:
        return likelihoods.Categorical(len(self.concentration))

    def sample(self, key: Key) -> Array:
        return sampling.dirichlet(key, self.concentration)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gamma:
    """A prior over the rate of exponential observations."""

    shape: float
    rate: float

    def __post_init__(self) -> None:
        wanted = f"at least {MIN_GAMMA_SHAPE}, below which observations overflow float32"
        checks.number("shape", self.shape, lambda x: x >= MIN_GAMMA_SHAPE, wanted)
        checks.positive(rate=self.rate)

    @property
    def likelihood(self) -> likelihoods.Exponential:
        return likelihoods.Exponential()

    def sample(self, key: Key) -> Array:
        return jnp.exp(sampling.log_gamma(key, self.shape)) / self.rate


@dataclasses.dataclass(frozen=True, kw_only=True)
class Normal:
    """A prior over the mean of Gaussian observations of variance `noise_variance`.

    On a bandit's arm either variance may be 0: its mean is then known, or it pays just its mean.
    """

    mean: float
    variance: float
    noise_variance: float = 1.0

    def __post_init__(self) -> None:
        checks.finite(mean=self.mean)
        checks.non_negative(variance=self.variance, noise_variance=self.noise_variance)

    @property
    def likelihood(self) -> likelihoods.Gaussian:
        return likelihoods.Gaussian(noise_variance=self.noise_variance)

    def sample(self, key: Key) -> Array:
        return self.mean + self.variance**0.5 * jax.random.normal(key, dtype=jnp.float32)


Conjugate = Beta | Dirichlet | Gamma | Normal


@dataclasses.dataclass(frozen=True)
class Mixture:
    """Conjugate priors for one likelihood. `weights` are relative, and equal if left out."""

    components: tuple[Conjugate, ...]
    weights: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        components = tuple(self.components)
        checks.count(1, MAX_SEPARATE_COMPONENTS, components=len(components))
        if not all(isinstance(component, Conjugate) for component in components):
            raise UsageError("A mixture's components must be Beta, Dirichlet, Gamma or Normal.")
        first, *others = dict.fromkeys(component.likelihood for component in components)
        if others:
            raise UsageError(f"components must share one likelihood, got {first} and {others[0]}.")
        weights = tuple(self.weights) or (1.0,) * len(components)
        if len(weights) != len(components):
            raise UsageError(f"Got {len(weights)} weights for {len(components)} components.")
        for weight in weights:
            checks.positive(weights=weight)
        object.__setattr__(self, "components", components)
        object.__setattr__(self, "weights", tuple(weight / sum(weights) for weight in weights))

    @property
    def likelihood(self) -> Likelihood:
        return self.components[0].likelihood

    def sample(self, key: Key) -> Array:
        choice_key, draw_key = jax.random.split(key)
        draws = jnp.stack([component.sample(draw_key) for component in self.components])
        return draws[jax.random.categorical(choice_key, np.log(self.weights))]


@dataclasses.dataclass(frozen=True)
class Sampled:
    """A prior known only by `draw`, a JAX function of a key. It has no optimal agent."""

    likelihood: Likelihood
    draw: Callable[[Key], Array]

    def __post_init__(self) -> None:
        if not isinstance(self.likelihood, Likelihood):
            raise UsageError(f"Expected a likelihood such as Bernoulli(), got {self.likelihood!r}.")
        categorical = isinstance(self.likelihood, likelihoods.Categorical)
        wanted = (self.likelihood.categories,) if categorical else ()  # type: ignore[union-attr]
        shape = jax.eval_shape(lambda: self.sample(jax.random.key(0))).shape
        if shape != wanted:
            raise UsageError(f"draw must return an array of shape {wanted}, got {shape}.")

    def sample(self, key: Key) -> Array:
        return jnp.asarray(self.draw(key), jnp.float32)


def likelihood_of(name: str, prior: Any) -> Likelihood:
    if not follows(prior, Prior):
        raise UsageError(f"{name}: expected a prior such as Beta(1, 1), got {prior!r}.")
    return prior.likelihood


def spread(name: str, size: int | None, default: int, **options: Any) -> list[dict[str, Any]]:
    """The options of each of `size` arms or categories, from one number for all or one for each."""
    lengths = {key: len(v) for key, v in options.items() if isinstance(v, tuple | list)}
    size = next(iter(lengths.values()), default) if size is None else size
    checks.count(2, likelihoods.MAX_CATEGORIES, **{name: size})
    for key, length in lengths.items():
        if length != size:
            raise UsageError(f"{key} has {length} entries for {size} {name}. Give {size}, or one.")
    return [{key: v[i] if key in lengths else v for key, v in options.items()} for i in range(size)]
