"""Refuse an agent that does not fit a task, before it gives a wrong number or a traceback."""

from typing import Any

import distrax
import jax
import jax.numpy as jnp

from metaopt._utils.checks import UsageError
from metaopt._utils.fingerprints import notice_changes
from metaopt.distributions import Lomax
from metaopt.types import Box, Discrete, Policy, Space, Spec

_KINDS = {True: "predicts observations", False: "chooses actions"}


def check_fit(policy: Policy, spec: Spec, who: str = "the agent") -> None:
    notice_changes(policy.agent)
    _check_interface(policy.agent, spec, who)
    if isinstance(getattr(policy.agent, "spec", None), Spec) and policy.agent.spec == spec:  # type: ignore[attr-defined]
        return
    jax.eval_shape(lambda traced: _check_decision(traced, spec, who), policy)


def _check_interface(agent: Any, spec: Spec, who: str) -> None:
    own = agent.spec if isinstance(getattr(agent, "spec", None), Spec) else None
    predicts = bool(own.forecast) if own else getattr(agent, "predicts", None)
    if isinstance(predicts, bool) and predicts != bool(spec.forecast):
        raise UsageError(
            f"{who.capitalize()} {_KINDS[predicts]}, but this is a "
            f"{'prediction' if spec.forecast else 'decision'} task, for an agent that "
            f"{_KINDS[not predicts]}."
        )
    for part in ("observation", "action") if own else ():
        ours, theirs = getattr(own, part), getattr(spec, part)
        if _form(ours) != _form(theirs):
            raise UsageError(f"The {part} of {who} is {ours}, but the task's is {theirs}.")


def _form(space: Space) -> Any:
    return space.shape if isinstance(space, Box) else space


def _check_decision(policy: Policy, spec: Spec, who: str) -> None:
    decision = policy.decide(jax.random.key(0), policy.initial_memory())
    if isinstance(spec.action, Discrete):
        coin = isinstance(decision, distrax.Bernoulli) and spec.forecast
        size = 2 if coin else getattr(decision, "num_categories", None)
        fits = size == spec.action.size and decision.batch_shape == ()
        wanted = f"Categorical of {spec.action.size}"
    elif spec.forecast:
        expected = Lomax if spec.forecast == "lomax" else distrax.Normal
        kind = getattr(decision, "components_distribution", decision)
        fits, wanted = isinstance(kind, expected) and decision.batch_shape == (), expected.__name__
    else:
        shape = spec.action.zeros().shape
        fits = (
            hasattr(decision, "sample") and decision.sample(seed=jax.random.key(0)).shape == shape
        )
        wanted = f"distribution over actions of shape {shape}"
    if not fits:
        shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(decision)]
        got = f"{type(decision).__name__} with arrays of shapes {shapes}"
        raise UsageError(f"Episode 0, step 0: {who} must decide one {wanted}, got a {got}.")
