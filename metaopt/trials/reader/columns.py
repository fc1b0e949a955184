"""Find the column that plays each role, by its usual names or as the user gave it."""

import re
from collections.abc import Mapping, Sequence

from metaopt._utils import checks
from metaopt._utils.checks import UsageError
from metaopt.trials.reader.remarks import quoted

Given = Mapping[str, str | Sequence[str] | None]  # The columns by role, as a user names them.
Named = dict[str, list[str]]  # The same, with a list for each role.
Places = dict[str, list[int]]  # The positions of each role's columns in the header.

# For each role, groups of names from the surest to the least sure.
USUAL_NAMES = {
    "subject": (
        "subject",
        "subj sub subjid participant ppt pid sid animal mouse rat monkey player worker",
        "id user model agent",
    ),
    "episode": ("episode block game run session",),
    "trial": ("trial", "trialinblock trialingame trialinepisode", "t step timestep round"),
    "choice": ("choice", "action arm chosen chosenarm armchosen chosenoption", "response resp key"),
    "reward": ("reward", "outcome payoff rewarded", "points feedback win r"),
    "forced": ("forced", "isforced forcedtrial forcedchoice instructed"),
    "free": (),
    "forced_arm": ("forcedarm",),
}
FORCING = ("forced", "free", "forced_arm")
REQUIRED = ("choice", "reward")
# These say which one, so a name means the same with an ending such as `_id` or `Number`.
_NUMBERED = ("subject", "episode", "trial")
_ENDING = re.compile(r"(id|ids|no|nr|num|number|index|idx|name|code|n|s)$")


def requested(given: Given | None) -> Named:
    """The user's names as a list for each role. An empty list rules the role out."""
    if not isinstance(given, Mapping | None):
        raise UsageError(f"columns must be a dict from roles to names, got {given!r}.")
    names = {}
    for role, value in (given or {}).items():
        checks.choice("role", role, USUAL_NAMES)
        values = value if isinstance(value, list | tuple) else [value]
        names[role] = [str(name) for name in values if name not in (None, "")]
        if len(names[role]) > 1 and role not in ("subject", "episode"):
            raise UsageError(f"Only one column can be the {role}, got {quoted(names[role])}.")
        if role in REQUIRED and not names[role]:
            raise UsageError(f"The column of the {role} cannot be left out.")
    return names


def candidates(header: Sequence[str], given: Named) -> Places:
    """The places of the columns that could play each role."""
    found = {
        role: [place for name in names for place in _places_named(header, name)]
        for role, names in given.items()
    }
    taken = {place for places in found.values() for place in places}
    free = {place: _bare_name(name) for place, name in enumerate(header) if place not in taken}
    for role, groups in USUAL_NAMES.items():
        if role not in given:
            matches = ([p for p in free if _is_usual(free[p], role, group)] for group in groups)
            found[role] = next(filter(None, matches), [])
    return {role: found[role] for role in USUAL_NAMES}


def assign_roles(header: Sequence[str], given: Named) -> Places:
    """The places of each role's columns. Several can name an episode, as session and block do."""
    present = f"The columns are {quoted(filter(None, header), 40)}."
    for role, names in given.items():
        for name in names:
            if not _places_named(header, name):
                raise UsageError(f"There is no column {name!r} for the {role}. {present}")
    found = candidates(header, given)
    for role, places in found.items():
        names = [header[place] for place in places]
        if role in REQUIRED and not places:
            raise UsageError(
                f"No column was recognised as the {role}. Name it with --column={role}=NAME. "
                + present
            )
        if len(set(names)) < len(names):
            raise UsageError(f"Several columns for the {role} share a name: {quoted(names)}.")
        if len(places) > max(len(given.get(role, ())), 1) and role != "episode":
            raise UsageError(
                f"The columns {quoted(names)} could each be the {role}. "
                f"Choose one with --column={role}=NAME."
            )
    return {role: places for role, places in found.items() if places}


def _bare_name(name: str) -> str:
    """Without letter case, punctuation, or a unit in brackets."""
    return re.sub(r"\(.*\)|\[.*\]|[\W_]", "", name[:200].casefold())


def _is_usual(name: str, role: str, group: str) -> bool:
    return name in group.split() or (role in _NUMBERED and _ENDING.sub("", name) in group.split())


def _places_named(header: Sequence[str], name: str) -> list[int]:
    exact = [place for place, cell in enumerate(header) if cell == name.strip()]
    alike = [
        place for place, cell in enumerate(header) if _bare_name(cell) == _bare_name(name) != ""
    ]
    return exact or alike
