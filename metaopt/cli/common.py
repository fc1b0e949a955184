"""What every command shares: its result, the kinds of flag, `--set`, and text tables."""

import ast
import math
import numbers
import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from absl import flags

from metaopt._utils.checks import UsageError

_WORDS = {"true": True, "false": False, "null": None, "nan": math.nan, "inf": math.inf}


class Output(NamedTuple):
    """A command's answer: `data` is printed under --json, and `text` otherwise."""

    data: dict[str, Any]
    text: str


def required(args: flags.FlagValues, name: str) -> Any:
    value = getattr(args, name)
    if value in (None, "", []):
        raise UsageError(f"--{name} is required: {args[name].help.splitlines()[0]}")
    return value


class _WholeNumberParser(flags.IntegerParser):
    def convert(self, argument: int | str) -> int:
        try:
            return super().convert(argument)
        except ValueError:
            number = _parse_value(str(argument))
        if type(number) not in (int, float) or not float(number).is_integer():
            raise ValueError("it must be a whole number, such as 500 or 1e5")
        return int(number)


class _PathParser(flags.ArgumentParser):
    def parse(self, argument: str) -> str:
        # Kept as text, since Path would turn gs://bucket into the local gs:/bucket.
        return os.path.expanduser(argument)  # noqa: PTH111


def define_whole_number(
    args: flags.FlagValues, name: str, help_text: str, default: int | None = None
) -> None:
    """A flag whose value is an int, which may be written as `1e5` or `30.0`."""
    flags.DEFINE(_WholeNumberParser(), name, default, help_text, args, flags.ArgumentSerializer())


def define_path(args: flags.FlagValues, name: str, help_text: str) -> None:
    """A flag for a path, or for a name that may be one. Shells leave the `~` of `--name=~/x`."""
    flags.DEFINE(_PathParser(), name, None, help_text, args, flags.ArgumentSerializer())


def define_set(args: flags.FlagValues, example: str) -> None:
    flags.DEFINE_multi_string("set", [], f"Change a setting, as in {example}.", flag_values=args)


def parse_settings(assignments: Iterable[str]) -> dict[str, Any]:
    """Read `path=value` pairs. `1e6` is a whole number, and `1,2` or `[1,2]` a tuple."""
    settings = {}
    for assignment in assignments:
        path, equals, text = assignment.partition("=")
        if not equals or not path.strip():
            raise UsageError(f"A setting is written path=value, got {assignment!r}.")
        settings[path.strip()] = _parse_value(text.strip())
    return settings


def _parse_value(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    try:
        value = ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text
    if isinstance(value, float) and "e" in text.lower() and value.is_integer():
        return int(value)
    return tuple(value) if isinstance(value, list) else value


def number(value: float, digits: int = 5) -> str:
    """To `digits` decimals, or to three significant digits if that would show fewer."""
    if value and abs(value) < 10.0 ** (2 - digits):
        return f"{value:.3g}"
    return f"{value:.{digits}f}"


def table(header: Sequence[str], rows: Iterable[Sequence[Any]], digits: int = 5) -> str:
    """Align rows under a header. None and NaN show as a dash."""

    def show(value: Any) -> str:
        if isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral):
            return "-" if math.isnan(value) else number(float(value), digits)
        return "-" if value is None else str(value)

    lines = [list(header), *([show(value) for value in row] for row in rows)]
    widths = [max(len(line[column]) for line in lines) for column in range(len(header))]
    return "\n".join(
        "  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]).rstrip()
        for line in lines
    )
