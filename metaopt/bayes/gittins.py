"""Gittins indices, as a reward per step, to within 1e-5.

Both solvers set an arm against retiring on a fixed reward, and find the reward at which the two
are equally good. They return float64, unless an argument is traced (see `solving.in_float64`).

The discount is at most 0.999, and a table takes at most 1e10 cell updates a pass. Under `jit` and
`vmap` they run in float32, which is good to about 1e-4, and a traced discount above 0.99 gives NaN.
"""

import functools
import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm

from metaopt._utils import checks
from metaopt._utils.hardware import usable_cores
from metaopt.bayes.solving import TooLargeError, as_floats, in_float64, is_traced
from metaopt.types import Array

MAX_DISCOUNT = 0.999
# Array sizes follow from the discount. A traced one gets those of this, and NaN above it.
MAX_TRACED_DISCOUNT = 0.99
MAX_CELL_UPDATES = 10**10  # In one backward pass over a whole table.
_BLOCK = 256  # Bernoulli states solved together, so that their values stay in cache.
_STATES_PER_THREAD = 1024
_NEWTON_TOLERANCES = 5e-6, 5e-5


def bernoulli_index(alpha: Any, beta: Any, discount: Any) -> Any:
    """The indices of arms with Beta(alpha, beta) beliefs. The two broadcast."""
    alpha, beta = _positive(alpha=alpha, beta=beta)
    states = math.prod(jnp.broadcast_shapes(alpha.shape, beta.shape))
    sizes = check_bernoulli_size(states, discount)
    solve = functools.partial(in_float64, functools.partial(_bernoulli_indices, sizes))
    threads = min(usable_cores(), states // _STATES_PER_THREAD)
    if threads < 2 or is_traced((alpha, beta, discount)):
        return _within_range(solve(alpha, beta, *as_floats(discount)), discount)
    # XLA would take the blocks in turn. The shares are of one size, so one program serves all.
    alpha, beta = np.broadcast_arrays(alpha, beta)
    shares = (np.resize(x, (threads, math.ceil(states / threads))) for x in (alpha, beta))
    with ThreadPoolExecutor(threads) as pool:
        found = list(pool.map(solve, *shares, as_floats(discount) * threads))
    return np.concatenate(found)[:states].reshape(alpha.shape)


def bernoulli_table(alpha: Any, beta: Any, discount: Any, size: int) -> Any:
    """Indices [successes, failures], each from 0 to size − 1, from a Beta(alpha, beta) prior."""
    checks.count(size=size)
    check_bernoulli_size(size**2, discount)
    counts = np.arange(size)
    return bernoulli_index(alpha + counts[:, None], beta + counts, discount)


def gaussian_table(count: Any, discount: Any, size: int) -> Any:
    """Indices [size] for n = count, count + 1, ..., all from one backward pass.

    They are for posterior mean 0, posterior variance 1 / n and observation variance 1. An arm
    with mean m, variance v and observation variance σ² has the index m + σ · index(σ² / v).
    """
    checks.positive(count=count)
    checks.count(size=size)
    decay = _decay(discount)
    reach = 9 / math.sqrt(2 * decay) + 6
    nodes, depth = math.ceil(1.6 * reach) + 16, math.ceil(11 / decay)
    _check_work(size, discount, (size + depth) * nodes**2)
    solve = functools.partial(_gaussian_indices, size, depth, nodes, reach)
    return _within_range(in_float64(solve, *as_floats(count, discount)), discount)


def noiseless_index(discount: float) -> float:
    """The index of an arm whose first pull reveals its mean, which is standard normal."""
    from scipy import optimize, stats

    def gain(retirement: float) -> float:
        excess = stats.norm.pdf(retirement) - retirement * stats.norm.sf(retirement)
        return discount * excess - (1 - discount) * retirement

    return optimize.brentq(gain, 0, 10)


def check_bernoulli_size(states: int, discount: Any) -> tuple[int, int, int]:
    """Refuse too much work. Returns the look-ahead, and the band's extent below and above."""
    decay = _decay(discount)
    # About as far as the count of successes strays from its mean before the discount bites.
    stray = 0.5 / math.sqrt(2 * decay)
    depth, below, above = math.ceil(5 / decay) + 8, math.ceil(stray) + 1, math.ceil(5 * stray) + 1
    _check_work(states, discount, states * depth * (below + above))
    return depth, below, above


def _decay(discount: Any) -> float:
    wanted = f"a number from 0 to {MAX_DISCOUNT} for a Gittins index"
    checks.number("discount", discount, lambda x: 0 <= x <= MAX_DISCOUNT, wanted)
    return -math.log(MAX_TRACED_DISCOUNT if is_traced(discount) else max(float(discount), 0.3))


def _within_range(indices: Any, discount: Any) -> Any:
    if not is_traced(discount):
        return indices
    return jnp.where((discount >= 0) & (discount <= MAX_TRACED_DISCOUNT), indices, jnp.nan)


def _check_work(states: int, discount: Any, updates: int) -> None:
    if updates > MAX_CELL_UPDATES:
        raise TooLargeError(
            f"A Gittins table of {states:,} states at discount={discount} would take "
            f"{updates:.1e} cell updates. The limit is {MAX_CELL_UPDATES:.0e}: lower the discount, "
            "or the table's size or horizon."
        )


def _positive(**values: Any) -> list[Any]:
    arrays = as_floats(*values.values())
    for name, array in zip(values, arrays, strict=True):
        if not is_traced(array):
            for extreme in (array.min(initial=1), array.max(initial=1)):
                checks.positive(**{name: extreme})
    return arrays


@functools.partial(jax.jit, static_argnums=0)
def _bernoulli_indices(sizes: tuple, alpha: Array, beta: Array, discount: Array) -> Array:
    """Newton's method on the worth of playing on, which is convex and piecewise linear."""
    depth, below, above = sizes
    # The search is for the index less the mean, which float32 holds well, at twice the speed.
    discount = discount.astype(jnp.float32)

    def solve(block: Array) -> Array:
        exact_mean = block[0] / block.sum(0)
        mean = exact_mean.astype(jnp.float32)
        count = jnp.clip(block.sum(0), 1e-30, 1e15).astype(jnp.float32)

        def improve(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            rounds, bonus, moving = carry
            # The first rounds only come near, so they need not look as far.
            rough = rounds < 2
            steps = jnp.where(rough, depth // 3, depth)
            change = _newton_step(mean, count, bonus, discount, steps, below, above)
            # A state that has settled stays put, so that its neighbours cannot affect it.
            bonus = jnp.where(moving, jnp.maximum(bonus + change, 0), bonus)
            # A step that is small beside the bonus leaves an error far smaller than itself.
            tolerance = jnp.clip(0.003 * bonus, *_NEWTON_TOLERANCES)
            return rounds + 1, bonus, moving & (rough | (jnp.abs(change) > tolerance))

        # A first guess that tends to the diffusion limit as the count grows.
        stray = jnp.sqrt(mean * (1 - mean) * discount / (2 * (1 - discount)))
        guess = (1 - mean) * stray / (count * (1 - mean) + jnp.sqrt(count + 1) * stray + stray)
        start = jnp.zeros((), int), jnp.nan_to_num(guess), jnp.ones(mean.shape, bool)
        _, bonus, _ = jax.lax.while_loop(lambda c: c[2].any() & (c[0] < 40), improve, start)
        return exact_mean + bonus.astype(exact_mean.dtype)

    states = jnp.stack(jnp.broadcast_arrays(alpha, beta))
    total = states[0].size
    width = max(min(total, _BLOCK), 1)
    padded = jnp.pad(states.reshape(2, total), ((0, 0), (0, -total % width)), constant_values=1)
    indices = jax.lax.map(solve, padded.reshape(2, -1, width).swapaxes(0, 1))
    return indices.ravel()[:total].reshape(states.shape[1:])


def _newton_step(
    mean: Array, count: Array, bonus: Array, discount: Array, depth: Array, below: int, above: int
) -> Array:
    """The gain over retiring on mean + bonus, per unit of discounted time, of the best rule.

    Only a narrow band of futures is in doubt: those whose mean stays near the retirement reward.
    Under the band the arm is dropped, and over it, or after `depth` pulls, kept for good.
    """
    rows = jnp.arange(-below, above + 1, dtype=mean.dtype)[:, None]
    retirement, forever = mean + bonus, 1 / (1 - discount)

    def even(pulls: Array) -> Array:
        """The successes at which the mean equals the retirement reward."""
        return bonus * count + retirement * pulls

    def edges(pulls: Array, centre: Array) -> Array:
        """Each row's mean less the retirement reward, if row 0 has `centre` successes."""
        return (rows + centre[None] - even(pulls)[None]) / (count + pulls)[None]

    def play(pulls: Array, centre: Array, later: tuple[Array, ...]) -> tuple[Array, Array]:
        next_centre, next_gain, next_time = later
        edge = edges(pulls, centre)[:-1]

        def expected(values: Array, kept: Array) -> Array:
            values = jnp.concatenate([jnp.zeros_like(mean)[None], values, kept[None]])
            values = jnp.where((next_centre > centre)[None], values[:-1], values[1:])
            return discount * (values[:-1] + (retirement[None] + edge) * (values[1:] - values[:-1]))

        gain = edge + expected(next_gain, edges(pulls + 1, next_centre)[-1] * forever)
        return gain, 1 + expected(next_time, jnp.full_like(mean, forever))

    def settle(pulls: Array, centre: Array, gain: Array, time: Array) -> tuple[Array, tuple]:
        # Centres are carried, as a floor that is computed twice can round two ways.
        earlier = jnp.clip(jnp.floor(even(pulls - 1)), centre - 1, centre)
        return earlier, (centre, jnp.maximum(gain, 0), jnp.where(gain > 0, time, 0))

    def step(done: Array, carry: tuple[Array, tuple]) -> tuple[Array, tuple]:
        pulls = (depth - done).astype(mean.dtype)
        return settle(pulls, carry[0], *play(pulls, *carry))

    pulls = depth.astype(mean.dtype)
    centre = jnp.floor(even(pulls))
    last = settle(pulls, centre, edges(pulls, centre)[:-1] * forever, forever)
    centre, later = jax.lax.fori_loop(1, depth, step, last)
    gain, time = play(jnp.zeros((), mean.dtype), centre, later)
    return jnp.where(rows[:-1] == -centre[None], gain / time, 0).sum(0)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _gaussian_indices(
    size: int, depth: int, nodes: int, reach: float, count: Array, discount: Array
) -> Array:
    """Step back in n, with the mean x in units of the standard deviation of its next move.

    What the option to retire adds to an arm's value is linear in x under the boundary, and smooth
    over it. So its expectation is a closed form plus a Gauss rule that starts at the boundary.
    """
    unit, weights = np.polynomial.legendre.leggauss(nodes)
    offsets, weights = (unit + 1) * reach / 2, weights * reach / 2
    forever = 1 / (1 - discount)

    def step(later: tuple[Array, Array], n: Array) -> tuple[tuple[Array, Array], Array]:
        later_boundary, later_option = later
        shrink = jnp.sqrt(n / (n + 2))

        def option(x: Array) -> Array:
            z = shrink * later_boundary - x
            retired = forever * (norm.pdf(z) - x * norm.cdf(z))
            kernel = norm.pdf(z + shrink * offsets)
            return discount * (retired + shrink**2 * (kernel * weights * later_option).sum(-1))

        def newton(_: int, x: Array) -> Array:
            worth, slope = jax.jvp(lambda x: forever * x + option(x), (x,), (jnp.ones_like(x),))
            return x - worth / slope

        boundary = jax.lax.fori_loop(0, 12, newton, later_boundary)
        options = jax.vmap(option)(boundary + offsets)
        return (boundary, options), -boundary / jnp.sqrt(n) / jnp.sqrt(n + 1)

    counts = count + jnp.arange(size + depth, dtype=count.dtype)
    last = jnp.zeros((), counts.dtype), jnp.zeros(nodes, counts.dtype)
    return jax.lax.scan(step, last, counts, reverse=True)[1][:size]
