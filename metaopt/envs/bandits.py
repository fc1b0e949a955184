"""Bandit tasks: each arm's mean is drawn from its prior, and only rewards reveal it."""

import dataclasses
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from metaopt._utils import checks
from metaopt.envs import likelihoods, priors
from metaopt.envs.benchmarks.levels import sizes_at
from metaopt.envs.prediction import MAX_HORIZON
from metaopt.types import Array, Box, Discrete, Key, Spec, TimeStep

PerArm = float | tuple[float, ...]


class UsualDiscount(float):
    """A discount that the user did not give, and that recorded trials therefore do without."""


_DISCOUNT = UsualDiscount(0.95)


class BanditState(NamedTuple):
    means: Array  # [arm]: the true expected rewards.
    time: Array


@dataclasses.dataclass(frozen=True)
class BanditTask:
    """Pull one of the independent `arms`, each given by its prior, `horizon` times.

    Without a `discount`, it has 0.95, and recorded trials on it count equally.
    """

    arms: tuple[priors.Prior, ...]
    horizon: int = 20
    discount: float = _DISCOUNT

    optimum_class: ClassVar[str] = "metaopt.bayes.stationary.optima:BanditOptimum"

    def __post_init__(self) -> None:
        object.__setattr__(self, "arms", tuple(self.arms))
        checks.count(2, likelihoods.MAX_CATEGORIES, arms=len(self.arms))
        paid = dict.fromkeys(priors.likelihood_of("arms", arm) for arm in self.arms)
        kinds = likelihoods.Bernoulli, likelihoods.Gaussian
        if not any(all(isinstance(one, kind) for one in paid) for kind in kinds):
            raise checks.UsageError(
                "arms must pay Bernoulli or Gaussian rewards, and share one likelihood but for "
                f"its noise: {', '.join(map(str, paid))}."
            )
        checks.count(1, MAX_HORIZON, horizon=self.horizon)
        checks.fraction(discount=self.discount)

    @property
    def spec(self) -> Spec:
        return Spec(
            observation=Box((0,)),
            action=Discrete(len(self.arms)),
            horizon=self.horizon,
            discount=float(self.discount),
            truncates=False,
        )

    def reset(self, key: Key) -> tuple[BanditState, TimeStep]:
        keys = jax.random.split(key, len(self.arms))
        if len(set(self.arms)) == 1:
            means = jax.vmap(self.arms[0].sample)(keys)
        else:
            means = jnp.stack([arm.sample(key) for arm, key in zip(self.arms, keys, strict=True)])
        state = BanditState(means, jnp.zeros((), jnp.int32))
        return state, TimeStep.make(self.spec.observation.zeros())

    def step(self, key: Key, state: BanditState, action: Array) -> tuple[BanditState, TimeStep]:
        distinct = list(dict.fromkeys(arm.likelihood for arm in self.arms))
        draws = jnp.stack([one.sample(key, state.means[action]) for one in distinct])
        places = jnp.array([distinct.index(arm.likelihood) for arm in self.arms])
        reward = draws[places[action] if len(distinct) > 1 else 0]
        state = state._replace(time=state.time + 1)
        observation = self.spec.observation.zeros()
        return state, TimeStep.make(observation, reward, terminated=state.time >= self.horizon)

    def arm_means(self, state: BanditState) -> Array:
        """What each arm pays on average [arm], whatever was pulled before."""
        return state.means


def bernoulli(
    *,
    alpha: PerArm,
    beta: PerArm,
    arms: int | None = None,
    horizon: int = 20,
    discount: float = _DISCOUNT,
) -> BanditTask:
    """Each arm pays 0 or 1, with a probability drawn from Beta(`alpha`, `beta`)."""
    each = priors.spread("arms", arms, 2, alpha=alpha, beta=beta)
    return BanditTask(tuple(priors.Beta(**arm) for arm in each), horizon, discount)


def gaussian(
    *,
    variance: PerArm,
    mean: PerArm = 0.0,
    noise_variance: PerArm = 1.0,
    arms: int | None = None,
    horizon: int = 20,
    discount: float = _DISCOUNT,
) -> BanditTask:
    """Each arm pays Gaussian rewards, whose mean is drawn from Normal(`mean`, `variance`)."""
    options = {"mean": mean, "variance": variance, "noise_variance": noise_variance}
    each = priors.spread("arms", arms, 2, **options)
    return BanditTask(tuple(priors.Normal(**arm) for arm in each), horizon, discount)


@dataclasses.dataclass(frozen=True)
class ManyArmedBandit(BanditTask):
    """Bernoulli arms as POPGym has them. A pull shows 1 or 0, and pays ±1 / `horizon`.

    The first observation is 0.
    """

    optimum_class: ClassVar[str] = "metaopt.bayes.benchmarks.many_armed_bandit:ManyArmedOptimum"

    @property
    def spec(self) -> Spec:
        return dataclasses.replace(super().spec, observation=Discrete(2))

    def step(self, key: Key, state: BanditState, action: Array) -> tuple[BanditState, TimeStep]:
        state, pulled = super().step(key, state, action)
        won = pulled.reward
        return state, pulled._replace(observation=won.astype(jnp.int32), reward=self._paid(won))

    def arm_means(self, state: BanditState) -> Array:
        return self._paid(state.means)

    def _paid(self, wins: Array) -> Array:
        return (2 * wins - 1) / self.horizon


def many_armed(
    *, level: str = "easy", arms: int | None = None, horizon: int | None = None
) -> ManyArmedBandit:
    """POPGym's bandit has 10, 20 or 30 uniform Bernoulli arms by level, and 20 pulls for each.

    A pull shows 1 for a win and 0 for a loss, and pays ±1 over the number of pulls, with no
    discount. `arms` and `horizon` take the place of the level's.
    """
    arms, horizon = sizes_at(level, (arms, (10, 20, 30)), (horizon, (200, 400, 600)))
    checks.count(2, likelihoods.MAX_CATEGORIES, arms=arms)
    return ManyArmedBandit((priors.Beta(1.0, 1.0),) * arms, horizon, discount=1.0)
