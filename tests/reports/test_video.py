import ctypes.util
import dataclasses
import shutil
import sys

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from metaopt._utils.checks import UsageError
from metaopt.envs.registry import make_env
from metaopt.reports import video
from metaopt.types import Policy

imageio_ffmpeg = pytest.importorskip("imageio_ffmpeg")

KEY = jax.random.key(0)
pytestmark = pytest.mark.filterwarnings("ignore:os.fork")  # From the reader below.


@dataclasses.dataclass(frozen=True)
class Pusher:
    size: int

    def initial_memory(self):
        return ()

    def observe(self, params, key, memory, percept):
        return memory

    def decide(self, params, key, memory):
        return distrax.MultivariateNormalDiag(jnp.ones(self.size), jnp.ones(self.size))


def film(task, path, horizon=10):
    env = make_env(task, horizon=horizon)
    video.write_video(env, Policy(Pusher(*env.spec.action.shape)), KEY, path)


def read(path):
    reader = imageio_ffmpeg.read_frames(str(path))
    rate = next(reader)["fps"]
    frames = np.array([np.frombuffer(frame, np.uint8) for frame in reader], float)
    return frames.reshape(-1, video.HEIGHT, video.WIDTH, 3), rate


@pytest.fixture
def headless(monkeypatch):
    pytest.importorskip("mujoco")
    monkeypatch.setattr(sys, "platform", "linux")
    for name in ("MUJOCO_GL", "DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)


def test_the_pendulum_is_drawn_at_its_angle_in_real_time(tmp_path):
    film("pendulum", tmp_path / "new" / "swing.mp4")
    frames, rate = read(tmp_path / "new" / "swing.mp4")
    assert (len(frames), rate) == (10, 20)
    rows, columns = np.nonzero(frames[0, ..., 0] < 128)
    direction = np.array([video.HEIGHT / 2 - rows.mean(), video.WIDTH / 2 - columns.mean()])
    cosine_and_sine = make_env("pendulum").reset(jax.random.split(KEY)[0])[1].observation[:2]
    np.testing.assert_allclose(direction / np.linalg.norm(direction), cosine_and_sine, atol=0.02)
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["swing.mp4"]


@pytest.mark.skipif(not ctypes.util.find_library("OSMesa"), reason="needs OSMesa")
@pytest.mark.slow
def test_a_headless_machine_films_a_robot_until_it_falls(tmp_path, headless):
    film("hopper", tmp_path / "hop.mp4", horizon=400)
    frames, rate = read(tmp_path / "hop.mp4")
    assert rate == 31.25
    assert 2 < len(frames) < 50
    robot = frames[..., 0] > frames[..., 1] + 30  # Nothing else is orange.
    assert (robot.sum(axis=(1, 2)) > 500).all()
    assert (robot[0] != robot[-1]).sum() > 500


def test_a_missing_opengl_library_is_named(tmp_path, headless, monkeypatch):
    monkeypatch.setattr(ctypes.util, "find_library", lambda name: None)
    with pytest.raises(UsageError, match="libosmesa6"):
        film("hopper", tmp_path / "hop.mp4")


def test_a_missing_encoder_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "imageio_ffmpeg", None)
    with pytest.raises(UsageError, match=r"\[video\]"):
        film("pendulum", tmp_path / "swing.mp4")


def test_a_failed_encoder_leaves_the_old_video(tmp_path, monkeypatch):
    for _ in range(2):  # Our own video is replaced.
        film("pendulum", tmp_path / "swing.mp4")
    old = (tmp_path / "swing.mp4").read_bytes()
    monkeypatch.setattr(imageio_ffmpeg, "get_ffmpeg_exe", lambda: shutil.which("false"))
    with pytest.raises(OSError, match="could not write"):
        film("pendulum", tmp_path / "swing.mp4")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [old]


def test_other_files_and_tasks_are_refused(tmp_path):
    (tmp_path / "holiday.mp4").write_text("mine")
    with pytest.raises(UsageError, match="would replace"):
        film("pendulum", tmp_path / "holiday.mp4")
    with pytest.raises(UsageError, match="mp4"):
        film("pendulum", tmp_path / "swing.txt")
    with pytest.raises(UsageError, match="control tasks"):
        video.write_video(make_env("bernoulli_uniform"), Policy(Pusher(1)), KEY, tmp_path / "a.mp4")
