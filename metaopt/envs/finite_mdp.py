"""Finite MDPs, their exact values, and their files (see docs/reference/files.md).

Every tolerance here is relative to the rewards that a state can reach. A huge penalty in one
place therefore costs no precision in any other.
"""

import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import linalg

from metaopt._utils import checks
from metaopt.envs import rules, tables
from metaopt.types import Array

# In units of the last place: action values that are closer than this differ by rounding alone.
_IMPROVEMENT, _TIE = 2, 450
_ABSTRACTION_KEYS = (
    *("features", "window", "first_memory", "update", "memory_metric"),
    *("approximate_rewards", "approximate_transitions"),
)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class FiniteMDP:
    """A discounted MDP. Tables may be nested lists; they are kept as read-only float64 arrays.

    Two MDPs with the same numbers are equal and hash alike.

    Attributes:
        transitions: P(s′ | s, a), [states, actions, states].
        rewards: r(s, a), [states, actions]; [states] for the reward of the current state; or
            r(s, a, s′), shaped as `transitions`, of which the mean over s′ is kept.
        start: The distribution of the first state, [states]. Uniform by default.
        state_metric: The ground metric for Wasserstein distances, [states, states]. By default
            distinct states are 1 apart.
        kernel: The Gram matrix for MMD, [states, states]. The identity by default.
        axes: "ASS" reads `transitions`, and rewards that depend on s′, in pymdptoolbox's order,
            [actions, states, states]. They are kept in the usual order, "SAS". It is required
            if there are as many states as actions, since the shape then fits both.

    Example:
        >>> FiniteMDP(transitions=[[[1.0]]], rewards=[[1.0]], discount=0.5).optimal_values
        array([2.])
    """

    transitions: Any
    rewards: Any
    discount: float
    start: Any = None
    state_metric: Any = None
    kernel: Any = None
    axes: dataclasses.InitVar[str | None] = None

    def __post_init__(self, axes: str | None) -> None:
        checks.number("discount", self.discount, lambda x: 0 < x < 1, "above 0 and below 1")
        keep = functools.partial(object.__setattr__, self)
        keep("discount", float(self.discount))
        meanings = {"S": ("states", None), "A": ("actions", None)}
        given = tables.as_array("transitions", self.transitions)
        rewards = tables.as_array("rewards", self.rewards)
        if axes is None and rules.are_current():
            _refuse_either_order(given, rewards)
        axes = "SAS" if axes is None else axes
        checks.choice("axes", axes, ("SAS", "ASS"))
        keep("axes", "SAS")  # For `dataclasses.replace`.
        if axes == "SAS" and given.ndim == 3 and given.shape[0] != given.shape[1] == given.shape[2]:
            raise checks.UsageError(
                "transitions must have the shape [states, actions, states], got "
                f"{list(given.shape)}. If it is [actions, states, states], as in pymdptoolbox, "
                'set `axes` to "ASS".'
            )
        given = tables.distributions("transitions", given, tuple(meanings[axis] for axis in axes))
        keep("transitions", given if axes == "SAS" else given.swapaxes(0, 1))

        states, actions = ("states", self.states), ("actions", self.actions)
        if rewards.ndim == 1:
            rewards = np.tile(tables.reals("rewards", rewards, (states,))[:, None], self.actions)
        elif rewards.ndim == 3:
            order = tuple(states if axis == "S" else actions for axis in axes)
            rewards = (given * tables.reals("rewards", rewards, order)).sum(-1)
            rewards = rewards if axes == "SAS" else rewards.T
        keep("rewards", tables.reals("rewards", rewards, (states, actions)))

        start = np.full(self.states, 1 / self.states) if self.start is None else self.start
        keep("start", tables.distributions("start", start, (states,)))
        distances = 1 - np.eye(self.states) if self.state_metric is None else self.state_metric
        keep("state_metric", tables.metric("state_metric", distances, states))
        kernel = np.eye(self.states) if self.kernel is None else self.kernel
        keep("kernel", tables.kernel("kernel", kernel, states))

    @property
    def states(self) -> int:
        return self.transitions.shape[0]

    @property
    def actions(self) -> int:
        return self.transitions.shape[1]

    @functools.cached_property
    def optimal_q(self) -> np.ndarray:
        """Q*, [states, actions]."""
        q = solve(self.transitions, self.rewards, self.discount)
        q.setflags(write=False)
        return q

    @property
    def optimal_values(self) -> np.ndarray:
        """V*, [states]."""
        return self.optimal_q.max(-1)

    @functools.cached_property
    def regrets(self) -> np.ndarray:
        """V*(s) - Q*(s, a), [states, actions]: exactly zero for every optimal action."""
        # A shift changes no regret, but would drown the small ones in the values' rounding.
        best = self.rewards.max(-1)
        problem = self.transitions, self.rewards - np.clip(0, best.min(), best.max()), self.discount
        table = regrets(*problem, solve(*problem))
        table.setflags(write=False)
        return table

    @functools.cached_property
    def worst_losses(self) -> np.ndarray:
        """The most that any agent can lose to V*, [states]."""
        return solve(self.transitions, self.regrets, self.discount).max(-1)

    def policy_values(self, policy: Any) -> np.ndarray:
        """The values [states] of a memoryless policy, given as probabilities [states, actions]."""
        axes = ("states", self.states), ("actions", self.actions)
        policy = tables.distributions("policy", policy, axes)
        return evaluate(self.transitions, self.rewards, self.discount, policy)

    @functools.cached_property
    def _digest(self) -> str:
        fields = (np.asarray(getattr(self, field.name)) for field in dataclasses.fields(self))
        return hashlib.sha256(b"".join(field.tobytes() for field in fields)).hexdigest()

    def __fingerprint__(self) -> str:
        return self._digest

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FiniteMDP) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __repr__(self) -> str:
        return f"FiniteMDP({self.states} states, {self.actions} actions, {self._digest[:12]})"


