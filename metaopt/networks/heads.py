"""From features to a prediction or a policy."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from metaopt._utils import lazy
from metaopt.networks.config import NetworkConfig
from metaopt.networks.layers import Mlp, by_head, ranked_like
from metaopt.types import Array, Box, Discrete, Distribution, MultiDiscrete, Params, Spec

_POLICY_GAIN = 0.01
_LAYERS = "Mlp_0"  # The name under which run folders store a head's layers.
_IMPOSSIBLE = -1e9  # A logit of −∞ would make the entropy's gradient NaN.


def head_mlp(
    config: NetworkConfig, outputs: int, gain: float = 1.0, name: str | None = None
) -> Mlp:
    hidden = config.head_layers, config.head_width, config.activation, config.initialiser
    return Mlp(*hidden, outputs, gain, name=name)


def action_units(space: Box, share: float = 1.0) -> tuple[np.ndarray, np.ndarray]:
    """The centre of each entry, and a `share` of half its range. An infinite range counts as ±1."""
    low, high = (np.broadcast_to(np.float32(bound), space.shape) for bound in space.bounds)
    bounded = np.isfinite(low) & np.isfinite(high) & (low < high)
    low, high = np.where(bounded, low, np.float32(-1)), np.where(bounded, high, np.float32(1))
    return low / 2 + high / 2, np.float32(share) * (high / 2 - low / 2)


class DecisionHead(nn.Module):
    """A prediction or a discrete policy is parametrised by its `Family`.

    A continuous policy is a Gaussian whose standard deviation does not depend on the
    features. It is not squashed: the rollout clips what the environment gets.
    """

    spec: Spec
    config: NetworkConfig

    @nn.compact
    def __call__(self, features: Array) -> Distribution:
        def outputs(size: int) -> Array:
            if self.config.per_action:
                shared = head_mlp(self.config, 1, _POLICY_GAIN, _LAYERS)
                return shared(by_head(features, size))[..., 0]
            return head_mlp(self.config, size, _POLICY_GAIN, _LAYERS)(features)

        action = self.spec.action
        if self.spec.forecast or isinstance(action, Discrete):
            return self.spec.family.head(outputs, action)
        if isinstance(action, MultiDiscrete):
            widest = max(action.sizes)
            logits = outputs(len(action.sizes) * widest).reshape(*features.shape[:-1], -1, widest)
            exists = np.arange(widest) < np.array(action.sizes)[:, None]
            choices = lazy.distrax.Categorical(
                jnp.where(exists, logits, _IMPOSSIBLE), dtype=jnp.int32
            )
            return lazy.distrax.Independent(choices, 1)
        mean = outputs(math.prod(action.shape)).reshape(*features.shape[:-1], *action.shape)
        initial = nn.initializers.constant(math.log(self.config.initial_std), jnp.float32)
        log_std = self.param("log_std", initial, action.shape)
        std = jnp.broadcast_to(jnp.exp(log_std), mean.shape)
        if self.config.scale_actions:
            units = action_units(action, self.config.action_unit)
            centre, unit = (ranked_like(mean, x) for x in units)
            mean, std = centre + unit * mean, unit * std
        return lazy.distrax.Independent(lazy.distrax.Normal(mean, std), len(action.shape))

    @nn.nowrap
    def with_scaled_logits(self, variables: Params, factor: Array | float) -> Params:
        """The variables of a discrete policy whose logits are `factor` times as large."""
        layers, last = variables["params"][_LAYERS], f"Dense_{self.config.head_layers}"
        scaled = jax.tree.map(lambda x: factor * x, layers[last])
        return {"params": {_LAYERS: layers | {last: scaled}}}
