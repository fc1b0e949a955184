"""HalfCheetah under random actions, with nothing around the simulator."""

import copy
from typing import Any

import jax
import mujoco
import numpy as np
from mujoco.batch import Batch

import metaopt
from benchmarks.sides import Side
from metaopt._utils.hardware import usable_cores


def _scene_and_draws(batch: int, steps: int) -> tuple[Any, np.ndarray, np.ndarray]:
    env: Any = metaopt.make_env("half_cheetah", backend="native")
    scene, random = env.physics.scene, np.random.default_rng(0)
    qpos = scene.model.qpos0 + random.uniform(-0.1, 0.1, (batch, scene.model.nq))
    return scene, qpos, random.uniform(-1, 1, (steps, batch, scene.model.nu))


def bare_batch(batch: int, steps: int) -> Side:
    scene, qpos, actions = _scene_and_draws(batch, steps)
    simulations = Batch(scene.model, batch, usable_cores())
    simulations.bind("qpos")[:] = qpos
    control = simulations.bind("ctrl")

    def run() -> int:
        for action in actions:
            control[:] = action
            simulations.step(nstep=scene.substeps)
        return batch * steps

    return Side(run)


def env_pool(batch: int, steps: int) -> Side:
    import envpool

    actions = _scene_and_draws(batch, steps)[2]
    pool = envpool.make_gymnasium("HalfCheetah-v5", num_envs=batch)
    pool.reset()

    def run() -> int:
        for action in actions:
            pool.step(action)
        return batch * steps

    return Side(run)


def bare_mjx(batch: int, steps: int) -> Side:
    """With our solver settings and our precision of matrix products."""
    from mujoco import mjx

    scene, qpos, actions = _scene_and_draws(batch, steps)
    host_model: mujoco.MjModel = copy.copy(scene.model)
    for option, value in scene.mjx_options.items():
        setattr(host_model.opt, option, value)
    jax.config.update("jax_default_matmul_precision", "highest")
    model = mjx.put_model(host_model, impl="jax")
    data = jax.vmap(lambda qpos: mjx.make_data(host_model, impl="jax").replace(qpos=qpos))(qpos)
    controls = jax.numpy.asarray(actions.repeat(scene.substeps, axis=0))

    @jax.jit
    def play(data: Any, controls: jax.Array) -> Any:
        step = jax.vmap(lambda data, control: mjx.step(model, data.replace(ctrl=control)))
        return jax.lax.scan(lambda data, control: (step(data, control), None), data, controls)[0]

    data = play(data, controls)  # Fresh data has other types, so the next call compiles again.

    def run() -> int:
        nonlocal data
        data = jax.block_until_ready(play(data, controls))
        return batch * steps

    return Side(run)
