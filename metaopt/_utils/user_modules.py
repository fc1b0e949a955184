"""Import a user's own modules, and again when anything that they read has changed.

They go into a private package, so that two folders, or two versions of one folder, can each have a
module of the same name. But a module that the running script has imported itself is shared with
it, as the two may exchange classes or use one registry.
"""

import builtins
import contextlib
import functools
import importlib
import importlib.util
import sys
import sysconfig
import threading
from collections.abc import Callable, Collection, Container, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any, NamedTuple

from metaopt._utils import file_access
from metaopt._utils.checks import UsageError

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


_sources: dict[Path, Source] = {}
_latest: dict[tuple[Path, ...], "Project"] = {}  # By the roots of their source.
_projects: dict[str, "Project"] = {}  # By the name of their package.
_aliases: set[str] = set()  # Plain names in `sys.modules` that stand for private modules.
_isolating = threading.Event()
# The script's own modules, each with its spec (which a reload replaces) and its file's version.
_first_seen: dict[ModuleType, tuple[object, object]] = {}


def load_file(path: Path) -> ModuleType:
    """The module in a file, whose path is resolved. It can import the files beside it."""
    if not path.is_file():
        raise UsageError(f"There is no Python file at {path}.")
    source = _sources.get(path, Source((path.parent,)))
    project = _current_project(source)
    if source.module:
        return project.load(source.module)
    name = path.stem.replace(".", "-")
    project.entries[name] = path
    return project.load(name)


def load_module(module: str) -> ModuleType | None:
    """None unless the module is the user's own."""
    if not (file := module_file(module)):
        return None
    return _current_project(Source((root_of(file, module),))).load(module)


def root_of(file: Path, module: str | None) -> Path:
    """The folder from which a file is imported under this name."""
    depth = module.count(".") + (file.name == "__init__.py") if module else 0
    return file.parents[: depth + 1][-1]


def module_file(module: str) -> Path | None:
    """The source of a module that is the user's own, as opposed to installed. Nothing is run."""
    top, *rest = module.split(".")
    spec = _own_spec(top, ()) if top.isidentifier() else None
    for part in rest:
        spec = spec and PathFinder.find_spec(part, _folders(spec))
    origin = str(spec and spec.origin)
    return Path(origin).resolve() if origin.endswith(".py") else None


def declare_source(file: Path, source: Source) -> None:
    """Say how `load_file` is to load a file."""
    _sources[file.resolve()] = source


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Within the block, no module is shared with the script."""
    _isolating.set()
    try:
        yield
    finally:
        _isolating.clear()


def imported_from(files: Collection[Path]) -> list[ModuleType]:
    """The modules that the script has imported from these files, less those edited since."""
    tops = {part.removesuffix(".py") for file in files for part in file.parts}
    resolved = {file.resolve() for file in files}
    return [x for x in _imported_under(tops) if _file(x) in resolved and not _was_edited(x)]


def _imported_under(tops: Container[str]) -> list[ModuleType]:
    """The script's own modules with these top-level names."""
    return [
        module
        for name, module in sys.modules.copy().items()  # Another thread may be importing.
        if name.partition(".")[0] in tops and name not in (*_aliases, "__main__")
        if getattr(module, "__file__", None)
    ]


def _file(module: ModuleType) -> Path:
    return Path(str(module.__file__)).resolve()


def _was_edited(module: ModuleType) -> bool:
    now = _version(_file(module))
    if module not in _first_seen or _first_seen[module][0] is not module.__spec__:
        _first_seen[module] = module.__spec__, now
    return _first_seen[module][1] != now


def forget_modules() -> None:
    """Make the next loads run the user's code again."""
    _latest.clear()
    for file in [file for file, source in _sources.items() if source.check is None]:
        del _sources[file]  # An earlier run's imports may have come from other folders.


def import_roots() -> list[Path]:
    """The folders that modules were imported from since `forget_modules`."""
    return [root for project in _latest.values() for root in project.import_roots]


def is_installed(path: Path) -> bool:
    """Whether a resolved path is part of the system, of Python or of a package."""
    return any(map(_holds_packages, path.parents))


