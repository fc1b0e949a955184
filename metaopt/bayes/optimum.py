"""What is known about a task's best behaviour. Everything above `bayes` asks this alone.

A user's environment brings its optimum through a method `optimal()`. A built-in task names a
subclass of `Optimum`, which is imported when the task is first asked about:

    class MyTask:
        optimum_class: ClassVar[str] = "metaopt.bayes.my_family:MyOptimum"

Tables belong in a policy's `params`, so that they pass through jit as arguments. The optimal
agent's memory is its belief. Beside the `Agent` protocol, that agent has these methods:

    q_values(params, memory)   Required for decisions: [action], the next reward undiscounted.
    regrets(params, memory)    V − Q [action]. By default V is the largest Q. An approximate
                               solver subtracts from the V̂ whose one-step lookahead Q is.
    slack(params, memory)      Required if the trust is `bounded`: at least V* − V̂.
    later_loss(params, memory) If Q looks past the horizon: at least what any agent can lose to V̂.
    rounding(params, memory)   At least the error of each of the regrets.
    belief(params, memory)     The vector that the linear probe decodes. By default the memory.
    belief_on_simplex          An attribute: True if that vector holds probabilities.
    nearest_valid(memory)      Repairs a memory that the state comparison implants.

Q may look to the episode's end, for which the memory needs a clock, or for ever. In the second
case the gap counts the decisions made before the episode is truncated, and its interval adds
`later_loss` there.
"""

import contextlib
import dataclasses
import functools
import inspect
import logging
import pkgutil
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from metaopt._utils.checks import UsageError
from metaopt._utils.fingerprints import notice_changes
from metaopt._utils.subclasses import follows, overridden
from metaopt.bayes.simple_agents import Unchanging, Uniform
from metaopt.bayes.solving import TooLargeError
from metaopt.capabilities import Capabilities
from metaopt.types import Agent, Array, Discrete, Environment, Memory, Percept, Policy

Trust = Literal["exact", "numerical", "bounded", "supplied"]
Solution = Mapping[str, np.ndarray]
_LOG = logging.getLogger(__name__)


class Bounds(NamedTuple):
    """The optimal value of the start lies between these. `lower` is V̂ there."""

    lower: float
    upper: float


class Values(NamedTuple):
    """Expected log losses or discounted returns, as a family finds them.

    Attributes:
        method: How they were found, in a few words.
        agents: By the agent's name, `optimal` first. Only these are shown.
        stderrs: Of those among them that the family simulated itself.
    """

    method: str
    agents: Mapping[str, float]
    stderrs: Mapping[str, float] = MappingProxyType({})


class Reference(NamedTuple):
    """The agent whose behaviour and memory the analyses compare a network's with."""

    name: str
    policy: Policy


