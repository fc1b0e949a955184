"""Choose a physics back end. Each is imported only when it is chosen.

On `mjx` and `warp`, the built-in robots take 10 solver iterations and 8 of the line search, since
the slowest solve holds up the whole batch, and Humanoid takes Newton's method, as neither has PGS.
On every back end a robot is moved back to the origin before each step, along the coordinates that
it does not observe, which keeps float32 accurate.

A simulation has diverged if MuJoCo warned or failed, an action was not finite or beyond 1e10, or a
velocity passed 1e4 or a position 1e10. It then shows an observation of NaN. Building a task turns
MuJoCo's warnings off for the whole process, and `mujoco.MjLogConfig` turns them back on.
"""

import contextlib
import contextvars
from collections.abc import Iterator

import jax

from metaopt._utils import checks
from metaopt._utils.extras import require
from metaopt.envs.control.physics.scene import Physics, Scene

BACKENDS = ("auto", "native", "mjx", "warp")
_AUTO = contextvars.ContextVar[str | None]("auto", default=None)


@contextlib.contextmanager
def auto_means(backend: str | None) -> Iterator[None]:
    """Build tasks on the back end that a run trained on, also those whose factory takes none."""
    token = _AUTO.set(backend if backend in BACKENDS else None)
    try:
        yield
    finally:
        _AUTO.reset(token)


def resolve_backend(backend: str) -> str:
    """`auto` is `native` on CPU and `mjx` elsewhere. Finding out starts JAX's backend."""
    checks.choice("backend", backend, BACKENDS)
    if backend != "auto":
        return backend
    return _AUTO.get() or ("native" if jax.default_backend() == "cpu" else "mjx")


def make_physics(scene: Scene, backend: str) -> Physics:
    backend = resolve_backend(backend)
    if backend == "native":
        require("mujoco.batch", "control")
        from metaopt.envs.control.physics.native import NativePhysics

        return NativePhysics(scene)
    require("mujoco.mjx", "control")
    if backend == "warp":
        require("warp", "warp")
        from metaopt.envs.control.physics.warp import WarpPhysics

        return WarpPhysics(scene)
    from metaopt.envs.control.physics.mjx import MjxPhysics

    return MjxPhysics(scene)
