"""Read a factored POMDP in SARSOP's `.pomdpx` format, and multiply it out into a flat one.

There may be any number of `StateVar`, `ActionVar` and `ObsVar`, and the one that is declared last
varies fastest. Numbered values are called `s0`, `a0`, `o0` and so on. Reward functions are added
up. Parameters are of the type `TBL`, where later entries override earlier ones. Decision diagrams
are refused.

The agent sees every variable with `fullyObs="true"`. If those have the joint value x, and the
observation variables the joint value o of n, it observes x × n + o. An episode then begins with one
of several extra symbols, which tells it the first x.
"""

import math
from pathlib import Path
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

import numpy as np

from metaopt._utils import checks
from metaopt._utils.checks import UsageError
from metaopt._utils.files import errors_about
from metaopt.envs.pomdp import model
from metaopt.envs.pomdp.factors import Factor, Role, Variable, combined, product
from metaopt.envs.pomdp.model import Pomdp, Rows
from metaopt.envs.pomdp.statements import is_number
from metaopt.envs.tables import check_bytes

# For each role: its element, the attribute with its name, and the prefix of numbered values.
_DECLARATIONS: dict[Role, tuple[str, str, str]] = {
    "state": ("StateVar", "vnamePrev", "s"),
    "next state": ("StateVar", "vnameCurr", "s"),
    "action": ("ActionVar", "vname", "a"),
    "observation": ("ObsVar", "vname", "o"),
}
_SECTIONS = (
    "Description",
    "Discount",
    "Variable",
    "InitialStateBelief",
    "StateTransitionFunction",
    "ObsFunction",
    "RewardFunction",
)


def read(path: Path, discount: float | None = None) -> Pomdp:
    """The flat POMDP of a file. `discount` takes the place of the file's."""
    check_bytes(path.stat().st_size, model.MAX_BYTES)
    root = _parse(path)
    if root.tag != "pomdpx":
        raise UsageError(f"Its outermost element is <{root.tag}>, not <pomdpx>.")
    _allow(root, *_SECTIONS)
    return _File(root).model(_discount(root) if discount is None else discount)


def _parse(path: Path) -> Element:
    """Namespaces are ignored, since files from Julia's POMDPXFiles declare theirs wrongly."""
    tree, parser = TreeBuilder(), expat.ParserCreate()
    parser.StartElementHandler = lambda tag, given: tree.start(tag.rpartition(":")[2], given)
    parser.EndElementHandler, parser.CharacterDataHandler = tree.end, tree.data
    try:
        parser.Parse(path.read_bytes(), True)
    except (expat.ExpatError, LookupError, ValueError) as error:
        raise UsageError(f"It is not well-formed XML: {error}.") from error
    return tree.close()


def _allow(element: Element, *tags: str) -> None:
    """A misspelt element would otherwise be skipped, with the numbers that it holds."""
    for child in element:
        if child.tag not in tags:
            raise checks.unknown(f"element of <{element.tag}>", child.tag, tags)


def _one(element: Element, tag: str) -> Element:
    if len(found := element.findall(tag)) != 1:
        raise UsageError(f"<{element.tag}> needs one <{tag}>, but has {len(found)}.")
    return found[0]


def _words(element: Element, tag: str) -> list[str]:
    return "".join(_one(element, tag).itertext()).split()


def _discount(root: Element) -> float:
    text = " ".join(_words(root, "Discount"))
    if not (is_number(text) and 0 <= float(text) <= 1):
        raise UsageError(f"<Discount> must be a number from 0 to 1, not {text!r:.40}.")
    return float(text)


def _values(element: Element, prefix: str) -> dict[str, int]:
    if element.find("NumValues") is None:
        names = _words(element, "ValueEnum")
    else:
        text, most = " ".join(_words(element, "NumValues")), max(model.LIMITS.values())
        if not (is_number(text) and float(text).is_integer() and 1 <= float(text) <= most):
            raise UsageError(f"<NumValues> must be from 1 to {most:,}, not {text!r:.40}.")
        names = [f"{prefix}{number}" for number in range(int(float(text)))]
    values = {name: number for number, name in enumerate(names)}
    if not names or len(values) < len(names) or {"*", "-"} & values.keys():
        raise UsageError("<ValueEnum> needs names that differ from each other and from * and -.")
    return values


def _is_seen(element: Element) -> bool:
    word = element.get("fullyObs", "false").strip().lower()
    if word not in ("true", "false", "1", "0"):
        raise UsageError(f"fullyObs must be true or false, not {word!r:.40}.")
    return word in ("true", "1")


