"""brax environments, as `brax:NAME` or around an instance of your own."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from metaopt._utils import checks
from metaopt._utils.extras import require
from metaopt._utils.promotion import lenient_promotion
from metaopt.envs.adapters.common import AdaptedState, flatten, stable_types, time_step
from metaopt.rollout import MAX_HORIZON
from metaopt.types import Array, Box, Key, Spec, State, TimeStep

# These replay one cached first state, report time limits as terminations, or batch.
_TRAINING_WRAPPERS = ("AutoResetWrapper", "EpisodeWrapper", "VmapWrapper")


@dataclasses.dataclass(frozen=True, eq=False)
class BraxEnv:
    """A brax environment without its training wrappers. Actions run from -1 to 1.

    By name, it runs with `backend="mjx"`, as brax's other pipelines do not start with MuJoCo 4.2.
    brax's locomotion tasks differ from Gymnasium's, so their returns do not compare.

    Attributes:
        horizon: The time limit, which is a truncation. The environment's `done` terminates.
        observation_key: The entry to show, if observations are a dict.
    """

    env: Any
    _: dataclasses.KW_ONLY
    horizon: int = 1000
    observation_key: str = "state"
    spec: Spec = dataclasses.field(init=False, repr=False)

    slow_reset: ClassVar[bool] = True
    prevalidated: ClassVar[bool] = True

    def __post_init__(self) -> None:
        checks.count(1, MAX_HORIZON, horizon=self.horizon)
        if not all(hasattr(self.env, name) for name in ("reset", "step", "action_size")):
            raise checks.UsageError(f"{self.env!r} lacks `reset`, `step` or `action_size`.")
        layer = self.env
        while layer is not None:
            if type(layer).__name__.endswith(_TRAINING_WRAPPERS):
                raise checks.UsageError(
                    f"Pass the environment without {type(layer).__name__}, as `env.unwrapped`: "
                    "metaopt itself resets, limits and batches episodes."
                )
            layer = vars(layer).get("env")
        try:
            shown = jax.eval_shape(lambda: self._observe(self._reset_inner(jax.random.key(0))))
        except AttributeError as error:
            if type(error.obj).__name__ != "MjModel":
                raise
            raise checks.UsageError(
                f"This environment reads MjModel.{error.name}, which the installed MuJoCo lacks. "
                "If it runs on one of brax's own pipelines, build it with backend='mjx'."
            ) from error
        action = Box((int(self.env.action_size),), -1.0, 1.0)
        spec = Spec(observation=Box(shown.shape), action=action, horizon=self.horizon)
        object.__setattr__(self, "spec", spec)

    def reset(self, key: Key) -> tuple[AdaptedState, TimeStep]:
        inner = self._reset_inner(key)
        return AdaptedState.opening(inner, self._types), TimeStep.make(self._observe(inner))

    def step(self, key: Key, state: AdaptedState, action: Array) -> tuple[AdaptedState, TimeStep]:
        inner = self._step_inner(state.inner, action)
        state = state.advanced(inner)
        return state, time_step(
            f"{type(self.env).__name__}.step",
            self.spec.observation,
            self._observe(inner),
            reward=inner.reward,
            terminated=inner.done,
            truncated=state.steps >= self.horizon,
        )

    @functools.cached_property
    def _types(self) -> State:
        return stable_types(
            lambda: self._reset_inner(jax.random.key(0)),
            lambda inner: self._step_inner(inner, self.spec.action.zeros()),
        )

    def _reset_inner(self, key: Key) -> State:
        # Environments keep the key in their state, where a plain array is simpler to save.
        raw_key = jax.random.bits(key, jax.eval_shape(jax.random.PRNGKey, 0).shape, jnp.uint32)
        with jax.default_matmul_precision("highest"), lenient_promotion():
            return self.env.reset(raw_key)

    def _step_inner(self, inner: State, action: Array) -> State:
        copy = jax.tree.map(lambda leaf: leaf, inner)  # `step` writes into its dicts.
        with jax.default_matmul_precision("highest"), lenient_promotion():
            return self.env.step(copy, jnp.asarray(action, float))  # float64, in 64-bit mode.

    def _observe(self, inner: State) -> Array:
        if not isinstance(inner.obs, Mapping):
            return flatten(inner.obs)
        checks.choice("observation_key", self.observation_key, inner.obs)
        return flatten(inner.obs[self.observation_key])


def make(
    name: str, /, *, horizon: int = 1000, observation_key: str = "state", **options: Any
) -> BraxEnv:
    """Build a registered environment. Other options are its arguments.

    `backend` defaults to `mjx`: brax 0.14's own pipelines do not start with MuJoCo 4.2.
    """
    envs = require("brax.envs", "adapters")
    checks.choice("brax environment", name, envs._envs)  # brax has no public list.
    try:
        with lenient_promotion():
            env = envs.get_environment(name, **{"backend": "mjx", **options})
    except (TypeError, ValueError) as error:
        raise checks.UsageError(f"brax:{name}: {error}") from error
    return BraxEnv(env, horizon=horizon, observation_key=observation_key)
