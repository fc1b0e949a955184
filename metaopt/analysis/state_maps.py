"""The regressions from one agent's state to another's, as in section C of the supplement."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import optax

from metaopt._utils import checks
from metaopt._utils.promotion import lenient_promotion
from metaopt.networks.layers import Mlp
from metaopt.types import Array, Environment, Key, Params

_LAYERS = 3
_BATCH_SIZE = 200
_LEARNING_RATE = 1e-3


@dataclasses.dataclass(frozen=True, kw_only=True)
class StateMap:
    """An MLP of three ReLU layers of `width`, fitted with `updates` steps of Adam."""

    width: int = 64
    updates: int = 2000

    def __post_init__(self) -> None:
        checks.count(1, 8192, width=self.width)
        checks.count(1, 10_000_000, updates=self.updates)

    @classmethod
    def for_task(cls, env: Environment) -> "StateMap":
        """The paper's widths. It gives no number of updates."""
        return cls() if env.spec.forecast else cls(width=256, updates=1000)

    def apply(self, params: Params, source: Array) -> Array:
        """Map coordinates [..., n] to as many."""
        return jnp.asarray(self._network(source).apply(params, source))

    @functools.partial(jax.jit, static_argnames="self")
    def fit(self, key: Key, sources: Array, targets: Array) -> Params:
        """Fit many maps in one program: [map, sample, n] twice, to parameters [map, ...].

        All start alike and take the same rows, so that none depends on which others are fitted.
        """
        init_key, batch_key = jax.random.split(key)
        initial = self._network(sources).init(init_key, sources[0, 0])
        rows = jax.random.randint(batch_key, (self.updates, _BATCH_SIZE), 0, sources.shape[1])
        optimiser = optax.adam(_LEARNING_RATE)

        def fit_one(source: Array, target: Array) -> Params:
            def loss(params: Params, batch: Array) -> Array:
                return jnp.square(self.apply(params, source[batch]) - target[batch]).mean()

            def step(carry: tuple, batch: Array) -> tuple[tuple, None]:
                params, state = carry
                gradients = jax.grad(loss)(params, batch)
                with lenient_promotion():
                    updates, state = optimiser.update(gradients, state)
                return (optax.apply_updates(params, updates), state), None

            return jax.lax.scan(step, (initial, optimiser.init(initial)), rows)[0][0]

        return jax.vmap(fit_one)(sources, targets)

    def _network(self, source: Array) -> Mlp:
        return Mlp(_LAYERS, self.width, "relu", outputs=source.shape[-1])