class _File:
    """In each flat index, the variable that is declared last varies fastest."""

    def __init__(self, root: Element) -> None:
        self._root, declared = root, _one(root, "Variable")
        _allow(declared, "StateVar", "ActionVar", "ObsVar", "RewardVar")
        self._variables: dict[str, Variable] = {}
        self._sizes = {role: self._declare(declared, role) for role in _DECLARATIONS}
        seen = [x.attrib["vnamePrev"] for x in declared.findall("StateVar") if _is_seen(x)]
        self._seen = [self._variables[name.strip()] for name in seen]

    def _declare(self, declared: Element, role: Role) -> int:
        tag, attribute, prefix = _DECLARATIONS[role]
        if not (elements := declared.findall(tag)) and role != "observation":
            raise UsageError(f"<Variable> has no <{tag}>.")
        stride = 1
        for element in reversed(elements):
            name = element.get(attribute, "").strip()
            if not name or name in self._variables:
                raise UsageError(f"Each <{tag}> needs a {attribute} of its own, got {name!r:.40}.")
            with errors_about(name):
                self._variables[name] = Variable(name, role, _values(element, prefix), stride)
            stride *= self._variables[name].size
        return stride

    def model(self, discount: float) -> Pomdp:
        states, actions, shown = (self._sizes[x] for x in ("state", "action", "observation"))  # type: ignore[index]
        views = math.prod(variable.size for variable in self._seen)
        model.check_counts(states=states, actions=actions, observations=views * shown)
        model.check_entries("observations", actions, states, views * shown)

        state, action = np.divmod(np.arange(states * actions), actions)
        factors = self._conditionals("StateTransitionFunction", "next state", "state", "action")
        moves = product(factors, {"state": state, "action": action}, "next state", states)
        transitions = Rows.of("transitions", moves, states, actions)

        action, state = np.divmod(np.arange(actions * states), states)
        factors = self._conditionals("ObsFunction", "observation", "next state", "action")
        sensed = product(factors, {"next state": state, "action": action}, "observation", shown)
        seen = np.broadcast_to(combined(self._seen, {"state": np.arange(states)}), states)
        observations = np.zeros((actions, states, views, shown))
        observations[action, state, seen[state]] = sensed.toarray()

        return Pomdp(
            transitions,
            observations.reshape(actions, states, -1),
            self._rewards(transitions.columns, views * shown),
            self._start(states),
            float(discount),
            seen_at_start=seen.astype(np.int64) if views > 1 else None,
        )

    def _start(self, states: int) -> np.ndarray:
        if self._root.find("InitialStateBelief") is None:
            return np.full(states, 1 / states)
        factors = self._conditionals("InitialStateBelief", "state")
        return product(factors, {"action": np.zeros(1, int)}, "state", states).toarray()[0]

    def _rewards(self, successors: np.ndarray, symbols: int) -> np.ndarray:
        """The sum of the functions, over the axes that any of them uses."""
        section = _one(self._root, "RewardFunction")
        _allow(section, "Func")
        if not len(section):
            raise UsageError("<RewardFunction> has no <Func>.")
        factors = [self._factor(element, None, tuple(_DECLARATIONS)) for element in section]
        states, actions, _ = successors.shape
        if any(parent.role == "observation" for factor in factors for parent in factor.parents):
            model.check_entries("rewards", *successors.shape, symbols)
        axes: dict[Role, np.ndarray] = {
            "state": np.arange(states).reshape(-1, 1, 1, 1),
            "action": np.arange(actions).reshape(-1, 1, 1),
            "next state": successors[..., None],
            "observation": np.arange(symbols),
        }
        return sum((factor.values(axes) for factor in factors), np.zeros((states, actions, 1, 1)))

    def _conditionals(self, tag: str, role: Role, *given: Role) -> list[Factor]:
        """A section's tables, which must give each variable of `role` once."""
        wanted = [name for name, variable in self._variables.items() if variable.role == role]
        if not wanted and self._root.find(tag) is None:
            return []
        section = _one(self._root, tag)
        _allow(section, "CondProb")
        factors = [self._factor(element, role, (role, *given)) for element in section]
        found = [child.name for factor in factors for child in factor.children]
        for name in wanted:
            if (count := found.count(name)) != 1:
                raise UsageError(f"<{tag}> needs one <CondProb> for {name}, but has {count}.")
        return factors

    def _factor(self, element: Element, role: Role | None, parents: tuple[Role, ...]) -> Factor:
        if not (names := _words(element, "Var")):
            raise UsageError(f"A <{element.tag}> has an empty <Var>.")
        with errors_about(f"The <{element.tag}> of {' '.join(names)}"):
            given = [name for name in _words(element, "Parent") if name != "null"]
            factor = Factor(
                [self._variable(name, parents) for name in given],
                [self._variable(name, (role,)) for name in names] if role else [],
            )
            parameter = _one(element, "Parameter")
            if (kind := parameter.get("type", "TBL").strip()).upper() != "TBL":
                raise UsageError(
                    f"Its parameter has the type {kind:.40}, and only tables (TBL) are read, not "
                    "decision diagrams (DD). Write it as a table."
                )
            _allow(parameter, "Entry")
            for entry in parameter:
                instance = _words(entry, "Instance")
                with errors_about(f"the instance `{' '.join(instance):.200}`"):
                    factor.add(instance, _words(entry, "ProbTable" if role else "ValueTable"))
        return factor

    def _variable(self, name: str, roles: tuple[Role, ...]) -> Variable:
        if name not in self._variables:
            raise checks.unknown("variable", name[:80], self._variables)
        if (variable := self._variables[name]).role not in roles:
            raise UsageError(
                f"{name} is part of the {variable.role}, but only the {' or '.join(roles)} can "
                "stand there."
            )
        return variable
