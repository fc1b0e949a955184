"""A run's copies of the user's files, and which of the two the run is built from.

A run is always built from files with the digests that it recorded: the user's own while they match,
and otherwise the copies, laid out in a temporary folder (a mirror) as the originals lay.
"""

import atexit
import dataclasses
import functools
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from metaopt._utils import plugins, user_modules
from metaopt._utils.checks import UsageError
from metaopt._utils.files import PARTIAL_SUFFIX
from metaopt.config import catalogue, settings
from metaopt.config.settings import Settings
from metaopt.runs import script_changes, user_files
from metaopt.runs.user_files import FOLDER, Dependencies, Record, has_digest, joined

MAX_COPIED_BYTES = 100 * 2**20
_LOG = logging.getLogger(__name__)


def keep_copies(run: Path, found: Mapping[str, Dependencies]) -> None:
    """Copy into the run whatever it lacks of these files, each with its mode."""
    for needs in found.values():
        copies = _copies(run, needs.record(run), needs)
        for file, known in needs.digests.items():
            if file.stat().st_size > MAX_COPIED_BYTES:
                _LOG.warning("%s is too large to copy, and the run needs it as it is.", file)
            elif not has_digest(copies[file], known):
                _copy(file, copies[file])
                if not has_digest(copies[file], known):
                    raise UsageError(f"{file} changed as the run started. Start it again.")


def _copies(run: Path, record: Record, needs: Dependencies) -> dict[Path, Path]:
    inside = Dependencies.at(run.resolve() / record["copy"], record, None)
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
        found[path] = catalogue.with_file(path, flat[path], file)
        if workdir and (path == "task") == need_task:
            workdirs.append(workdir)
    for path, relative in manifest["paths"].items():
        place = joined(run, relative)
        places = [*_within(hint, place), place]
        if "task" in records and (task := plugins.file_of(found["task"])):  # Perhaps in a mirror.
            home = joined(run, records["task"]["relative"]).parent
            places.append(joined(task.parent, os.path.relpath(place, home)))
        existing = next((x for x in places if x.exists()), None)
        if need_task and not existing:
            raise UsageError(
                f"The run's {path} was at {place}, which is gone. Say which folder holds it now "
                "with --files=FOLDER or files=."
            )
        found[path] = f"{existing or place}{'/' if relative.endswith('/') else ''}"
    return settings.merged(manifest["experiment"], found), next(iter(workdirs), None)


def _locate(
    run: Path, path: str, value: str, record: Record | None, hint: Path | None
) -> tuple[Path, Path | None]:
    """The file that one setting is to name, and its working directory."""
    given = (user_files.named({path: value}) | catalogue.named_files({path: value})).get(path)
    places = [joined(run, record["relative"])] if record else []
    places += [given] if given and given.is_absolute() else []
    places[:0] = [x for place in places for x in _within(hint, place) if x.is_file()]
    if record is None:  # Format 1 kept neither copies nor digests.
        if file := next((place for place in places if place.is_file()), None):
            return file, None
        raise UsageError(
            f"The run's {path} is in {given}, which is gone. Say where it is now with "
            "--files=FOLDER or files=, or repeat the training command with its new path."
        )
    is_code, module = not path.startswith("env."), user_files.module_of(path, value)
    options = [Dependencies.at(place, record, module) for place in places]
    for needs in options:
        is_intact = not (needs.changed_files() or script_changes.changed_names(needs))
        if is_intact and needs.workdir in (None, Path.cwd()):
            if is_code:
                user_modules.declare_source(needs.file, user_modules.Source(needs.roots, module))
            return needs.file, None
    needs = options[0]
    if (
        is_code
        and "imports" not in record
        and any(x.suffix != ".py" for x in needs.changed_files())
    ):
        # Format 2 copied the data that relative paths named from the file's own folder.
        needs = dataclasses.replace(needs, workdir=needs.file.parent)
    sources = _sources(run, record, options, hint)
    return mirrored(needs, sources), needs.workdir and in_mirror(needs, needs.workdir)


def _sources(
    run: Path, record: Record, options: list[Dependencies], hint: Path | None
) -> dict[Path, Path]:
    """For each file of the first option, one that has its digest: the run's copy, or any other."""
    copies, sources = _copies(run, record, options[0]), {}
    for number, (file, known) in enumerate(options[0].digests.items()):
        elsewhere = [x for other in options for x in list(other.digests)[number : number + 1]]
        candidates = [copies.get(file, file), *elsewhere, *_within(hint, file)]
        if not (source := next((x for x in candidates if has_digest(x, known)), None)):
            raise UsageError(
                f"The run in {run} needs {file} as it was when training began, and has no copy of "
                "it. That file has changed or is gone. Restore it, or say where it is with "
                "--files=FOLDER or files=."
            )
        sources[file] = source
    return sources


def mirrored(needs: Dependencies, sources: Mapping[Path, Path]) -> Path:
    """Lay the files out in their mirror, and return the first.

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
    source_of_code = user_modules.Source(roots, needs.module, functools.partial(_check_read, needs))
    user_modules.declare_source(in_mirror(needs, needs.file), source_of_code)
    return in_mirror(needs, needs.file)


def in_mirror(needs: Dependencies, path: Path) -> Path:
    return _scratch() / needs.version / path.relative_to(path.anchor)


@functools.cache
def _scratch() -> Path:
    folder = Path(tempfile.mkdtemp(prefix="metaopt-")).resolve()
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def _check_read(needs: Dependencies, path: Path) -> None:
    """Code can reach past its copies: by a full path, or by a relative one once it is built."""
    known = needs.digests.get(joined(needs.workdir or Path.cwd(), path))
    if known and not has_digest(path, known):
        raise UsageError(
            f"{path.absolute()} has changed since the run began, and {needs.file.name} reads it by "
            f"a path that leads past the run's copy. Restore it from the run's {FOLDER}/ folder."
        )


def _within(folder: Path | None, file: Path) -> Iterator[Path]:
    """`folder` joined with each ending of the file's path, the longest first."""
    if folder:
        yield from (folder.joinpath(*file.parts[start:]) for start in range(1, len(file.parts)))
