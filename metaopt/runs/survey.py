"""Find the user's files that an experiment needs, by watching it load, build and trace."""

import contextlib
import dataclasses
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

import jax

from metaopt._utils import plugins
from metaopt.config import task_settings
from metaopt.config.experiment import Experiment
from metaopt.runs import user_files
from metaopt.runs.user_files import Needs
from metaopt.types import Environment

_LOG = logging.getLogger(__name__)


def survey(experiment: Experiment, env: Environment | None) -> dict[str, Needs]:
    """What each setting that names a file needs. `env` is a task that was given as an object."""
    flat = experiment.flat
    named = user_files.named(flat)
    code = [path for path in named if not path.startswith("env.")]
    seen = {path: plugins.Reads() for path in named}
    task_builds = False
    for path in code:  # One by one, so that a task's files are the same under any learner.
        with _watching(afresh=True) as seen[path]:
            plugins.resolve(flat[path])
            if path == "task":
                env, task_builds = experiment.make_env(), True
                _play(env)
    if code:
        with _watching(afresh=False) as rest:
            env = experiment.make_env() if env is None else env
            for path in code:
                plugins.resolve(flat[path])
            config = Experiment.from_settings(experiment.to_settings(), experiment.chosen)
            learner, key = (
                task_settings.for_new_run(config, env).make_learner(env),
                jax.random.key(0),
            )
            jax.eval_shape(lambda key: learner.step(key, learner.init(key)), key)
        known = {file for reads in seen.values() for file in reads.read}
        last = seen[next((path for path in code if path != "task"), "task")]
        last.read += [file for file in rest.read if file not in known]
        last.written += rest.written
        last.roots += rest.roots

    read = {file.resolve() for reads in seen.values() for file in reads.read}
    found = {}
    for path, file in named.items():
        # An option may hold a path that nothing reads. MuJoCo reads its models unseen.
        if path in (*code, "env.path") or file in read or file.suffix == ".xml":
            found[path] = _needs(file, user_files.module_of(path, flat[path]), seen[path])
    return _with_unseen(experiment, found) if task_builds else found


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Warnings are given when the run itself is built."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)


@contextlib.contextmanager
def _watching(afresh: bool) -> Iterator[plugins.Reads]:
    """Errors are left to the run's own build too, which explains them."""
    with _quiet(), plugins.watching(afresh=afresh) as reads, contextlib.suppress(Exception):
        yield reads


def _play(env: Environment) -> None:
    """Trace a step, and take it if it calls back into Python, which may read a file then."""

    def first_step(key: jax.Array) -> object:
        return env.step(key, env.reset(key)[0], env.spec.action.zeros())

    key = jax.random.key(0)
    traced = jax.jit(first_step).trace(key)
    if "callback" in str(traced.jaxpr):
        jax.block_until_ready(traced.lower().compile()(key))


def _needs(file: Path, module: str | None, reads: plugins.Reads) -> Needs:
    written = {_located(path) for path in reads.written}
    used = [x for x in reads.read if _located(x) not in written and _is_users(x, file)]
    files = dict.fromkeys([file, *sorted(map(_located, used))])
    roots = dict.fromkeys(root for root in reads.roots if not plugins.is_installed(root / "_"))
    return Needs(
        digests={path: user_files.digest(path) for path in files},
        roots=tuple(roots or [file.parent]),
        module=module,
        workdir=None if all(path.is_absolute() for path in used) else Path.cwd(),
    )


def _located(path: Path) -> Path:
    """A link keeps its own name, since that is the name by which the code reads it."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def _is_users(path: Path, named: Path) -> bool:
    """Libraries keep their caches, settings and credentials in the home folder's hidden parts."""
    path = path.resolve()
    caches = [jax.config.values["jax_compilation_cache_dir"], os.environ.get("XDG_CACHE_HOME")]
    folders = [*(Path(x).resolve() for x in caches if x), *Path.home().resolve().glob(".*")]
    private = any(path.is_relative_to(x) and not named.is_relative_to(x) for x in folders)
    return path.is_file() and path.suffix != ".pyc" and not (private or plugins.is_installed(path))


def _with_unseen(experiment: Experiment, found: dict[str, Needs]) -> dict[str, Needs]:
    """Add what compiled code reads: build the task from copies, and see which file it misses."""
    flat = experiment.flat
    while True:
        needs = found["task"]
        trial = dataclasses.replace(needs, workdir=Path.cwd())
        task = user_files.with_file("task", flat["task"], user_files.mirrored(trial, {}))
        try:
            with _quiet(), contextlib.chdir(user_files.in_mirror(trial, Path.cwd())):
                _ = dataclasses.replace(experiment, task=task).make_env().spec
            return found
        except Exception as error:
            text = str(error).replace(str(user_files.in_mirror(trial, Path(needs.file.anchor))), "")
        missed = next(_files_named_in(text, needs), None)
        if missed is None:
            _LOG.warning(
                "%s cannot be built from copies of the files that it reads (%s), so the run will "
                "open only while those files stay as they are.",
                *(needs.file, text),
            )
            return found
        found = found | {
            "task": dataclasses.replace(
                needs,
                digests=needs.digests | {_located(missed): user_files.digest(missed)},
                workdir=needs.workdir if missed.is_absolute() else Path.cwd(),
            )
        }


def _files_named_in(message: str, needs: Needs) -> Iterator[Path]:
    quoted = re.findall(r"""(?=['"]([^'"\n]+)['"])""", message)
    words = [word.strip("'\"().,:;") for word in message.split()]
    folders = dict.fromkeys([Path(), *(file.parent for file in needs.digests)])
    for name in filter(None, [*quoted, *words]):
        for path in (folder / name for folder in folders):
            with contextlib.suppress(OSError, ValueError):  # Most words are no paths.
                if _located(path) not in needs.digests and _is_users(path, needs.file):
                    yield path
