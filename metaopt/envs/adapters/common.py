"""What the adapters share: a step count beside the other library's state, and fixed types."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from metaopt._utils.checks import UsageError
from metaopt._utils.promotion import lenient_promotion
from metaopt.envs.validation import require_same_shapes, require_single
from metaopt.types import Array, Space, State, TimeStep


class AdaptedState(NamedTuple):
    inner: State
    steps: Array

    @classmethod
    def opening(cls, inner: State, types: State) -> "AdaptedState":
        return cls(_typed_like(inner, types), jnp.zeros((), jnp.int32))

    def advanced(self, inner: State) -> "AdaptedState":
        return AdaptedState(_typed_like(inner, self.inner), self.steps + 1)


def stable_types(reset: Callable[[], State], step: Callable[[State], State]) -> State:
    """A state's shapes, with dtypes that hold whatever `reset` and any later `step` write.

    A compiled loop needs fixed types, but a reset may write the integer 0 where steps write floats.
    """

    def widened(old: Any, new: Any) -> jax.ShapeDtypeStruct:
        with lenient_promotion():  # The promotion that the library would get on its own.
            dtype = old.dtype if old.dtype == new.dtype else jnp.result_type(old.dtype, new.dtype)
        return jax.ShapeDtypeStruct(old.shape, dtype)

    first = jax.eval_shape(reset)
    types = jax.tree.map(widened, first, first)
    while True:  # One step can pass a wider type on to the next.
        later = jax.eval_shape(step, types)
        require_same_shapes("reset", types, "step", later)
        wider = jax.tree.map(widened, types, later)
        if jax.tree.leaves(wider) == jax.tree.leaves(types):
            return types
        types = wider


def _typed_like(state: State, model: State) -> State:
    # These libraries leave Python scalars in their states, whose weak types would compile twice.
    return jax.tree.map(lambda leaf, like: jnp.asarray(leaf, like.dtype), state, model)


def time_step(method: str, space: Space, observation: Array, **outcome: Any) -> TimeStep:
    """What a library's step returned, in which one number may come as an array of one."""
    require_single(method, **outcome)
    if observation.shape != (shape := space.zeros().shape):
        raise UsageError(
            f"{method} returns an observation that flattens to the shape {observation.shape}, "
            f"but the reset one of {shape}."
        )
    return TimeStep.make(observation, **{name: jnp.reshape(x, ()) for name, x in outcome.items()})


def flatten(observation: Any) -> Array:
    """Any pytree of arrays as one float32 vector."""
    return ravel_pytree(jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.float32), observation))[0]
