"""Find the user's files that an experiment needs, by watching it load, build and trace."""

import contextlib
import dataclasses
import logging
import os
import re
import threading
from collections.abc import Container, Iterator
from pathlib import Path

import jax

from metaopt._utils import file_access, plugins, user_modules
from metaopt.config import catalogue, task_settings
from metaopt.config.experiment import Experiment
from metaopt.runs import file_copies, script_changes, user_files
from metaopt.runs.script_changes import quiet
from metaopt.runs.user_files import Dependencies
from metaopt.types import Environment

_LOG = logging.getLogger(__name__)


@dataclasses.dataclass
class _Accesses:
    """The files that were opened, as they were spelt, and the folders that imports came from."""

    read: list[Path] = dataclasses.field(default_factory=list)
    written: list[Path] = dataclasses.field(default_factory=list)
    roots: list[Path] = dataclasses.field(default_factory=list)


def find_dependencies(
    experiment: Experiment, env: Environment | None = None
) -> dict[str, Dependencies]:
    """What each setting that names a file needs. `env` is a task that was given as an object."""
    flat = experiment.flat
    named = user_files.named(flat)
    code = [path for path in named if not path.startswith("env.")]
    seen = {path: _Accesses() for path in named}
    task_builds = False
    for path in code:  # One by one, so that a task's files are the same under any learner.
        user_modules.forget_modules()
        with _watching(seen[path]):
            plugins.resolve(flat[path])
            if path == "task":
                env, task_builds = experiment.make_env(), True
                _trace_step(env)
    known = {file for accesses in seen.values() for file in accesses.read}
    if code:  # What only an update needs goes to the first setting that is not the task.
        with _watching(seen[next((path for path in code if path != "task"), "task")], known):
            env = experiment.make_env() if env is None else env
            for path in code:
                plugins.resolve(flat[path])
            _trace_update(experiment, env)

    read = {file.resolve() for accesses in seen.values() for file in accesses.read}
    found = {}
    for path, file in named.items():
        # An option may hold a path that nothing reads. MuJoCo reads its models unseen.
        if path in (*code, "env.path") or file in read or file.suffix == ".xml":
            found[path] = _dependencies(file, user_files.module_of(path, flat[path]), seen[path])
    script_changes.require_none(found)
    if task_builds:
        found["task"] = _with_unseen_reads(experiment, found["task"])
    return found


@contextlib.contextmanager
def _watching(accesses: _Accesses, ignored: Container[Path] = ()) -> Iterator[None]:
    """Note what this thread or the user's code opens. The run's own build explains any error."""
    thread = threading.get_ident()

    def note(path: Path, writes: bool) -> None:
        if threading.get_ident() == thread or user_modules.calling_project():
            if writes:
                accesses.written.append(path)
            elif path not in ignored:
                accesses.read.append(path)

    isolated, listening = user_modules.isolated(), file_access.listening(note)
    with quiet(), isolated, listening, contextlib.suppress(Exception):
        yield
    accesses.roots += user_modules.import_roots()


def _trace_update(experiment: Experiment, env: Environment) -> None:
    # Built anew, so that it holds the classes that were just loaded.
    config = Experiment.from_settings(experiment.to_settings(), experiment.chosen)
    learner = task_settings.for_new_run(config, env).make_learner(env)
    jax.eval_shape(lambda key: learner.step(key, learner.init(key)), jax.random.key(0))


def _trace_step(env: Environment) -> None:
    """Trace a step, and take it if it calls back into Python, which may read a file then."""

    def first_step(key: jax.Array) -> object:
        return env.step(key, env.reset(key)[0], env.spec.action.zeros())

    key = jax.random.key(0)
    traced = jax.jit(first_step).trace(key)
    if "callback" in str(traced.jaxpr):
        jax.block_until_ready(traced.lower().compile()(key))


def _dependencies(file: Path, module: str | None, seen: _Accesses) -> Dependencies:
    written = {_absolute(path) for path in seen.written}
    used = [x for x in seen.read if _absolute(x) not in written and _is_users(x, file)]
    files = dict.fromkeys([file, *sorted(map(_absolute, used))])
    roots = dict.fromkeys(root for root in seen.roots if not user_modules.is_installed(root / "_"))
    return Dependencies(
        digests={path: user_files.digest(path) for path in files},
        roots=tuple(roots or [file.parent]),
        module=module,
        workdir=None if all(path.is_absolute() for path in used) else Path.cwd(),
    )


def _absolute(path: Path) -> Path:
    return user_files.joined(Path.cwd(), path)


def _is_users(path: Path, named: Path) -> bool:
    """Libraries keep their caches, settings and credentials in the home folder's hidden parts."""
    path = path.resolve()
    caches = [jax.config.values["jax_compilation_cache_dir"], os.environ.get("XDG_CACHE_HOME")]
    folders = [*(Path(x).resolve() for x in caches if x), *Path.home().resolve().glob(".*")]
    private = any(path.is_relative_to(x) and not named.is_relative_to(x) for x in folders)
    return (
        path.is_file()
        and path.suffix != ".pyc"
        and not (private or user_modules.is_installed(path))
    )


def _with_unseen_reads(experiment: Experiment, needs: Dependencies) -> Dependencies:
    """Add what compiled code reads: build the task from copies, and see which file it misses."""
    while (error := _error_from_copies(experiment, needs)) is not None:
        if (missed := next(_files_named_in(error, needs), None)) is None:
            _LOG.warning(
                "%s cannot be built from copies of the files that it reads (%s), so the run will "
                "open only while those files stay as they are.",
                *(needs.file, error),
            )
            break
        needs = dataclasses.replace(
            needs,
            digests=needs.digests | {_absolute(missed): user_files.digest(missed)},
            workdir=needs.workdir if missed.is_absolute() else Path.cwd(),
        )
    return needs


def _error_from_copies(experiment: Experiment, needs: Dependencies) -> str | None:
    """The message of a failure to build the task in a mirror, with the paths of the originals."""
    trial = dataclasses.replace(needs, workdir=Path.cwd())
    task = catalogue.with_file("task", experiment.task, file_copies.mirrored(trial, {}))
    try:
        with quiet(), contextlib.chdir(file_copies.in_mirror(trial, Path.cwd())):
            _ = dataclasses.replace(experiment, task=task).make_env().spec
    except Exception as error:
        return str(error).replace(str(file_copies.in_mirror(trial, Path(needs.file.anchor))), "")
    return None


def _files_named_in(message: str, needs: Dependencies) -> Iterator[Path]:
    quoted = re.findall(r"""(?=['"]([^'"\n]+)['"])""", message)
    words = [word.strip("'\"().,:;") for word in message.split()]
    folders = dict.fromkeys([Path(), *(file.parent for file in needs.digests)])
    for name in filter(None, [*quoted, *words]):
        for path in (folder / name for folder in folders):
            with contextlib.suppress(OSError, ValueError):  # Most words are no paths.
                if _absolute(path) not in needs.digests and _is_users(path, needs.file):
                    yield path
