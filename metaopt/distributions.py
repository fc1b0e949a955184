"""The Lomax distribution, and divergences that stay accurate in float32 when they are small.

A good predictor is within 1e-5 nats of the optimum at each step, where the textbook formulas
subtract numbers of order 1. Those here are arranged so that rounding shrinks with the gap.
"""

from typing import Any

import distrax
import jax
import jax.numpy as jnp
import numpy as np

from metaopt._utils.checks import UsageError
from metaopt._utils.families import MAX_SEPARATE_COMPONENTS
from metaopt.types import Array, Distribution, Key

# A trapezoid rule in log u, for expectations over u ~ Exponential(1).
_EXPONENTIAL_NODES = np.exp(np.arange(-17.0, 3.3, 0.25))
_EXPONENTIAL_WEIGHTS = _EXPONENTIAL_NODES * np.exp(-_EXPONENTIAL_NODES)
_EXPONENTIAL_WEIGHTS /= _EXPONENTIAL_WEIGHTS.sum()
# Quantiles that cut a density into panels, on each of which a short Gauss rule is accurate.
_NORMAL_EDGES = np.array([-6.5, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6.5])
_EXPONENTIAL_EDGES = np.exp([-18, -13, -9, -6.5, -4.5, -3, -2, -1, -0.25, 0.5, 1.1, 1.7, 2.3, 3])
_PANEL_NODES, _PANEL_WEIGHTS = np.polynomial.legendre.leggauss(5)


class Lomax(distrax.Distribution):
    """Density (shape / scale) (1 + x / scale)^-(shape + 1) on x ≥ 0.

    It predicts an exponential variable whose rate follows Gamma(shape, rate=scale).
    """

    def __init__(self, shape: Any, scale: Any) -> None:
        self.shape, self.scale = jnp.broadcast_arrays(1.0 * shape, 1.0 * scale)

    @property
    def event_shape(self) -> tuple[int, ...]:
        return ()

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.shape.shape

    def _sample_n(self, key: Key, n: int) -> Array:
        exponential = jax.random.exponential(key, (n, *self.batch_shape), self.scale.dtype)
        draws = self.scale * jnp.expm1(exponential / self.shape)
        return jnp.minimum(draws, jnp.finfo(draws.dtype).max)

    def log_prob(self, value: Any) -> Array:
        x = jnp.maximum(value, 0.0)
        far = x > self.scale
        small, large = jnp.where(far, self.scale, x), jnp.where(far, x, self.scale)
        # log(1 + x / scale), without forming a ratio that could overflow.
        growth = jnp.where(far, jnp.log(large) - jnp.log(self.scale), 0.0)
        growth += jnp.log1p(small / large)
        log_density = jnp.log(self.shape) - jnp.log(self.scale) - (self.shape + 1) * growth
        return jnp.where(value < 0, -jnp.inf, log_density)

    def quantile(self, level: Any) -> Array:
        return self.scale * jnp.expm1(-jnp.log1p(-level) / self.shape)

    def median(self) -> Array:
        return self.quantile(0.5)

    def mean(self) -> Array:
        return jnp.where(self.shape > 1, self.scale / (self.shape - 1), jnp.inf)

    def mode(self) -> Array:
        return jnp.zeros_like(self.scale)

    def entropy(self) -> Array:
        return jnp.log(self.scale / self.shape) + 1 + 1 / self.shape


def kl(p: Distribution, q: Distribution) -> Array:
    """KL(p ‖ q) in nats, with the broadcast batch shape of the two.

    Both are Bernoulli or Categorical; or Normal or a `distrax.MixtureSameFamily` of them; or
    Lomax or a mixture of them. It is infinite only if q rules out an outcome that p allows.
    """
    if _shared_family(p, q) == "discrete":
        log_p, log_q = _log_masses(p), _log_masses(q)
        mass, log_ratio = jnp.exp(log_p), _log_ratio(log_q, log_p)
        # Adding Σ(q − p) = 0 makes each term non-negative, and of second order in log_ratio.
        near = mass * _exp_remainder(jnp.minimum(log_ratio, 1.0))
        far = jnp.exp(log_q) - mass * (1 + jnp.where(mass > 0, log_ratio, 0.0))
        return jnp.where((log_ratio < 1) & (mass > 0), near, far).sum(-1)
    if isinstance(p, distrax.Normal) and isinstance(q, distrax.Normal):
        shift = (p.loc - q.loc) / q.scale
        return 0.5 * (_exp_remainder(2 * _log_quotient(p.scale, q.scale)) + shift**2)
    if isinstance(p, Lomax) and isinstance(q, Lomax):
        return jnp.maximum(_lomax_kl(p, q), 0.0)
    nodes, weights = _panel_rule(_edges(p))
    log_p, log_q = _log_density(p, nodes), _log_density(q, nodes)
    mass = weights * jnp.exp(log_p)
    terms = mass * jnp.where(mass > 0, log_p - log_q, 0.0)
    return jnp.maximum(terms.sum(-1) / mass.sum(-1), 0.0)


def jensen_shannon(p: Distribution, q: Distribution) -> Array:
    """The Jensen-Shannon divergence, from 0 to log 2 nats. Its square root is a metric.

    It takes the same pairs as `kl`.
    """
    weights: Any = 1.0
    if _shared_family(p, q) == "discrete":
        log_p, log_q = _log_masses(p), _log_masses(q)
    else:
        batch = jnp.broadcast_shapes(p.batch_shape, q.batch_shape)
        edges = [jnp.broadcast_to(e, (*batch, e.shape[-1])) for e in (_edges(p), _edges(q))]
        nodes, weights = _panel_rule(jnp.sort(jnp.concatenate(edges, -1)))
        log_p, log_q = _log_density(p, nodes), _log_density(q, nodes)
    mass = weights * (jnp.exp(log_p) + jnp.exp(log_q))
    # What an outcome tells of which of the two drew it: log 2 less a binary entropy.
    odds = jnp.minimum(jnp.abs(_log_ratio(log_p, log_q)), 50.0)
    lean = jnp.tanh(jnp.minimum(odds, 1.0) / 2)
    near = (lean * odds + jnp.log1p(-(lean**2))) / 2
    far = np.log(2) - jax.nn.softplus(-odds) - odds * jax.nn.sigmoid(-odds)
    return (mass * jnp.where(odds < 1, near, far)).sum(-1) / mass.sum(-1)


