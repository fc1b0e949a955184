"""The user's code and data behind a run: its copies of them, and whether they have changed.

For each setting that names a file, run.json records where the file lies relative to the run, where
the run keeps a copy, and a digest of it and of each file that it needs. A run is always built from
files with those digests: the user's own while they match, and otherwise the copies.
"""

import atexit
import dataclasses
import functools
import hashlib
import logging
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from metaopt._utils import plugins
from metaopt._utils.checks import UsageError
from metaopt._utils.files import PARTIAL_SUFFIX
from metaopt.config import catalogue, settings
from metaopt.config.settings import Settings

FOLDER = "files"
MAX_COPIED_BYTES = 100 * 2**20
_LARGE_BYTES = 2**24
_CODE = ("task", "network.memory", "learner.kind", "learner.optimiser", "auxiliary.kind")
_LOG = logging.getLogger(__name__)

Record = Mapping[str, Any]
Records = Mapping[str, Record]


@dataclasses.dataclass(frozen=True)
class Needs:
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
    def at(cls, file: Path, record: Record, module: str | None) -> "Needs":
        """What a record says, if the file that it names lies at `file`."""

        def near(name: str) -> Path:
            return Path(os.path.normpath(file.parent / name))

        first, *others = record["sha256"].items()
        digests = {file: first[1]} | {near(name): known for name, known in others}
        depth = module.count(".") + (file.name == "__init__.py") if module else 0
        roots = tuple(map(near, record.get("imports", ["../" * depth])))
        return cls(digests, roots, module, near(record["workdir"]) if "workdir" in record else None)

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


def named(flat: Settings) -> dict[str, Path]:
    """The existing files that settings name: as files, as the user's modules, or by a full path."""
    files = catalogue.named_files(flat)
    for path, value in flat.items():
        if (module := module_of(path, value)) and (file := plugins.module_file(module)):
            files[path] = file
        elif path.startswith("env.") and isinstance(value, str) and Path(value).is_absolute():
            files[path] = Path(value).resolve()
    return {path: file for path, file in files.items() if os.path.isfile(file)}  # noqa: PTH113


def module_of(path: str, value: Any) -> str | None:
    is_code = path in _CODE and isinstance(value, str) and not plugins.file_of(value)
    return (value.rpartition(":")[0] or None) if is_code else None


def with_file(path: str, value: str, file: Path) -> str:
    return str(file) if path.startswith("env.") else f"{file}:{value.rpartition(':')[2]}"


def portable(flat: Settings, others: Iterable[str] = ()) -> Settings:
    """The settings that name files, and those at the paths `others`, without their folders."""
    return {
        path: Path(flat[path]).name
        for path in [*catalogue.named_files(flat), *others]
        if not module_of(path, flat[path])
    }


def keep_copies(run: Path, found: Mapping[str, Needs]) -> None:
    """Copy into the run whatever it lacks of these files, each with its mode."""
    for needs in found.values():
        copies = _copies(run, needs.record(run), needs)
        for file, known in needs.digests.items():
            if file.stat().st_size > MAX_COPIED_BYTES:
                _LOG.warning("%s is too large to copy, and the run needs it as it is.", file)
            elif not _matches(copies[file], known):
                _copy(file, copies[file])
                if digest(copies[file]) != known:
                    raise UsageError(f"{file} changed as the run started. Start it again.")


def _copies(run: Path, record: Record, needs: Needs) -> dict[Path, Path]:
    inside = Needs.at(run.resolve() / record["copy"], record, None)
    return dict(zip(needs.digests, inside.digests, strict=False))


def _copy(file: Path, copy: Path) -> None:
    """At no moment is the copy open to anyone to whom the file or its folder is closed."""
    if not copy.parent.exists():
        copy.parent.mkdir(file.parent.stat().st_mode & 0o777 | 0o700, parents=True, exist_ok=True)
    partial = copy.with_name(copy.name + PARTIAL_SUFFIX)
    partial.unlink(missing_ok=True)
    partial.touch(0o600)
    shutil.copy(file, partial)
    partial.replace(copy)


def matched(stored: Settings, records: Records, wanted: Settings) -> Settings:
    """A stored experiment, with its files where the flat settings `wanted` have them.

    A file is the run's own if it has the same name or the same content. Whether it was edited is
    another question, which `edits` answers.
    """
    flat, moved = settings.flattened(stored), {}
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


def edits(records: Records, found: Mapping[str, Needs]) -> list[Path]:
    """The files that an experiment needs now, and that are not as they were when it began."""
    changed = []
    for path in sorted(records.keys() & found.keys()):
        then, now = Needs.at(found[path].file, records[path], None).digests, found[path].digests
        if "imports" in records[path]:  # Both lists are whole, though a file may have moved.
            old, new = ({(x.name, known) for x, known in one.items()} for one in (then, now))
            pairs = (*now.items(), *then.items())
            changed += [file for file, known in pairs if (file.name, known) in old ^ new]
        else:  # Format 2 listed the names that the code mentioned, and missed others.
            changed += [file for file in now if then.get(file, now[file]) != now[file]]
    return list(dict.fromkeys(changed))


def seems_edited(records: Records, wanted: Settings) -> bool:
    """A quick test that runs no code. It also counts files that have moved or are not needed."""
    files = named(wanted)
    return not all(_is_intact(Needs.at(files[p], records[p], None)) for p in files if p in records)


