"""PlaNet (Hafner et al. 2019): model-predictive control in a world model, with no policy."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from metaopt._utils import checks
from metaopt.baselines.model_based import Choice, LatentAgent, ModelBasedConfig, ModelBasedLearner
from metaopt.baselines.world_model import Gaussian, Latent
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
            points = jnp.clip(belief.mean[None] + belief.std[None] * noise, -1.0, 1.0)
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
            reward, goes_on = self.model.reward_and_continuation(params, latent)
            return (latent, alive * goes_on), alive * reward

        count, length, _ = plans.shape
        start = jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *x.shape)), latent)
        inputs = jax.random.split(key, length), plans.swapaxes(0, 1)
        return jax.lax.scan(step, (start, jnp.ones(count, jnp.float32)), inputs)[1].sum(0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PlanetConfig(ModelBasedConfig):
    """The defaults are the authors'.

    Attributes:
        horizon: The number of held actions in a plan.
        candidates, elites, rounds: The plans tried in each round of the search, the best that are
            kept, and the rounds.
    """

    reward_weight: float = 10.0
    learning_rate: float = 1e-3
    max_gradient_norm: float = 1000.0
    adam_epsilon: float = 1e-4
    horizon: int = 12
    candidates: int = 1000
    elites: int = 100
    rounds: int = 10

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.count(horizon=self.horizon, candidates=self.candidates, rounds=self.rounds)
        checks.count(1, self.candidates, elites=self.elites)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Planet(ModelBasedLearner[PlanetConfig]):
    @property
    def agent(self) -> Planner:
        config = self.config
        search = CrossEntropyMethod(
            candidates=config.candidates, elites=config.elites, rounds=config.rounds
        )
        return Planner(self.model, search, config.horizon)