def _shared_family(p: Distribution, q: Distribution) -> str:
    def family(distribution: Distribution) -> str | None:
        if isinstance(distribution, distrax.Bernoulli | distrax.Categorical):
            return "discrete"
        component = getattr(distribution, "components_distribution", distribution)
        if isinstance(component, distrax.Normal):
            return "normal"
        return "lomax" if isinstance(component, Lomax) else None

    shared = family(p)
    if shared is None or shared != family(q):
        raise UsageError(f"Cannot compare a {type(p).__name__} with a {type(q).__name__}.")
    return shared


def _log_masses(distribution: Distribution) -> Array:
    if isinstance(distribution, distrax.Categorical):
        return distribution.logits
    logits = distribution.logits
    return jax.nn.log_sigmoid(jnp.stack([-logits, logits], -1))


def _log_ratio(log_a: Array, log_b: Array) -> Array:
    """log a − log b, taking 0 / 0 as 1."""
    return jnp.where(jnp.isneginf(log_a) & jnp.isneginf(log_b), 0.0, log_a - log_b)


def _log_quotient(a: Array, b: Array) -> Array:
    """log(a / b), with a small relative error also where a ≈ b."""
    close = jnp.abs(a - b) < b / 2
    return jnp.where(close, jnp.log1p(jnp.where(close, a - b, 0.0) / b), jnp.log(a) - jnp.log(b))


def _exp_remainder(x: Array) -> Array:
    """exp(x) − 1 − x."""
    series = x**2 * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x / 120)))
    return jnp.where(jnp.abs(x) < 0.1, series, jnp.expm1(x) - x)


def _lomax_kl(p: Lomax, q: Lomax) -> Array:
    # Under p, s = log(1 + x / p.scale) is exponential, and log(1 + x / q.scale) is s plus a
    # bounded `bend`. Only that needs quadrature, and x, which can overflow, is never formed.
    log_scales = _log_quotient(p.scale, q.scale)
    s = _EXPONENTIAL_NODES / p.shape[..., None]
    rise, log_r = -jnp.expm1(-s), log_scales[..., None]
    # Either form keeps a small relative error on its own side.
    change = jnp.expm1(jnp.minimum(log_r, 60.0)) * rise
    bend = jnp.where(
        (change > -0.5) & (log_r < 60),
        jnp.log1p(jnp.maximum(change, -0.5)),
        jnp.logaddexp(log_r + jnp.log(rise), -s),
    )
    mean_bend = (_EXPONENTIAL_WEIGHTS * bend).sum(-1)
    return _exp_remainder(_log_quotient(q.shape, p.shape)) + (q.shape + 1) * mean_bend - log_scales


# The rest integrates over y, which is x for a Normal and log x for a Lomax.


def _edges(distribution: Distribution) -> Array:
    """Sorted panel edges [..., edge] in y."""
    if isinstance(distribution, distrax.Normal):
        return distribution.loc[..., None] + distribution.scale[..., None] * _NORMAL_EDGES
    if isinstance(distribution, Lomax):
        s = _EXPONENTIAL_EDGES / distribution.shape[..., None]
        return jnp.log(distribution.scale)[..., None] + s + jnp.log(-jnp.expm1(-s))
    edges = _edges(distribution.components_distribution)
    size = edges.shape[-2]
    if size <= MAX_SEPARATE_COMPONENTS:
        return jnp.sort(edges.reshape(*edges.shape[:-2], -1))
    return jnp.linspace(edges.min((-2, -1)), edges.max((-2, -1)), size // 4 + 16, axis=-1)


def _panel_rule(edges: Array) -> tuple[Array, Array]:
    half = jnp.diff(edges)[..., None] / 2
    nodes = edges[..., :-1, None] + half * (1 + _PANEL_NODES)
    flat = (*edges.shape[:-1], -1)
    return nodes.reshape(flat), (half * _PANEL_WEIGHTS).reshape(flat)


def _log_density(distribution: Distribution, y: Array) -> Array:
    """The log density of y [..., node]."""
    if isinstance(distribution, distrax.Normal):
        loc, scale = distribution.loc[..., None], distribution.scale[..., None]
        return jax.scipy.stats.norm.logpdf(y, loc, scale)
    if isinstance(distribution, Lomax):
        shape, z = distribution.shape[..., None], y - jnp.log(distribution.scale)[..., None]
        return jnp.log(shape) + jax.nn.log_sigmoid(z) - shape * jax.nn.softplus(z)
    mixing = distribution.mixture_distribution
    parts = _log_density(distribution.components_distribution, y[..., None, :])
    if mixing.num_categories <= MAX_SEPARATE_COMPONENTS:
        return jax.nn.logsumexp(mixing.logits[..., None] + parts, axis=-2)
    # A grid is the same in every episode, so under vmap this is one matrix product.
    top = parts.max(-2)
    scaled = jnp.exp(parts - top[..., None, :])
    total = jnp.einsum("...k,...kn->...n", mixing.probs, scaled, precision="highest")
    return top + jnp.log(jnp.maximum(total, jnp.finfo(total.dtype).tiny))
