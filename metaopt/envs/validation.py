"""Check what a user's environment returns, so that a mistake is named before training."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from metaopt._utils.checks import UsageError
from metaopt._utils.fingerprints import notice_changes
from metaopt._utils.subclasses import follows
from metaopt.capabilities import Capabilities
from metaopt.envs import rules
from metaopt.envs.sampling import random_action
from metaopt.spaces import HUGE
from metaopt.types import Array, Box, Environment, Key, Spec, State, TimeStep

_EPISODES = 32
_STEPS = 100


def check_environment(origin: str, env: Any) -> None:
    """Refuse what is no `Environment`. `origin` begins the message, as in "f returned"."""
    if hasattr(env, "observation_space") and not isinstance(getattr(env, "spec", None), Spec):
        raise UsageError(
            f"{origin} {env!r}, which is no gymnasium.Env. Convert an environment of the old Gym "
            "with shimmy, and wrap one of gymnax in metaopt.envs.adapters.gymnax.GymnaxEnv."
        )
    if not follows(env, Environment):
        raise UsageError(f"{origin} {env!r}, which lacks `spec`, `reset` or `step`.")
    if not isinstance(env.spec, Spec):
        raise UsageError(f"{origin} {env!r}, whose `spec` is no metaopt.types.Spec.")
    notice_changes(env)
    if rules.are_current() and not Capabilities(env).prevalidated:
        validate(env)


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

    def reset_and_step() -> None:
        key = jax.random.key(0)
        state, first = checked(reset, env.reset(key))
        given = jax.tree.map(lambda leaf: leaf, state)  # `step` may write into its dicts.
        later, second = checked(step, env.step(key, given, env.spec.action.zeros()))
        require_same_shapes(reset, state, step, later)
        pairs = _paired_leaves(state, later)
        if not env.spec.forecast:
            pairs.append(("observation", first, jnp.where(True, first, second)))
        for name, a, b in pairs:
            if a.dtype != b.dtype and not jax.typeof(a).weak_type:
                raise UsageError(f"{reset} returns {name} as {a.dtype}, but {step} as {b.dtype}.")

    jax.eval_shape(reset_and_step)


def _check_values(env: Environment) -> None:
    space = env.spec.observation
    # Only a choice can be out of range. A Box is only checked for being finite at a reset.
    steps = 0 if isinstance(space, Box) else min(env.spec.horizon, _STEPS)

    def play(key: Key) -> tuple[Array, Array, Array]:
        def advance(carry: tuple[State, Array], key: Key) -> tuple[tuple[State, Array], tuple]:
            state, running = carry
            action_key, step_key = jax.random.split(key)
            action = env.spec.action.clip(random_action(action_key, env.spec.action))
            state, timestep = env.step(step_key, state, action)
            reward = jnp.where(running, timestep.reward, 0)
            running &= ~timestep.last & jnp.isfinite(timestep.observation).all()
            wrong = running & ~space.readable(timestep.observation)
            return (state, running), (timestep.observation, wrong, reward)

        state, first = env.reset(key)
        shown = jnp.asarray(first.observation)[None]
        wrong = ~space.readable(first.observation)[None]
        if not steps:
            return shown, wrong, jnp.zeros(0)
        later = jax.lax.scan(advance, (state, jnp.asarray(True)), jax.random.split(key, steps))[1]
        return jnp.concatenate([shown, later[0]]), jnp.concatenate([wrong, later[1]]), later[2]

    trial = jax.jit(lambda: jax.vmap(play)(jax.random.split(jax.random.key(0), _EPISODES)))
    shown, wrong, rewards = trial()
    if isinstance(wrong, jax.core.Tracer):  # It is being built inside compiled code.
        return
    shown, wrong, rewards = np.asarray(shown), np.asarray(wrong), np.asarray(rewards, float)
    # It would count as a divergence, which may cost less than the steps that it cuts off.
    if (penalties := rewards[np.isfinite(rewards) & (rewards <= -HUGE)]).size:
        raise UsageError(
            f"{type(env).__name__}.step returned the reward {penalties[0]:.3g}, but one beyond "
            f"±{HUGE:g} marks a simulation that broke down. Make the penalty smaller."
        )
    if wrong.all() if isinstance(space, Box) else wrong.any():
        episode, time = np.argwhere(wrong)[0]
        raise UsageError(
            f"{type(env).__name__}.{'step' if time else 'reset'} returned the observation "
            f"{shown[episode, time]}, which is not in {space}."
            + ("" if isinstance(space, Box) else " Choices are whole numbers, counted from 0.")
        )


def described(value: Any) -> str:
    """A value with each array as its type and shape, as in `(float32 of shape (2,), {})`."""

    class Shown(str):
        __repr__ = str.__str__

    def leaf(x: Any) -> Any:
        return Shown(f"{x.dtype} of shape {x.shape}") if hasattr(x, "shape") else x

    return f"{jax.tree.map(leaf, value)!r:.300}"


def unpacked(method: str, result: Any, *names: str) -> tuple[Any, ...]:
    """`result`, which must be a tuple with an entry for each name."""
    if not isinstance(result, tuple | list) or len(result) != len(names):
        raise UsageError(f"{method} must return ({', '.join(names)}), got {described(result)}.")
    return tuple(result)


def require_single(method: str, **values: Any) -> None:
    for name, value in values.items():
        sizes = [np.size(leaf) for leaf in jax.tree.leaves(value)]
        if sizes != [1] or isinstance(value, dict):
            advice = " Add up several objectives with weights." if name == "reward" else ""
            raise UsageError(
                f"{method} must return one number as `{name}`, got {described(value)}.{advice}"
            )


def require_same_shapes(reset: str, first: State, step: str, later: State) -> None:
    """A compiled loop carries one structure of arrays, whose shapes cannot change."""
    structure: Any = jax.tree.structure(first)
    if structure != jax.tree.structure(later):
        raise UsageError(
            f"{reset} and {step} must return a state of one structure, got {described(first)} and "
            f"{described(later)}."
        )
    for name, a, b in _paired_leaves(first, later):
        if a.shape != b.shape:
            raise UsageError(
                f"{reset} returns {name} with the shape {a.shape}, but {step} with {b.shape}."
            )


def _paired_leaves(first: State, later: State) -> list[tuple[str, Any, Any]]:
    pairs = zip(jax.tree.leaves_with_path(first), jax.tree.leaves(later), strict=True)
    return [(f"state{jax.tree_util.keystr(path)}", a, b) for (path, a), b in pairs]
