"""The user's code and data behind a run, and whether they have changed.

For each setting that names a file, run.json records where the file lies relative to the run, where
the run keeps a copy, and a digest of it and of each file that it needs.

A file over 100 MiB is not copied, and neither is data that is read by an absolute path, so a run
refuses to use them after an edit. A run does not notice a file that is first read after the task's
first step, one that compiled code reads by an absolute path, or edits to a task in `__main__`.
"""

import dataclasses
import functools
import hashlib
import os
from collections.abc import Container, Iterable, Mapping
from pathlib import Path
from typing import Any

from metaopt._utils import plugins, user_modules
from metaopt._utils.checks import UsageError
from metaopt.config import catalogue, settings
from metaopt.config.settings import Settings

FOLDER = "files"
_LARGE_BYTES = 2**24
_CODE = ("task", "network.memory", "learner.kind", "learner.optimiser", "auxiliary.kind")

Record = Mapping[str, Any]
Records = Mapping[str, Record]


@dataclasses.dataclass(frozen=True)
class Dependencies:
    """What one setting needs.

    Attributes:
        digests: Of the file that it names, and then of those that this imports or reads.
        roots: The folders that its imports come from.
        module: Its dotted name, if it was given as a module.
        workdir: The working directory, if it reads anything by a relative path.
    """

    digests: dict[Path, str]
    roots: tuple[Path, ...]
    module: str | None
    workdir: Path | None

    @property
    def file(self) -> Path:
        return next(iter(self.digests))

    @property
    def content(self) -> str:
        return hashlib.sha256(" ".join(sorted(self.digests.values())).encode()).hexdigest()[:12]

    @property
    def version(self) -> str:
        return hashlib.sha256(repr(self).encode()).hexdigest()[:12]

    @classmethod
    def at(cls, file: Path, record: Record, module: str | None) -> "Dependencies":
        """What a record says, if the file that it names lies at `file`."""
        first, *others = record["sha256"].items()
        digests = {file: first[1]} | {joined(file.parent, name): known for name, known in others}
        roots = [joined(file.parent, name) for name in record.get("imports", ())]
        workdir = joined(file.parent, record["workdir"]) if "workdir" in record else None
        return cls(digests, tuple(roots or [user_modules.root_of(file, module)]), module, workdir)

    def changed_files(self) -> list[Path]:
        return [file for file, known in self.digests.items() if not has_digest(file, known)]

    def record(self, run: Path) -> Record:
        def name(path: Path) -> str:
            return Path(os.path.relpath(path, self.file.parent)).as_posix()

        inner = self.file.relative_to(os.path.commonpath([x.parent for x in self.digests]))
        return {
            "relative": os.path.relpath(self.file, run.resolve()),
            "copy": f"{FOLDER}/{self.content}/{inner.as_posix()}",
            "sha256": {name(path): known for path, known in self.digests.items()},
            "imports": list(map(name, self.roots)),
        } | ({"workdir": name(self.workdir)} if self.workdir else {})


def joined(folder: Path, name: str | Path) -> Path:
    """With no `..` in it. A link keeps its own name, by which the code reads it."""
    return Path(os.path.normpath(folder / name))


def named(flat: Settings) -> dict[str, Path]:
    """The existing files that settings name: as files, as the user's modules, or by a full path."""
    files = catalogue.named_files(flat)
    for path, value in flat.items():
        if (module := module_of(path, value)) and (file := user_modules.module_file(module)):
            files[path] = file
        elif path.startswith("env.") and isinstance(value, str) and Path(value).is_absolute():
            files[path] = Path(value).resolve()
    return {path: file for path, file in files.items() if os.path.isfile(file)}  # noqa: PTH113


def path_options(flat: Settings) -> dict[str, Path]:
    """The task's options that hold the full path of a file or a folder of the user's."""
    return {
        path: Path(value).resolve()
        for path, value in flat.items()
        if path.startswith("env.") and isinstance(value, str) and Path(value).is_absolute()
        if Path(value).name and os.path.exists(value)  # noqa: PTH110
        if not user_modules.is_installed(Path(value).resolve() / "_")
    }


def relative_paths(run: Path, flat: Settings, recorded: Container[str]) -> dict[str, str]:
    """From the run, the places of the options that name a folder or a file that was not read."""
    return {
        path: os.path.relpath(place, run.resolve()) + ("/" if flat[path].endswith("/") else "")
        for path, place in path_options(flat).items()
        if path not in recorded
    }


