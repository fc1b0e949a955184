"""From a name or a user's file to an `Experiment`, and the names that there are.

A file in experiments/recipes/ holds settings, with `recipe` (the name), `tasks`, an optional
`base` (another recipe file) and, under `[for.TASK]`, what differs on one task. With
`any_task = true` it also serves tasks that it does not list.
"""

import dataclasses
import functools
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from metaopt._utils import checks, plugins
from metaopt._utils.checks import UsageError
from metaopt.config import settings
from metaopt.config.experiment import OBJECT_TASK, Experiment, how_to_give_preset, setting_paths
from metaopt.config.settings import Settings

if TYPE_CHECKING:  # Listing and refusing experiments must not wait for JAX.
    from metaopt.types import Environment, Learner

PACKAGE = Path(__file__).parents[1]
# The wheel carries the folder inside the package; a checkout has it alongside.
_IN_WHEEL = PACKAGE / "_experiments"
PINNED = _IN_WHEEL if _IN_WHEEL.is_dir() else PACKAGE.parent / "experiments"

ExperimentLike = Experiment | str | os.PathLike[str]

# The recipe to start from is the first of these that a task has.
_FIRST_CHOICES = ("fast", "ppo_fast", "ppo_discrete", "ppo_continuous", "ais", "ais_pg")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Preset:
    """A file in experiments/presets/, which goes on top of any experiment.

    Attributes:
        episodes: Of the evaluation that follows training.
        set: Tables of settings. Each applies to the experiments that have all of them.
    """

    episodes: int
    set: tuple[Mapping[str, Any], ...]

    def settings_for(self, given: Settings) -> Settings:
        """What it sets in an experiment, by dotted path."""
        known = setting_paths(given)
        flat: Settings = {}
        for table in map(settings.flattened, self.set):
            if table.keys() <= known:
                flat |= table
        if "seeds" in flat:  # Every swept value keeps a seed.
            swept = settings.flattened(settings.section(given, "sweep")).values()
            lengths = [len(values) for values in swept if isinstance(values, tuple) and values]
            flat["seeds"] = math.lcm(flat["seeds"], *lengths)
        return flat


def _read_recipe(path: Path) -> Settings:
    recipe = settings.read_toml(path)
    if "base" in recipe:
        return settings.merged(_read_recipe(path.with_stem(recipe.pop("base"))), recipe)
    return recipe


@functools.cache
def _recipes() -> dict[tuple[str, str], Settings]:
    """Each recipe's file, by task and by name. Those for any task are also under the task ""."""
    found = {}
    for recipe in map(_read_recipe, sorted((PINNED / "recipes").glob("*.toml"))):
        name, tasks = recipe.pop("recipe"), recipe.pop("tasks")
        for task in [*tasks, ""] if recipe.pop("any_task", False) else tasks:
            found[task, name] = recipe
    return found


def experiment_names() -> list[str]:
    return sorted(f"{task}/{recipe}" for task, recipe in _recipes() if task)


def recipes_for(task: str) -> list[str]:
    """Those that are pinned on a task, beginning with the one to start from."""
    names = sorted(recipe for pinned_on, recipe in _recipes() if pinned_on == task)
    first = [name for name in _FIRST_CHOICES if name in names][:1]
    return list(dict.fromkeys(first + names))


def recipes_for_any_task() -> list[str]:
    return sorted(recipes_for(""))


def study_names() -> list[str]:
    return sorted(path.stem for path in (PINNED / "studies").glob("*.toml"))


def preset_names() -> list[str]:
    return sorted(path.stem for path in (PINNED / "presets").glob("*.toml"))


def load_preset(name: str) -> Preset:
    checks.choice("preset", name, preset_names())
    return settings.build(Preset, settings.read_toml(PINNED / "presets" / f"{name}.toml"))


def load_experiment(
    source: ExperimentLike,
    changes: Mapping[str, Any] | None = None,
    preset: str | None = None,
    *,
    under_preset: Mapping[str, Any] | None = None,
) -> Experiment:
    """A pinned experiment `TASK/RECIPE`, or one from a TOML file, with `changes` by dotted path.

    Each of these wins over the one before: the source, `under_preset`, the preset and `changes`.
    """
    if isinstance(source, Experiment):
        given, chosen = source.to_settings(), source.chosen
    else:
        given, chosen = _read(os.fspath(source), Path.cwd(), ())
    changes = anchored(changes or {}, Path.cwd())
    own = dict(under_preset or {}) | changes
    chosen = chosen.union(own)
    given = _without_foreign_settings(settings.merged(given, own), chosen)
    if preset is not None:
        sizes = load_preset(preset).settings_for(given)
        sizes = {path: value for path, value in sizes.items() if path not in changes}
        # `steps` counts as chosen, so that the user is warned if their learner ignores it.
        given, chosen = settings.merged(given, sizes), chosen.difference(sizes) | {"steps"}
    return Experiment.from_settings(named_after_task(given), chosen)


