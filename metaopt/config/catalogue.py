"""Pinned experiments by name, and users' experiment files.

A file in experiments/recipes/ holds settings, with `recipe` (the name), `tasks`, an optional
`base` (another recipe file) and, under `[for.TASK]`, what differs on one task. With
`any_task = true` it also serves tasks that it does not list.
"""

import dataclasses
import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from metaopt._utils import checks, plugins
from metaopt._utils.checks import UsageError
from metaopt.config import methods, settings
from metaopt.config.experiment import OBJECT_TASK, Experiment
from metaopt.config.settings import Settings

if TYPE_CHECKING:  # Listing and refusing experiments must not wait for JAX.
    from metaopt.types import Environment, Learner

PACKAGE = Path(__file__).parents[1]
# The wheel carries the folder inside the package; a checkout has it alongside.
_IN_WHEEL = PACKAGE / "_experiments"
PINNED = _IN_WHEEL if _IN_WHEEL.is_dir() else PACKAGE.parent / "experiments"

ExperimentLike = Experiment | str | os.PathLike[str]


def _read_recipe(path: Path) -> Settings:
    recipe = settings.read_toml(path)
    if "base" in recipe:
        return settings.merged(_read_recipe(path.with_stem(recipe.pop("base"))), recipe)
    return recipe


@functools.cache
def _recipes() -> list[Settings]:
    return [_read_recipe(path) for path in sorted((PINNED / "recipes").glob("*.toml"))]


def _shared(recipe: Settings) -> Settings:
    return {k: v for k, v in recipe.items() if k not in ("recipe", "tasks", "for", "any_task")}


@functools.cache
def _for_any_task() -> dict[str, Settings]:
    return {recipe["recipe"]: _shared(recipe) for recipe in _recipes() if recipe.get("any_task")}


@functools.cache
def _pinned() -> dict[str, Settings]:
    experiments = {}
    for recipe in _recipes():
        for task in recipe.get("tasks", ()):
            name = f"{task}/{recipe['recipe']}"
            own = {"name": name, "task": task} | recipe.get("for", {}).get(task, {})
            experiments[name] = settings.merged(_shared(recipe), own)
    return dict(sorted(experiments.items()))


def recipes_for_any_task() -> list[str]:
    return sorted(_for_any_task())


def experiment_names() -> list[str]:
    return list(_pinned())


def study_names() -> list[str]:
    return sorted(path.stem for path in (PINNED / "studies").glob("*.toml"))


def load_experiment(source: ExperimentLike, changes: Mapping[str, Any] | None = None) -> Experiment:
    """A pinned experiment `TASK/RECIPE`, or one from a TOML file, with `changes` by dotted path."""
    if isinstance(source, Experiment):
        base, chosen = source.to_settings(), source.chosen
    else:
        base, chosen = _read(os.fspath(source), Path.cwd(), ())
    changes = anchored(changes or {}, Path.cwd())
    chosen = chosen.union(changes)
    given = _without_foreign_settings(settings.merged(base, changes), chosen)
    return Experiment.from_settings(named_after_task(given), chosen)


def require_known(source: str) -> None:
    """Refuse a misspelt name or an unreadable file. Unlike loading it, this imports no JAX."""
    _read(source, Path.cwd(), ())


def with_seeds(changes: Mapping[str, Any], seeds: int | None) -> Settings:
    """Flat settings, with the number of seeds if that was given apart from them."""
    flat = settings.flattened(changes)
    if seeds is None:
        return flat
    if flat.get("seeds", seeds) != seeds:
        raise UsageError(f"seeds is given twice, as {flat['seeds']} and as {seeds}. Drop one.")
    return flat | {"seeds": seeds}


