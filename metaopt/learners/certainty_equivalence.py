"""Certainty equivalence: fit a linear-quadratic-Gaussian model to episodes, and act as if it held.

The agent's memory is that model's Kalman filter, and its action the model's Riccati feedback. It
learns from observations, actions and rewards alone, and is not told the size of the true state.
"""

import dataclasses
import functools
from typing import NamedTuple

import distrax
import jax
import jax.numpy as jnp
import optax

from metaopt import rollout
from metaopt._utils import checks
from metaopt._utils.sums import summed
from metaopt.agents.linear import Estimate, LinearController
from metaopt.learners import linear_model
from metaopt.learners.base import BaseLearner, Discount, check_discount
from metaopt.learners.linear_model import Batch, Cost, Dynamics, Filter, kalman_filter
from metaopt.learners.optimiser import Schedule, annealed
from metaopt.networks.heads import action_units
from metaopt.types import Array, BaseConfig, Box, Distribution, Key, Metrics, Params, Policy, Tally

# Episodes are used until their observations have grown this much beyond those of the first steps.
_FIRST_STEPS, _FIRST_GROWTH, _GROWTH = 8, 3.0, 30.0
_WARM_UP = 50  # Updates without feedback, over which that growth and the momentum rise.


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig(BaseConfig):
    """The linear-Gaussian model that is fitted.

    Attributes:
        width: The size of the model's state. By default it is 12, plus 2 for each observation and
            action.
    """

    width: int | None = None

    def __post_init__(self) -> None:
        if self.width is not None:
            checks.count(1, 512, width=self.width)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CertaintyEquivalenceConfig(BaseConfig):
    """Each update plays the first `unroll_length` steps of `num_envs` fresh episodes.

    Attributes:
        num_envs, unroll_length: The fresh episodes of an update, and their steps.
        lookahead: The steps of the Riccati recursion, and those for which the filter's gain varies.
        exploration: The standard deviation of the action noise in training, in units of half the
            range.
        discount: γ, or `task` for the task's own.
        learning_rate, schedule: The share of the way to each update's fit that the model moves, and
            its course.
        momentum: Nesterov's momentum on the dynamics.
    """

    num_envs: int = 64
    unroll_length: int = 64
    lookahead: int = 128
    exploration: float = 0.1
    discount: Discount = "task"
    learning_rate: float = 1.0
    schedule: Schedule = "cosine"
    momentum: float = 0.9

    def __post_init__(self) -> None:
        checks.count(2, num_envs=self.num_envs, unroll_length=self.unroll_length)
        checks.count(2, 100_000, lookahead=self.lookahead)
        checks.positive(exploration=self.exploration, learning_rate=self.learning_rate)
        checks.fraction(learning_rate=self.learning_rate, momentum=self.momentum)
        check_discount(self.discount)


class Units(NamedTuple):
    """In which the model measures. The first update finds them."""

    observation: Array
    cost: Array


class ModelState(NamedTuple):
    dynamics: Dynamics
    velocity: Dynamics
    cost: Cost
    units: Units
    update: Array


@dataclasses.dataclass(frozen=True)
class _Exploring(LinearController):
    def decide(self, params: Params, key: Key, memory: Estimate) -> Distribution:
        # Feedback that ran into the bounds would leave no noise to learn from.
        action = jnp.clip(self.action(params, memory), -params["limit"], params["limit"])
        return distrax.Normal(action, params["noise"])


