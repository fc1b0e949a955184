"""From nested dicts, as TOML and `--set` give them, to typed config dataclasses."""

import contextlib
import copy
import dataclasses
import numbers
import re
import tomllib
import types
import typing
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar

from metaopt._utils import checks
from metaopt._utils.checks import UsageError
from metaopt._utils.files import open_text

Settings = dict[str, Any]
Setting = typing.NewType("Setting", object)  # The type of a setting that declares none.
T = TypeVar("T")

_KINDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
_BACKSLASHES = (
    "In double quotes, TOML reads backslashes as escapes. Put a Windows path in single quotes, or "
    "write it with forward slashes."
)
_DRIVE_OR_FILE = re.compile(r"\A[A-Za-z]:[\b\t\n\f\r]|\.[A-Za-z]\w*(:\w+)?\Z")


def read_toml(path: Path) -> Settings:
    content = ""
    try:
        with open_text(path) as file:
            content = file.read()
        table = tomllib.loads(content)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    except (UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        hint = f" {_BACKSLASHES}" if "\\" in content else ""
        raise UsageError(f"{path} is not valid TOML in UTF-8: {error}.{hint}") from error
    for name, text in _texts("", table):
        is_path = name in ("path", "base") or _DRIVE_OR_FILE.search(text)
        if is_path and re.search(r"[\b\t\n\f\r]", text) and name not in ("title", "about"):
            raise UsageError(
                f"In {path}, {name} holds a control character: {text!r}. {_BACKSLASHES}"
            )
    return table


def _texts(name: str, value: Any) -> Iterator[tuple[str, str]]:
    """Every string in a TOML value, with the last part of its key."""
    if isinstance(value, str):
        yield name.rpartition(".")[2], value
    elif isinstance(value, dict | list):
        for pair in value.items() if isinstance(value, dict) else ((name, x) for x in value):
            yield from _texts(*pair)


def merged(base: Settings, changes: Mapping[str, Any]) -> Settings:
    """`base` with `changes`, which may be nested, or have dotted paths as keys, or both."""
    result = copy.deepcopy(base)
    for path, value in flattened(changes).items():
        *parents, name = path.split(".")
        section = result
        for parent in parents:
            if section.get(parent) is None:
                section[parent] = {}
            section = section[parent]
            if not isinstance(section, dict):
                raise UsageError(f"Cannot set {path}: {parent} is a value, not a section.")
        section[name] = value
    return result


def flattened(settings: Mapping[str, Any], prefix: str = "") -> Settings:
    """One entry for each dotted path, with lists and arrays as tuples."""
    flat: Settings = {}
    for name, value in settings.items():
        if isinstance(value, Mapping):
            flat |= flattened(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = checks.as_tuples(value)
    return flat


def section(settings: Settings, name: str) -> Settings:
    value = settings.get(name)
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise UsageError(f"{name} is a section: set {name}.NAME, not {name} = {value!r}.")
    return dict(value)


def build(cls: type[T], settings: Settings, where: str = "") -> T:
    """Make a config, refusing unknown names and wrong types. Errors start with `where`."""
    hints = typing.get_type_hints(cls)
    fields = dataclasses.fields(cls)  # type: ignore[arg-type]
    names = [field.name for field in fields]
    for name in settings:
        if name not in names:
            raise checks.unknown("setting", where + name, [where + known for known in names])
    for field in fields:
        has_default = (field.default, field.default_factory) != (dataclasses.MISSING,) * 2
        if not has_default and field.name not in settings:
            raise UsageError(f"{where}{field.name} has no default, so it must be set.")
    values = {name: _typed(where + name, value, hints[name]) for name, value in settings.items()}
    try:
        return cls(**values)
    except UsageError as error:
        named = str(error).split()[0] in names
        raise UsageError(f"{where if named else ''}{error}") from error


def real_valued(config: Any) -> list[str]:
    """The names of a config's settings that are real numbers, or may be."""
    hints = typing.get_type_hints(type(config))
    return [
        name
        for name, value in vars(config).items()
        if isinstance(value, float) or float in typing.get_args(hints.get(name))
    ]


def _typed(path: str, value: Any, hint: Any) -> Any:
    if typing.get_origin(hint) in (types.UnionType, typing.Union):
        first, *others = (option for option in typing.get_args(hint) if option is not type(None))
        for option in others:
            with contextlib.suppress(UsageError):
                return _typed(path, value, option)
        is_none = value is None and type(None) in typing.get_args(hint)
        return None if is_none else _typed(path, value, first)
    if typing.get_origin(hint) is Literal:
        checks.choice(path, value, typing.get_args(hint))
    if typing.get_origin(hint) is tuple or hint is tuple:
        return checks.as_tuples(value if isinstance(value, list | tuple) else [value])
    if hint not in _KINDS:
        return checks.as_tuples(value) if hint is Setting else value
    if hint in (int, float) and isinstance(value, numbers.Real) and not isinstance(value, bool):
        if hint is float or float(value).is_integer():
            return hint(value)
    elif type(value) is hint:
        return value
    raise UsageError(f"{path} must be {_KINDS[hint]}, got {value!r}.")
