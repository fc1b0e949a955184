"""Ordinary Gymnasium environments, as `gymnasium:ID`, a factory or an object of your own.

Copies run in a `SyncVectorEnv`, so give a single environment. Observations are flattened as in
Gymnasium, but for `Discrete` ones, and a space with no fixed size must be hidden with `hide`.
Actions may be `Discrete`, `Box`, `MultiDiscrete` or `MultiBinary`. A policy sees and gives these
flat forms, which count from 0. `info` is dropped.

`horizon` replaces the `TimeLimit`. With neither, training truncates after 10,000 steps, and scoring
refuses so long an episode. A factory that names `horizon` or `hide`, or takes `**kwargs`, gets
those options itself.

Each copy is seeded through `reset`, and so are the generators that it keeps as attributes. Draw
what all copies must share in `__init__`. An object is copied with your changes, and one that cannot
be copied is refused, so give a factory for it. A state can be stepped only once, together with
those that were reset with it, as `rollout.collect` and `rollout.run_episode` do.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium
import jax
import jax.numpy as jnp

from metaopt._utils import checks
from metaopt._utils.checks import UsageError
from metaopt._utils.fingerprints import fingerprint
from metaopt.envs import rules
from metaopt.envs.adapters.gymnasium_batches import HANDLE_SIZE, Batches
from metaopt.envs.adapters.gymnasium_checks import refuse_running_statistics
from metaopt.envs.adapters.gymnasium_copies import Factory, generators, layers
from metaopt.envs.adapters.gymnasium_spaces import Actions, Observations
from metaopt.envs.host_calls import host_call
from metaopt.rollout import MAX_HORIZON
from metaopt.types import Array, Key, Spec, TimeStep

DEFAULT_HORIZON = 10_000  # For an environment with no time limit of its own.
_HANDLE = jax.ShapeDtypeStruct((HANDLE_SIZE,), jnp.uint32)
_NUMBER, _FLAG = jax.ShapeDtypeStruct((), jnp.float32), jax.ShapeDtypeStruct((), bool)


class GymnasiumState(NamedTuple):
    handle: Array  # Names a simulation on the host, and the step that it has reached.
    ended: Array
    opening: Array  # Once the episode has ended, the first observation of the next one.


class GymnasiumEnv:
    """A Gymnasium environment that is stepped on the host, from inside compiled code.

    Each `reset` under `vmap` builds one of Gymnasium's vector environments. Its states must then
    be stepped together, and each only once, as Python objects cannot be rewound.

    Args:
        factory: Builds a new `gymnasium.Env` at each call.
        horizon: Episodes are truncated after this many steps, in place of the environment's
            `TimeLimit`. By default it is that limit, or 10,000 if there is none.
        hide: What the agent does not see: keys of a `Dict` observation, and entries of the
            rest once it is flattened.

    Example:
        >>> env = GymnasiumEnv(lambda: gymnasium.make("CartPole-v1"), hide=(1, 3))
        >>> env.spec.observation.shape
        (2,)
    """

    prevalidated = True
    on_host = True  # See `capabilities.HostEnvironment`.

    def __init__(
        self,
        factory: Factory,
        *,
        horizon: int | None = None,
        hide: Sequence[int | str] = (),
    ) -> None:
        self._factory = factory
        with factory() as sample:
            self._name = _description(sample)
            observations = Observations(sample.observation_space, hide)
            actions = Actions(sample.action_space)
            # A TimeLimit's `spec` is None around an unregistered environment.
            limits = [limit._max_episode_steps for limit in _time_limits(sample)]
            shared = generators(sample)
            if rules.are_current():
                refuse_running_statistics(factory, sample)
        is_default_horizon = horizon is None and not limits
        horizon = min(limits, default=DEFAULT_HORIZON) if horizon is None else horizon
        checks.count(1, MAX_HORIZON, horizon=horizon)
        if rules.are_current():
            factory = functools.partial(_with_time_limit, factory, horizon)
        self.spec = Spec(observation=observations.space, action=actions.space, horizon=int(horizon))
        self._batches = Batches(
            factory, observations, actions, shared, horizon, is_default_horizon=is_default_horizon
        )
        self._hide = observations.hidden
        self._observation = jax.eval_shape(observations.space.zeros)

    def __repr__(self) -> str:
        return f"GymnasiumEnv({self._name}, horizon={self.spec.horizon}, hide={self._hide})"

    def __fingerprint__(self) -> str:
        return self._fingerprint

    @functools.cached_property
    def _fingerprint(self) -> str:
        # Taken once: nothing of the simulations is compiled, so a later change needs no notice.
        return fingerprint((repr(self), self._factory))

    def reset(self, key: Key) -> tuple[GymnasiumState, TimeStep]:
        seed = jax.random.bits(key, (2,), jnp.uint32)
        handle, opening = host_call(self._batches.reset, (_HANDLE, self._observation), seed)
        return self.next_episode(GymnasiumState(handle, jnp.zeros((), bool), opening))

    def step(
        self, key: Key, state: GymnasiumState, action: Array
    ) -> tuple[GymnasiumState, TimeStep]:
        shape = self.spec.action.zeros().shape
        if jnp.shape(action) != shape:
            raise UsageError(
                f"action must have the shape {shape}, got {jnp.shape(action)}. Batch with jax.vmap."
            )
        results = _HANDLE, self._observation, self._observation, _NUMBER, _FLAG, _FLAG, _FLAG
        handle, observation, opening, reward, terminated, truncated, ended = host_call(
            self._batches.step, results, state.handle, state.ended, jnp.asarray(action)
        )
        timestep = TimeStep(observation, reward, terminated, truncated)
        return GymnasiumState(handle, ended, opening), timestep

    def next_episode(self, state: GymnasiumState) -> tuple[GymnasiumState, TimeStep]:
        return state._replace(ended=jnp.zeros_like(state.ended)), TimeStep.make(state.opening)

    def reconnect(self, state: GymnasiumState) -> tuple[GymnasiumState, Array]:
        handle, opening, lost = host_call(
            self._batches.reconnect, (_HANDLE, self._observation, _FLAG), state.handle
        )
        return state._replace(handle=handle, opening=opening), lost


def _description(env: gymnasium.Env) -> str:
    """Its wrappers, name and arguments, by which a run tells it from another environment."""
    arguments = env.unwrapped.spec.kwargs if env.unwrapped.spec else {}
    return ", ".join([str(env), *(f"{name}={value!r}" for name, value in arguments.items())])


def _time_limits(env: gymnasium.Env) -> list[Any]:
    return [layer for layer in layers(env) if isinstance(layer, gymnasium.wrappers.TimeLimit)]


def _with_time_limit(factory: Factory, horizon: int) -> gymnasium.Env:
    """A new environment in which no time limit is shorter than `horizon`."""
    env = factory()
    for limit in _time_limits(env):
        limit._max_episode_steps = max(limit._max_episode_steps, horizon)
    return env


def make(
    name: str, /, *, horizon: int | None = None, hide: Sequence[int | str] = (), **options: Any
) -> GymnasiumEnv:
    """Build a registered environment. Other options go to `gymnasium.make`."""
    if horizon is not None:
        checks.count(1, MAX_HORIZON, horizon=horizon)
        options["max_episode_steps"] = horizon
    try:
        gymnasium.make(name, **options).close()
    except (gymnasium.error.Error, ModuleNotFoundError) as error:
        raise UsageError(f"gymnasium:{name}: {error}") from error
    except TypeError as error:
        if not any(repr(option) in str(error) for option in options):
            raise
        raise UsageError(
            f"gymnasium:{name}: {error}. Besides its own arguments, it takes `horizon` and `hide`."
        ) from error
    factory = functools.partial(gymnasium.make, name, **options)
    return GymnasiumEnv(factory, hide=hide)
