"""The loss that makes a memory an approximate information state (AIS).

From the memory and the action, two predictors learn the reward and the next observation (Patil et
al., eq. 18). It is an auxiliary loss of the on-policy learners.
"""

import dataclasses
from collections.abc import Collection, Iterator
from typing import Literal

import jax
import jax.numpy as jnp

from metaopt._utils import checks
from metaopt.agents.inputs import Moments, as_vector, size_of
from metaopt.agents.network import NetworkAgent
from metaopt.learners.auxiliary import Outcome
from metaopt.losses.ais import KERNELS, ais_loss, kernel_score, log_score, mean_score
from metaopt.networks.ais_heads import Approximator
from metaopt.networks.layers import ranked_like
from metaopt.types import (
    Array,
    BaseConfig,
    Discrete,
    Distribution,
    Idle,
    Key,
    Metrics,
    Params,
    Spec,
)

# The power of the dimension with which each loss grows. Two kernels scale their own bandwidth.
_GROWTH_WITH_DIMENSION = {"mean": 1, "kl": 1, "energy": 0.5, "gaussian": 0, "laplace": 0}
_OF_TRANSITIONS = (
    "transition_loss components bandwidth predict_change standardise_change per_dimension"
)
_SMALLEST_UNIT = 0.01  # So that an entry which hardly ever changes is not magnified.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Ais(BaseConfig):
    """The defaults are Table 1 of the paper.

    With a short time step, changes that are not standardised are too small to matter beside the
    reward. Discrete observations get a softmax predictor, under `kl` or `mean`. A bandit has no
    observation, so its loss is the reward's alone.

    Attributes:
        transition_loss: `mean` is the squared error of the predicted mean, `kl` the negative log
            likelihood, and the others the maximum mean discrepancy under that kernel.
        reward_weight: The weight λ of the reward's loss. The transition's has 1 − λ.
        learning_rate: The step size of the memory and the predictors.
        width, components: The predictors' hidden layer, and the Gaussians in the mixture of `kl`.
        bandwidth: The kernel's bandwidth, in units of the root of the dimension.
        trains_memory: Without it only the predictors learn, and so measure the errors of the
            memory.
        joint: Let the actor and the critic train the memory too.
        separate_clipping: With `joint`, clip and optimise the two gradients on the memory apart.
        predict_change, standardise_change: Predict the observation's change, and measure it by its
            root mean square over the batch.
        per_dimension: Keep the transition loss from growing with the observation's size.
    """

    transition_loss: Literal["mean", "energy", "gaussian", "laplace", "kl"] = "mean"
    reward_weight: float = 0.3
    learning_rate: float = 1.5e-3
    width: int = 128
    components: int = 1
    bandwidth: float = 1.0
    trains_memory: bool = True
    joint: bool = False
    separate_clipping: bool = False
    predict_change: bool = False
    standardise_change: bool = False
    per_dimension: bool = False

    def __post_init__(self) -> None:
        checks.fraction(reward_weight=self.reward_weight)
        checks.non_negative(learning_rate=self.learning_rate)
        checks.positive(bandwidth=self.bandwidth)
        checks.count(1, 8192, width=self.width, components=self.components)
        if self.components > 1 and self.transition_loss != "kl":
            raise checks.UsageError("components above 1 need transition_loss = kl.")

    def idle_settings(self, spec: Spec, swept: Collection[str]) -> Iterator[Idle]:
        if self.transition_loss in ("gaussian", "laplace"):
            yield Idle(
                "per_dimension", "this kernel already scales its bandwidth with the dimension"
            )
        else:
            reason = "only the gaussian and laplace transition losses have a bandwidth"
            yield Idle("bandwidth", reason, "auxiliary.transition_loss")
        if isinstance(spec.observation, Discrete):
            yield Idle("components per_dimension", "it applies only to continuous observations")
        if not self.predict_change:
            reason = "auxiliary.predict_change is false"
            yield Idle("standardise_change", reason, "auxiliary.predict_change")
        if not self.joint:
            yield Idle("separate_clipping", "auxiliary.joint is false", "auxiliary.joint")
        if self.reward_weight == 1 and "auxiliary.reward_weight" not in swept:
            reason = "auxiliary.reward_weight is 1, which leaves none for transitions"
            yield Idle(_OF_TRANSITIONS, reason)
        if not spec.shows_observations:
            yield Idle(_OF_TRANSITIONS, "this task has no observation to predict")

    def _approximator(self, agent: NetworkAgent) -> Approximator:
        space = agent.spec.observation
        finite = isinstance(space, Discrete)
        if finite and self.transition_loss in KERNELS:
            raise checks.UsageError(
                f"transition_loss {self.transition_loss} needs continuous observations. "
                "Finite ones take kl or mean."
            )
        if finite and self.predict_change:
            raise checks.UsageError("predict_change needs continuous observations.")
        return Approximator(self.width, size_of(space), finite, self.components)

    def init(self, key: Key, agent: NetworkAgent, features: Array) -> Params:
        action = as_vector(agent.spec.action, agent.spec.action.zeros())
        return self._approximator(agent).init(key, features, action)

    def loss(
        self,
        agent: NetworkAgent,
        params: Params,
        key: Key,
        features: Array,
        outcome: Outcome,
        rewards: Moments,
    ) -> tuple[Array, Metrics]:
        """The loss, and the mean errors that estimate ε and δ.

        `reward_error` is in the task's units. `transition_error` is the distance from the
        predicted mean to the next observation, as the network sees observations.
        """
        mean = outcome.mean
        features = features if self.trains_memory else jax.lax.stop_gradient(features)
        action = agent.encode_action(outcome.next_percept.action)
        prediction: Distribution
        reward, prediction = self._approximator(agent).apply(params["auxiliary"], features, action)
        earned = (outcome.reward - rewards.mean) / rewards.std
        errors: Metrics = {"reward_error": mean(jnp.abs(reward - earned)) * rewards.std}
        if prediction is None:  # A bandit shows nothing but its reward.
            score = jnp.zeros_like(reward)
            return mean(ais_loss(reward, earned, score, self.reward_weight)), errors

        observation = outcome.next_percept.observation
        target = agent.encode_observation(params, observation)
        unit: Array | float = 1.0
        if self.predict_change:
            target -= agent.encode_observation(params, outcome.percept.observation)
        if self.predict_change and self.standardise_change:
            unit = ranked_like(target, jnp.sqrt(jax.vmap(mean, -1)(target**2)) + _SMALLEST_UNIT)
            target /= unit
        finite = isinstance(agent.spec.observation, Discrete)
        expected = prediction.probs if finite else prediction.mean()
        if self.transition_loss == "mean":
            score = mean_score(expected, target)
        elif self.transition_loss == "kl":
            score = log_score(prediction, observation if finite else target)
        else:
            draws = prediction.sample(seed=key, sample_shape=2)
            score = kernel_score(self.transition_loss, draws[0], draws[1], target, self.bandwidth)
        if self.per_dimension and not finite:
            score /= target.shape[-1] ** _GROWTH_WITH_DIMENSION[self.transition_loss]
        errors["transition_error"] = mean(jnp.linalg.norm(unit * (expected - target), axis=-1))
        return mean(ais_loss(reward, earned, score, self.reward_weight)), errors