@dataclasses.dataclass(frozen=True, kw_only=True)
class CertaintyEquivalence(BaseLearner[ModelConfig, CertaintyEquivalenceConfig]):
    def __post_init__(self) -> None:
        self.require_actions()
        self.shards.share("num_envs", self.config.num_envs)
        spec = self.env.spec
        for name, space in {"observation": spec.observation, "action": spec.action}.items():
            if not (isinstance(space, Box) and len(space.shape) == 1 and space.shape[0]):
                raise checks.UsageError(
                    f"A linear model needs a vector as the {name}, but this task's is {space}."
                )
        checks.count(2, horizon=spec.horizon)

    @functools.cached_property
    def agent(self) -> LinearController:
        return LinearController(self.network.width or 12 + 2 * sum(self._sizes))

    @property
    def steps_per_update(self) -> int:
        return self.config.num_envs * self._length

    @property
    def _length(self) -> int:
        return min(self.config.unroll_length, self.env.spec.horizon)

    @property
    def _sizes(self) -> tuple[int, int]:
        return self.env.spec.observation.zeros().size, self.env.spec.action.zeros().size

    @property
    def _half_range(self) -> Array:
        return jnp.asarray(action_units(self.env.spec.action)[1])  # type: ignore[arg-type]

    @property
    def _noise(self) -> Array:
        """That of exploration, which is also the unit in which the model measures actions."""
        return self.config.exploration * self._half_range

    def init(self, key: Key) -> ModelState:
        dynamics = Dynamics.random(key, self.agent.states, *self._sizes)
        units = Units(jnp.ones(len(dynamics.C), jnp.float32), jnp.ones((), jnp.float32))
        velocity, cost = optax.tree.zeros_like(dynamics), Cost.zero(sum(dynamics.B.shape))
        return ModelState(dynamics, velocity, cost, units, jnp.zeros((), jnp.int32))

    @jax.default_matmul_precision("highest")
    def params(self, state: ModelState) -> Params:
        return self._controller(state, kalman_filter(state.dynamics, self.config.lookahead))

    def _controller(self, state: ModelState, kalman: Filter) -> Params:
        """A `LinearController`'s parameters, in the task's units."""
        model, unit = state.dynamics, state.units.observation
        discount = self.discount_of(self.config.discount)
        feedback = linear_model.feedback(model, state.cost, discount, self.config.lookahead)
        return {
            "A": model.A,
            "B": model.B / self._noise[None],
            "C": model.C * unit[:, None],
            "kalman_gains": kalman.gains / unit[None, None],
            "feedback": jnp.where(jnp.isfinite(feedback), feedback, 0) * self._noise[:, None],
        }

    @jax.default_matmul_precision("highest")
    def step(self, key: Key, state: ModelState) -> tuple[ModelState, Metrics]:
        play_key, restart_key = jax.random.split(key)
        config, progress = self.config, self.progress(state)
        warmth = jnp.minimum(state.update.astype(jnp.float32) / _WARM_UP, 1)
        kalman = kalman_filter(state.dynamics, self._length)
        units, batch = self._as_batch(self._play(play_key, state, kalman), state, warmth)

        means, surprises = linear_model.filtered(state.dynamics, kalman, batch)
        fitted = linear_model.fit_dynamics(state.dynamics, kalman, batch, means)
        cost, misses = linear_model.fit_cost(batch, means)

        rate = config.learning_rate * annealed(config.schedule, progress)
        moved, cost = optax.incremental_update((fitted, cost), (state.dynamics, state.cost), rate)
        velocity = optax.tree.add(state.velocity, optax.tree.sub(moved, state.dynamics))
        velocity = optax.tree.scale(warmth * config.momentum, velocity)
        learnt = optax.tree.add(moved, velocity), velocity, cost
        # A fit that overflows is dropped. While there is time, the model then starts afresh.
        sound, fresh = jnp.isfinite(optax.tree.sum(learnt)), self.init(restart_key)
        kept = rollout.select(
            progress < 0.5, fresh[:3], state._replace(velocity=fresh.velocity)[:3]
        )
        metrics: Metrics = {
            "reward_error": batch.mean(jnp.abs(misses)) * units.cost,
            "transition_error": batch.mean(jnp.sqrt(summed(jnp.square(surprises)))),
            "steps_used": batch.used.mean(),
            "overflows": Tally((~sound).astype(jnp.int32)),
        }
        after = ModelState(*rollout.select(sound, learnt, kept), units, state.update + 1)  # type: ignore[call-arg]
        return after, metrics

    def _play(self, key: Key, state: ModelState, kalman: Filter) -> rollout.Transition:
        start_key, act_key = jax.random.split(self.shards.own(key))
        limit = jnp.where(state.update < _WARM_UP, 0, 0.9 * self._half_range)
        params = self._controller(state, kalman) | {"noise": self._noise, "limit": limit}
        policy = Policy(_Exploring(self.agent.states), params)
        size = self.shards.share("num_envs", self.config.num_envs)
        actors = rollout.start_batch(self.env, policy.agent, start_key, size)
        return rollout.collect(self.env, policy, act_key, actors, self._length)[1]

    def _as_batch(
        self, steps: rollout.Transition, state: ModelState, warmth: Array
    ) -> tuple[Units, Batch]:
        pool, observations = self.shards.mean, steps.percept.observation
        squares = pool(summed(jnp.square(observations), 1)) / observations.shape[1]
        early, costs = squares[:_FIRST_STEPS].mean(0), -steps.timestep.reward
        found = Units(jnp.sqrt(early), pool(jnp.abs(costs[:_FIRST_STEPS]).mean()))
        found = jax.tree.map(lambda unit: jnp.where(unit > 0, unit, 1), found)
        units = rollout.select(state.update == 0, found, state.units)
        # Until an unstable system is held, its late steps would drown the others in float32.
        growth = _FIRST_GROWTH + warmth * (_GROWTH - _FIRST_GROWTH)
        exploded = (squares > jnp.square(growth * found.observation)[None]).any(1)
        ended = steps.percept.first.at[0].set(False) | steps.diverged
        used = jnp.cumsum(exploded | (pool(ended.astype(jnp.float32).mean(1)) > 0)) == 0
        scaled = (
            observations / units.observation[None, None],
            steps.next_percept.action / self._noise[None, None],
            costs / units.cost,
        )
        arrays = rollout.select(used, scaled, optax.tree.zeros_like(scaled))
        return units, Batch(*arrays, used.astype(jnp.float32), pool)  # type: ignore[call-arg]