def experiment_on(
    env: Any, source: ExperimentLike, changes: Mapping[str, Any], preset: str | None = None
) -> tuple[Experiment, "Environment"]:
    """The experiment with an object in place of its task, and that object as an environment."""
    from metaopt.config import env_objects
    from metaopt.envs.registry import make_env

    env, changes = make_env(env), settings.flattened(changes)
    if dropped := [path for path in changes if path == "task" or path.startswith("env.")]:
        raise UsageError(
            f"{', '.join(dropped)} cannot change an environment that is given as an object. "
            "Build the object that way, as with make_env(task, **options), or leave out `env=`."
        )
    config = load_experiment(source, changes | {"task": OBJECT_TASK + type(env).__name__}, preset)
    chosen = frozenset(path for path in config.chosen if not path.startswith("env."))
    return dataclasses.replace(config, env=env_objects.options_of(env), chosen=chosen), env


def require_known(source: str) -> None:
    """Refuse a misspelt name or an unreadable file. Unlike loading it, this imports no JAX."""
    _read(source, Path.cwd(), ())


def unknown_name(kind: str, name: str, known: list[str]) -> UsageError:
    """The error for the name of an experiment or a study, which may end in that of a preset."""
    *_, last = re.split(r"[/+,:_\s-]", name)
    if last not in preset_names():
        return checks.unknown(kind, name, known)
    before = name[: -len(last) - 1]
    examples = [before, *(f"{before}/{recipe}" for recipe in recipes_for(before))]
    example = next((x for x in examples if x in known), known[0])
    return UsageError(
        f"{last} is a preset, which goes on top of any {kind}, such as {example}. "
        + how_to_give_preset(last)
    )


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
    preset: str | None = None,
) -> "Learner":
    """An experiment's learner, for your own loop: `init` and `step` work under jit and vmap.

    Args:
        experiment: A built-in name such as `bernoulli_uniform/fast`, or a TOML file.
        overrides: Settings by dotted path. Schedules run over `steps`.
        env: Takes the place of the experiment's task.
        preset: `debug` shrinks the experiment to seconds. `overrides` win over it.

    Returns:
        The learner of one seed.

    Example:
        >>> learner = metaopt.make_learner("bernoulli_uniform/fast", {"steps": 1e5})
        >>> state, metrics = learner.step(jax.random.key(1), learner.init(jax.random.key(0)))
    """
    from metaopt.config import idle_settings, task_settings

    if env is None:
        config = load_experiment(experiment, overrides, preset)
        env = config.make_env()
    else:
        config, env = experiment_on(env, experiment, overrides or {}, preset)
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
    """The value of a setting that names a file, with another file in it."""
    return str(file) if path.startswith("env.") else f"{file}:{value.rpartition(':')[2]}"


def named_after_task(given: Settings) -> Settings:
    """Where a pinned experiment was given another task, its name gets that task too."""
    task = given.get("task")
    pinned_on, _, recipe = str(given.get("name")).rpartition("/")
    if (pinned_on, recipe) not in _recipes() or task == pinned_on or not isinstance(task, str):
        return given
    label = Path(task).name if plugins.file_of(task) else task.removeprefix(OBJECT_TASK)
    return given | {"name": f"{label}/{recipe}"}


def _without_foreign_settings(given: Settings, chosen: frozenset[str]) -> Settings:
    """Drop what a recipe set for its own learner, loss or memory, and the user's does not take."""
    own_learner, own_loss = (
        plugins.is_reference(str(settings.section(given, name).get("kind")))
        for name in ("learner", "auxiliary")
    )
    replaced = {
        "network": own_learner or "network.memory" in chosen,
        "learner": own_learner,
        "auxiliary": own_learner or own_loss,
    }
    if not any(replaced.values()):
        return given
    kept = chosen | setting_paths(given)
    return given | {
        name: {k: v for k, v in settings.section(given, name).items() if f"{name}.{k}" in kept}
        for name in replaced
        if replaced[name]
    }


def _read(source: str, folder: Path, visited: tuple[Path, ...]) -> tuple[Settings, frozenset[str]]:
    """An experiment's settings, and the paths of those that come from the user's files."""
    task, _, name = source.rpartition("/")
    if recipe := _recipes().get((task, name)) or _recipes().get(("", name)):
        shared = {path: value for path, value in recipe.items() if path != "for"}
        if task and (task, name) in _recipes():
            tuned = {"name": source, "task": task} | recipe.get("for", {}).get(task, {})
            return settings.merged(shared, tuned), frozenset()
        own = anchored({"task": task} if task else {}, folder)
        return shared | {"name": name} | own, frozenset(own)
    path = (folder / Path(source).expanduser()).resolve()
    if path.suffix != ".toml" and not path.is_file():
        raise unknown_name("experiment", source, [*experiment_names(), *recipes_for_any_task()])
    if path in visited:
        raise UsageError(f"{path} is its own `base`.")
    own = anchored(settings.read_toml(path), path.parent)
    base: Settings = {}
    chosen: frozenset[str] = frozenset()
    if "base" in own:
        base, chosen = _read(str(own.pop("base")), path.parent, (*visited, path))
    return settings.merged(base, {"name": path.stem} | own), chosen.union(own)