def _refuse_either_order(transitions: np.ndarray, rewards: np.ndarray) -> None:
    if transitions.ndim != 3 or len(set(transitions.shape)) > 1:
        return
    cubes = [table for table in (transitions, rewards) if table.ndim == 3]
    if not all(np.array_equal(table, table.swapaxes(0, 1), equal_nan=True) for table in cubes):
        raise checks.UsageError(
            "There are as many actions as states, so the shape of transitions does not reveal its "
            'order. Set `axes` to "SAS" for [state, action, next state], or to "ASS" for '
            "pymdptoolbox's [action, state, next state]."
        )


def read_mdp(file: Path) -> tuple[FiniteMDP, dict[str, Any]]:
    """The MDP in a JSON or NPZ file, and the entries about an abstraction, still unchecked."""
    keys = (*(field.name for field in dataclasses.fields(FiniteMDP)), "axes", *_ABSTRACTION_KEYS)
    entries = tables.read_entries(file, keys, required=("transitions", "rewards", "discount"))
    abstraction = {key: entries.pop(key) for key in _ABSTRACTION_KEYS if key in entries}
    return FiniteMDP(**entries), abstraction


def solver(function: Callable[..., Array]) -> Callable[..., Any]:
    """Compile a function of arrays, with matrix products at the highest precision.

    Concrete arguments are solved on the CPU in float64, and give a NumPy array. Traced ones, as
    under the caller's jit or vmap, are solved on the caller's device and in its precision.
    """
    compiled = jax.jit(function)

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((args, kwargs))):
                return compiled(*args, **kwargs)
            args, kwargs = jax.device_get((args, kwargs))
            cpu = None
            with contextlib.suppress(RuntimeError):  # JAX_PLATFORMS may leave the CPU out.
                cpu = jax.local_devices(backend="cpu")[0]
            with jax.core.eval_context(), jax.enable_x64(True), jax.default_device(cpu):
                return np.array(compiled(*args, **kwargs))

    return run


@solver
def evaluate(transitions: Array, rewards: Array, discount: float, policy: Array) -> Array:
    """V^π [S] for transitions [S, A, S], rewards [S, A] and action probabilities [S, A]."""
    chain = jnp.einsum("sa,sat->st", policy, transitions)
    system = jnp.eye(len(chain)) - discount * chain
    # The transpose needs no row exchanges, which would mix states that never meet.
    earned = (policy * rewards).sum(-1).astype(system.dtype)
    return linalg.lu_solve(linalg.lu_factor(system.T), earned, trans=1)


@solver
def solve(transitions: Array, rewards: Array, discount: float) -> Array:
    """Q* [S, A] for transitions [S, A, S] and rewards [S, A], by policy iteration."""
    states = jnp.arange(len(rewards))

    def improve(carry: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        _, actions, highest, _ = carry
        values = evaluate(transitions, rewards, discount, jax.nn.one_hot(actions, rewards.shape[1]))
        q = rewards + discount * (transitions @ values)
        best, present = q.max(-1), q[states, actions]
        improves = best - present > _IMPROVEMENT * jnp.finfo(q.dtype).eps * jnp.abs(best)
        # Rounding could cycle between tied actions, but a policy's second turn sets no record.
        go_on = improves.any() & (values > highest).any()
        return q, jnp.where(improves, q.argmax(-1), actions), jnp.maximum(highest, values), go_on

    lowest = jnp.full(len(rewards), -jnp.inf, float)
    first = rewards.astype(float), rewards.argmax(-1), lowest, jnp.array(True)
    return jax.lax.while_loop(lambda carry: carry[3], improve, first)[0]


@solver
def regrets(transitions: Array, rewards: Array, discount: float, q: Array) -> Array:
    """max Q* - Q*, [S, A], with exact zeros for the actions that tie up to rounding."""
    best = jax.nn.one_hot(q.argmax(-1), q.shape[-1])
    # What each action value would be if no reward cancelled another.
    reach = evaluate(transitions, jnp.abs(rewards), discount, best)
    magnitude = jnp.abs(rewards) + discount * (transitions @ reach)
    regret = q.max(-1, keepdims=True) - q
    rounding = _TIE * jnp.finfo(q.dtype).eps * (magnitude + reach[:, None])
    return jnp.where(regret > rounding, regret, 0.0)
