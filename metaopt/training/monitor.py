"""The gap on held-out episodes, which the runner logs as training goes."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from metaopt._utils.keys import Purpose, key_for
from metaopt.analysis.divergence import Charge
from metaopt.analysis.episodes import play
from metaopt.analysis.gap import charge_ahead, gaps_of
from metaopt.analysis.measures import Measure
from metaopt.bayes.optimum import optimum_of
from metaopt.capabilities import Capabilities
from metaopt.training.seeds import SeedGroup
from metaopt.types import Array, Environment, Key, Params, Policy


class GapMeter(struct.PyTreeNode):
    """Measures any agent's mean gap on one fixed set of episodes. It is a pytree.

    Attributes:
        metric: The name to log the result under. A discounted bandit with no optimal agent gets
            the `discounted_return` that its evaluation reports, in place of the `gap`.
    """

    optimal: Policy | None
    charge: Charge
    key: Key
    env: Environment = struct.field(pytree_node=False)
    episodes: int = struct.field(pytree_node=False)
    metric: str = struct.field(pytree_node=False, default="gap")

    @classmethod
    def create(cls, env: Any, key: Key, episodes: int) -> "GapMeter | None":
        """None for no episodes, or where the learner's own metrics are all there is to log."""
        if not episodes:
            return None
        if (optimum := optimum_of(env)).policy is not None:
            return cls(optimum.policy, charge_ahead(optimum), key, env, episodes)
        if Capabilities(env).arm_means and (total := Measure.total(env.spec)).discounted:
            return cls(None, Charge(), key, env, episodes, total.metric)
        return None

    def means(self, policy: Policy) -> Array:
        """The metric, and the share of the episodes that diverged."""

        def episode(key: Key) -> tuple[Array, Array]:
            played = play(self.env, policy, key)
            diverged = jnp.zeros((), bool) if played.lost is None else played.lost[-1]
            if self.optimal is None:
                return played.payoffs, diverged
            return gaps_of(self.env, self.optimal, played, self.charge.regret, key), diverged

        terms, diverged = jax.vmap(episode)(jax.random.split(self.key, self.episodes))
        return jnp.stack([terms.sum(1).mean(), diverged.mean()])

    def named(self, means: Sequence[float]) -> dict[str, float]:
        """What to log of `means`."""
        diverged = round(means[1] * self.episodes)
        return {self.metric: means[0]} | ({"monitor_diverged": diverged} if diverged else {})

    def measure(self, policy: Policy) -> float:
        return float(_means(self, policy)[0])


_means = jax.jit(GapMeter.means)


def monitor_for(
    group: SeedGroup, first_seed: int
) -> Callable[[Params], list[dict[str, float]]] | None:
    """The function from all seeds' parameters to what each logs. It starts to compile at once."""
    config, key = group.experiment, key_for(first_seed, Purpose.MONITOR)
    if (meter := GapMeter.create(group.env, key, config.log.monitor_episodes)) is None:
        return None
    local = SeedGroup(dataclasses.replace(config, shards=1), group.env, jax.local_devices())
    means = local.for_each_policy(GapMeter.means, meter, group.param_shapes)
    return lambda params: [meter.named(own) for own in means(params).tolist()]
