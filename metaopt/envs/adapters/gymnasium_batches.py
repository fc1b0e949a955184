"""The host's side of a Gymnasium environment: vector environments, found by their handles.

JAX carries a handle in place of each simulation's state. It holds the simulation's seed, the
steps that it has taken, its place in a batch, and that batch's name. Names are random, so a
handle from a checkpoint never finds a batch of another process.
"""

import contextlib
import logging
import secrets
import weakref
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from metaopt._utils.checks import UsageError
from metaopt.envs import rules
from metaopt.envs.adapters.gymnasium_checks import checked_calls
from metaopt.envs.adapters.gymnasium_copies import Factory, reseed
from metaopt.envs.adapters.gymnasium_spaces import Actions, Observations
from metaopt.envs.validation import require_single
from metaopt.spaces import HUGE

HANDLE_SIZE = 6
_SEED, _STEPS, _PLACE, _NAME = slice(0, 2), 2, 3, slice(4, 6)
_MAX_BROKEN_STARTS = 100  # In a row. More show a mistake, and no accident.
_LOG = logging.getLogger(__name__)


class _Flattened(gymnasium.Wrapper):
    """Flattens observations, and drops `info`, which a vector environment may fail to stack."""

    def __init__(self, env: gymnasium.Env, observations: Observations) -> None:
        super().__init__(env)
        self.observation_space, self._read = observations.flat, observations.read

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        return self._read("reset", self.env.reset(seed=seed)[0]), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        observation, reward, terminated, truncated, _ = self.env.step(action)
        try:
            outcome = float(np.asarray(reward).item()), bool(terminated), bool(truncated)
        except (TypeError, ValueError):
            require_single("step", reward=reward, terminated=terminated, truncated=truncated)
            raise
        return self._read("step", observation), *outcome, {}


class _Batch:
    """One vector environment, with the handles that were last given out for it."""

    def __init__(self, envs: list[gymnasium.Env], handles: np.ndarray) -> None:
        if len({id(env.unwrapped) for env in envs}) < len(envs):
            raise UsageError("The factory must build a new environment at each call.")
        self.vector = SyncVectorEnv(
            [lambda env=env: env for env in envs],  # type: ignore[misc]
            copy=False,
            observation_mode="different",
            autoreset_mode=AutoresetMode.DISABLED,
        )
        weakref.finalize(self, self.vector.close)
        self.handles = handles.copy()
        self.handles[:, _PLACE] = np.arange(len(envs))
        self.handles[:, _NAME] = np.frombuffer(secrets.token_bytes(8), np.uint32)
        self.lengths = np.zeros(len(envs), int)
        self.broken = np.zeros(len(envs), bool)  # Whether the first observation was not finite.
        self.endless = False  # Whether a rollout plays episode after episode in it.
        self.stepped = False


