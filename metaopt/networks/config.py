"""The settings of a network with a memory."""

import dataclasses
import functools
from collections.abc import Collection, Iterator
from typing import Any, Literal

from metaopt._utils import checks
from metaopt.networks import registry
from metaopt.networks.memories import MemoryModule
from metaopt.types import BaseConfig, Box, Idle, Spec


@dataclasses.dataclass(frozen=True, kw_only=True)
class NetworkConfig(BaseConfig):
    """Inputs → encoder → memory → decoder → features Z, from which actor and critic read.

    `for_memory` gives the subclass that also has a memory's own settings.

    `parameters` counts the encoder, memory, decoder, actor and critic, but not an auxiliary loss's
    predictors. A budget that the nearest width misses by more than a factor of 2 is refused. An
    `autoregression` of 0 only whitens the targets.

    Attributes:
        memory: A built-in memory, or your own as `file.py:Name` or `module:Name`.
        width: The width of the encoder, the memory and the decoder.
        layers: The number of residual blocks, each with a memory and a gated MLP. By default the
            memory stands alone.
        parameters: A parameter budget. The width that comes nearest replaces `width`.
        heads: The number of heads of a `transformer`, `mamba` or `delta`, by default 4.
        window: The steps that a `window` or `transformer` sees, or the cells of a `pushdown`. By
            default it is the horizon.
        encoder_layers, decoder_layers: The dense layers before and after the memory.
        head_layers, head_width: The hidden layers that the actor and the critic each have.
        activation: The non-linearity.
        initialiser: The first weights have a standard deviation of 1/√inputs, or are orthogonal as
            in PPO.
        initial_std: The standard deviation of a continuous policy before training.
        sees_action, sees_reward: Whether the previous action and reward are inputs.
        log_observations: Feed the logarithm of observations.
        normalise_observations: Standardise observations by their running moments.
        scale_actions, action_unit: Measure continuous actions, and `initial_std`, in units of
            `action_unit` times half their range.
        heads_see_input: Give the actor, the critic and an auxiliary loss the present input beside
            the memory.
        critic_memory: Give the critic an encoder, a memory and a decoder of its own.
        sees_change: Also feed arcsinh(10 × the observation's change) / 2, which stands in for
            hidden velocities.
        lags: The number of earlier inputs that every layer reads beside the present one.
        per_action: Run the network once for each discrete action, with shared weights, as suits a
            bandit's arms. It needs `sees_action`.
        autoregression: The order of a least-squares regression on earlier Gaussian targets, whose
            whitened residuals the network reads and predicts.
        dtype: The type in which weights and activations are multiplied.
    """

    memory: str = "lstm"
    width: int = 32
    layers: int | None = None
    parameters: int | None = None
    heads: int | None = None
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
    action_unit: float = 1.0
    heads_see_input: bool = False
    critic_memory: bool = False
    sees_change: bool = False
    lags: int = 0
    per_action: bool = False
    autoregression: int | None = None
    dtype: Literal["float32", "bfloat16"] = "float32"

    def __post_init__(self) -> None:
        checks.positive(initial_std=self.initial_std, action_unit=self.action_unit)
        registry.check_name(self.memory)
        if self.per_action and (self.heads_see_input or not self.sees_action):
            raise checks.UsageError(
                "per_action needs network.sees_action, and does not take network.heads_see_input."
            )
        checks.count(1, 8192, width=self.width, head_width=self.head_width)
        checks.count(
            0,
            64,
            encoder_layers=self.encoder_layers,
            decoder_layers=self.decoder_layers,
            head_layers=self.head_layers,
            lags=self.lags,
            autoregression=self.autoregression or 0,
        )
        for name, most in {
            "window": 100_000,
            "layers": 64,
            "heads": 8192,
            "parameters": 10**10,
        }.items():
            if vars(self)[name] is not None:
                checks.count(1, most, **{name: vars(self)[name]})

    @property
    def has_trunk(self) -> bool:
        """Whether any layer, and so any of `width`, comes before the actor and the critic."""
        return self.memory != "none" or any((self.encoder_layers, self.decoder_layers, self.layers))

    def idle_settings(self, spec: Spec, swept: Collection[str]) -> Iterator[Idle]:
        declared = _settings_of(registry.memory_class(self.memory))
        dense = self.encoder_layers + self.decoder_layers
        for name, thing in {"window": "a window", "heads": "heads"}.items():
            if name not in declared:
                yield Idle(
                    name, f"the memory {self.memory} does not have {thing}", "network.memory"
                )
        if self.parameters is not None:
            yield Idle("width", "network.parameters chooses the width", refused=True)
        if self.head_layers == 0:
            yield Idle("head_width", "network.head_layers is 0")
        if not self.has_trunk:
            reason = "the network has no memory, encoder or decoder"
            yield Idle("width critic_memory heads_see_input", reason)
        if "activation" not in declared and not dense + self.head_layers:
            yield Idle("activation", "the network has no encoder, decoder or head layers")
        if spec.forecast or not isinstance(spec.action, Box):
            reason = "it applies only to continuous actions"
            yield Idle("initial_std scale_actions action_unit", reason)
        elif not self.scale_actions:
            yield Idle("action_unit", "network.scale_actions is false", "network.scale_actions")
        if not spec.shows_observations or not isinstance(spec.observation, Box):
            yield Idle("normalise_observations", "it applies only to continuous observations")
        elif self.autoregression is not None:
            yield Idle("normalise_observations", "network.autoregression whitens the targets")
        if not spec.shows_observations:
            yield Idle("sees_change", "this task has no observation")
        if spec.forecast:
            yield Idle("sees_action sees_reward", "a prediction task has no actions or rewards")
        if spec.hides_reward:
            yield Idle("sees_reward", "this task hides its rewards from the agent", refused=True)

    @staticmethod
    def for_memory(memory: str) -> "type[NetworkConfig]":
        """The class of the settings under `network`, where `network.memory` is `memory`.

        >>> NetworkConfig.for_memory("mamba")(state_size=8).memory
        'mamba'
        """
        cls: type = registry.memory_class(memory)
        return config_class(memory, cls)


