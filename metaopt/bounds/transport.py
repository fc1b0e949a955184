"""Exact optimal transport on a finite metric space.

The functions take differences p - q of shape [batch, points]. Under a metric, mass that p and q
share need not move, so each problem sends the surplus of p to its deficit.
"""

import numpy as np
from scipy import optimize, sparse

# Small problems share one linear program up to this size, which spreads the solver's set-up cost.
_BATCH_VARIABLES = 4_000
# Presolve mistakes tiny masses for infeasibility.
_SOLVER_OPTIONS = {
    "presolve": False,
    "primal_feasibility_tolerance": 1e-10,
    "dual_feasibility_tolerance": 1e-10,
}
_COST_RANGE = 1e5
# Temperatures halve down to the diameter / 2**9, below which exp(-distance / T) nears underflow.
_HALVINGS = range(2, 10)
_SINKHORN_STEPS = 12
_TIE = 1 + 1e-12


def solve(differences: np.ndarray, ground: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The least costs [batch], and 1-Lipschitz functions [batch, points] that attain them."""
    surplus, deficit, mass = _surplus_and_deficit(differences)
    costs, potentials = np.zeros(len(differences)), np.zeros(differences.shape)
    pending = np.flatnonzero(mass > 0)
    variables = _variable_counts(differences)
    while pending.size:
        batch, pending = np.split(pending, [_batch_size(variables[pending])])
        costs[batch], potentials[batch] = _linear_program(surplus[batch], deficit[batch], ground)
    return mass * costs, potentials


def largest_cost(differences: np.ndarray, ground: np.ndarray, at_least: float = 0.0) -> float:
    """The exact maximum of the least costs and `at_least`.

    Any feasible plan bounds a cost from above, so only the problems whose best known plan costs
    more than the maximum so far are solved.
    """
    best = at_least
    differences = differences[np.abs(differences).sum(-1) / 2 * ground.max() > best * _TIE]
    upper = _upper_bounds(differences, ground, best)
    variables = _variable_counts(differences)
    pending = np.argsort(-upper)
    while (pending := pending[upper[pending] > best * _TIE]).size:
        batch, pending = np.split(pending, [_batch_size(variables[pending])])
        best = max(best, solve(differences[batch], ground)[0].max())
    return float(best)


def _surplus_and_deficit(differences: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Surplus and deficit, each scaled to sum to 1, and the mass that moves."""
    parts = np.maximum(differences, 0), np.maximum(-differences, 0)
    totals = [part.sum(-1, keepdims=True) for part in parts]
    surplus, deficit = (p / np.where(t > 0, t, 1) for p, t in zip(parts, totals, strict=True))
    return surplus, deficit, np.minimum(*totals)[:, 0]


def _variable_counts(differences: np.ndarray) -> np.ndarray:
    return (differences > 0).sum(-1) * (differences < 0).sum(-1)


def _batch_size(variables: np.ndarray) -> int:
    return max(1, int(np.searchsorted(np.cumsum(variables), _BATCH_VARIABLES)))


def _linear_program(
    surplus: np.ndarray, deficit: np.ndarray, ground: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    # One variable per problem, source and sink; one constraint per problem and point in use.
    routes = [
        (np.full(source.size, index), source.ravel(), sink.ravel())
        for index, (gives, takes) in enumerate(zip(surplus, deficit, strict=True))
        for source, sink in [np.meshgrid(np.flatnonzero(gives), np.flatnonzero(takes))]
    ]
    problem, source, sink = np.concatenate(routes, axis=1)
    used = surplus + deficit > 0
    constraint = np.cumsum(used).reshape(used.shape) - 1
    rows = np.concatenate([constraint[problem, source], constraint[problem, sink]])
    columns = np.tile(np.arange(len(problem)), 2)
    # The solver's tolerances are absolute, so each problem is measured in a unit of its own: its
    # shortest route, as far as the solver's range allows.
    lengths, firsts = ground[source, sink], np.searchsorted(problem, np.arange(len(routes)))
    units = np.maximum(
        np.minimum.reduceat(lengths, firsts), np.maximum.reduceat(lengths, firsts) / _COST_RANGE
    )
    result = optimize.linprog(
        lengths / units[problem],
        A_eq=sparse.csc_array((np.ones(len(rows)), (rows, columns))),
        b_eq=(surplus + deficit)[used],
        method="highs-ds",
        options=_SOLVER_OPTIONS,
    )
    if not result.success:
        raise ArithmeticError(f"The transport problem was not solved: {result.message}")
    duals = result.eqlin.marginals[constraint] * units[:, None]
    potentials = [
        (ground[:, sinks] - dual[sinks]).min(-1)
        for dual, sinks in zip(duals, deficit > 0, strict=True)
    ]
    return np.bincount(problem, result.x * lengths), np.array(potentials)


def _independent_cost(differences: np.ndarray, ground: np.ndarray) -> np.ndarray:
    """The cost of the plan that spreads each surplus over all deficits in proportion."""
    surplus, deficit, mass = _surplus_and_deficit(differences)
    return mass * ((surplus @ ground) * deficit).sum(-1)


def _upper_bounds(differences: np.ndarray, ground: np.ndarray, best: float) -> np.ndarray:
    """Upper bounds on the costs, tightened by Sinkhorn's iteration while they exceed `best`.

    The iteration need not converge: what its plan leaves undelivered is charged as well.
    """
    upper = _independent_cost(differences, ground)
    variables = _variable_counts(differences)
    surplus, deficit, mass = _surplus_and_deficit(differences)
    live, right = np.arange(len(differences)), deficit
    for halvings in _HALVINGS:
        undecided = upper[live] > best * _TIE
        live, right = live[undecided], right[undecided]
        if variables[live].sum() <= _BATCH_VARIABLES:
            break
        gives, takes = surplus[live], deficit[live]
        gibbs = np.exp(-ground / ground.max() * 2**halvings)
        with np.errstate(all="ignore"):  # A plan that overflows is NaN, which fmin passes over.
            for _ in range(_SINKHORN_STEPS):
                right = takes / ((gives / (right @ gibbs)) @ gibbs)
                right /= right.max(-1, keepdims=True)
            left = gives / (right @ gibbs)
            cost = ((left @ (gibbs * ground)) * right).sum(-1)
            cost += _independent_cost((left @ gibbs) * right - takes, ground)
            upper[live] = np.fmin(upper[live], mass[live] * cost)
            # The same duals at half the temperature.
            right = right**2 / np.where(takes > 0, takes, 1)
    return upper
