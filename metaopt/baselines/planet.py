"""PlaNet (Hafner et al. 2019): a world model, and no policy but planning in it."""

import dataclasses

from metaopt._utils import checks
from metaopt.baselines.model_based import ModelBasedConfig, ModelBasedLearner
from metaopt.baselines.planner import CrossEntropyMethod, Planner


@dataclasses.dataclass(frozen=True, kw_only=True)
class PlanetConfig(ModelBasedConfig):
    """The defaults are the authors'.

    Attributes:
        horizon: The length of a plan, in repeats.
        candidates: Plans tried in each of `rounds`, of which the best `elites` shape the next.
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