def make_learner(
    experiment: ExperimentLike,
    overrides: Mapping[str, Any] | None = None,
    *,
    env: "Environment | None" = None,
) -> "Learner":
    """An experiment's learner, for your own loop: `init` and `step` work under jit and vmap.

    Args:
        experiment: A pinned name such as `bernoulli_uniform/fast`, or a TOML file.
        overrides: Settings by dotted path. Schedules run over `steps`.
        env: Takes the place of the experiment's task.

    Returns:
        The learner of one seed.

    Example:
        >>> learner = metaopt.make_learner("bernoulli_uniform/fast", {"steps": 1e5})
        >>> state, metrics = learner.step(key, learner.init(key))
    """
    from metaopt.config import env_objects, idle_settings, task_settings

    if env is None:
        config = load_experiment(experiment, overrides)
        env = config.make_env()
    else:
        config, env = env_objects.experiment_on(env, experiment, overrides or {})
    config = task_settings.for_new_run(config, env)
    idle_settings.warn(config, env.spec)
    return config.make_learner(env)


def anchored(given: Mapping[str, Any], folder: Path) -> Settings:
    """Flat settings whose files are found from any working directory, as a run folder needs."""
    flat = settings.flattened(given)
    for path, file in named_files(flat).items():
        flat[path] = with_file(path, flat[path], (folder / file).resolve())
    return flat


def named_files(flat: Settings) -> dict[str, Path]:
    """The user's files that flat settings name: `env.path`, and any `file.py:Name`."""
    texts = {path: value for path, value in flat.items() if isinstance(value, str)}
    files = {
        path: file
        for path, text in texts.items()
        if path != "name" and not path.startswith("env.") and (file := plugins.file_of(text))
    }
    if "env.path" in texts:
        files["env.path"] = Path(texts["env.path"]).expanduser()
    return files


def with_file(path: str, value: str, file: Path) -> str:
    """The value of a setting from `named_files`, with another file in it."""
    return str(file) if path == "env.path" else f"{file}:{value.rpartition(':')[2]}"


def named_after_task(given: Settings) -> Settings:
    """Where a pinned experiment was given another task, its name gets that task too."""
    name, task = str(given.get("name")), given.get("task")
    misnamed = name in _for_any_task() or (name in _pinned() and _pinned()[name]["task"] != task)
    if not (misnamed and isinstance(task, str)):
        return given
    label = Path(task).name if plugins.file_of(task) else task.removeprefix(OBJECT_TASK)
    return given | {"name": f"{label}/{name.rpartition('/')[2]}"}


def _without_foreign_settings(given: Settings, chosen: frozenset[str]) -> Settings:
    """Drop what a recipe set for its own learner or loss, and the user's class does not take."""
    configs: dict[str, type | None] = {}
    kinds = {part: settings.section(given, part).get("kind") for part in ("learner", "auxiliary")}
    own = {part for part, kind in kinds.items() if plugins.is_reference(str(kind))}
    if "auxiliary" in own:
        configs["auxiliary"] = methods.auxiliary(kinds["auxiliary"]).config
    if "learner" in own:
        method = methods.learner(kinds["learner"])
        configs |= {"learner": method.config, "network": method.network}
        if "auxiliary" not in method.takes:
            configs["auxiliary"] = None
    for part, config in configs.items():
        taken = {"kind", *(field.name for field in dataclasses.fields(config))} if config else ()
        table = settings.section(given, part).items()
        given = given | {part: {k: v for k, v in table if k in taken or f"{part}.{k}" in chosen}}
    return given


def _read(source: str, folder: Path, visited: tuple[Path, ...]) -> tuple[Settings, frozenset[str]]:
    """An experiment's settings, and the paths of those that come from the user's files."""
    if source in _pinned():
        return _pinned()[source], frozenset()
    task, _, recipe = source.rpartition("/")
    if recipe in _for_any_task():
        own = anchored({"task": task} if task else {}, folder)
        return _for_any_task()[recipe] | {"name": recipe} | own, frozenset(own)
    path = (folder / Path(source).expanduser()).resolve()
    if path.suffix != ".toml" and not path.is_file():
        raise checks.unknown("experiment", source, [*_pinned(), *_for_any_task()])
    if path in visited:
        raise UsageError(f"{path} is its own `base`.")
    own = anchored(settings.read_toml(path), path.parent)
    base: Settings = {}
    chosen: frozenset[str] = frozenset()
    if "base" in own:
        base, chosen = _read(str(own.pop("base")), path.parent, (*visited, path))
    return settings.merged(base, {"name": path.stem} | own), chosen.union(own)