class Batches:
    """Each public method is a host call, which fills its first arguments from the others."""

    def __init__(
        self,
        factory: Factory,
        observations: Observations,
        actions: Actions,
        shared_generators: list[Any],
        horizon: int,
        *,
        is_default_horizon: bool,
    ) -> None:
        self._factory, self._observations, self._actions = factory, observations, actions
        self._shared_generators, self._horizon = shared_generators, horizon
        self._warn_of_cuts = is_default_horizon
        self._refuse_cuts = is_default_horizon and rules.are_current()
        self._broken_starts = 0
        self._live: dict[bytes, _Batch] = {}

    def reset(self, handles: np.ndarray, openings: np.ndarray, seeds: np.ndarray) -> None:
        handles[:] = 0
        handles[:, _SEED] = seeds
        batch, openings[:] = self._start(handles)
        handles[:] = batch.handles

    def reconnect(
        self, handles: np.ndarray, openings: np.ndarray, lost: np.ndarray, before: np.ndarray
    ) -> None:
        batch = self._find(before)
        lost[:], openings[:] = batch is None, 0
        if batch is None:
            batch, openings[:] = self._start(before)
        batch.endless = True
        handles[:] = batch.handles

    def step(
        self,
        handles: np.ndarray,
        observations: np.ndarray,
        openings: np.ndarray,
        rewards: np.ndarray,
        terminated: np.ndarray,
        truncated: np.ndarray,
        ended: np.ndarray,
        before: np.ndarray,
        ended_before: np.ndarray,
        actions: np.ndarray,
    ) -> None:
        handles[:], ended[:] = before, ended_before
        if not ended.all():
            batch = self._find(before) or self._start_again(before)
            observations[:], rewards[:, 0], terminated[:, 0], truncated[:, 0] = self._advance(
                batch, actions
            )
            last = (terminated | truncated)[:, 0]
            openings[:] = self._reset_some(batch, last) if last.any() else 0
            handles[:] = batch.handles
            ended[last] = True
            if ended.all() and not batch.endless:
                del self._live[_name(batch.handles)]
        # A vector environment steps all its members, also those whose one episode is over.
        over = ended_before[:, 0]
        if over.any():
            observations[over] = openings[over] = rewards[over] = 0
            terminated[over], truncated[over] = False, True

    def _advance(self, batch: _Batch, actions: np.ndarray) -> tuple[np.ndarray, ...]:
        actions, valid = self._actions.batch(actions)
        with contextlib.nullcontext() if batch.stepped else checked_calls(batch.vector.envs[0]):
            outcome: tuple[Any, ...] = batch.vector.step(actions)
        batch.stepped = True
        observations, rewards, terminated, truncated, _ = outcome
        batch.handles[:, _STEPS] += 1
        batch.lengths += 1
        cut = (batch.lengths >= self._horizon) & ~(terminated | truncated)
        if cut.any():
            self._note_cut(batch)
        observations = self._observations.rows(observations)
        # The rollout ends an episode that diverged, and the host has to agree with it.
        sound = valid & (np.abs(rewards) < HUGE) & ~batch.broken
        rewards = np.where(sound, rewards, np.nan).astype(np.float32)
        diverged = ~(np.isfinite(observations).all(axis=1) & (np.abs(rewards) < HUGE))
        return observations, rewards, terminated, truncated | cut | diverged

    def _note_cut(self, batch: _Batch) -> None:
        """Learners bootstrap across a cut, but a score would rest on where it was made."""
        if self._refuse_cuts and not batch.endless:
            raise UsageError(
                f"This environment has no time limit, and an episode has lasted {self._horizon:,} "
                "steps. Its return depends on where it is cut, so set the option `horizon`."
            )
        if self._warn_of_cuts:
            self._warn_of_cuts = False
            _LOG.warning(
                "This environment has no time limit, so episodes are truncated after %s steps. "
                "Its option `horizon` changes that.",
                f"{self._horizon:,}",
            )

    def _reset_some(self, batch: _Batch, chosen: np.ndarray) -> np.ndarray:
        batch.lengths[chosen] = 0
        return self._opened(batch, batch.vector.reset(options={"reset_mask": chosen})[0], chosen)

    def _opened(self, batch: _Batch, flat: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        """The observations after a reset, with note taken of those that are not finite."""
        openings = self._observations.rows(flat)
        finite = np.isfinite(openings[chosen])
        batch.broken[chosen] = broken = ~finite.all(axis=1)
        self._broken_starts = self._broken_starts + len(broken) if broken.all() else 0
        if self._broken_starts >= _MAX_BROKEN_STARTS:
            raise UsageError(
                f"reset keeps returning observations whose entry {finite[0].argmin()} is not "
                "finite. Give that entry a number, or leave it out with the option `hide`."
            )
        return openings

    def _find(self, handles: np.ndarray) -> _Batch | None:
        batch = self._live.get(_name(handles))
        return batch if batch and np.array_equal(batch.handles, handles) else None

    def _start(self, handles: np.ndarray) -> tuple[_Batch, np.ndarray]:
        """A new batch and its first observations. They depend on each seed and step count alone."""
        envs: list[gymnasium.Env] = [
            _Flattened(self._factory(), self._observations) for _ in handles
        ]
        batch = _Batch(envs, handles)
        entropy = np.c_[handles[:, _SEED], handles[:, _STEPS]]
        seeds = [int(np.random.default_rng(row).integers(2**31)) for row in entropy]
        for env, seed in zip(envs, seeds, strict=True):
            reseed(env, seed, self._shared_generators)
        with checked_calls(envs[0]):
            flat: Any = batch.vector.reset(seed=[*seeds])[0]
        openings = self._opened(batch, flat, np.ones(len(envs), bool))
        self._live[_name(batch.handles)] = batch
        return batch, openings

    def _start_again(self, handles: np.ndarray) -> _Batch:
        """Simulations that have taken no step can be rebuilt from their seeds, in any batch."""
        if handles[:, _STEPS].any():
            raise UsageError(
                "A Gymnasium environment keeps its state on the host. So states that were reset "
                "together must be stepped together, each only once, and in the same process. "
                "metaopt.rollout.collect resets single episodes of a batch."
            )
        origin = self._live.get(_name(handles))
        if origin and not origin.handles[:, _STEPS].any():
            self._live.pop(_name(handles), None)
        return self._start(handles)[0]


def _name(handles: np.ndarray) -> bytes:
    return handles[0, _NAME].tobytes()
