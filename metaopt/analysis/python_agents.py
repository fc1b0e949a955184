"""Play a plain Python function on the very episodes that compiled agents meet."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from metaopt import rollout
from metaopt._utils import lazy
from metaopt._utils.checks import UsageError
from metaopt.analysis import episodes
from metaopt.analysis.episodes import Episode, Scripted
from metaopt.capabilities import Capabilities
from metaopt.families.base import read_numbers
from metaopt.types import Array, Discrete, Environment, Key, Percept, Policy, Spec, TimeStep


class Step(NamedTuple):
    """An entry of a function's history on a decision task that shows observations.

    The action and the reward came before the observation. In the first entry they are None.
    """

    observation: Any
    action: Any = None
    reward: float | None = None


class Example(NamedTuple):
    """An entry of a function's history on a prediction task with inputs.

    The last entry is the one to predict, and its target is None.
    """

    inputs: list
    target: Any = None


class Record(NamedTuple):
    """What a function returned and did [episode, time, ...], and what it met, if played live."""

    outputs: np.ndarray
    actions: np.ndarray
    met: "_Met | None"


class _Met(NamedTuple):
    """[episode, time], from the reset on: one entry more than there are steps."""

    timesteps: TimeStep
    reached: np.ndarray
    diverged: np.ndarray


def history_of(spec: Spec, percepts: Percept) -> list:
    """Percepts [time] as a function is shown them."""
    observations, actions, rewards, _ = (x.tolist() for x in percepts)
    if spec.inputs:
        targets = [*spec.target_of(percepts.observation)[1:].tolist(), None]
        return list(map(Example, spec.inputs_of(percepts.observation).tolist(), targets))
    if spec.forecast:
        return observations[1:]
    if not spec.shows_observations:
        return list(zip(actions[1:], rewards[1:], strict=True))
    return [Step(observations[0]), *map(Step, observations[1:], actions[1:], rewards[1:])]


def ask(function: Callable, env: Environment, keys: Key, first: int, *, batched: bool) -> Record:
    """Play the episodes from number `first` on: side by side if `batched`, or else in turn."""
    spec, count = env.spec, len(keys)
    world = (_Recorded if spec.forecast or Capabilities(env).arm_means else _Live)(env, keys)
    draws, null = np.asarray(_draws(keys, spec.horizon)), np.asarray(spec.action.zeros())
    actions = np.zeros((count, spec.horizon, *null.shape), null.dtype)
    read = _read_action if _is_control(spec) else spec.family.read
    decided: dict[tuple[int, int], np.ndarray] = {}
    for group in [range(count)] if batched else [range(e, e + 1) for e in range(count)]:
        histories, running = world.begin(group), list(group)
        for step in range(spec.horizon):
            shown = [list(history) for history in histories.values()]
            with _raised_at(
                f"Step {step}" if batched else f"Episode {first + group[0]}, step {step}"
            ):
                answer = function(shown if batched else shown[0])
            with _malformed_at(f"Step {step}", answer):
                answers = _one_for_each(answer, count) if batched else [answer]
            for episode in running:
                answer = answers[episode - group[0]]
                with _malformed_at(f"Episode {first + episode}, step {step}", answer):
                    decided[episode, step] = output = read(answer, spec.action)
                if not spec.forecast:
                    actions[episode, step] = _choose(spec, output, draws[episode, step])
            running = world.advance(group, running, step, actions, histories)
            if not running:
                break
    # Steps after an episode's end get any valid output, and are not scored.
    outputs = np.tile(decided[0, 0].astype(np.float32), (count, spec.horizon, *[1] * output.ndim))
    outputs[tuple(np.array(list(decided)).T)] = list(decided.values())
    return Record(outputs, actions, world.met)


@contextlib.contextmanager
def _raised_at(where: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"{where}: raised by the agent being scored.")
        raise


@contextlib.contextmanager
def _malformed_at(where: str, output: Any) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{where}: {error}, got {output!r:.200}.") from None


def _one_for_each(outputs: Any, episodes: int) -> list[Any]:
    """A batched function's outputs: a sequence or an array, or a dict of them."""
    if isinstance(outputs, Mapping):
        columns = [_one_for_each(column, episodes) for column in outputs.values()]
        return [dict(zip(outputs, row, strict=True)) for row in zip(*columns, strict=True)]
    outputs = getattr(outputs, "probs", outputs)  # A distribution or a tensor, of any library.
    outputs = outputs.tolist() if hasattr(outputs, "tolist") else outputs
    if not isinstance(outputs, list | tuple) or len(outputs) != episodes:
        raise UsageError(f"a batched agent must return one output for each of {episodes} episodes")
    return list(outputs)


