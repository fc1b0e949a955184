"""Load a user's own object from a reference such as `my_file.py:name` or `my.module:name`.

A file can import the files beside it, and is loaded again when anything that it read has changed.
Its imports of the user's own modules go to a private package, so two folders, or two versions of
one folder, can each have a module of the same name.
"""

import builtins
import contextlib
import contextvars
import functools
import importlib
import importlib.util
import itertools
import os
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any, NamedTuple

from metaopt._utils.checks import UsageError, unknown

_PREFIX = "_metaopt_user_"
# We exchange objects with these, so there is one of each even if it is run from a checkout.
_SHARED = (
    *("__main__", "metaopt", "jax", "jaxlib", "flax", "optax", "distrax", "numpy", "scipy"),
    *("gymnasium", "gymnax", "brax", "mujoco", "mujoco_playground"),
)
_SYSTEM = ("/proc", "/sys", "/etc", "/usr/share", "/usr/lib", sysconfig.get_path("stdlib"))


class Source(NamedTuple):
    """How a run's Python file is loaded.

    Attributes:
        roots: The folders in which its imports are looked for first.
        module: Its dotted name, if it was given as a module.
        check: Is shown each path that its code is about to read, and may refuse it.
    """

    roots: tuple[Path, ...]
    module: str | None = None
    check: Callable[[Path], None] | None = None


class Reads:
    """What `watching` saw: the files as they were spelt, and the folders that imports came from."""

    def __init__(self) -> None:
        self.read: list[Path] = []
        self.written: list[Path] = []
        self.roots: list[Path] = []
        self.thread = threading.get_ident()


_sources: dict[Path, Source] = {}
_latest: dict[tuple[Path, ...], "_Project"] = {}
_projects: dict[str, "_Project"] = {}
_aliases: set[str] = set()
_watchers: list[Reads] = []
_numbers = itertools.count()
_noting = threading.local()
_from_disk = contextvars.ContextVar("from_disk", default=False)


def is_reference(text: str) -> bool:
    return ":" in text


def file_of(text: str) -> Path | None:
    """The Python file that a reference names, or None for any other text."""
    source = text.rpartition(":")[0]
    return Path(source).expanduser() if source.endswith(".py") else None


def module_file(module: str) -> Path | None:
    """The source of a module that is the user's own, as opposed to installed. Nothing is run."""
    top, *rest = module.split(".")
    spec = _own_spec(top, ()) if top.isidentifier() else None
    for part in rest:
        spec = spec and PathFinder.find_spec(part, _folders(spec))
    origin = str(spec and spec.origin)
    return Path(origin).resolve() if origin.endswith(".py") else None


def resolve(reference: str) -> Any:
    """The object that a reference names."""
    source, _, name = reference.rpartition(":")
    try:
        if path := file_of(reference):
            module = _import_file(path.resolve())
        elif _from_disk.get() and (own := module_file(source)):
            depth = source.count(".") + (own.name == "__init__.py")
            module = _project(Source((own.parents[depth],))).load(source)
        elif all(source.split(".")):
            module = importlib.import_module(source)
        else:
            raise UsageError(f"Cannot import {reference!r}: it names no module.")
    except ModuleNotFoundError as error:
        raise UsageError(f"Cannot import {reference!r}: {error}.") from error
    if not hasattr(module, name):
        public = [known for known in vars(module) if not known.startswith("_")]
        raise unknown(f"name in {source}:", name, public)
    return getattr(module, name)


def declare(file: Path, source: Source) -> None:
    _sources[file.resolve()] = source


@contextlib.contextmanager
def from_disk() -> Iterator[None]:
    """Within the block, a user's module is what its file says now, even if it was imported."""
    token = _from_disk.set(True)
    try:
        yield
    finally:
        _from_disk.reset(token)


@contextlib.contextmanager
def watching(*, afresh: bool) -> Iterator[Reads]:
    """Note the files that this thread or the user's code opens. `afresh` loads that code again."""
    _install()
    if afresh:
        _latest.clear()
        for file in [file for file, source in _sources.items() if source.check is None]:
            del _sources[file]  # An earlier run's imports may have come from other folders.
    _watchers.append(reads := Reads())
    try:
        yield reads
    finally:
        _watchers.remove(reads)


def is_installed(path: Path) -> bool:
    """Whether a resolved path is part of the system, of Python or of a package."""
    return any(map(_holds_packages, path.parents))


@functools.lru_cache(maxsize=4096)
def _holds_packages(folder: Path) -> bool:
    fixed = [Path(place).resolve() for place in (*_SYSTEM, Path(__file__).parents[1])]
    if folder in fixed or folder.name in ("site-packages", "dist-packages"):
        return True
    return str(folder) in sys.path and any(folder.glob("jax-*.dist-info"))  # As `pip --target`.


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise UsageError(f"There is no Python file at {path}.")
    source = _sources.get(path, Source((path.parent,)))
    project = _project(source)
    if source.module:
        return project.load(source.module)
    name = path.stem.replace(".", "-")
    project.entries[name] = path
    return project.load(name)


def _project(source: Source) -> "_Project":
    _install()
    while _aliases:
        sys.modules.pop(_aliases.pop(), None)
    project = _latest.get(source.roots)
    if project is None or project.is_outdated():
        importlib.invalidate_caches()
        project = _latest[source.roots] = _Project(source)
    return project


