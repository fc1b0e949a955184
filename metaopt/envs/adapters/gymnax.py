"""gymnax environments, as `gymnax:NAME` or around an instance of your own."""

import dataclasses
import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from metaopt._utils import checks
from metaopt._utils.extras import require
from metaopt._utils.promotion import lenient_promotion
from metaopt.envs import rules
from metaopt.envs.adapters.common import AdaptedState, flatten, stable_types, time_step
from metaopt.envs.validation import unpacked, validate
from metaopt.rollout import MAX_HORIZON
from metaopt.types import Array, Box, Discrete, Key, Space, Spec, State, TimeStep


@dataclasses.dataclass(frozen=True, eq=False)
class GymnaxEnv:
    """A gymnax environment with its parameters, by default its `default_params`.

    Only `reset_env` and `step_env` are called, as gymnax's `step` would reset by itself.
    `max_steps_in_episode` is the horizon. A Discrete observation stays one, which networks read
    one-hot, and any other becomes a float32 vector.

    Attributes:
        discrete_observations: If false, a Discrete observation becomes one float.
    """

    env: Any
    params: Any = None
    discrete_observations: bool | None = None

    prevalidated: ClassVar[bool] = True

    def __post_init__(self) -> None:
        base = require("gymnax.environments.environment", "adapters").Environment
        if not hasattr(base, "is_truncated"):
            raise checks.UsageError("gymnax before 1.1 reports time limits as terminations.")
        if not isinstance(self.env, base):
            raise checks.UsageError(
                f"Expected a gymnax Environment with no wrapper around it, got {self.env!r}."
            )
        if self.params is None:
            object.__setattr__(self, "params", self.env.default_params)
        limit = self.params.max_steps_in_episode  # A float, in one of gymnax's own.
        checks.number("horizon", limit, lambda x: 1 <= x <= MAX_HORIZON, f"1 to {MAX_HORIZON:,}")
        _action_space(self.env.action_space(self.params))
        if self.discrete_observations is not None:
            checks.flag(discrete_observations=self.discrete_observations)
        if self.discrete_observations and not self._categories:
            raise checks.UsageError("discrete_observations needs a Discrete observation space.")
        if not rules.are_current():
            return
        self._refuse_unused_methods()
        if self.discrete_observations is None and self._categories:
            object.__setattr__(self, "discrete_observations", True)
        if self.discrete_observations:
            validate(self)

    def _refuse_unused_methods(self) -> None:
        for name in ("reset", "step"):
            if not getattr(self.env, name).__module__.startswith("gymnax."):
                raise checks.UsageError(
                    f"{type(self.env).__name__} has its own `{name}`, but only `{name}_env` is "
                    "called. Make the change there."
                )

    @functools.cached_property
    def spec(self) -> Spec:
        with jax.ensure_compile_time_eval():  # gymnax builds its bounds as JAX arrays.
            action = _action_space(self.env.action_space(self.params))
        shown = Discrete(self._categories) if self.discrete_observations else Box(self._shape)
        return Spec(observation=shown, action=action, horizon=int(self.params.max_steps_in_episode))

    def reset(self, key: Key) -> tuple[AdaptedState, TimeStep]:
        observation, inner = self._reset_inner(key)
        return AdaptedState.opening(inner, self._types), TimeStep.make(self._observe(observation))

    def step(self, key: Key, state: AdaptedState, action: Array) -> tuple[AdaptedState, TimeStep]:
        observation, inner, reward, terminated, _ = self._step_inner(key, state.inner, action)
        state = state.advanced(inner)
        truncated = state.steps >= self.spec.horizon
        # gymnax's own rule reads the state's `time`, which some states lack.
        if hasattr(inner, "time") or not self.env.is_truncated.__module__.startswith("gymnax."):
            truncated |= self.env.is_truncated(inner, self.params)
        return state, time_step(
            f"{type(self.env).__name__}.step_env",
            self.spec.observation,
            self._observe(observation),
            reward=reward,
            terminated=terminated,
            truncated=truncated,
        )

    @functools.cached_property
    def _categories(self) -> int:
        """The size of a Discrete observation space, if observations are single numbers, or 0."""
        try:
            space = self.env.observation_space(self.params)
        except NotImplementedError:
            return 0
        spaces = require("gymnax.environments.spaces", "adapters")
        return int(space.n) if isinstance(space, spaces.Discrete) and self._shape == (1,) else 0

    @property
    def _shape(self) -> tuple[int, ...]:
        return jax.eval_shape(lambda: flatten(self._reset_inner(jax.random.key(0))[0])).shape

    @functools.cached_property
    def _types(self) -> State:
        key, zeros = jax.random.key, self.spec.action.zeros
        return stable_types(
            lambda: self._reset_inner(key(0))[1],
            lambda inner: self._step_inner(key(0), inner, zeros())[1],
        )

    def _reset_inner(self, key: Key) -> tuple:
        with lenient_promotion():
            result = self.env.reset_env(key, self.params)
        return unpacked(f"{type(self.env).__name__}.reset_env", result, "observation", "state")

    def _step_inner(self, key: Key, inner: State, action: Array) -> tuple:
        action = jnp.reshape(action, self.env.action_space(self.params).shape)
        with lenient_promotion():
            result = self.env.step_env(key, inner, action, self.params)
        names = "observation", "state", "reward", "terminated", "info"
        return unpacked(f"{type(self.env).__name__}.step_env", result, *names)

    def _observe(self, observation: Any) -> Array:
        if self.discrete_observations:
            value = jnp.reshape(observation, ())
            index = value.astype(jnp.int32)
            return jnp.where(index == value, index, -1)  # A fraction is no choice.
        return flatten(observation)


def _action_space(space: Any) -> Space:
    spaces = require("gymnax.environments.spaces", "adapters")
    if isinstance(space, spaces.Discrete):
        return Discrete(int(space.n))
    if not isinstance(space, spaces.Box):
        raise checks.UsageError(f"Actions must be Discrete or Box, got {type(space).__name__}.")
    low, high = (
        tuple(np.broadcast_to(np.asarray(bound, float), space.shape).ravel().tolist())
        for bound in (space.low, space.high)
    )
    return Box((len(low),), low, high)


def make(
    name: str,
    /,
    *,
    horizon: int | None = None,
    discrete_observations: bool | None = None,
    **options: Any,
) -> GymnaxEnv:
    """Build a registered environment. An option is a field of its parameters or an argument."""
    gymnax = require("gymnax", "adapters")
    checks.choice("gymnax environment", name, gymnax.registered_envs)
    if horizon is not None:
        options["max_steps_in_episode"] = horizon
    build = lenient_promotion()(gymnax.make)
    env, params = build(name)
    fields = [field.name for field in dataclasses.fields(params)]
    arguments = {option: options.pop(option) for option in list(options) if option not in fields}
    if arguments:
        try:
            env, params = build(name, **arguments)
        except TypeError as error:
            raise checks.UsageError(
                f"gymnax:{name}: {error}. Its parameters are {', '.join(fields)}."
            ) from error
    return GymnaxEnv(env, params.replace(**options), discrete_observations)
