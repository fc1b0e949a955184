"""Refuse an agent that does not fit a task, before it gives a wrong number or a traceback."""

from typing import Any

import jax
import jax.numpy as jnp

from metaopt._utils.checks import UsageError
from metaopt._utils.fingerprints import notice_changes
from metaopt.bayes.agent import BayesAgent
from metaopt.types import Box, Discrete, Policy, Space, Spec

_KINDS = {True: "predicts observations", False: "chooses actions"}


def check_fit(policy: Policy, spec: Spec, who: str = "the agent") -> None:
    notice_changes(policy.agent)
    agent = BayesAgent.of(policy.agent)
    _check_interface(agent, spec, who)
    if agent.spec != spec:
        check_decision(policy, spec, who)


def check_decision(policy: Policy, spec: Spec, who: str = "the agent") -> None:
    jax.eval_shape(lambda traced: _check_decision(traced, spec, who), policy)


def _check_interface(agent: BayesAgent, spec: Spec, who: str) -> None:
    if (predicts := agent.predicts) is not None and predicts != bool(spec.forecast):
        raise UsageError(
            f"{who.capitalize()} {_KINDS[predicts]}, but this is a "
            f"{'prediction' if spec.forecast else 'decision'} task, for an agent that "
            f"{_KINDS[not predicts]}."
        )
    if agent.spec is None:
        return
    for part, ours, theirs in [
        ("observation", agent.spec.observation, spec.observation),
        ("action", agent.spec.action, spec.action),
    ]:
        if _form(ours) != _form(theirs):
            raise UsageError(f"The {part} of {who} is {ours}, but the task's is {theirs}.")


def _form(space: Space) -> Any:
    return space.shape if isinstance(space, Box) else space


def _check_decision(policy: Policy, spec: Spec, who: str) -> None:
    decision = policy.decide(jax.random.key(0), policy.initial_memory())
    if spec.forecast or isinstance(spec.action, Discrete):
        wanted = spec.family.misfit(decision, spec.action)
    else:
        shape = spec.action.zeros().shape
        samples = hasattr(decision, "sample")  # It may be any library's, or no distribution.
        fits = samples and decision.sample(seed=jax.random.key(0)).shape == shape
        wanted = None if fits else f"distribution over actions of shape {shape}"
    if wanted:
        shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(decision)]
        got = f"{type(decision).__name__} with arrays of shapes {shapes}"
        raise UsageError(f"Episode 0, step 0: {who} must decide one {wanted}, got a {got}.")
