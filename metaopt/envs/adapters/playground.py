"""MuJoCo Playground environments, as `playground:NAME` or around an instance of your own."""

import dataclasses
from typing import Any, ClassVar

import jax
import numpy as np

from metaopt._utils import checks
from metaopt._utils.extras import require
from metaopt._utils.promotion import lenient_promotion
from metaopt.envs import rules
from metaopt.envs.adapters.brax import BraxEnv


@dataclasses.dataclass(frozen=True, eq=False)
class PlaygroundEnv(BraxEnv):
    """A Playground `MjxEnv` built with `impl="jax"`. It follows brax's protocol.

    It needs an `action_repeat` of 1, and an `mj_model` equal to its `mjx_model`. The locomotion and
    manipulation tasks download their robots, and are not tested here.

    Attributes:
        horizon: By default the `episode_length` of its config, or 1,000 if that has none.
    """

    _: dataclasses.KW_ONLY
    horizon: int = None  # type: ignore[assignment]

    prevalidated: ClassVar[bool] = True

    def __post_init__(self) -> None:
        config = getattr(self.env, "_config", {}) if rules.are_current() else {}
        _check_repeat(config)
        if self.horizon is None:
            object.__setattr__(self, "horizon", config.get("episode_length", BraxEnv.horizon))
        model = getattr(self.env, "mjx_model", None)
        if model is not None:
            _check_implementation(model.impl.value)
            if rules.are_current():
                _check_agreement(self.env.mj_model, model)
        super().__post_init__()


def _check_repeat(config: Any) -> None:
    if config.get("action_repeat", 1) != 1:
        raise checks.UsageError(
            "Playground's config must have action_repeat=1. A longer ctrl_dt holds actions."
        )


def _check_agreement(source: Any, compiled: Any, path: str = "") -> None:
    """Only `mjx_model` is simulated, so a later change to `mj_model` would be lost."""
    for name, value in vars(compiled).items():
        original = getattr(source, name, None)
        if name == "opt":
            _check_agreement(original, value, "opt.")
        elif (
            isinstance(value, jax.Array)
            and isinstance(original, np.ndarray | float)
            and np.shape(original) == value.shape
            and not np.allclose(original, value, rtol=1e-5)
        ):
            raise checks.UsageError(
                f"This environment's mj_model and mjx_model differ in {path}{name}, and only "
                "mjx_model is simulated. Change mj_model, and then set "
                "env._mjx_model = mjx.put_model(env.mj_model, impl='jax')."
            )


def _check_implementation(impl: str) -> None:
    # Warp pools contacts across the batch, where the rollout resets one episode at a time.
    if impl != "jax":
        raise checks.UsageError(f"Playground's config must have impl='jax', got {impl!r}.")


def make(
    name: str, /, *, horizon: int | None = None, observation_key: str = "state", **options: Any
) -> PlaygroundEnv:
    """Build a registered environment. Other options change its config, as in `sim_dt=0.005`."""
    registry = require("mujoco_playground", "adapters").registry
    checks.choice("Playground environment", name, registry.ALL_ENVS)
    config = registry.get_default_config(name)
    try:
        config.lock().update_from_flattened_dict({"impl": "jax", **options})
    except (AttributeError, KeyError, TypeError) as error:
        raise checks.UsageError(f"playground:{name}: {error}") from error
    _check_implementation(config.impl)
    _check_repeat(config)
    with lenient_promotion():
        env = registry.load(name, config)
    return PlaygroundEnv(
        env,
        horizon=config.episode_length if horizon is None else horizon,
        observation_key=observation_key,
    )