# The settings that a memory may share with the network, and what it can be told beside them.
_SHARED = ("heads", "window", "activation", "initialiser", "encoder_layers")
_TOLD = ("horizon", "stacked")


def build_memory(
    cls: type[MemoryModule], config: NetworkConfig, inputs: int, horizon: int
) -> MemoryModule:
    """One layer's memory, which gets each field that it declares from the setting so named."""
    offered = vars(config) | {"horizon": horizon, "stacked": config.layers is not None}
    given = {}
    for name, (_, default) in _settings_of(cls).items():
        value = offered.get(name, default)
        if value is None and name in _SHARED:
            value = horizon if name == "window" and default is dataclasses.MISSING else default
        if value is dataclasses.MISSING:
            raise checks.UsageError(f"network.{name} has no default, so it must be set.")
        given[name] = value
    return cls(inputs=inputs, width=config.width, parent=None, **given)


def _settings_of(cls: type) -> dict[str, tuple[Any, Any]]:
    """A memory's settings. One that would be silently overruled by the network's is refused."""
    settings = registry.settings_of(cls)
    for field in dataclasses.fields(NetworkConfig):
        if field.name in settings:
            default = settings[field.name][1]
            agrees = field.default is None or default in (field.default, dataclasses.MISSING)
            if not (field.name in _SHARED and agrees):
                raise checks.UsageError(
                    f"The field `{field.name}` of {cls.__name__} clashes with the setting "
                    f"network.{field.name}, whose default is {field.default!r}. Rename the field."
                )
    return settings


@functools.cache
def config_class(memory: str, cls: type[MemoryModule]) -> type[NetworkConfig]:
    own = [
        (name, hint, dataclasses.field(default=default))
        for name, (hint, default) in _settings_of(cls).items()
        if name not in _SHARED + _TOLD
    ]
    if not own:
        return NetworkConfig
    return dataclasses.make_dataclass(
        "NetworkConfig",
        [("memory", str, dataclasses.field(default=memory)), *own],
        bases=(NetworkConfig,),
        namespace={"__module__": __name__, "__reduce__": lambda self: (_rebuilt, (vars(self),))},
        frozen=True,
        kw_only=True,
    )


def _rebuilt(settings: dict[str, Any]) -> NetworkConfig:
    """Pickle cannot find a class that was made at run time by its name."""
    return NetworkConfig.for_memory(settings["memory"])(**settings)
