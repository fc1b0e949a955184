"""Theorem 3.5 and its corollaries, beside the true loss of value."""

import dataclasses
import math

import numpy as np

from metaopt._utils.checks import UsageError
from metaopt.bounds.abstractions import Abstraction, Approximator, fit, reachable
from metaopt.bounds.distances import MMD, Metric, TotalVariation, Wasserstein, lipschitz_constant
from metaopt.bounds.dynamic_program import ais_policy, ais_q, value_losses
from metaopt.envs.finite_mdp import FiniteMDP

# Distributions are compared this many probabilities at a time, which caps the memory in use.
_CHUNK_ENTRIES = 200_000
# Notes are printed, so they keep to ASCII, which every terminal and pipe takes.
_OUTSIDE_RKHS = (
    "Theorem 3.5 and Corollary 3.8 give no bound for MMD: the kernel is singular to working "
    "precision and the next memory's value lies outside its range, so kappa is infinite."
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Bound:
    """What one probability metric guarantees.

    Attributes:
        bound: Theorem 3.5, or None where κ is infinite.
        corollary: Corollary 3.6, 3.7 as corrected, or 3.8; None where its condition fails.
        note: Why a number is missing.
    """

    epsilon: float
    delta: float
    kappa: float
    bound: float | None
    corollary: float | None
    note: str | None


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Certificate:
    """The bounds on what the dynamic program's greedy policy loses, and what it does lose.

    Attributes:
        true_gap: Δ of eq. 13.
        trivial_bound: span(r) / (1 - γ), which holds for any policy.
        bounds: By metric: "tv", "wasserstein" and "mmd".
        policy: The greedy action of each memory, [memories].
        values: V̂, [memories].
    """

    true_gap: float
    trivial_bound: float
    bounds: dict[str, Bound]
    policy: np.ndarray
    values: np.ndarray
    reachable_pairs: int


def certify(
    mdp: FiniteMDP, abstraction: Abstraction, approximator: Approximator | None = None
) -> Certificate:
    """Solve the abstraction's dynamic program and bound its loss. By default (r̂, P̂) is fitted.

    With L_r and L_P the Lipschitz constants of r̂ and P̂ in the memory, and L_s and L_z those of f̂
    in the next state and the memory, the corollaries put these ceilings on κ:

    - Total variation (3.6): span(r̂) / (2 (1 − γ)).
    - Wasserstein (3.7, corrected): L_s L_r / (1 − γ (L_s L_P + L_z)), if the denominator is
      positive.
    - MMD (3.8): κ itself. Under a singular kernel it is infinite, unless the values less a constant
      lie in the kernel's range.

    States, actions and memories are each limited to 1,000, a table to 10 million entries, and the
    reachable pairs times actions times states to 50 million.
    """
    states, memories = np.nonzero(reachable(mdp, abstraction))
    model = fit(mdp, abstraction) if approximator is None else approximator
    if model.transitions.shape != (shape := (abstraction.memories, mdp.actions, mdp.states)):
        raise UsageError(
            f"P̂ must have the shape [memories, actions, states] = {list(shape)}, "
            f"got {list(model.transitions.shape)}."
        )
    discount = mdp.discount
    program = abstraction.update, model.transitions, model.rewards, discount
    q = ais_q(*program)
    policy, values = ais_policy(*program, q), q.max(-1)
    epsilon = float(np.abs(mdp.rewards[states] - model.rewards[memories]).max())
    # The distinct maps s′ -> f̂(z, s′, a). An aggregation has only one.
    successors = np.unique(abstraction.update.swapaxes(1, 2).reshape(-1, mdp.states), axis=0)

    def bound(metric: Metric, max_kappa: float | None = None, note: str | None = None) -> Bound:
        delta = _delta(metric, mdp, model, states, memories)
        kappa = float(metric.functional(values[successors]).max())

        def theorem(kappa: float) -> float | None:
            finite = math.isfinite(kappa)
            return 2 * (epsilon + discount * delta * kappa) / (1 - discount) if finite else None

        return Bound(
            epsilon=epsilon,
            delta=delta,
            kappa=kappa,
            bound=theorem(kappa),
            corollary=theorem(kappa if max_kappa is None else max_kappa),
            note=note if math.isfinite(kappa) else _OUTSIDE_RKHS,
        )

    # Each corollary is the theorem with an upper bound on κ that needs no dynamic program.
    wasserstein = Wasserstein(mdp.state_metric)
    lipschitz = _lipschitz_max_kappa(wasserstein, abstraction, model, successors, discount)
    return Certificate(
        true_gap=float(np.nanmax(value_losses(mdp, abstraction, np.eye(mdp.actions)[policy]))),
        trivial_bound=float(np.ptp(mdp.rewards)) / (1 - discount),
        bounds={
            "tv": bound(TotalVariation(), float(np.ptp(model.rewards)) / (1 - discount) / 2),
            "wasserstein": bound(wasserstein, *lipschitz),
            "mmd": bound(MMD(mdp.kernel)),
        },
        policy=policy,
        values=values,
        reachable_pairs=len(states),
    )


def _delta(
    metric: Metric, mdp: FiniteMDP, model: Approximator, states: np.ndarray, memories: np.ndarray
) -> float:
    delta = 0.0
    for chunk in _chunks(len(states), mdp.actions * mdp.states):
        true = mdp.transitions[states[chunk]].reshape(-1, mdp.states)
        predicted = model.transitions[memories[chunk]].reshape(-1, mdp.states)
        delta = metric.largest_distance(true, predicted, delta)
    return delta


def _lipschitz_max_kappa(
    metric: Wasserstein,
    abstraction: Abstraction,
    model: Approximator,
    successors: np.ndarray,
    discount: float,
) -> tuple[float, str | None]:
    """κ ≤ L_s L_r / (1 - γ (L_s L_P + L_z)); or infinity and the reason, where that fails."""
    apart = abstraction.memory_metric
    _, actions, states = model.transitions.shape
    predecessors = np.unique(abstraction.update.reshape(abstraction.memories, -1).T, axis=0)
    in_state = lipschitz_constant(successors, metric.ground, apart).max()
    in_memory = lipschitz_constant(predecessors, apart, apart).max()
    of_rewards = lipschitz_constant(model.rewards.T, apart).max()

    of_transitions, contraction = 0.0, discount * in_memory
    one, other = np.triu_indices(abstraction.memories, 1)
    for chunk in _chunks(len(one), actions * states):
        if contraction >= 1:  # L_P is the costly constant, and more pairs can only raise it.
            break
        # The distance scales with its arguments, so dividing them gives the ratio.
        scale = apart[one[chunk], other[chunk], None, None]
        p, q = ((model.transitions[z[chunk]] / scale).reshape(-1, states) for z in (one, other))
        of_transitions = metric.largest_distance(p, q, of_transitions)
        contraction = discount * (in_state * of_transitions + in_memory)
    if contraction >= 1:
        return math.inf, (
            "Corollary 3.7 does not apply: it needs discount * (L_s * L_P + L_z) below 1, "
            f"and here that is at least {contraction:.4g}."
        )
    return float(in_state * of_rewards / (1 - contraction)), None


def _chunks(size: int, row_entries: int) -> list[np.ndarray]:
    """Interleaved parts of range(size), so that the first part's maximum prunes the others."""
    parts = min(size, math.ceil(size * row_entries / _CHUNK_ENTRIES))
    return [np.arange(part, size, parts) for part in range(parts)]
