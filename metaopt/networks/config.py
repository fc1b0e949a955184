"""The settings of a network with a memory."""

import dataclasses
from typing import Literal

from metaopt._utils import checks, plugins
from metaopt.networks.registry import MEMORIES


@dataclasses.dataclass(frozen=True, kw_only=True)
class NetworkConfig:
    """Inputs → encoder → memory → decoder → features Z, from which actor and critic read.

    Attributes:
        memory: One of `MEMORIES`, or a Flax `RNNCellBase` as `file.py:Cell` or `module:Cell`,
            which is built as `Cell(features=width)`.
        width: Of the encoder, the memory and the decoder.
        window: How many percepts a `window` or `transformer` memory sees. None: the horizon.
        head_layers: Hidden layers of `head_width` that actor and critic each have to themselves.
        initialiser: `truncated_normal` has a standard deviation of 1/√inputs everywhere.
            `orthogonal` is PPO's scheme, with an actor that starts near zero.
        sees_action: Whether the previous action is an input.
        sees_reward: Whether the previous reward is an input.
        log_observations: Feed the logarithm of observations, which must be positive.
        normalise_observations: Standardise observations by their running moments.
        initial_std: Of a continuous policy, before training.
        scale_actions: Measure continuous actions, and `initial_std`, in units of half their
            range and from its centre, so that one setting serves tasks with any range.
        heads_see_input: Give the actor, the critic and an auxiliary loss's predictors the
            network's present input beside the memory, which then need not repeat it.
        critic_memory: Give the critic an encoder, memory and decoder of its own, which the
            value loss alone trains.
        sees_change: Whether the observation's change since the last step is an input too, as
            arcsinh(10 · change) / 2, which suits standardised observations. It stands in for
            hidden velocities.
    """

    memory: str = "lstm"
    width: int = 32
    window: int | None = None
    encoder_layers: int = 1
    decoder_layers: int = 1
    head_layers: int = 0
    head_width: int = 64
    activation: Literal["relu", "tanh", "elu"] = "relu"
    initialiser: Literal["truncated_normal", "orthogonal"] = "truncated_normal"
    initial_std: float = 1.0
    sees_action: bool = False
    sees_reward: bool = False
    log_observations: bool = False
    normalise_observations: bool = False
    scale_actions: bool = False
    heads_see_input: bool = False
    critic_memory: bool = False
    sees_change: bool = False

    def __post_init__(self) -> None:
        checks.positive(initial_std=self.initial_std)
        if not plugins.is_reference(self.memory):
            checks.choice("memory", self.memory, MEMORIES)
        checks.count(1, 8192, width=self.width, head_width=self.head_width)
        checks.count(
            0,
            64,
            encoder_layers=self.encoder_layers,
            decoder_layers=self.decoder_layers,
            head_layers=self.head_layers,
        )
        if self.window is not None:
            checks.count(1, 100_000, window=self.window)
