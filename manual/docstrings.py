"""Adapt the package's docstrings and signatures to mkdocstrings."""

import re
from typing import Any

import griffe

_SHARED = re.compile(r"^    (\w+(?:, \w+)+): (.*(?:\n        .*)*)", re.MULTILINE)


def _apart(match: re.Match[str]) -> str:
    first, *others = match[1].split(", ")
    return "\n".join([f"    {first}: {match[2]}", *(f"    {x}: See `{first}`." for x in others)])


class Docstrings(griffe.Extension):
    def on_function(self, *, func: griffe.Function, **_: Any) -> None:
        """Show a default's number, and not the name of its constant."""
        for parameter in func.parameters:
            if isinstance(default := parameter.default, griffe.ExprName | griffe.ExprAttribute):
                path = default.canonical_path
                if re.fullmatch(r"metaopt\..*\.[A-Z_]+", path):
                    parameter.default = func.modules_collection[path].value

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        """Our docstrings let names share an entry, and head their doctests with `Example`."""
        if obj.docstring:
            text = _SHARED.sub(_apart, obj.docstring.value)
            obj.docstring.value = text.replace("Example:\n    >>>", "Examples:\n    >>>")
