"""What decides when a task's episodes terminate, read from its traced program without running it.

Where the program cannot tell, as with a Python simulator, the answer is that it might.
"""

import jax

from metaopt.capabilities import Capabilities
from metaopt.types import Array, Environment, Key, State


def by_choice(env: Environment) -> bool:
    """Whether the agent's actions can change when an episode terminates."""
    return _varies(env, with_key=False)


def by_choice_or_chance(env: Environment) -> bool:
    """Whether episodes can terminate other than at a fixed step."""
    return _varies(env, with_key=True)


def _varies(env: Environment, with_key: bool) -> bool:
    if Capabilities(env).on_host:
        return True

    def terminations(key: Key, action: Array) -> Array:
        def step(state: State, _: None) -> tuple[State, Array]:
            state, timestep = env.step(key, state, action)
            return state, timestep.terminated

        return jax.lax.scan(step, env.reset(key)[0], length=env.spec.horizon)[1]

    # vmap follows a mapped input through the whole loop, and objects if it reaches this output.
    shared = jax.vmap(terminations, in_axes=(0 if with_key else None, 0), out_axes=None)
    key = jax.random.key(0)
    try:
        jax.eval_shape(shared, key[None] if with_key else key, env.spec.action.zeros()[None])
    except ValueError:
        return True
    return False
