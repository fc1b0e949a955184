"""Gaps from an optimal agent that gives the advantage of any action, as continuous ones need."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from metaopt._utils import lazy
from metaopt.agents.wrapper import AgentWrapper
from metaopt.analysis.episodes import Episode, discounted_mean, discounts
from metaopt.bayes.agent import BayesAgent, along
from metaopt.types import (
    Array,
    Discrete,
    Distribution,
    Environment,
    Key,
    Memory,
    Params,
    Percept,
    Policy,
)

# A sum has not settled if the last tenth of the steps adds more than this share of it.
_UNSETTLED = 0.01


def discounted_regrets(env: Environment, optimal: Policy, episode: Episode) -> Array:
    """−γ^t A [time]: averaged over discrete actions, and else at the action that was applied."""
    space = env.spec.action
    if not isinstance(space, Discrete):
        return regrets_of_actions(env, optimal, episode) * discounts(
            env.spec.discount, env.spec.horizon
        )

    def of_each(optimal: Policy, memory: Memory) -> Array:
        advantage = jax.vmap(BayesAgent.of(optimal.agent).advantage, (None, None, 0))
        return -advantage(optimal.params, memory, jnp.arange(space.size, dtype=jnp.int32))

    return discounted_mean(env, episode.decisions, along(of_each, optimal, episode.percepts))


def regrets_of_actions(env: Environment, optimal: Policy, episode: Episode) -> Array:
    """−A [time] at each action, as the environment got it."""
    advantage = BayesAgent.of(optimal.agent).advantage
    assert episode.actions is not None

    def step(memory: Memory, inputs: tuple[Percept, Array]) -> tuple[Memory, Array]:
        memory = optimal.observe(jax.random.key(0), memory, inputs[0])
        return memory, -advantage(optimal.params, memory, env.spec.action.clip(inputs[1]))

    return jax.lax.scan(step, optimal.initial_memory(), (episode.percepts, episode.actions))[1]


def last_tenth(by_step: np.ndarray | Array) -> np.ndarray | Array:
    return by_step[-max(len(by_step) // 10, 1) :].sum()


def is_unsettled(late: float, whole: float) -> bool:
    """Whether the `last_tenth` of a discounted sum shows that more would follow."""
    return abs(late) > _UNSETTLED * abs(whole)


@dataclasses.dataclass(frozen=True)
class _AtMean(AgentWrapper):
    def decide(self, params: Params, key: Key, memory: Memory) -> Distribution:
        return lazy.distrax.Deterministic(self.agent.decide(params, key, memory).mean())


def at_mean(policy: Policy) -> Policy | None:
    """The policy that takes the mean action: itself if it has no noise, None if it has no mean."""
    found = []

    def inspect(traced: Policy) -> None:
        decision = traced.decide(jax.random.key(0), traced.initial_memory())
        try:
            decision.mean()
        except (AttributeError, NotImplementedError):  # As for a squashed Gaussian.
            return
        certain = isinstance(decision, lazy.distrax.Deterministic)
        found.append(policy if certain else Policy(_AtMean(policy.agent), policy.params))

    jax.eval_shape(inspect, policy)
    return found[0] if found else None
