"""Read the package's docstrings as the Google style that mkdocstrings knows."""

import re
from typing import Any

import griffe

_SHARED = re.compile(r"^    (\w+(?:, \w+)+): (.*(?:\n        .*)*)", re.MULTILINE)


def _apart(match: re.Match[str]) -> str:
    first, *others = match[1].split(", ")
    return "\n".join([f"    {first}: {match[2]}", *(f"    {x}: See `{first}`." for x in others)])


class Docstrings(griffe.Extension):
    """Ours let names share an entry, and head their doctests with `Example`."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            text = _SHARED.sub(_apart, obj.docstring.value)
            obj.docstring.value = text.replace("Example:\n    >>>", "Examples:\n    >>>")
