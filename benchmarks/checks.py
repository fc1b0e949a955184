"""Checks that the default device computes what it should: `python -m benchmarks.checks NAME`.

Each prints one line of JSON, with a number that must not exceed its limit.
"""

import contextlib
import functools
import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

import metaopt
from metaopt._utils import hardware

_KEY_SEED = 2000  # Apart from the seeds of tuning and of the results.


class Check(NamedTuple):
    about: str
    limit: float
    measure: Callable[[], float]


def _relative_error(found: Any, wanted: Any) -> float:
    found, wanted = (np.asarray(ravel_pytree(x)[0], float) for x in (found, wanted))
    return float(np.linalg.norm(found - wanted) / np.linalg.norm(wanted))


def _update_error(experiment: str, **settings: Any) -> float:
    """One gradient step as an accelerator compiles it, against the CPU's own program."""
    learner = metaopt.make_learner(experiment, settings | {"learner.optimiser": "sgd"})

    def change(on_cpu: bool) -> Any:
        def update() -> Any:
            key = jax.random.key(_KEY_SEED)
            before = learner.init(key)
            after = learner.step(key, before)[0]
            trunks = (learner.params(state)["trunk"] for state in (after, before))
            return jax.tree.map(lambda a, b: a - b, *trunks)

        with (
            mock.patch.object(hardware, "on_cpu", lambda: on_cpu),
            jax.default_device(jax.devices("cpu" if on_cpu else None)[0]),
            jax.default_matmul_precision("highest"),
        ):
            return jax.device_get(jax.jit(update)())

    return _relative_error(change(on_cpu=False), change(on_cpu=True))


def _physics_error(backend: str) -> float:
    """HalfCheetahs that fall to the floor under random actions, against MuJoCo's C engine."""
    keys = jax.random.split(jax.random.key(_KEY_SEED), (9, 16))

    def observations(backend: str) -> np.ndarray:
        env = metaopt.make_env("half_cheetah", backend=backend)

        def step(state: Any, key: jax.Array) -> tuple[Any, jax.Array]:
            action = jax.random.uniform(key, (6,), minval=-0.4, maxval=0.4)
            state, timestep = env.step(key, state, action)
            return state, timestep.observation

        def play() -> jax.Array:
            return jax.lax.scan(jax.vmap(step), jax.vmap(env.reset)(keys[0])[0], keys[1:])[1]

        return np.asarray(jax.jit(play)())

    found, wanted = observations(backend), observations("native")
    return float(np.median((np.abs(found - wanted) / (1 + np.abs(wanted))).max(axis=(0, 2))))


class _Stop(Exception):
    pass


def _resume_error() -> float:
    def stop_halfway(row: dict[str, Any]) -> None:
        if row["step"] > 50_000:
            raise _Stop

    with tempfile.TemporaryDirectory() as folder:
        settings = {"steps": 1e5, "seed": _KEY_SEED}
        train = functools.partial(metaopt.train, "bernoulli_uniform/fast", overrides=settings)
        with contextlib.suppress(_Stop):
            train(Path(folder, "resumed"), callback=stop_halfway)
            raise AssertionError("The run was not interrupted.")
        resumed, unbroken = (train(Path(folder, name)).policy() for name in ("resumed", "unbroken"))
    return _relative_error(resumed.params, unbroken.params)


def _trained(experiment: str, steps: float, measure: str = "gap") -> float:
    with tempfile.TemporaryDirectory() as folder:
        settings = {"steps": steps, "seed": _KEY_SEED, "log.monitor_episodes": 0}
        run = metaopt.train(experiment, folder, overrides=settings)
        value = metaopt.evaluate(run, episodes=500, references=False).seeds[0].value
    return value if measure == "gap" else -value


def _learning(experiment: str, steps: float, limit: float, measure: str = "gap") -> Check:
    what = "the gap" if measure == "gap" else "minus the return"
    about = f"`{experiment}`: {what} after {steps:,.0f} steps"
    return Check(about, limit, functools.partial(_trained, experiment, steps, measure))


def _update(experiment: str, **settings: Any) -> Check:
    about = f"`{experiment}`: one update's relative difference from the CPU's"
    return Check(about, 0.01, functools.partial(_update_error, experiment, **settings))


def _physics(backend: str) -> Check:
    about = f"`{backend}`: the median error of 8 steps, against the C engine"
    return Check(about, 0.001, functools.partial(_physics_error, backend))


CHECKS = {
    "warp": _physics("warp"),
    "mjx": _physics("mjx"),
    # At these sizes a CPU takes paths of its own, so the checks mean something there too.
    "supervised": _update(
        "bernoulli_uniform/fast", learner={"learning_rate": 1.0}, env={"horizon": 160}
    ),
    "impala": _update(
        "bandit_bernoulli_uniform/fast", learner={"learning_rate": 1.0, "batch_size": 8}
    ),
    "ppo": _update("toy/ais", learner={"minibatch_size": 64, "epochs": 1}),
    "resume": Check("A resumed run's distance from an unbroken one", 0.001, _resume_error),
    "prediction": _learning("bernoulli_uniform/fast", 1e6, 0.05),
    "bandit": _learning("bandit_bernoulli_uniform/fast", 3e6, 0.2),
    "source": _learning("mess3/fast", 2e6, 0.05),
    "pomdp": _learning("cheese_maze/fast", 2e6, 0.2),
    "control": _learning("pendulum/ppo", 5e5, 400, "return"),
}


def main(name: str) -> None:
    check = CHECKS[name]
    value = check.measure()
    verdict = "passed" if value <= check.limit else "failed"
    print(
        json.dumps({"about": check.about, "value": value, "limit": check.limit, "verdict": verdict})
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