class _Project:
    """One version of the user's modules, as seen from some folders."""

    def __init__(self, source: Source) -> None:
        self.source, self.name = source, f"{_PREFIX}{next(_numbers)}"
        self.entries: dict[str, Path] = {}
        self.versions: dict[Path, object] = {}
        self.builtins = vars(builtins) | {"__import__": self._import}
        sys.modules[self.name] = importlib.util.module_from_spec(
            ModuleSpec(self.name, None, is_package=True)
        )
        _projects[self.name] = self

    def is_outdated(self) -> bool:
        return any(_version(path) != seen for path, seen in list(self.versions.items()))

    def load(self, module: str) -> ModuleType:
        return importlib.import_module(f"{self.name}.{module}")

    def owns(self, module: str) -> bool:
        top = module.partition(".")[0]
        if f"{self.name}.{top}" in sys.modules and top not in self.entries:
            return True
        return _own_spec(top, self.source.roots) is not None

    def spec(self, module: str, package_path: Any) -> ModuleSpec | None:
        name = f"{self.name}.{module}"
        if "." in module:
            found = PathFinder.find_spec(module.rpartition(".")[2], package_path)
        elif module in self.entries:
            found = importlib.util.spec_from_file_location(module, self.entries[module])
        else:
            found = _own_spec(module, self.source.roots)
        if found is None:
            return None
        folders = _folders(found)
        for reads in _watchers if "." not in module else ():
            reads.roots += [Path(x).resolve().parent for x in folders or [str(found.origin)]]
        if found.origin is None:  # A package with no __init__.py.
            spec = ModuleSpec(name, None, is_package=True)
            spec.submodule_search_locations = folders
            return spec
        loader = _Loader(name, found.origin) if found.origin.endswith(".py") else None
        return importlib.util.spec_from_file_location(name, found.origin, loader=loader)

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        if level or not self.owns(name):
            return builtins.__import__(name, globals, locals, fromlist, level)
        module = builtins.__import__(f"{self.name}.{name}", None, None, fromlist)
        return module if fromlist else self.load(name.partition(".")[0])


class _Loader(SourceFileLoader):
    """Uses no cached bytecode, which would miss an edit made within a second of the last one."""

    def get_code(self, fullname: str) -> CodeType:
        return compile(Path(self.path).read_bytes(), self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        project, path = _projects[self.name.partition(".")[0]], Path(self.path)
        project.versions[path] = _version(path)
        vars(module)["__builtins__"] = project.builtins
        super().exec_module(module)


class _Finder:
    """Finds the private modules, also for `importlib.import_module` under the user's code."""

    @classmethod
    def find_spec(cls, name: str, package_path: Any = None, target: Any = None) -> Any:
        top, _, module = name.partition(".")
        if top in _projects:
            return _projects[top].spec(module, package_path)
        project = None if package_path and top not in _aliases else _calling_project()
        if project and project.owns(name):
            return ModuleSpec(name, cls, loader_state=project)  # type: ignore[arg-type]
        return None

    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        return None

    @staticmethod
    def exec_module(module: Any) -> None:
        sys.modules[module.__name__] = module.__spec__.loader_state.load(module.__name__)
        _aliases.add(module.__name__)


def _own_spec(top: str, roots: Sequence[Path]) -> ModuleSpec | None:
    """A top-level module, unless it is installed: the user's files hide no package."""
    if top in _SHARED or top in sys.stdlib_module_names:
        return None
    loaded = getattr(sys.modules.get(top), "__file__", None)
    if loaded and is_installed(Path(loaded)):  # Quick, for an import inside a step function.
        return None
    finders = [finder for finder in sys.meta_path if finder is not _Finder]
    usual = next(filter(None, (finder.find_spec(top, None) for finder in finders)), None)
    places = usual and (_folders(usual) or [str(usual.origin)])
    if places and any(is_installed(Path(x).resolve()) or not Path(x).exists() for x in places):
        return None
    near = PathFinder.find_spec(top, [str(root) for root in roots])
    return near if near and (near.origin or not (usual and usual.origin)) else usual


def _folders(spec: ModuleSpec) -> list[str]:
    return list(spec.submodule_search_locations or ())


def _calling_project() -> _Project | None:
    frame: FrameType | None = sys._getframe()
    while frame:
        project = getattr(frame.f_builtins.get("__import__"), "__self__", None)
        if isinstance(project, _Project):
            return project
        frame = frame.f_back
    return None


def _version(path: Path) -> object:
    """Its own reading of a file is not noted."""
    before, _noting.paused = vars(_noting).get("paused"), True
    try:
        status = path.stat()
        return path.read_bytes() if path.suffix == ".py" else (status.st_ctime_ns, status.st_size)
    except OSError:
        return None
    finally:
        _noting.paused = before


def _on_audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or isinstance(arguments[0], int) or vars(_noting).get("paused"):
        return
    if sys._getframe().f_back and sys._getframe(1).f_globals.get("__name__") == "tokenize":
        return  # A traceback or a warning is quoting a line.
    path, project = Path(os.fsdecode(arguments[0])), _calling_project()
    writes = arguments[2] & (os.O_WRONLY | os.O_TRUNC | os.O_APPEND | os.O_CREAT)
    for reads in _watchers:
        if project or reads.thread == threading.get_ident():
            (reads.written if writes else reads.read).append(path)
    if project and not writes and path.is_file() and not is_installed(path.resolve()):
        if path.absolute() not in project.versions:
            project.versions[path.absolute()] = _version(path)
        if project.source.check:
            _noting.paused = True
            try:
                project.source.check(path)
            finally:
                _noting.paused = False


@functools.cache
def _install() -> None:
    sys.meta_path.insert(0, _Finder)
    sys.addaudithook(_on_audit)