def _is_control(spec: Spec) -> bool:
    """Whether a function returns the action itself, and not a distribution."""
    return not (spec.forecast or isinstance(spec.action, Discrete))


def _read_action(output: Any, space: Any) -> np.ndarray:
    wanted = f"the agent must return an action of shape {space.shape}"
    if (values := read_numbers(output, wanted)).shape != space.shape:
        raise UsageError(wanted)
    return values


def _choose(spec: Spec, output: np.ndarray, draw: float) -> Any:
    if not isinstance(spec.action, Discrete):
        return spec.action.clip(jnp.asarray(output))
    cumulative = output.cumsum()
    return cumulative.searchsorted(float(draw) * cumulative[-1], side="right")


class _Recorded:
    """Observations, or each arm's rewards, drawn beforehand: no choice affects them."""

    met = None

    def __init__(self, env: Environment, keys: Key) -> None:
        self._predicts = bool(env.spec.forecast)
        outcomes, self._lengths = jax.device_get(_outcomes(env, keys))
        self._inputs = env.spec.inputs_of(outcomes) if env.spec.inputs else None
        self._outcomes = env.spec.target_of(outcomes)

    def begin(self, group: range) -> dict[int, list]:
        return {episode: self._asked(episode, 0) for episode in group}

    def _asked(self, episode: int, step: int) -> list[Example]:
        """The entry that shows a step's inputs, if it has any."""
        if self._inputs is None:
            return []
        return list(map(Example, self._inputs[episode, step : step + 1].tolist()))

    def advance(
        self, group: range, running: Sequence[int], step: int, actions: np.ndarray, histories: dict
    ) -> list[int]:
        """Add a step to the histories of the `running` episodes, and return those that go on."""
        for episode in running:
            if self._inputs is not None:
                history = histories[episode]
                history[-1] = Example(history[-1].inputs, self._outcomes[episode, step].tolist())
                history += self._asked(episode, step + 1)
            elif self._predicts:
                histories[episode].append(self._outcomes[episode, step].tolist())
            else:
                arm = int(actions[episode, step])
                histories[episode].append((arm, float(self._outcomes[episode, arm, step])))
        return [episode for episode in running if step + 1 < self._lengths[episode]]


class _Live:
    """Steps the environment after each choice."""

    def __init__(self, env: Environment, keys: Key) -> None:
        self._env, self._keys, self._shows = env, keys, env.spec.shows_observations
        null, shape = TimeStep.make(env.spec.observation.zeros()), (len(keys), env.spec.horizon + 1)
        timesteps = jax.tree.map(lambda x: np.zeros(shape + x.shape, x.dtype), null)
        self.met = _Met(timesteps, np.zeros(shape, bool), np.zeros(shape, bool))

    def begin(self, group: range) -> dict[int, list]:
        self._actors, self._step_keys = _reset(self._env, self._keys, np.array(group))
        observations = self.met.timesteps.observation[group.start : group.stop, 0]
        observations[:] = self._actors.percept.observation
        return {
            e: [Step(x)] * self._shows for e, x in zip(group, observations.tolist(), strict=True)
        }

    def advance(
        self, group: range, running: Sequence[int], step: int, actions: np.ndarray, histories: dict
    ) -> list[int]:
        rows, (timesteps, reached, diverged) = slice(group.start, group.stop), self.met
        self._actors, timestep, diverged[rows, step + 1] = _step(
            self._env, self._step_keys, step, self._actors, actions[rows, step]
        )
        for kept, new in zip(timesteps, timestep, strict=True):
            kept[rows, step + 1] = new
        reached[running, step + 1] = True
        observations, rewards, terminated, truncated = (x[:, step + 1] for x in timesteps)
        for episode in running:
            reward = 0.0 if self._env.spec.hides_reward else float(rewards[episode])
            entry = actions[episode, step].tolist(), reward
            shown = Step(observations[episode].tolist(), *entry) if self._shows else entry
            histories[episode].append(shown)
        return [episode for episode in running if not (terminated[episode] or truncated[episode])]


