"""PlaNet's agent: model-predictive control by the cross-entropy method."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from metaopt.baselines.gaussian import Gaussian
from metaopt.baselines.latent import Choice, LatentAgent
from metaopt.baselines.rssm import Latent
from metaopt.types import Array, Key, Params


@dataclasses.dataclass(frozen=True, kw_only=True)
class CrossEntropyMethod:
    """Each of `rounds` draws `candidates` from a Gaussian, and refits it to the best `elites`."""

    candidates: int
    elites: int
    rounds: int

    def maximise(
        self, objective: Callable[[Key, Array], Array], key: Key, shape: tuple[int, ...]
    ) -> Array:
        """The final mean [shape], in [−1, 1]. `objective` scores points [candidates, *shape]."""

        def refit(belief: Gaussian, key: Key) -> tuple[Gaussian, None]:
            draw_key, objective_key = jax.random.split(key)
            noise = jax.random.normal(draw_key, (self.candidates, *shape), jnp.float32)
            points = jnp.clip(belief.mean + belief.std * noise, -1.0, 1.0)
            best = points[jax.lax.top_k(objective(objective_key, points), self.elites)[1]]
            return Gaussian(best.mean(0), best.std(0)), None

        belief = Gaussian(jnp.zeros(shape, jnp.float32), jnp.ones(shape, jnp.float32))
        return jax.lax.scan(refit, belief, jax.random.split(key, self.rounds))[0].mean


@dataclasses.dataclass(frozen=True)
class Planner(LatentAgent):
    """Plans `horizon` controls anew for every choice, and takes the first."""

    search: CrossEntropyMethod
    horizon: int

    def choose(self, params: Params, key: Key, latent: Latent) -> Choice:
        def objective(key: Key, plans: Array) -> Array:
            return self.returns(params, key, latent, plans)

        control = self.search.maximise(objective, key, (self.horizon, self.model.control_size))[0]
        return Choice(control, control)

    def returns(self, params: Params, key: Key, latent: Latent, plans: Array) -> Array:
        """The summed reward along one imagined trajectory for each plan [plans, time, control]."""

        def step(carry: tuple[Latent, Array], inputs: tuple[Key, Array]) -> tuple[tuple, Array]:
            (latent, alive), (key, control) = carry, inputs
            latent = self.model.imagine(params, key, latent, control)
            reward, goes_on = self.model.payoff(params, latent)
            return (latent, alive * goes_on), alive * reward

        count, length, _ = plans.shape
        start = jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *x.shape)), latent)
        inputs = jax.random.split(key, length), plans.swapaxes(0, 1)
        return jax.lax.scan(step, (start, jnp.ones(count, jnp.float32)), inputs)[1].sum(0)
