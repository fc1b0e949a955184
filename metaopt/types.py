"""The protocols that everything else meets, and the values that pass between them.

Environments and agents handle one example, and a learner one seed. Batching is `vmap`'s job.
"""

import dataclasses
import math
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from metaopt._utils import checks
from metaopt._utils.fingerprints import ADDED_LATER
from metaopt.families import NAMED, Family
from metaopt.families.discrete import Choice
from metaopt.families.vector import MultivariateNormal
from metaopt.spaces import Box as Box
from metaopt.spaces import Discrete as Discrete
from metaopt.spaces import MultiDiscrete as MultiDiscrete
from metaopt.spaces import Space

Array = jax.Array
Key = jax.Array
Params = Any
Memory = Any
State = Any
Distribution = Any  # A distrax distribution, or anything with sample, log_prob and mode.


class _Unstated(float):
    """The discount of a task that states none. It reads as 1, and stays itself when passed on."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Spec:
    """What an agent or a learner needs to know about an environment.

    Attributes:
        horizon: No episode is longer than this.
        discount: The discount of the task's own objective; 1 for a plain sum of rewards. Learners
            train at it. If it is left out, the task is scored by the plain sum, and a learner
            keeps its own discount.
        truncates: Whether an episode can be cut short, so that learners have to bootstrap.
        forecast: Set on prediction tasks alone: the family in which a network predicts the
            next observation, which is `bernoulli`, `categorical`, `normal`, `lomax`, or your own
            `Family`. The action is then a guess at it, which the task ignores. A `normal` vector
            has a full covariance.
        inputs: On a prediction task, how many entries at the end of an observation are not
            predicted. An observation is then one vector: the last target, whose space is `action`,
            and the inputs of the next.
        hides_reward: Agents perceive a reward of 0, as in a POMDP whose rewards would give the
            hidden state away. Learners still learn from the true one.

    Example:
        >>> Spec(observation=Box((4,)), action=Discrete(2), horizon=500).discount
        1.0
    """

    observation: Space
    action: Space
    horizon: int
    discount: float = _Unstated(1.0)
    truncates: bool = True
    forecast: str | Family | None = None
    hides_reward: bool = False
    inputs: int = dataclasses.field(default=0, repr=False, metadata=ADDED_LATER)

    def __post_init__(self) -> None:
        for name in ("observation", "action"):
            if not isinstance(space := getattr(self, name), Space):
                raise checks.UsageError(
                    f"A Spec's {name} must be metaopt's Box, Discrete or MultiDiscrete, got "
                    f"{space!r:.200}. Flatten a value with several parts into one Box."
                )
        object.__setattr__(self, "horizon", checks.whole("A Spec's horizon", self.horizon, 1))
        checks.fraction(discount=self.discount)
        if isinstance(self.forecast, Family):
            names = (name for name, family in NAMED.items() if family == self.forecast)
            object.__setattr__(self, "forecast", next(names, self.forecast))
        elif isinstance(self.forecast, type):
            name = self.forecast.__name__
            raise checks.UsageError(f"forecast must be an instance: write {name}() for {name}.")
        elif self.forecast is not None:
            checks.choice("forecast", self.forecast, NAMED)
        object.__setattr__(self, "inputs", checks.whole("A Spec's inputs", self.inputs, 0))
        if self.inputs and not self.forecast:
            raise checks.UsageError("A Spec's inputs belong to a prediction task: set forecast.")
        if self.inputs or (isinstance(self.forecast, str) and self.observation.shape):
            self._check_target()

    def _check_target(self) -> None:
        target, shown = self.action.shape, self.observation.shape
        if shown != ((math.prod(target) + self.inputs,) if self.inputs else target):
            raise checks.UsageError(
                f"A prediction task's observation is its target, whose space is `action`, and then "
                f"its `inputs`. But the observation has the shape {shown}, the action {target}, "
                f"and inputs is {self.inputs}. For a number and 3 inputs, write "
                "observation=Box((4,)), action=Box(()), inputs=3."
            )
        if isinstance(self.forecast, str):
            kind = Box if self.forecast in ("normal", "lomax") else Discrete
            if not isinstance(self.action, kind) or len(target) > (self.forecast == "normal"):
                raise checks.UsageError(
                    f"forecast={self.forecast!r} cannot predict a {self.action}. `normal` takes a "
                    "Box of one number or one axis, `lomax` a Box(()), and the others a Discrete. "
                    "For anything else, subclass metaopt.Family."
                )

    @property
    def target_shape(self) -> tuple[int, ...]:
        """That of what a prediction task's agent predicts at one step."""
        return self.action.shape if self.inputs else self.observation.shape

    def target_of(self, observation: Array) -> Array:
        """The part of a prediction task's observation that is predicted, under any leading axes."""
        if not self.inputs:
            return observation
        target = observation[..., : -self.inputs].reshape(
            observation.shape[:-1] + self.action.shape
        )
        return target.astype(np.float32 if isinstance(self.action, Box) else np.int32)

    def inputs_of(self, observation: Array) -> Array:
        """The other part, [..., inputs], of a task that has inputs."""
        return observation[..., observation.shape[-1] - self.inputs :]

    def with_inputs(self, observation: Array, other: Array) -> Array:
        """The target of `observation`, with the inputs of `other`."""
        if not self.inputs:
            return observation
        return jnp.concatenate([observation[..., : -self.inputs], self.inputs_of(other)], axis=-1)

    @property
    def family(self) -> Family:
        """That of an agent's decisions: its predictions, or its choices among discrete actions."""
        if self.forecast == "normal" and self.target_shape:
            return MultivariateNormal()
        if self.forecast is not None:
            return NAMED[self.forecast] if isinstance(self.forecast, str) else self.forecast
        if not isinstance(self.action, Discrete):
            raise checks.UsageError("This needs a prediction task, or one with discrete actions.")
        return Choice("action" if self.shows_observations else "arm")

    @property
    def shows_observations(self) -> bool:
        """False on a bandit."""
        return not isinstance(self.observation, Box) or math.prod(self.observation.shape) > 0

    @property
    def states_discount(self) -> bool:
        """Whether `discount` was given, be it 1."""
        return not isinstance(self.discount, _Unstated)


