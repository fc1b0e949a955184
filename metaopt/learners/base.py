"""What the learners share: their fields, their budget, and a batch split over devices."""

import dataclasses
from typing import Any, Generic, Literal, TypeVar

import jax
import jax.numpy as jnp

from metaopt._utils import checks
from metaopt._utils.checks import UsageError
from metaopt.rollout import Transition
from metaopt.types import Array, Average, Environment, Key, Metrics, Params, State, Tally

Config = TypeVar("Config")
Network = TypeVar("Network")
Discount = float | Literal["task"] | None  # The last two both stand for the task's own.


def check_discount(discount: Discount) -> None:
    if discount is not None and not (isinstance(discount, str) and discount == "task"):
        checks.fraction(discount=discount)


@dataclasses.dataclass(frozen=True)
class Shards:
    """One seed's batch, split `count` ways over the named `axes` of a vmap or shard_map.

    Every shard gets the same keys and keeps the same parameters.
    """

    count: int = 1
    axes: tuple[str, ...] = ()

    def share(self, name: str, size: int) -> int:
        """This shard's part of the setting `name`."""
        if size % self.count:
            raise UsageError(f"{name} ({size}) must be a multiple of shards ({self.count}).")
        return size // self.count

    def own(self, key: Key) -> Key:
        """A key that differs between shards, to draw data with."""
        return jax.random.fold_in(key, jax.lax.axis_index(self.axes)) if self.axes else key

    def mean(self, tree: Any) -> Any:
        return jax.lax.pmean(tree, self.axes) if self.axes else tree


@dataclasses.dataclass(frozen=True, kw_only=True)
class BaseLearner(Generic[Network, Config]):
    """A learner's state has the fields `params` and `update`.

    Attributes:
        steps: The budget of environment steps, over which schedules run.
    """

    env: Environment
    network: Network
    config: Config
    steps: int
    shards: Shards = Shards()

    @property
    def steps_per_update(self) -> int:
        raise NotImplementedError

    @property
    def updates(self) -> int:
        """As many as fit in the budget, and at least one."""
        return max(1, self.steps // self.steps_per_update)

    def params(self, state: State) -> Params:
        return state.params

    def progress(self, state: State) -> Array:
        return jnp.minimum(state.update.astype(jnp.float32) / float(self.updates), 1.0)

    def discount_of(self, setting: Discount) -> float:
        return self.env.spec.discount if setting is None or isinstance(setting, str) else setting

    def charged(self, transitions: Transition, reward: Array, discount: float) -> Array:
        """`reward`, in which a divergence costs its charge for each step that it took away.

        Its end would otherwise look good wherever the values have yet to learn that steps cost.
        """
        steps = jnp.maximum(float(self.env.spec.horizon) - transitions.actor.steps, 1.0)
        decay = jnp.float32(discount)
        # The inner `where` keeps a discount of 1 from dividing by 0.
        weight = jnp.where(
            decay < 1, (1 - decay**steps) / jnp.where(decay < 1, 1 - decay, 1), steps
        )
        return jnp.where(transitions.diverged, weight.astype(reward.dtype) * reward, reward)

    def require_actions(self) -> None:
        if self.env.spec.forecast:
            raise UsageError("A prediction task has no rewards: use the supervised learner.")


def unless_diverged(transitions: Transition, value_after: Array, value_before: Array) -> Array:
    """The value to bootstrap from. A step that diverged gets the agent nowhere.

    No loss trains the value of what such a step shows, and an error in it would pay.
    """
    return jnp.where(transitions.diverged, value_before, value_after)


def episode_metrics(transitions: Transition) -> Metrics:
    ended = transitions.timestep.last
    whole = ended & ~transitions.diverged
    return {
        "return": Average(jnp.where(whole, transitions.episode_return, 0.0).sum(), whole.sum()),
        "episodes": Tally(ended.sum()),
        "diverged": Tally(transitions.diverged.sum()),
    }
