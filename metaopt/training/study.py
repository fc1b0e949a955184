"""A study, which is many experiments from one TOML file, and the manifest of its folder."""

import dataclasses
import itertools
import json
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from metaopt._utils import checks
from metaopt._utils.checks import UsageError
from metaopt._utils.files import local_path, to_json
from metaopt.config import catalogue, settings
from metaopt.config.conditions import Conditions, load_conditions
from metaopt.config.experiment import Experiment
from metaopt.config.settings import Settings
from metaopt.runs import user_files

FORMAT_VERSION = 1  # Of a study file.
MANIFEST_VERSION = 2  # Version 1 went with run folders of formats 1 and 2.
MANIFEST = "study.json"
MAX_RUNS = 10_000
_MAX_FOLDER_BYTES = 200

Entrant = str | float | tuple[Any, Mapping[str, Any]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Member:
    """One run of a study. `label` and `grid` tell it from the others on its task."""

    folder: str
    label: str
    grid: Mapping[str, Any]
    experiment: Experiment


@dataclasses.dataclass(frozen=True, kw_only=True)
class Header:
    """The top of a study file.

    Attributes:
        analyse: Whether the report compares behaviour and structure with the optimal agent's.
        probe: Whether the report probes each network's memory, as it always does with `analyse`.
        accelerator: Marks a study that is too large for a CPU.
        rank: A setting of the grids, whose values are entrants that the report ranks.
        records: A pinned study, whose stored records stand in for the runs that they match.
    """

    format: int = FORMAT_VERSION
    title: str
    about: str = ""
    analyse: bool = False
    probe: bool = True
    accelerator: bool = False
    rank: str | None = None
    records: str | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Study:
    """`changes` are the settings by which it departs from its file, as to scale it down."""

    name: str
    header: Header
    changes: Mapping[str, Any]
    members: tuple[Member, ...]
    tests: Conditions = dataclasses.field(default_factory=dict)


class StoredMember(NamedTuple):
    """A `Member` as the manifest has it. Reading plain settings needs none of the user's files."""

    folder: str
    label: str
    grid: Mapping[str, Any]
    experiment: Settings


class StoredStudy(NamedTuple):
    name: str
    header: Header
    changes: Mapping[str, Any]
    members: tuple[StoredMember, ...]
    first_format: int = 2  # That of run folders when the study began.
    kept: Mapping[str, Settings] | None = None  # By folder, as in a run's manifest.
    tests: Mapping[str, Settings] | None = None  # Their files are as seen from the study's folder.


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Block:
    """One `[[runs]]` table."""

    experiments: Any = ()
    tasks: Any = ()
    recipes: Any = ()
    label: str | None = None
    seeds: int | None = None
    set: Any = dataclasses.field(default_factory=dict)
    grid: Any = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in ("experiments", "tasks", "recipes"):
            names = getattr(self, name)
            if not (isinstance(names, list | tuple) and all(isinstance(n, str) for n in names)):
                raise UsageError(f"{name} must be a list of names, got {names!r}.")
        if bool(self.tasks) != bool(self.recipes) or not (self.tasks or self.experiments):
            raise UsageError("Each [[runs]] needs `experiments`, or both `tasks` and `recipes`.")
        for name in ("set", "grid"):
            if not isinstance(getattr(self, name), dict):
                raise UsageError(
                    f"{name} must be a table of settings, got {getattr(self, name)!r}."
                )
        for path, values in settings.flattened(self.grid).items():
            if not isinstance(values, tuple) or not values:
                raise UsageError(f"grid.{path} must be a list of values, got {values!r}.")

    @property
    def sources(self) -> list[str]:
        return [*self.experiments, *(f"{t}/{r}" for t in self.tasks for r in self.recipes)]


class _Grid(NamedTuple):
    """`given` are the settings whose values come from the caller, and not from the file."""

    values: dict[str, tuple]
    given: set[str]


def load_study(
    source: str | os.PathLike[str],
    changes: Mapping[str, Any] | None = None,
    preset: str | None = None,
    entrants: Sequence[Entrant] = (),
) -> Study:
    """A built-in study or a TOML file, with every experiment resolved.

    Args:
        source: A name from `metaopt list`, or the path of a study file.
        changes: Settings for every experiment, by dotted path. One that a grid varies instead
            replaces that grid's values.
        preset: `debug` shrinks every experiment. `changes` and the grids win over it. A preset
            that the study's file names is another file, which takes its place.
        entrants: More values of the setting that the study ranks, each alone or in a pair with
            settings of its own.

    Returns:
        The study, whose `members` are its runs. Nothing is trained or written.

    Example:
        >>> len(load_study("width_sweep", {"network.width": (4, 16)}).members)
        6
    """
    source, changes = os.fspath(source), settings.flattened(changes or {})
    path = local_path(source)
    if source in catalogue.study_names():
        path = catalogue.PINNED / "studies" / f"{source}.toml"
    elif path.suffix != ".toml" and not path.is_file():
        raise catalogue.unknown_name("study", source, catalogue.study_names())
    content = settings.read_toml(path)
    presets = settings.section(content, "presets")
    if preset is not None:
        checks.choice("preset", preset, dict.fromkeys([*catalogue.preset_names(), *presets]))
    if preset in presets:
        path = path.parent / local_path(str(presets[preset]))
        content = settings.read_toml(path)
        preset = preset if preset in catalogue.preset_names() else None
    _check_format(path, content.get("format", FORMAT_VERSION))
    content.pop("presets", None)
    common: Settings = {
        name: content.pop(name) for name in ("seeds", "set", "grid") if name in content
    }
    tables = content.pop("runs", None)
    if not (tables and isinstance(tables, list) and all(isinstance(t, dict) for t in tables)):
        raise UsageError(f"{path} is not a study: it has no [[runs]] table.")
    tests = load_conditions(content.pop("tests", None), path.parent)
    header = settings.build(Header, {"title": path.stem} | content)
    blocks = [settings.build(_Block, _over(common, table), "runs.") for table in tables]

    varied = {name for block in blocks for name in settings.flattened(block.grid)}
    if header.rank is not None:
        checks.choice("setting of a grid to rank", header.rank, sorted(varied))
    if header.records is not None:
        checks.choice("study with records", header.records, catalogue.study_names())
    added = [_entrant(one, header.rank) for one in entrants]
    pairs = [
        (block, grid) for block in blocks for grid in _grids(block, changes, added, header.rank)
    ]
    size = sum(len(b.sources) * math.prod(map(len, grid.values.values())) for b, grid in pairs)
    if size > MAX_RUNS:
        raise UsageError(f"{path} has {size:,} runs. The limit is {MAX_RUNS:,}.")
    members = tuple(
        member
        for block, grid in pairs
        for member in _members(block, grid, changes, varied, preset, path.parent.resolve())
    )
    seen = set()
    for member in members:
        if member.folder.lower() in seen:  # Some file systems ignore case.
            raise UsageError(
                f"Two runs would share the folder {member.folder}. Give one a `label`."
            )
        seen.add(member.folder.lower())
    changes |= {} if preset is None else {"preset": preset}
    return Study(name=path.stem, header=header, changes=changes, members=members, tests=tests)


def _over(common: Settings, table: Settings) -> Settings:
    """A `[[runs]]` table, with what the top of the file gives to all of them."""
    both = [x for x in ("set", "grid") if all(isinstance(t.get(x), dict) for t in (common, table))]
    joined = {x: settings.flattened(common[x]) | settings.flattened(table[x]) for x in both}
    return common | table | joined


def _entrant(given: Entrant, ranked: str | None) -> Settings:
    if ranked is None:
        raise UsageError("This study ranks nothing, so it takes no entrant. Try memory_benchmark.")
    value, own = given if isinstance(given, tuple) and len(given) == 2 else (given, {})
    if not (isinstance(value, str | int | float) and isinstance(own, Mapping)):
        raise UsageError(
            f"An entrant is a value of {ranked}, such as `file.py:Name`, or a pair of one and its "
            f"own settings. Got {given!r}."
        )
    table = {ranked: value} | settings.flattened(own)
    section = ranked.partition(".")[0]
    if others := [name for name in table if name.partition(".")[0] != section]:
        raise UsageError(f"An entrant's own settings begin with `{section}.`, got {others[0]}.")
    return table


def _grids(
    block: _Block, changes: Settings, entrants: list[Settings], ranked: str | None
) -> Iterator[_Grid]:
    """A block's grid, and then one for each entrant that it lacks."""
    own = settings.flattened(block.grid)
    grid = _Grid({name: _listed(changes.get(name, x)) for name, x in own.items()}, set(changes))
    yield grid
    known = [{ranked: value} for value in grid.values.get(str(ranked), ())]
    for entrant in entrants if known else ():
        if entrant not in known:
            known.append(entrant)  # type: ignore[arg-type]
            values = grid.values | {name: (value,) for name, value in entrant.items()}
            yield _Grid(values, grid.given | entrant.keys())


def _listed(values: Any) -> tuple:
    if isinstance(values, str):  # As in `--set=network.memory=gru,mamba`.
        return tuple(values.split(","))
    return values if isinstance(values, tuple) and values else (values,)


def _members(
    block: _Block,
    grid: _Grid,
    changes: Settings,
    varied: set[str],
    preset: str | None,
    home: Path,
) -> Iterator[Member]:
    own = settings.flattened(block.set) | ({} if block.seeds is None else {"seeds": block.seeds})
    shared = {name: value for name, value in changes.items() if name not in varied}
    for source, *values in itertools.product(block.sources, *grid.values.values()):
        point = dict(zip(grid.values, values, strict=True))
        # Files that the caller named are found from the working directory, and not from `home`.
        given = {name: value for name, value in point.items() if name in grid.given}
        is_file = source.endswith(".toml")
        try:
            experiment = catalogue.load_experiment(
                home / local_path(source) if is_file else source,
                shared | catalogue.anchored(point, home) | given,
                preset,
                under_preset=catalogue.anchored(own, home),
            )
        except UsageError as error:
            raise UsageError(f"In {source}: {error}") from error
        stem = Path(source).stem if is_file else source
        parts = [stem, *filter(None, [block.label]), *(f"{k}={v}" for k, v in point.items())]
        name = re.sub(r"[^\w.=]+", "-", "-".join(parts))
        if len(name.encode()) > _MAX_FOLDER_BYTES:
            raise UsageError(f"The folder name {name} is over {_MAX_FOLDER_BYTES} bytes long.")
        label = block.label or stem.rpartition("/")[2]
        yield Member(folder=f"runs/{name}", label=label, grid=point, experiment=experiment)


def manifest_text(
    study: Study, folder: Path, first_format: int, kept: Mapping[str, Settings]
) -> str:
    """The content of a study folder's `study.json`, which holds no full path of the runs' files."""

    def portable(flat: Settings) -> Settings:
        return user_files.portable(flat, user_files.named(flat))

    def member(one: Member) -> Settings:
        stored = settings.merged(one.experiment.to_settings(), portable(one.experiment.flat))
        return vars(one) | {"grid": {**one.grid, **portable(dict(one.grid))}, "experiment": stored}

    parts = vars(study) | {
        "header": vars(study.header),
        "changes": {**study.changes, **portable(dict(study.changes))},
        "members": list(map(member, study.members)),
        "first_format": first_format,
        "kept": dict(kept),
        "tests": {name: condition.to_json(folder) for name, condition in study.tests.items()},
    }
    return to_json({"format": MANIFEST_VERSION} | parts, indent=1) + "\n"


def read_study(workdir: str | os.PathLike[str]) -> StoredStudy:
    """The study that a folder holds, however far it has run."""
    path = local_path(workdir) / MANIFEST
    try:
        stored = json.loads(path.read_text(encoding="utf-8-sig"))
        _check_format(path, stored.pop("format"), MANIFEST_VERSION)
        members = tuple(StoredMember(**one) for one in stored["members"])
        return StoredStudy(**stored | {"header": Header(**stored["header"]), "members": members})
    except UsageError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(f"{path} is missing, damaged or not metaopt's: {error!r}.") from error


def _check_format(path: Path, version: Any, newest: int = FORMAT_VERSION) -> None:
    checks.count(format=version)
    if version > newest:
        raise UsageError(
            f"{path} has format {version}, and this metaopt reads up to {newest}. Upgrade metaopt."
        )