def module_of(path: str, value: Any) -> str | None:
    is_code = path in _CODE and isinstance(value, str) and not plugins.file_of(value)
    return (value.rpartition(":")[0] or None) if is_code else None


def portable(flat: Settings, others: Iterable[str] = ()) -> Settings:
    """The settings that name files or folders, and those at `others`, by their last names."""
    return {
        path: Path(flat[path]).name
        for path in [*catalogue.named_files(flat), *path_options(flat), *others]
        if not module_of(path, flat[path])
    }


def matched(run: Path, manifest: Mapping[str, Any], wanted: Settings) -> Settings:
    """A stored experiment, with its files where the flat settings `wanted` have them.

    A file is the run's own if it has the same name or the same content. Whether it was edited is
    another question, which `edits` answers. A path with no digest is the run's own if it is
    the same place, or has the same name and that place is gone.
    """
    stored, records = manifest["experiment"], manifest["files"]
    flat, moved = settings.flattened(stored), {}
    for path, relative in manifest["paths"].items():
        then, now = joined(run.resolve(), relative), Path(str(wanted.get(path))).resolve()
        is_same = now == then or (now.name == then.name and not then.exists())
        moved[path] = wanted[path] if is_same else str(then)
    for path, file in named(wanted).items():
        old, new = flat.get(path), wanted[path]
        if not isinstance(old, str) or not (path in records or path in catalogue.named_files(flat)):
            continue
        first = next(iter(records[path]["sha256"].items())) if path in records else (None, None)
        same_name = Path(old).name == Path(new).name or first[0] == file.name
        same_object = path.startswith("env.") or old.endswith(f":{new.rpartition(':')[2]}")
        if same_object and (same_name or first[1] == digest(file)):
            moved[path] = new
    return settings.merged(stored, moved)


def edits(records: Records, found: Mapping[str, Dependencies]) -> list[Path]:
    """The files that an experiment needs now, and that are not as they were when it began."""
    changed = []
    for path in sorted(records.keys() & found.keys()):
        now = found[path].digests
        then = Dependencies.at(found[path].file, records[path], None).digests
        if "imports" in records[path]:  # Both lists are whole, though a file may have moved.
            old, new = ({(x.name, known) for x, known in one.items()} for one in (then, now))
            pairs = (*now.items(), *then.items())
            changed += [file for file, known in pairs if (file.name, known) in old ^ new]
        else:  # Format 2 listed the names that the code mentioned, and missed others.
            changed += [file for file in now if then.get(file, now[file]) != now[file]]
    return list(dict.fromkeys(changed))


def is_outdated(
    run: Path, manifest: Mapping[str, Any], flat: Settings, found: Mapping[str, Dependencies]
) -> bool:
    """Whether a file has been edited or moved since run.json was written."""
    records, paths = manifest["files"], manifest["paths"]
    then = {path: record["relative"] for path, record in records.items()} | paths
    now = {path: needs.record(run)["relative"] for path, needs in found.items()}
    now |= {path: x for path, x in relative_paths(run, flat, found).items() if path in paths}
    return bool(edits(records, found)) or not now.items() <= then.items()


def seems_edited(records: Records, wanted: Settings) -> bool:
    """A quick test that runs no code. It also counts files that have moved or are not needed."""
    files = named(wanted)
    return any(
        Dependencies.at(files[p], records[p], None).changed_files() for p in files if p in records
    )


def edit_error(run: Path, changed: list[Path]) -> UsageError:
    return UsageError(
        f"{', '.join(map(str, changed))} changed since the run in {run} began, so training on "
        f"would mix two versions. Undo the edit (the run's copies are in {run / FOLDER}), or use "
        "another --workdir. If the edit changes no result, say so with --harmless_edit, or "
        "harmless_edit=True in Python."
    )


def has_digest(file: Path, known: str) -> bool:
    return file.is_file() and digest(file) == known


def digest(path: Path) -> str:
    """That of a large file is remembered until the file is next written."""
    status = path.stat()
    if status.st_size < _LARGE_BYTES:
        return _sha256(path)
    return _remembered_sha256(path.resolve(), status.st_size, status.st_ctime_ns)


def _sha256(path: Path, *version: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


_remembered_sha256 = functools.cache(_sha256)