def refusal(run: Path, changed: list[Path]) -> UsageError:
    return UsageError(
        f"{', '.join(map(str, changed))} changed since the run in {run} began, so training on "
        f"would mix two versions. Undo the edit (the run's copies are in {run / FOLDER}), or use "
        "another --workdir. If the edit changes no result, say so with --harmless_edit, or "
        "harmless_edit=True in Python."
    )


def located(
    run: Path, manifest: Mapping[str, Any], hint: Path | None, need_task: bool
) -> tuple[Settings, Path | None]:
    """A run's experiment with its files as they were, and the working directory that they need.

    Args:
        hint: A folder to which the user says that the files have moved.
        need_task: Whether it is an error if the task's files cannot be had.
    """
    flat, records = settings.flattened(manifest["experiment"]), manifest["files"]
    found, workdirs = {}, []
    for path in dict.fromkeys([*catalogue.named_files(flat), *records]):
        try:
            file, workdir = _locate(run, path, flat[path], records.get(path), hint)
        except UsageError:
            if need_task or not (path == "task" or path.startswith("env.")):
                raise
            # A bare name would be looked for in the working directory.
            found[path] = str(run / FOLDER / flat[path])
            continue
        found[path] = with_file(path, flat[path], file)
        if workdir and (path == "task") == need_task:
            workdirs.append(workdir)
    return settings.merged(manifest["experiment"], found), next(iter(workdirs), None)


def _locate(
    run: Path, path: str, value: str, record: Record | None, hint: Path | None
) -> tuple[Path, Path | None]:
    module = module_of(path, value)
    given = catalogue.named_files({path: value}).get(path) or named({path: value}).get(path)
    places = [given] if given and given.is_absolute() else []
    if record:
        places.insert(0, Path(os.path.normpath(run.resolve() / record["relative"])))
    if hint:
        places[:0] = [x for place in places for x in _within(hint, place) if x.is_file()]
    if record is None:  # Format 1 kept neither copies nor digests.
        if file := next((place for place in places if place.is_file()), None):
            return file, None
        raise UsageError(
            f"The run's {path} is in {given}, which is gone. Say where it is now with "
            "--files=FOLDER or files=, or repeat the training command with its new path."
        )
    options = [Needs.at(place, record, module) for place in places]
    for needs in options:
        if _is_intact(needs) and needs.workdir in (None, Path.cwd()):
            if not path.startswith("env."):
                plugins.declare(needs.file, plugins.Source(needs.roots, module))
            return needs.file, None
    needs, copies = options[0], _copies(run, record, options[0])
    data = [(file, known) for file, known in needs.digests.items() if file.suffix != ".py"]
    if (
        "imports" not in record
        and not path.startswith("env.")
        and not all(_matches(*x) for x in data)
    ):
        # Format 2 copied the data that relative paths named from the file's own folder.
        needs = dataclasses.replace(needs, workdir=needs.file.parent)
    sources = {}
    for number, (file, known) in enumerate(needs.digests.items()):
        elsewhere = [x for other in options for x in list(other.digests)[number : number + 1]]
        candidates = [copies.get(file, file), *elsewhere, *(_within(hint, file) if hint else ())]
        if not (source := next((x for x in candidates if _matches(x, known)), None)):
            raise UsageError(
                f"The run in {run} needs {file} as it was when training began, and has no copy of "
                "it. That file has changed or is gone. Restore it, or say where it is with "
                "--files=FOLDER or files=."
            )
        sources[file] = source
    return mirrored(needs, sources), needs.workdir and in_mirror(needs, needs.workdir)


def mirrored(needs: Needs, sources: Mapping[Path, Path]) -> Path:
    """Lay the files out in a temporary folder as they lay before, and return the first.

    Code that runs there can write nothing into the run folder, and finds a large file by a link.

    Args:
        sources: Where to take a file from, if not from its own place.
    """
    for file in needs.digests:
        source, target = sources.get(file, file), in_mirror(needs, file)
        target.parent.mkdir(parents=True, exist_ok=True)
        if source.stat().st_size > MAX_COPIED_BYTES:
            target.unlink(missing_ok=True)
            target.symlink_to(source)
        elif not target.exists():
            _copy(source, target)
    if needs.workdir:
        in_mirror(needs, needs.workdir).mkdir(parents=True, exist_ok=True)
    roots = tuple(in_mirror(needs, root) for root in needs.roots)
    source_of_code = plugins.Source(roots, needs.module, functools.partial(_check_read, needs))
    plugins.declare(in_mirror(needs, needs.file), source_of_code)
    return in_mirror(needs, needs.file)


def in_mirror(needs: Needs, path: Path) -> Path:
    return _scratch() / needs.version / path.relative_to(path.anchor)


@functools.cache
def _scratch() -> Path:
    folder = Path(tempfile.mkdtemp(prefix="metaopt-")).resolve()
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def _check_read(needs: Needs, path: Path) -> None:
    """Code can reach past its copies: by a full path, or by a relative one once it is built."""
    known = needs.digests.get(Path(os.path.normpath((needs.workdir or Path.cwd()) / path)))
    if known and not _matches(path, known):
        raise UsageError(
            f"{path.absolute()} has changed since the run began, and {needs.file.name} reads it by "
            f"a path that leads past the run's copy. Restore it from the run's {FOLDER}/ folder."
        )


def _within(folder: Path, file: Path) -> Iterator[Path]:
    """`folder` joined with each ending of the file's path, the longest first."""
    return (folder.resolve().joinpath(*file.parts[start:]) for start in range(1, len(file.parts)))


def _is_intact(needs: Needs) -> bool:
    return all(_matches(file, known) for file, known in needs.digests.items())


def _matches(file: Path, known: str) -> bool:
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