class Optimum:
    """A family overrides `optimal_policy`, and whatever else it knows. Building one is cheap.

    Attributes:
        trust: `exact`; `numerical` if good to a quadrature's error; `bounded` if the optimal value
            is only known to lie within `bounds()`; or `supplied` by the user.
        outlasts_horizon: Whether the compared agent of a decision task is the same for any
            horizon, so that analyses may play on beyond it.
        cuts_off_losses: Whether an agent can lose more than a negligible amount after the horizon,
            so that its gap is an interval even if the optimum is exact.
        reports_greedy_return: Whether evaluations also give the undiscounted return of the most
            likely action, as they do on control tasks.
        names: The reference agents that `metaopt solve` lists even where a task lacks them.
        mdp: The task's `FiniteMDP` if it is one, on which the AIS bounds can be computed.
    """

    trust: Trust = "exact"
    outlasts_horizon = False
    cuts_off_losses = False
    reports_greedy_return = False
    names: tuple[str, ...] = ()
    mdp: Any = None

    def __init__(self, env: Any) -> None:
        self.env = env

    def optimal_policy(self) -> Policy | None:
        """The optimal agent, or None. It may raise `TooLargeError`. Callers use `policy`."""
        return None

    def baselines(self) -> dict[str, Policy]:
        """The other reference agents, by name. Their memories may have any shapes."""
        return {}

    def bounds(self) -> Bounds | None:
        """Required if the trust is `bounded`."""
        return None

    def values(self) -> Values | None:
        """What `metaopt solve` shows. With None, it simulates the reference agents."""
        return None

    @property
    def episodes(self) -> int:
        """How many episodes an evaluation plays by default."""
        spec = self.env.spec
        if spec.forecast or self.policy is not None:
            return int(np.clip(2_000_000 // spec.horizon, 500, 20_000))
        # A step costs far more in physics, which continuous actions suggest, and on the host.
        cheap = isinstance(spec.action, Discrete) and not Capabilities(self.env).on_host
        steps = 400_000 if cheap else 4000
        return int(np.clip(steps // spec.horizon, 20, 20_000))

    def scored_references(self) -> dict[str, Policy]:
        """`references`, in whatever form is quickest to play one after another."""
        return self.references

    def compared(self) -> Reference | None:
        """The agent that the analyses compare with."""
        return None if self.policy is None else Reference("optimal", self.policy)

    def policy_for_horizon_of(self, test_env: Environment) -> Policy | None:
        """The agent that believes in this task, but plays for the horizon of `test_env`."""
        if self.outlasts_horizon:
            return self.policy
        changed = with_horizon(self.env, test_env.spec.horizon)
        return None if changed is None else optimum_of(changed).policy

    def fingerprint(self) -> str | None:
        """A hex digest of all that `solve` depends on, if its result is to be stored with a run.

        Include a version of the arrays' layout, and leave out what has no effect on them.
        """
        return None

    def solve(self, seconds: float | None) -> Solution:
        """The costly or time-limited work, as named arrays. Other methods read `solution`.

        Args:
            seconds: The time limit, or None for the family's default.
        """
        return {}

    @functools.cached_property
    def solution(self) -> Solution:
        """The result of `solve`, unless the task carries a stored one."""
        return self.solve(None)

    @functools.cached_property
    def policy(self) -> Policy | None:
        """The optimal agent, or None if none is known within the size limits."""
        # A table that is first asked for under a trace must outlive it.
        with jax.core.eval_context(), contextlib.suppress(TooLargeError):
            return self.optimal_policy()
        return None

    @functools.cached_property
    def references(self) -> dict[str, Policy]:
        """`optimal`, if it is known, and the baselines."""
        with jax.core.eval_context():
            return ({} if self.policy is None else {"optimal": self.policy}) | self.baselines()


class Supplied(Optimum):
    """A user's own optimal agent."""

    trust: Trust = "supplied"

    def __init__(self, env: Environment, agent: Policy | Agent) -> None:
        super().__init__(env)
        if not follows(agent, Agent):
            raise UsageError(f"The optimal agent must be a Policy, got {agent!r:.200}.")
        self._given = agent if isinstance(agent, Policy) else Policy(agent)
        if not env.spec.forecast:
            _check_q_values(self._given, env)

    def optimal_policy(self) -> Policy:
        return self._given

    def baselines(self) -> dict[str, Policy]:
        if self.env.spec.forecast:
            return {"prior": Policy(Unchanging(self._given.agent), self._given.params)}
        return {"random": Policy(Uniform(self.env.spec.action.size))}


def _check_q_values(policy: Policy, env: Environment) -> None:
    if not isinstance(env.spec.action, Discrete):
        raise UsageError(f"A gap needs Discrete actions, but this task's are {env.spec.action}.")
    agent: Any = policy.agent
    if not hasattr(agent, "q_values"):
        raise UsageError(
            f"On a decision task the optimal agent needs a method q_values(params, memory), "
            f"which {type(agent).__name__} lacks."
        )
    found = jax.eval_shape(
        lambda params: jnp.asarray(agent.q_values(params, agent.initial_memory())), policy.params
    )
    if found.shape != (env.spec.action.size,):
        raise UsageError(
            f"q_values must give one number for each of the {env.spec.action.size} actions, "
            f"got the shape {found.shape}."
        )


def _built_in(env: Any, task: type) -> Optimum:
    if changed := overridden(env, task):
        warn_of_subclass(env, task, changed)
        return Optimum(env)
    return pkgutil.resolve_name(env.optimum_class)(env)


def warn_of_subclass(instance: Any, base: type, changed: list[str]) -> None:
    _LOG.warning(
        "%s overrides %s of %s, whose optimal agent may then be wrong, so there is no gap. "
        "To get one, give the task a method optimal().",
        *(type(instance).__name__, " and ".join(changed), base.__name__),
    )


def optimum_of(env: Any) -> Optimum:
    """All that is known about a task's optimum. Its `policy` is None if that is nothing.

    Example:
        >>> optimum = optimum_of(metaopt.make_env("bernoulli_uniform"))
        >>> optimum.trust, list(optimum.references)
        ('exact', ['optimal', 'prior'])
    """
    content = notice_changes(env)
    capabilities = Capabilities(env)
    if capabilities.optimal or capabilities.optimum_class:
        try:
            hash(env)
        except TypeError as error:
            raise UsageError(
                f"{type(env).__name__} must be hashable, as a frozen dataclass of numbers and "
                f"tuples is: {error}."
            ) from error
        return _remembered(env, content)
    return Optimum(env)


@functools.lru_cache(maxsize=8, typed=True)
def _remembered(env: Any, content: str) -> Optimum:
    capabilities = Capabilities(env)
    if not capabilities.optimal and (task := capabilities.declaring_class("optimum_class")):
        return _built_in(env, task)
    parameters = inspect.signature(env.optimal).parameters.values()
    with jax.core.eval_context():
        agent = env.optimal() if all(p.default is not p.empty for p in parameters) else env.optimal
    if follows(agent, Agent):
        return Supplied(env, agent)
    if agent is not None:
        _LOG.warning(
            "There is no gap: %s.optimal() must take no arguments and return a Policy, not %.200r.",
            *(type(env).__name__, agent),
        )
    return Optimum(env)


def with_horizon(env: Any, horizon: int) -> Environment | None:
    """The same task with another horizon, or None if it has no such setting or refuses it."""
    if env.spec.horizon == horizon:
        return env
    if dataclasses.is_dataclass(env) and "horizon" in {f.name for f in dataclasses.fields(env)}:
        with contextlib.suppress(ValueError):
            changed: Any = dataclasses.replace(env, horizon=horizon)  # type: ignore[type-var]
            return changed if changed.spec.horizon == horizon else None
    return None


def regrets(optimal: Policy, memory: Memory) -> Array:
    """V − Q [action] at one memory of the optimal agent."""
    agent: Any = optimal.agent
    if hasattr(agent, "regrets"):
        return agent.regrets(optimal.params, memory)
    q_values = jnp.asarray(agent.q_values(optimal.params, memory))
    return q_values.max() - q_values


def regrets_along(optimal: Policy, percepts: Percept) -> Array:
    """V − Q [time, action]."""

    def step(memory: Memory, percept: Percept) -> tuple[Memory, Array]:
        memory = optimal.observe(jax.random.key(0), memory, percept)
        return memory, regrets(optimal, memory)

    return jax.lax.scan(step, optimal.initial_memory(), percepts)[1]
