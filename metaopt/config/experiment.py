"""An experiment: everything that decides a run's results."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from metaopt._utils import checks
from metaopt._utils.checks import UsageError
from metaopt.config import methods, settings
from metaopt.config.methods import Method
from metaopt.config.settings import Settings

if TYPE_CHECKING:  # Naming and refusing an experiment must not wait for JAX.
    from metaopt.learners.base import Shards
    from metaopt.types import Environment

OBJECT_TASK = "object:"  # How `task` begins where the environment was given as an object.
CHECKPOINT_SECONDS = 30.0
MAX_SEEDS = 10_000
_MAX_UPDATES = 2**31 - 1
_SECTIONS = ("env", "network", "learner", "auxiliary", "sweep", "log")
_PLAIN = ("name", "task", "steps", "seed", "seeds", "shards")
_LEARNER_PROTOCOL = ("agent", "steps_per_update", "updates", "init", "step", "params")
_AUXILIARY_PROTOCOL = ("learning_rate", "joint", "init", "loss")


@dataclasses.dataclass(frozen=True, kw_only=True)
class LogConfig:
    """What a run records.

    Attributes:
        rows: The number of evenly spaced rows of metrics for each seed.
        snapshots: The number of geometrically spaced snapshots of the parameters. Step 0 and each
            quarter of the run add one.
        monitor_episodes: The number of held-out episodes behind the logged `gap`. With 0, none is
            logged.
    """

    rows: int = 40
    snapshots: int = 10
    monitor_episodes: int = 200

    def __post_init__(self) -> None:
        checks.count(1, 100_000, rows=self.rows, snapshots=self.snapshots)
        checks.count(0, 10_000, monitor_episodes=self.monitor_episodes)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Experiment:
    """Build one with `from_settings`, or load a pinned one with `catalogue.load_experiment`.

    Attributes:
        name: The experiment's name in reports.
        task: The task, as `make_env` takes it. Its options are set as `env.NAME`.
        steps: The number of environment steps for each seed.
        seed, seeds: The first seed, and the number of consecutive seeds.
        shards: The number of parts into which each seed's batch is split, to spread it over
            devices.
        sweep: Under the path of a real-valued setting, the values that the seeds take in turn.
        method: What `learner.kind` names, as `auxiliary_method` is for `auxiliary.kind`.
        chosen: The paths of the settings that the user gave, as opposed to a pinned recipe.
    """

    name: str
    task: str
    steps: int
    seed: int = 0
    seeds: int = 1
    shards: int = 1
    env: Mapping[str, Any]
    network: Any
    learner: Any
    auxiliary: Any
    sweep: Mapping[str, tuple[float, ...]]
    log: LogConfig
    method: Method = dataclasses.field(repr=False)
    auxiliary_method: Method | None = dataclasses.field(repr=False)
    chosen: frozenset[str] = dataclasses.field(default=frozenset(), compare=False, repr=False)

    def __post_init__(self) -> None:
        checks.count(steps=self.steps)
        checks.count(0, 2**31 - 1 - MAX_SEEDS, seed=self.seed)
        checks.count(1, MAX_SEEDS, seeds=self.seeds, shards=self.shards)
        if self.auxiliary and "auxiliary" not in self.method.takes:
            raise UsageError(f"The {self.kind} learner takes no auxiliary loss.")
        if self.shards > 1 and "shards" not in self.method.takes:
            raise UsageError(f"shards must be 1, as the {self.kind} learner takes no `shards`.")
        for path, values in self.sweep.items():
            self._check_sweep(path, values)

    @classmethod
    def from_settings(cls, given: Settings, chosen: frozenset[str] = frozenset()) -> "Experiment":
        for required in ("task", "steps", "learner"):
            if required not in given:
                raise UsageError(f"The experiment has no `{required}`. Give one, or a `base`.")
        tables = {name: settings.section(given, name) for name in _SECTIONS}
        method, loss = _methods(given)
        for name in "learner", "auxiliary":
            tables[name].pop("kind", None)
        built: Settings = {
            name: settings.build(config, tables[name], f"{name}.")
            for name, config in _config_classes(given, method, loss).items()
        }
        for name in sorted(given.keys() - {*_PLAIN, *_SECTIONS}):
            if name == "preset":
                raise UsageError(f"preset is not a setting. {how_to_give_preset(given[name])}")
            # Most often a setting without its section.
            if paths := [f"{part}.{name}" for part in built if name in vars(built[part])]:
                raise UsageError(f"Unknown setting {name!r}. Did you mean {' or '.join(paths)}?")
            raise checks.unknown("setting", name, [*_PLAIN, *_SECTIONS])
        built |= {name: settings.flattened(tables[name]) for name in ("env", "sweep")}
        built |= {"method": method, "auxiliary_method": loss, "chosen": chosen}
        return settings.build(cls, given | {"auxiliary": None} | built)

    def to_settings(self) -> Settings:
        """Every setting, defaults included. `from_settings` inverts it."""
        loss = self.auxiliary_method
        return {name: getattr(self, name) for name in _PLAIN} | {
            "env": dict(self.env),
            "network": dataclasses.asdict(self.network),
            "learner": {"kind": self.kind} | dataclasses.asdict(self.learner),
            "auxiliary": loss and {"kind": loss.kind} | dataclasses.asdict(self.auxiliary),
            "sweep": dict(self.sweep),
            "log": dataclasses.asdict(self.log),
        }

    @functools.cached_property
    def flat(self) -> Settings:
        """Every setting by its dotted path. It is shared, so do not change it."""
        return settings.flattened(self.to_settings())

    @property
    def configs(self) -> dict[str, Any]:
        """The dataclasses that the learner is built from, by section."""
        configs = {"network": self.network, "learner": self.learner, "auxiliary": self.auxiliary}
        return {section: config for section, config in configs.items() if config is not None}

    def with_settings(self, changes: Mapping[str, Any]) -> "Experiment":
        """A copy with other values in its `configs`, by dotted path."""
        return dataclasses.replace(self, **self._configs_with(changes)) if changes else self

    def _configs_with(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        configs = self.configs
        for path, value in changes.items():
            section, name = path.split(".")
            configs[section] = dataclasses.replace(configs[section], **{name: value})
        return configs

    @property
    def kind(self) -> str:
        return self.method.kind

    @property
    def seed_numbers(self) -> range:
        return range(self.seed, self.seed + self.seeds)

    def swept(self, seed: int) -> dict[str, float]:
        """The values that one seed takes from `sweep`."""
        turn = seed - self.seed
        return {path: float(values[turn % len(values)]) for path, values in self.sweep.items()}

    def make_env(self, **changes: Any) -> "Environment":
        from metaopt.envs import rules
        from metaopt.envs.registry import make_env

        if self.task.startswith(OBJECT_TASK):
            raise UsageError(
                f"The task {self.task} was given as a Python object, so it cannot be built from "
                "settings. Pass the environment as `env=`."
            )
        options = {**self.env, **changes}
        if rules.are_current():  # An option that is a table is stored by its entries' dotted paths.
            entries = {path: options.pop(path) for path in list(options) if "." in path}
            options = settings.merged({}, entries) | options
        return make_env(self.task, **options)

    def make_learner(
        self,
        env: "Environment",
        shards: "Shards | None" = None,
        swept: Mapping[str, Any] | None = None,
    ) -> Any:
        """The learner of one seed. The values in `swept` may be traced."""
        from metaopt.learners.base import Shards

        configs = self._configs_with(swept or {})
        loss = None
        if self.auxiliary_method:
            loss = self.auxiliary_method.build(configs["auxiliary"], env=env)
            _require(loss, _AUXILIARY_PROTOCOL, f"auxiliary loss {self.auxiliary_method.kind}")
        learner = self.method.build(
            configs["learner"],
            env=env,
            steps=self.steps,
            network=self.network,
            auxiliary=loss,
            shards=shards or Shards(),
        )
        _require(learner, _LEARNER_PROTOCOL, f"learner {self.kind}")
        checks.count(updates=learner.updates, steps_per_update=learner.steps_per_update)
        if learner.updates > _MAX_UPDATES:
            raise UsageError(f"steps asks for {learner.updates:,} updates; the limit is 2³¹ − 1.")
        return learner

    def _check_sweep(self, path: str, values: Any) -> None:
        real = [
            f"{section}.{name}"
            for section, config in self.configs.items()
            if section != "network"
            for name in settings.real_valued(config)
        ]
        checks.choice("real-valued setting to sweep", path, real)
        if not isinstance(values, tuple) or not values or self.seeds % len(values):
            raise UsageError(
                f"sweep.{path} must be a list whose length divides seeds ({self.seeds}), "
                f"got {values!r}."
            )
        section, name = path.split(".")
        config = self.configs[section]
        for value in values:
            checks.finite(**{f"sweep.{path}": value})
            settings.build(type(config), vars(config) | {name: value}, f"sweep.{section}.")


def setting_paths(given: Settings) -> set[str]:
    """The settings that an experiment can have, with the learner and the loss that it names."""
    method, loss = _methods(given)
    classes = _config_classes(given, method, loss if "auxiliary" in method.takes else None)
    fields = {f"{name}.{x.name}" for name, cls in classes.items() for x in dataclasses.fields(cls)}
    return {*_PLAIN, *fields, *(f"{x}.kind" for x in classes.keys() & {"learner", "auxiliary"})}


def how_to_give_preset(name: str) -> str:
    return f'Give it as --preset={name}, or from Python as preset="{name}".'


def _methods(given: Settings) -> tuple[Method, Method | None]:
    method = methods.learner(settings.section(given, "learner").get("kind"))
    loss = settings.section(given, "auxiliary")
    return method, methods.auxiliary(loss.get("kind")) if loss else None


def _config_classes(given: Settings, method: Method, loss: Method | None) -> dict[str, type]:
    """The dataclass of each section that has one."""
    network = method.network_for(settings.section(given, "network"))
    classes = {"network": network, "learner": method.config, "log": LogConfig}
    return classes | ({"auxiliary": loss.config} if loss else {})


def _require(thing: object, names: tuple[str, ...], what: str) -> None:
    present = dir(thing)  # Unlike hasattr, this runs no property.
    if missing := [name for name in names if name not in present and not hasattr(thing, name)]:
        raise UsageError(f"The {what} lacks {', '.join(missing)}. It needs {', '.join(names)}.")