@functools.lru_cache(maxsize=4096)
def _holds_packages(folder: Path) -> bool:
    fixed = [Path(place).resolve() for place in (*_SYSTEM, Path(__file__).parents[1])]
    if folder in fixed or folder.name in ("site-packages", "dist-packages"):
        return True
    return str(folder) in sys.path and any(folder.glob("jax-*.dist-info"))  # As `pip --target`.


def _current_project(source: Source) -> "Project":
    while _aliases:
        sys.modules.pop(_aliases.pop(), None)
    project = _latest.get(source.roots)
    if project is None or project.is_outdated():
        importlib.invalidate_caches()
        project = _latest[source.roots] = Project(source)
    return project


class Project:
    """One version of the user's modules, as seen from some folders."""

    def __init__(self, source: Source) -> None:
        _install()
        self.source, self.name = source, f"{_PREFIX}{len(_projects)}"
        self.entries: dict[str, Path] = {}  # The files that were loaded by their paths.
        self.versions: dict[Path, object] = {}  # Of the files that it imported or read.
        self.import_roots: list[Path] = []
        self.private: set[str] = set()  # Top-level names, as in `shared`.
        self.shared: set[str] = set()
        self.builtins = vars(builtins) | {"__import__": self._import}
        sys.modules[self.name] = importlib.util.module_from_spec(
            ModuleSpec(self.name, None, is_package=True)
        )
        _projects[self.name] = self

    def is_outdated(self) -> bool:
        edited = any(_version(path) != seen for path, seen in list(self.versions.items()))
        return edited or self.shared != set(filter(self._can_share, self.private | self.shared))

    def load(self, module: str) -> ModuleType:
        is_private = module in self.entries or self.owns(module)
        return importlib.import_module(f"{self.name}.{module}" if is_private else module)

    def owns(self, module: str) -> bool:
        """Whether it imports a module privately. The answer for a name never changes."""
        top = module.partition(".")[0]
        if top not in self.private | self.shared and _own_spec(top, self.source.roots):
            (self.shared if self._can_share(top) else self.private).add(top)
        return top in self.private

    def _can_share(self, top: str) -> bool:
        """Whether the script has imported the same module, and none near it was edited since."""
        theirs = getattr(sys.modules.get(top), "__spec__", None)
        if theirs is None or top in _aliases or _isolating.is_set():
            return False
        ours = _own_spec(top, self.source.roots)
        if not ours or _places(ours) != _places(theirs):
            return False
        root = _places(ours)[0].parent
        seen = _imported_under(
            {top, *(module.__name__.partition(".")[0] for module in _first_seen)}
        )
        return not [x for x in seen if _file(x).is_relative_to(root) and _was_edited(x)]

    def find_spec(self, module: str, package_path: Any) -> ModuleSpec | None:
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
        if "." not in module:
            self.import_roots += [place.parent for place in _places(found)]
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
            return _projects[top].find_spec(module, package_path)
        project = None if package_path and top not in _aliases else calling_project()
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
    if usual and any(is_installed(place) or not place.exists() for place in _places(usual)):
        return None
    near = PathFinder.find_spec(top, [str(root) for root in roots])
    return near if near and (near.origin or not (usual and usual.origin)) else usual


def _folders(spec: ModuleSpec) -> list[str]:
    return list(spec.submodule_search_locations or ())


def _places(spec: ModuleSpec) -> list[Path]:
    """A package's folders, or a module's file."""
    return [Path(place).resolve() for place in _folders(spec) or [str(spec.origin)]]


def calling_project() -> Project | None:
    """That of the nearest user's code on this thread's stack."""
    frame: FrameType | None = sys._getframe()
    while frame:
        project = getattr(frame.f_builtins.get("__import__"), "__self__", None)
        if isinstance(project, Project):
            return project
        frame = frame.f_back
    return None


def _version(path: Path) -> object:
    try:
        status = path.stat()
        return path.read_bytes() if path.suffix == ".py" else (status.st_ctime_ns, status.st_size)
    except OSError:
        return None


def _note_read(path: Path, writes: bool) -> None:
    project = None if writes else calling_project()
    if project and path.is_file() and not is_installed(path.resolve()):
        if path.absolute() not in project.versions:
            project.versions[path.absolute()] = _version(path)
        if project.source.check:
            project.source.check(path)


@functools.cache
def _install() -> None:
    sys.meta_path.insert(0, _Finder)
    file_access.add_listener(_note_read)
