"""What an auxiliary loss is: a second objective that trains the memory of an on-policy learner."""

from typing import NamedTuple, Protocol, runtime_checkable

import jax.numpy as jnp

from metaopt.agents.inputs import Moments
from metaopt.agents.network import NetworkAgent
from metaopt.rollout import Transition
from metaopt.types import Array, Key, Metrics, Params, Percept


class Outcome(NamedTuple):
    """What an auxiliary loss learns from, with leading axes [time, batch].

    Attributes:
        reward: In the task's own units.
        next_percept: Holds the action as applied, and the true next observation.
        valid: False where the simulation diverged.
    """

    percept: Percept
    reward: Array
    next_percept: Percept
    valid: Array

    @classmethod
    def of(cls, steps: Transition) -> "Outcome":
        return cls(steps.percept, steps.timestep.reward, steps.next_percept, ~steps.diverged)

    def mean(self, x: Array) -> Array:
        """The mean over the valid steps."""
        total = jnp.where(self.valid, x, 0.0).sum()
        return total / jnp.maximum(self.valid.sum(), 1).astype(jnp.result_type(total, 1.0))


class Auxiliary(Protocol):
    """A loss on the features that trains the encoder and the memory, which are called the trunk.

    The fields of your class are its settings, under `auxiliary`. `loss` gets `features` [time,
    batch, feature], the running `mean` and `std` of the `rewards`, and an `outcome` with each
    step's `percept`, `reward` and `next_percept`. `outcome.mean` averages over the steps that did
    not diverge.

    Attributes:
        learning_rate: For the trunk and for its own parameters.
        joint: Whether the gradients of actor and critic reach the trunk too.
    """

    @property
    def learning_rate(self) -> float: ...

    @property
    def joint(self) -> bool: ...

    def init(self, key: Key, agent: NetworkAgent, features: Array) -> Params:
        """Its own parameters, for features that are shaped as `features`."""

    def loss(
        self,
        agent: NetworkAgent,
        params: Params,
        key: Key,
        features: Array,
        outcome: Outcome,
        rewards: Moments,
    ) -> tuple[Array, Metrics]:
        """The loss and its errors. `params` are the agent's, with its own under `auxiliary`."""


@runtime_checkable
class SeparatelyClipped(Auxiliary, Protocol):
    """An auxiliary loss with one more setting, which is false for any other.

    Attributes:
        separate_clipping: With `joint`, its gradient and the policy's reach the trunk apart, each
            with its own clipping and its own optimiser.
    """

    @property
    def separate_clipping(self) -> bool: ...