class TimeStep(NamedTuple):
    """What an environment shows after a reset or a step. Build one with `make`.

    Attributes:
        observation: At an episode's end, the true last one.
        terminated: The task itself ended the episode, so no reward can follow.
        truncated: A time limit ended it, so learners bootstrap from the observation's value.

    Example:
        >>> bool(TimeStep.make(jnp.zeros(2), reward=1.0, truncated=True).last)
        True
    """

    observation: Array
    reward: Array
    terminated: Array
    truncated: Array

    @classmethod
    def make(
        cls, observation: Array, reward: Any = 0.0, terminated: Any = False, truncated: Any = False
    ) -> "TimeStep":
        """A time step with the dtypes that compiled loops expect."""
        return cls(
            observation,
            jnp.asarray(reward, jnp.float32),
            jnp.asarray(terminated, bool),
            jnp.asarray(truncated, bool),
        )

    @property
    def last(self) -> Array:
        return self.terminated | self.truncated


class Percept(NamedTuple):
    """What an agent learns at one step: the observation, and the action and reward before it.

    On an episode's `first` step the action and reward are null, and so is the observation of a
    prediction task, but for its inputs.

    Example:
        >>> bool(Percept.opening(metaopt.make_env("tiger").spec).first)
        True
    """

    observation: Array
    action: Array
    reward: Array
    first: Array

    @classmethod
    def opening(cls, spec: Spec, observation: Array | None = None) -> "Percept":
        """The first percept of an episode."""
        observation = spec.observation.zeros() if observation is None else observation
        return cls(observation, spec.action.zeros(), jnp.zeros((), jnp.float32), jnp.ones((), bool))


@runtime_checkable
class Environment(Protocol):
    """A task, as two pure functions of one episode. It never resets itself: the rollout does.

    It must be hashable, as a frozen dataclass is. With a method `optimal()` that returns its
    Bayes-optimal `Policy`, it gets a gap. docs/tutorial.md has a whole example.

    One whose reset costs about as much as a step can set an attribute `slow_reset = True`. Seeds
    that are batched by vmap then skip the reset wherever none of them needs it.

    `make_env` and `train` trace both functions, and refuse a shape or type that does not fit the
    `spec`. Unless `slow_reset` is set, they also try 32 episodes. In any kind of environment:

    - NaN or an infinity in an observation is a diverged step, which ends that episode. So is a
      reward that is NaN or beyond ±1e16, and a choice outside its space.
    - A finite observation beyond ±1e16 reaches the network as ±10, and is left out of the running
      moments.
    """

    @property
    def spec(self) -> Spec: ...

    def reset(self, key: Key) -> tuple[State, TimeStep]:
        """Start an episode. The hidden task is drawn here."""

    def step(self, key: Key, state: State, action: Array) -> tuple[State, TimeStep]:
        """Take one action. A simulation that diverged shows a non-finite observation."""


