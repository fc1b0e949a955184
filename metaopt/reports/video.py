"""A video of one episode of a control task."""

import contextlib
import copy
import ctypes.util
import importlib
import os
import subprocess
import sys
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from metaopt._utils.checks import UsageError
from metaopt._utils.extras import require
from metaopt._utils.files import MARK, PARTIAL_SUFFIX
from metaopt.envs.control.locomotion import Locomotion
from metaopt.envs.control.pendulum import Pendulum
from metaopt.envs.mjcf import MjcfEnv
from metaopt.reports import outputs
from metaopt.rollout import run_episode
from metaopt.types import Environment, Key, Policy, State

WIDTH, HEIGHT = 480, 368  # H.264 wants multiples of 16.
_FRAMES_PER_SECOND = 30  # Steps are skipped to come near this, and the video plays in real time.
_GET_OPENGL = (
    "Install OSMesa (on Debian or Ubuntu: apt install libosmesa6), or set MUJOCO_GL=egl on a "
    "machine with a GPU driver."
)


def write_video(env: Environment, policy: Policy, key: Key, path: str | Path) -> None:
    """Play one episode with the policy's mode action, and write it to an .mp4 file.

    It needs the extra `video`, and OpenGL for MuJoCo. On Linux without a display, OSMesa is used if
    it is installed, and otherwise EGL, which is untested. `MUJOCO_GL` overrides that.
    """
    path = Path(path)
    if not isinstance(env, Locomotion | MjcfEnv | Pendulum):
        raise UsageError("Only the control tasks and MJCF models can be filmed.")
    if path.suffix.lower() != ".mp4" or path.is_dir():
        raise UsageError(f"A video is written to a file that ends in .mp4, got {path}.")
    outputs.check_replaceable(path)
    ffmpeg = _find_ffmpeg()
    path.parent.mkdir(parents=True, exist_ok=True)
    seconds = (env if isinstance(env, Pendulum) else env.physics.scene).seconds_per_step
    stride = max(1, round(1 / (_FRAMES_PER_SECOND * seconds)))
    rate = 1 / (stride * seconds)
    if isinstance(env, Pendulum):
        _encode(ffmpeg, map(_draw_pendulum, _play(env, policy, key).angle[::stride]), rate, path)
        return
    with _opengl():
        poses = env.poses(_play(env, policy, key))[::stride]
        with contextlib.closing(_render(env.physics.scene.model, poses)) as frames:
            _encode(ffmpeg, frames, rate, path)


def _play(env: Environment, policy: Policy, key: Key) -> State:
    """The states [time] of one episode, on the host."""

    def play(policy: Policy, key: Key) -> tuple[State, jax.Array]:
        transitions, mask = run_episode(env, policy, key, greedy=True)
        return transitions.actor.env_state, mask.sum()

    states, length = jax.device_get(jax.jit(play)(policy, key))
    return jax.tree.map(lambda leaf: leaf[:length], states)


def _find_ffmpeg() -> str:
    try:
        return require("imageio_ffmpeg", "video").get_ffmpeg_exe()
    except RuntimeError as error:
        raise UsageError("No ffmpeg was found. Install it, as with: apt install ffmpeg") from error


def _encode(ffmpeg: str, frames: Iterable[np.ndarray], rate: float, path: Path) -> None:
    # imageio's own writer forks this multithreaded process, and ignores ffmpeg's exit status.
    partial = path.absolute().with_name(path.name + PARTIAL_SUFFIX)
    source = f"-f rawvideo -pix_fmt rgb24 -s {WIDTH}x{HEIGHT} -r {rate:.4f} -i -"
    target = "-vcodec libx264 -pix_fmt yuv420p -f mp4 -movflags +faststart -y"
    command = [ffmpeg, "-loglevel", "error", *source.split(), *target.split()]
    command += ["-metadata", f"comment={MARK}", str(partial)]
    try:
        with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            assert process.stdin is not None
            with contextlib.suppress(BrokenPipeError):  # ffmpeg gave up, and says why below.
                process.stdin.writelines(frame.tobytes() for frame in frames)
            complaint = process.communicate()[1].decode(errors="replace").strip()
        if process.returncode:
            raise OSError(f"ffmpeg could not write {path}: {complaint}")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _draw_pendulum(angle: float) -> np.ndarray:
    x, y = np.arange(WIDTH) - WIDTH / 2, HEIGHT / 2 - np.arange(HEIGHT)[:, None]
    right, up = -np.sin(angle), np.cos(angle)
    along = np.clip(x * right + y * up, 0, 0.4 * HEIGHT)
    rod = np.hypot(x - along * right, y - along * up) - 12
    axle = np.hypot(x, y) - 5
    frame = np.full((HEIGHT, WIDTH, 3), 255.0)
    for distance, colour in ((rod, (43, 108, 176)), (axle, (26, 32, 44))):
        frame += np.clip(0.5 - distance, 0, 1)[..., None] * (colour - frame)
    return frame.astype(np.uint8)


