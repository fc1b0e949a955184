"""Try out a user's JAX environment, so that a mistake in it is named before training."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from metaopt._utils.checks import UsageError
from metaopt.capabilities import Capabilities
from metaopt.envs.outputs import described, require_same_shapes, unpacked
from metaopt.types import Array, Box, Discrete, Environment, Key, State, TimeStep

_EPISODES = 32
_STEPS = 100


def validate(env: Environment) -> None:
    """Trace `reset` and `step` for their shapes, and run them briefly if that is cheap."""
    _check_shapes(env)
    capabilities = Capabilities(env)
    if not (capabilities.on_host or capabilities.slow_reset or env.spec.forecast):
        _check_values(env)


def _check_shapes(env: Environment) -> None:
    reset, step = f"{type(env).__name__}.reset", f"{type(env).__name__}.step"

    def checked(method: str, result: Any) -> tuple[State, Array]:
        state, timestep = unpacked(method, result, "state", "TimeStep")
        if not isinstance(timestep, TimeStep):
            raise UsageError(f"{method} must return (state, TimeStep), got {described(result)}.")
        wanted = dict.fromkeys(TimeStep._fields, ()) | {
            "observation": env.spec.observation.zeros().shape
        }
        for name, value in timestep._asdict().items():
            if isinstance(value, dict | list | tuple | None) or np.shape(value) != wanted[name]:
                raise UsageError(
                    f"{method} must return `{name}` as an array of the shape {wanted[name]}, got "
                    f"{described(value)}."
                )
        return jax.tree.map(jnp.asarray, state), jnp.asarray(timestep.observation)

    def both() -> None:
        key = jax.random.key(0)
        state, first = checked(reset, env.reset(key))
        given = jax.tree.map(lambda leaf: leaf, state)  # `step` may write into its dicts.
        later, second = checked(step, env.step(key, given, env.spec.action.zeros()))
        require_same_shapes(reset, state, step, later, "state")
        pairs = [
            (f"state{jax.tree_util.keystr(path)}", a, b)
            for (path, a), b in zip(
                jax.tree.leaves_with_path(state), jax.tree.leaves(later), strict=True
            )
        ]
        if not env.spec.forecast:
            pairs.append(("observation", first, jnp.where(True, first, second)))
        for name, a, b in pairs:
            if a.dtype != b.dtype and not jax.typeof(a).weak_type:
                raise UsageError(f"{reset} returns {name} as {a.dtype}, but {step} as {b.dtype}.")

    jax.eval_shape(both)


def _check_values(env: Environment) -> None:
    space = env.spec.observation
    # Only a choice can be out of range. A Box is only checked for being finite at a reset.
    steps = 0 if isinstance(space, Box) else min(env.spec.horizon, _STEPS)

    def play(key: Key) -> tuple[Array, Array]:
        def advance(carry: tuple[State, Array], key: Key) -> tuple[tuple[State, Array], tuple]:
            state, running = carry
            action_key, step_key = jax.random.split(key)
            state, timestep = env.step(step_key, state, _random_action(env, action_key))
            running &= ~timestep.last & jnp.isfinite(timestep.observation).all()
            wrong = running & ~space.readable(timestep.observation)
            return (state, running), (timestep.observation, wrong)

        state, first = env.reset(key)
        shown, wrong = (
            jnp.asarray(first.observation)[None],
            ~space.readable(first.observation)[None],
        )
        if not steps:
            return shown, wrong
        later = jax.lax.scan(advance, (state, jnp.asarray(True)), jax.random.split(key, steps))[1]
        return jnp.concatenate([shown, later[0]]), jnp.concatenate([wrong, later[1]])

    shown, wrong = jax.jit(lambda: jax.vmap(play)(jax.random.split(jax.random.key(0), _EPISODES)))()
    if isinstance(wrong, jax.core.Tracer):  # It is being built inside compiled code.
        return
    shown, wrong = np.asarray(shown), np.asarray(wrong)
    if wrong.all() if isinstance(space, Box) else wrong.any():
        episode, time = np.argwhere(wrong)[0]
        raise UsageError(
            f"{type(env).__name__}.{'step' if time else 'reset'} returned the observation "
            f"{shown[episode, time]}, which is not in {space}."
            + ("" if isinstance(space, Box) else " Choices are whole numbers, counted from 0.")
        )


def _random_action(env: Environment, key: Key) -> Array:
    space = env.spec.action
    if isinstance(space, Box):
        return space.clip(jax.random.normal(key, space.shape))
    sizes = np.array(space.size if isinstance(space, Discrete) else space.sizes)
    return jax.random.randint(key, sizes.shape, 0, sizes, jnp.int32)