@runtime_checkable
class Agent(Protocol):
    """A memory and a decision rule, kept apart so that analyses can replace the memory.

    It handles one episode, and must be hashable. docs/tutorial.md has a whole example.
    """

    def initial_memory(self) -> Memory:
        """The memory before an episode's first percept: any pytree of arrays."""

    def observe(self, params: Params, key: Key, memory: Memory, percept: Percept) -> Memory:
        """The memory after one more percept."""

    def decide(self, params: Params, key: Key, memory: Memory) -> Distribution:
        """The distribution of the next action, or of the next observation if predicting."""


_NOT_OF_THE_NETWORK = ("normaliser", "rewards", "auxiliary")


class Policy(struct.PyTreeNode):
    """An agent with its parameters. It is a pytree, so it passes through jit, vmap and grad.

    It has the agent's methods, without their argument `params`.

    Example:
        >>> learner = metaopt.make_learner("bernoulli_uniform/fast")
        >>> policy = Policy(learner.agent, learner.params(learner.init(jax.random.key(0))))
        >>> policy.decide(jax.random.key(1), policy.initial_memory()).probs.shape
        ()
    """

    agent: Agent = struct.field(pytree_node=False)
    params: Params = None

    def __repr__(self) -> str:
        return f"Policy({type(self.agent).__name__}, {self.parameter_count:,} parameters)"

    @property
    def parameter_count(self) -> int:
        """How many trained numbers it has: a normaliser's and an auxiliary loss's are left out."""
        parts = self.params.items() if isinstance(self.params, dict) else [("", self.params)]
        trained = [tree for name, tree in parts if name not in _NOT_OF_THE_NETWORK]
        return sum(math.prod(np.shape(leaf)) for leaf in jax.tree.leaves(trained))

    def initial_memory(self) -> Memory:
        return self.agent.initial_memory()

    def observe(self, key: Key, memory: Memory, percept: Percept) -> Memory:
        return self.agent.observe(self.params, key, memory, percept)

    def decide(self, key: Key, memory: Memory) -> Distribution:
        return self.agent.decide(self.params, key, memory)


class Average(NamedTuple):
    """A metric averaged over a varying number of items, such as the episodes that ended."""

    total: Array
    weight: Array


class Tally(NamedTuple):
    """A metric that is summed over updates, where a plain array is averaged."""

    total: Array


Metrics = dict[str, Array | Average | Tally]


@runtime_checkable
class Learner(Protocol):
    """A training algorithm, as pure functions of one seed. docs/guides/extend.md has one.

    Its class gets the arguments `env`, `steps`, `network`, `auxiliary` and `shards` if it names
    them. Every other argument is a setting under `learner`, or they all come as `config` if that is
    annotated with a dataclass. A swept setting arrives as a traced value.

    The state is any pytree of fixed shapes. Resuming is exact if all randomness comes from `key` or
    the state, and `--init` needs `params` to return a part of the state. A metric is a number,
    which is averaged over updates, a pair (total, weight), or a tuple (total,), which is summed.
    Learning curves use `return` or `log_loss`.
    """

    @property
    def agent(self) -> Agent: ...

    @property
    def steps_per_update(self) -> int:
        """The environment steps that one call of `step` consumes."""

    @property
    def updates(self) -> int:
        """The calls of `step` that its budget and its schedules are laid out for."""

    def init(self, key: Key) -> State:
        """The whole state before training: any pytree of arrays."""

    def step(self, key: Key, state: State) -> tuple[State, Metrics]:
        """One update, and its metrics by name."""

    def params(self, state: State) -> Params:
        """What `agent` needs to act on raw observations."""


class Idle(NamedTuple):
    """Why some settings have no effect.

    Attributes:
        names: The settings, apart by spaces. One in another section has its dotted path.
        switch: The setting that would give them one. Unless the user chose it, they are refused.
        refused: They are refused whatever the user chose.
    """

    names: str
    reason: str
    switch: str | None = None
    refused: bool = False


class BaseConfig:
    """What a dataclass of settings may say about itself. The defaults hold for a user's too."""

    def idle_settings(self, spec: Spec, swept: Collection[str]) -> Iterator[Idle]:
        """What has no effect on this task, given the other settings and the paths in `swept`."""
        yield from ()

    def check_steps(self, steps: int) -> None:
        """Refuse a new run that is too short to learn anything."""