@functools.partial(jax.jit, static_argnums=1)
def _draws(keys: Key, horizon: int) -> Array:
    def draw(key: Key) -> Array:
        return jax.random.uniform(jax.random.fold_in(key, 2), (horizon,), jnp.float32)

    return jax.vmap(draw)(keys)


@functools.partial(jax.jit, static_argnums=0)
@functools.partial(jax.vmap, in_axes=(None, 0))
def _outcomes(env: Environment, key: Key) -> tuple[Array, Array]:
    """The observations [time] or what each pull would pay [arm, time], and the length."""
    if env.spec.forecast:
        observations, mask, _ = episodes.observations_of(env, key)
        return observations, mask.sum()
    arms = jnp.arange(env.spec.action.size, dtype=jnp.int32)  # type: ignore[union-attr]
    always = Policy(Scripted(), jnp.tile(arms[:, None], env.spec.horizon))
    steps, masks = jax.vmap(lambda policy: rollout.run_episode(env, policy, key))(always)
    return steps.timestep.reward, masks[0].sum()


@functools.partial(jax.jit, static_argnums=0)
def _reset(env: Environment, keys: Key, chosen: Array) -> tuple[rollout.Actor, Key]:
    def reset(key: Key) -> tuple[rollout.Actor, Key]:
        # The keys of `rollout.run_episode`.
        reset_key, step_key = jax.random.split(key)
        actor = rollout.start(env, Scripted(), reset_key)
        return actor, jax.random.split(step_key, (env.spec.horizon, 4))

    return jax.vmap(reset)(keys[chosen])


@functools.partial(jax.jit, static_argnums=0)
def _step(
    env: Environment, keys: Key, step: int, actors: rollout.Actor, actions: Array
) -> tuple[rollout.Actor, TimeStep, Array]:
    def advance(keys: Key, actor: rollout.Actor, action: Array) -> tuple:
        actor = actor._replace(memory=Scripted().initial_memory())
        actor, made = rollout._advance(env, Policy(Scripted(), action[None]), keys, actor, True)
        return actor, made.timestep, made.diverged

    return jax.vmap(advance)(keys[:, step], actors, actions)


@functools.partial(jax.jit, static_argnums=0)
@functools.partial(jax.vmap, in_axes=(None, 0, 0))
def as_episodes(env: Environment, key: Key, record: Record) -> Episode:
    """The episodes that `ask` played, in the form that a compiled agent's have."""
    distribution = (
        lazy.distrax.Deterministic if _is_control(env.spec) else env.spec.family.distribution
    )
    decisions = distribution(jnp.asarray(record.outputs))
    if env.spec.forecast:
        return episodes.predicted(env, *episodes.observations_of(env, key), decisions)
    if record.met is None:
        steps, mask = rollout.run_episode(env, Policy(Scripted(), record.actions), key)
        return episodes.pulled(env, steps._replace(decision=decisions), mask)
    timesteps, reached, diverged = record.met
    percepts = Percept(
        timesteps.observation,
        jnp.concatenate([env.spec.action.zeros()[None], record.actions]),
        jnp.zeros_like(timesteps.reward) if env.spec.hides_reward else timesteps.reward,
        jnp.arange(len(reached)) == 0,
    )
    before = jax.tree.map(lambda x: x[:-1], percepts)
    after, timesteps, mask = jax.tree.map(lambda x: x[1:], (percepts, timesteps, reached))
    actions = jnp.asarray(record.actions)
    played = Episode(before, decisions, timesteps.reward, timesteps.reward, mask, actions)
    return episodes.discounted(env, played, after, timesteps.terminated, jnp.asarray(diverged[1:]))
