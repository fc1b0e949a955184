"""Structural comparison: can each agent's state stand in for the other's?

This is section C of the supplement of Mikulik et al. (2020), for any two agents.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from metaopt._utils.checks import UsageError
from metaopt.analysis import episodes as shared
from metaopt.analysis.behaviour import comparable, judge_for, outputs_of, shortfall_along
from metaopt.analysis.components import Plan, fit_components
from metaopt.analysis.progress import with_progress
from metaopt.analysis.projection import Projection, as_memory, as_vector, memory_size, read_states
from metaopt.analysis.state_maps import StateMap
from metaopt.types import Array, Distribution, Environment, Key, Memory, Params, Policy

_FITTED_TOGETHER = 4
_VIEWED = 250


class NoMemoryError(UsageError):
    """There is no state to compare."""


class View(NamedTuple):
    """States as whitened `coordinates` [episode, time, n], and the `outputs` that they give.

    Both are NaN after an episode's end. Plain arrays of states have no outputs.
    """

    coordinates: Array
    outputs: Array | None


class Simulation(NamedTuple):
    """One agent's states, implanted in the other, on held-out episodes.

    Attributes:
        state: The mean squared error of the mapped state, in the other agent's whitened
            components. Always guessing their mean scores 1.
        output: The behavioural dissimilarity from the first agent's decisions to the other's.
        source: The first agent's own states, on up to 250 episodes.
        implanted: Their images in the other agent.
    """

    state: float
    output: float
    source: View
    implanted: View

    def __repr__(self) -> str:
        return f"Simulation(state={self.state:.3g}, output={self.output:.3g})"


class Structure(NamedTuple):
    """Whether an agent's memory and the reference's can stand in for each other.

    Attributes:
        explained_variance: The share of the agent's state in its leading components.
        to_reference: The agent's states, mapped into the reference. Its `state` and `output` are
            the state and output dissimilarities.
        from_reference: The same the other way.
    """

    explained_variance: float
    to_reference: Simulation
    from_reference: Simulation

    def __repr__(self) -> str:
        ways = f"to_reference={self.to_reference}, from_reference={self.from_reference}"
        return f"Structure(explained_variance={self.explained_variance:.3g}, {ways})"

    def to_frame(self) -> Any:
        """A DataFrame with a row for each direction."""
        import pandas as pd

        ways = {"to_reference": self.to_reference, "from_reference": self.from_reference}
        rows = [{"direction": n, "state": w.state, "output": w.output} for n, w in ways.items()]
        return pd.DataFrame(rows).assign(explained_variance=self.explained_variance)


class _Side(NamedTuple):
    policy: Policy
    projection: Projection

    def coordinates(self, memory: Memory) -> Array:
        return self.projection.whiten(as_vector(memory)).astype(jnp.float32)

    def implant(self, inputs: tuple[Key, Array]) -> Distribution:
        """The decision, with this key, on the state that has these coordinates."""
        state = self.projection.restore(inputs[1]).astype(jnp.float32)
        return self.policy.decide(inputs[0], as_memory(self.policy, state))


def compare_states(
    env: Environment,
    reference: Policy,
    policies: Sequence[Policy],
    key: Key,
    episodes: int = shared.EPISODES,
    *,
    drivers: Sequence[Policy] | None = None,
    state_map: StateMap | None = None,
) -> list[Structure]:
    """Map each agent's memory to the reference's and back, and let the results replace it.

    A large memory is compared on fewer episodes and components, and the report says so.

    Both agents get the same inputs. Each one's memory is reduced to as many whitened principal
    components as the reference's memory has numbers. An MLP is fitted in each direction: three ReLU
    layers of 64 units for 2,000 updates, or of 256 for 1,000 on a decision task, with Adam at 0.001
    on batches of 200. On held-out episodes, each mapped state then replaces the other agent's
    memory, with the remaining components at their means, and after that agent's `nearest_valid`.

    The components are exact up to a memory of 8,192 numbers. A heavy-tailed statistic, such as the
    sum in `exponential_broad`, lets a few episodes set its scale, so the errors there stay large.

    Args:
        reference: Usually the optimal agent. The size of its memory is the PCA's dimension.
        policies: The agents to compare with it.
        key: Chooses the episodes and starts the maps.
        episodes: Held out from the 500 on which the PCA and the maps are fitted.
        drivers: For each policy, the agent that takes the actions; by default itself.
        state_map: The regression. By default it is that of Mikulik et al.

    Returns:
        A `Structure` for each policy.

    Example:
        >>> from metaopt.bayes.optimum import optimum_of
        >>> env = metaopt.make_env("bernoulli_uniform")
        >>> optimal = optimum_of(env).policy
        >>> (found,) = compare_states(env, optimal, [metaopt.load("runs/coin")], jax.random.key(0))
        >>> found.to_reference.state, found.from_reference.output
    """
    if not isinstance(policies, Sequence):
        raise UsageError(
            "policies must be a list of policies. For arrays of states, use compare_hidden_states."
        )
    reference, *policies = comparable(env, reference, *policies)
    drivers = policies if drivers is None else comparable(env, *drivers)
    if len(drivers) != len(policies):
        raise UsageError(f"Got {len(drivers)} drivers for {len(policies)} policies.")
    if memory_size(reference) == 0:
        raise NoMemoryError("The reference agent has no memory to compare with.")
    plan = Plan.of(env.spec.horizon, reference, policies)
    state_map = state_map or StateMap.for_task(env)
    data_key, fit_key, test_key = jax.random.split(key, 3)
    judge, results = judge_for(env, reference), []
    firsts = range(0, len(policies), _FITTED_TOGETHER)
    for first in with_progress(firsts, "Groups of networks", len(firsts)):
        pairs = list(zip(policies, drivers, strict=True))[first : first + _FITTED_TOGETHER]
        projected = [
            fit_components(env, plan, (policy, reference), driver, data_key)
            for policy, driver in with_progress(pairs, "Principal components", len(pairs))
        ]
        coordinates = np.stack([both for _, both in projected])  # [policy, side, sample, n]
        flat = (-1, *coordinates.shape[2:])
        fitted = jax.device_get(
            state_map.fit(fit_key, coordinates.reshape(flat), coordinates[:, ::-1].reshape(flat))
        )
        for index, (policy, driver) in enumerate(with_progress(pairs, "Mapped states", len(pairs))):
            sides = list(map(_Side, (policy, reference), projected[index][0]))
            maps = [jax.tree.map(lambda x, i=2 * index + way: x[i], fitted) for way in (0, 1)]
            simulate = functools.partial(_simulate, env, state_map, judge, sides, maps, driver)
            ways = _assess(simulate, test_key, plan.held_out(episodes), env.spec.horizon)
            results.append(Structure(sides[0].projection.explained, *ways))
    return results


def compare_hidden_states(
    states: Any,
    reference_states: Any,
    mask: Any = None,
    *,
    seed: int = 0,
    state_map: StateMap | None = None,
) -> Structure:
    """`compare_states` for plain arrays, such as the hidden states of a PyTorch model.

    The maps are fitted on the first half of the episodes, and measured on the second. Arrays make
    no decisions, so the output errors are NaN.

    Args:
        states: [episode, time, ...], a model's state after each percept.
        reference_states: [episode, time, ...] on the same episodes, such as the optimal beliefs.
        mask: [episode, time], the steps that belong to the episodes. By default all do.
        seed: Starts the maps.
        state_map: The regression. By default it has three layers of 64 units.

    Returns:
        The state errors in both directions, and the explained variance of `states`.

    Example:
        >>> shown = metaopt.belief_episodes("bernoulli_uniform")
        >>> heads = shown.observations.cumsum(axis=1)[..., None]
        >>> compare_hidden_states(heads, shown.beliefs).to_reference.state
    """
    arrays, mask = read_states(mask, states=states, reference_states=reference_states)
    half, state_map = len(mask) // 2, state_map or StateMap()
    projections = [Projection.fit(x[:half][mask[:half]], arrays[1].shape[-1]) for x in arrays]
    own = np.stack([p.whiten(jnp.asarray(x)) for p, x in zip(projections, arrays, strict=True)])
    fitting = own[:, :half][:, mask[:half]]
    maps = state_map.fit(jax.random.key(seed), fitting, fitting[::-1])
    held_out = np.where(mask[half:, :, None], own[:, half:], np.nan)
    ways = []
    for source, target in (0, 1), (1, 0):
        live = projections[target].scale != 0
        params = jax.tree.map(lambda x, way=source: x[way], maps)
        mapped = np.asarray(state_map.apply(params, held_out[source])) * live
        error = np.square(mapped - held_out[target])[mask[half:]].mean(0).sum() / max(live.sum(), 1)
        views = (View(x[:_VIEWED], None) for x in (held_out[source], mapped))
        ways.append(Simulation(float(error), np.nan, *views))
    return Structure(projections[0].explained, *ways)


def _assess(simulate: Callable, key: Key, episodes: int, horizon: int) -> list[Simulation]:
    sums = []
    views: Any = []
    for batch in shared.batches(key, episodes, horizon):
        errors, seen = simulate(batch.keys)
        sums.append(batch.kept(errors).sum(0, dtype=np.float64))
        views = views or batch.kept(seen)
    totals = np.sum(sums, axis=0) / episodes
    return [
        Simulation(float(state / steps), float(abs(output)), *pair)
        for (state, output, steps), pair in zip(totals, views, strict=True)
    ]


@functools.partial(jax.jit, static_argnames=("env", "state_map"))
def _simulate(
    env: Environment,
    state_map: StateMap,
    judge: Policy | None,
    sides: Sequence[_Side],
    maps: Sequence[Params],
    driver: Policy,
    keys: Key,
) -> tuple[Array, list[tuple[View, View]]]:
    """Sums [episode, direction, (state, output, steps)], and each direction's two views."""

    def episode(key: Key) -> tuple[Array, list[tuple[View, View]]]:
        history = shared.play(env, driver, key)
        mask = history.mask
        decisions = [shared.decisions_along(side.policy, key, history.percepts) for side in sides]
        own = [shared.read_along(x.policy, key, history.percepts, x.coordinates) for x in sides]

        def view(coordinates: Array, made: Distribution) -> View:
            return View(jnp.where(mask[:, None], coordinates, jnp.nan), outputs_of(env, made, mask))

        errors, views = [], []
        for source, target in (0, 1), (1, 0):
            host = sides[target]
            live = (host.projection.scale != 0).astype(jnp.float32)
            mapped = state_map.apply(maps[source], own[source]) * live[None]
            keys = jax.random.split(jax.random.fold_in(key, 2), len(mapped))
            implanted = jax.lax.map(host.implant, (keys, mapped))
            squares = jnp.square(mapped - own[target]).sum(-1) / jnp.maximum(live.sum(), 1)
            output = shortfall_along(env, judge, history, decisions[source], implanted).sum()
            errors.append([squares.sum(where=mask), output, mask.sum(dtype=jnp.float32)])
            views.append((view(own[source], decisions[source]), view(mapped, implanted)))
        return jnp.array(errors), views

    return jax.vmap(episode)(keys)
