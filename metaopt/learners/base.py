"""What the learners share: their fields, their budget, and a batch split over devices."""

import dataclasses
from typing import Any, Generic, Literal, TypeVar

import jax
import jax.numpy as jnp
import optax

from metaopt._utils import checks
from metaopt._utils.checks import UsageError
from metaopt.agents.network import NetworkAgent
from metaopt.learners.optimiser import Optimiser, ScheduledConfig, annealed
from metaopt.networks.config import NetworkConfig
from metaopt.types import Array, Environment, Key, Params, State

Config = TypeVar("Config")
Network = TypeVar("Network")
Scheduled = TypeVar("Scheduled", bound=ScheduledConfig)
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

    def require_actions(self) -> None:
        if self.env.spec.forecast:
            raise UsageError("A prediction task has no rewards: use the supervised learner.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class NetworkLearner(BaseLearner[NetworkConfig, Scheduled]):
    """Each update is one gradient step on a whole network.

    The state also has `optimiser`, and the `average` of the parameters, which may be None.
    """

    @property
    def agent(self) -> NetworkAgent:
        raise NotImplementedError

    @property
    def optimiser(self) -> Optimiser:
        critic = self.agent.critic_parts if self.agent.has_critic else ()
        groups = {"network": ("trunk", "actor", *critic)}
        return self.config.make_optimiser(groups, self.config.max_gradient_norm)

    def params(self, state: State) -> Params:
        return state.params if state.average is None else state.average

    def first_average(self, params: Params) -> Params:
        share = self.config.averaging  # An array if it is swept.
        return params if isinstance(share, jax.Array) or share > 0 else None

    def next_average(self, state: State, params: Params) -> Params:
        if state.average is None:
            return None
        window = 1 + self.config.averaging * state.update.astype(jnp.float32)
        return optax.incremental_update(params, state.average, 1 / window)

    def update_network(
        self, state: State, gradients: Params, observations: Array
    ) -> tuple[Params, State]:
        """The parameters and optimiser state after it. The normaliser takes in `observations`."""
        rate = self.config.learning_rate * annealed(self.config.schedule, self.progress(state))
        params, optimiser = self.optimiser.apply_gradients(
            state.params, self.shards.mean(gradients), state.optimiser, {"network": rate}
        )
        return self.agent.with_normaliser(params, observations, self.shards.mean), optimiser