def _context_module() -> str:
    """MuJoCo's own choice where the user made one or has a display, or else a headless one."""
    chosen = any(os.environ.get(name) for name in ("MUJOCO_GL", "DISPLAY", "WAYLAND_DISPLAY"))
    if chosen or sys.platform != "linux":
        return "mujoco"
    for library in ("OSMesa", "EGL"):
        if ctypes.util.find_library(library):
            return f"mujoco.{library.lower()}"
    raise UsageError(f"A video of a MuJoCo task needs an OpenGL library. {_GET_OPENGL}")


@contextlib.contextmanager
def _opengl() -> Iterator[None]:
    module = _context_module()
    try:
        context = importlib.import_module(module).GLContext(WIDTH, HEIGHT)
        context.make_current()
    except Exception as error:  # Each OpenGL binding has its own ways to fail.
        raise UsageError(f"OpenGL did not start ({error}). {_GET_OPENGL}") from error
    try:
        yield
    finally:
        context.free()


def _render(model: Any, poses: np.ndarray) -> Generator[np.ndarray, None, None]:
    mujoco = require("mujoco", "control")
    model = _for_filming(mujoco, model)
    data, scene = mujoco.MjData(model), mujoco.MjvScene(model, maxgeom=model.ngeom + 1000)
    camera, option = mujoco.MjvCamera(), mujoco.MjvOption()
    mujoco.mjv_defaultFreeCamera(model, camera)
    if model.ncam:  # In Gymnasium's models, the first camera follows the robot.
        camera.type, camera.fixedcamid = mujoco.mjtCamera.mjCAMERA_FIXED, 0
    try:
        context = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_100)
    except mujoco.FatalError as error:
        raise UsageError(f"OpenGL did not start ({error}). {_GET_OPENGL}") from error
    try:
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, context)
        viewport, frame = mujoco.MjrRect(0, 0, WIDTH, HEIGHT), np.empty((HEIGHT, WIDTH, 3), "uint8")
        for pose in poses:
            data.qpos[:] = pose
            mujoco.mj_forward(model, data)
            mujoco.mjv_updateScene(
                model, data, option, None, camera, mujoco.mjtCatBit.mjCAT_ALL, scene
            )
            mujoco.mjr_render(viewport, scene, context)
            mujoco.mjr_readPixels(frame, None, viewport, context)
            yield frame[::-1]
    finally:
        context.free()


def _for_filming(mujoco: Any, model: Any) -> Any:
    model = copy.copy(model)
    model.vis.global_.offwidth, model.vis.global_.offheight = WIDTH, HEIGHT
    # Shadows and reflections take most of a software renderer's time.
    model.vis.quality.shadowsize = 0
    model.mat_reflectance[:] = 0
    # Planes collide without end but are drawn with an edge, which a good runner soon passes.
    planes = (model.geom_type == mujoco.mjtGeom.mjGEOM_PLANE) & (model.geom_size[:, 0] > 0)
    for plane in np.flatnonzero(planes):
        material = model.geom_matid[plane]
        if material >= 0:
            model.mat_texuniform[material], model.mat_texrepeat[material] = True, 1.5
        model.geom_size[plane] = 0, 0, 1
    return model
