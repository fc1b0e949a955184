"""Runs on an environment that was given as a Python object.

A run folder holds no pickles, so it cannot hold the object. It holds a description and a
fingerprint, which tell whether a later call brings the same environment, and the `Spec`, which is
all that the agent needs.
"""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

from metaopt import families, types
from metaopt._utils import fingerprints
from metaopt._utils.checks import UsageError
from metaopt.config import settings
from metaopt.config.experiment import Experiment
from metaopt.types import Environment, Key, Spec, TimeStep

# By folder and stored options: the object, and its fingerprint as training left it.
_trained_here: dict[tuple[Path, str], tuple[Environment, str]] = {}


def options_of(env: Environment) -> dict[str, str]:
    """What an experiment holds under `env` in place of the object."""
    return {
        "object": _without_folders(_description(env)),
        "fingerprint": fingerprints.notice_changes(env),
    }


def is_same(folder: Path, stored: Experiment, asked: Experiment) -> bool:
    """Whether `asked` is on the object that the folder's run was trained on."""
    if "fingerprint" not in stored.env:  # Formats 1 and 2 hold the description alone.
        return _without_folders(stored.env["object"]) == asked.env["object"]
    _, after_training = _trained_here.get(_key(folder, stored), (None, ""))
    return asked.env.get("fingerprint") in (stored.env["fingerprint"], after_training)


def _key(folder: Path, experiment: Experiment) -> tuple[Path, str]:
    return folder.resolve(), experiment.env.get("fingerprint", experiment.env["object"])


def _description(env: Environment) -> str:
    """What the object shows of itself, less the memory addresses, which differ between runs."""
    if type(env).__repr__ is object.__repr__:
        shown = (bool, int, float, str, tuple)
        attributes = getattr(env, "__dict__", {}).items()
        public = [f"{k}={v!r}" for k, v in attributes if isinstance(v, shown) and k[0] != "_"]
        return f"{type(env).__name__}({', '.join(public)})"
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(env))


def _without_folders(text: str) -> str:
    """A run folder names no place on the machine that wrote it."""
    return re.sub(r"""(?<=['"])(/|[A-Za-z]:[\\/])[^'"]*[\\/]""", "", text)


def remember(folder: Path, experiment: Experiment, env: Environment) -> None:
    """Let this process open the run later without being given the object again."""
    _trained_here[_key(folder, experiment)] = env, fingerprints.fingerprint(env)


def recall(folder: Path, experiment: Experiment, stored_spec: Mapping[str, Any]) -> Environment:
    """The object, if this process trained on it and it is unchanged, and otherwise a stand-in."""
    env, after_training = _trained_here.get(_key(folder, experiment), (None, ""))
    if env is not None and fingerprints.fingerprint(env) == after_training:
        return env
    if stored_spec["forecast"] not in (None, *families.NAMED):
        raise UsageError(
            f"{folder} predicts with your own family, {stored_spec['forecast']}, which a folder "
            "cannot hold. Pass the environment as `env=`, or train on a task from a file."
        )
    return StandIn(
        _spec_from_json(stored_spec),
        f"{folder} was trained on an environment object, which a folder cannot hold. "
        "Pass that object as `env=` from Python, or name a task that builds it with --task.",
    )


def spec_as_json(spec: Spec) -> dict[str, Any]:
    """Bounds are written as text, since JSON has no infinity."""

    def space(value: Any) -> dict[str, Any]:
        fields = settings.flattened(dataclasses.asdict(value))
        bounds = {name: _each(repr, fields[name]) for name in ("low", "high") if name in fields}
        return {"type": type(value).__name__} | fields | bounds

    return vars(spec) | {
        "observation": space(spec.observation),
        "action": space(spec.action),
        "forecast": spec.forecast and str(spec.forecast),
    }


def _spec_from_json(stored: Mapping[str, Any]) -> Spec:
    def space(given: Mapping[str, Any]) -> Any:
        fields = settings.flattened(given)
        bounds = {name: _each(float, fields[name]) for name in ("low", "high") if name in fields}
        return getattr(types, fields.pop("type"))(**fields | bounds)

    return Spec(**{**stored, **{name: space(stored[name]) for name in ("observation", "action")}})


def _each(convert: Any, value: Any) -> Any:
    return tuple(_each(convert, x) for x in value) if isinstance(value, tuple) else convert(value)


@dataclasses.dataclass(frozen=True)
class StandIn:
    """Has the `spec` of a run's environment, so that its agent can be built, but no dynamics."""

    spec: Spec
    refusal: str  # Why it cannot be played.

    def reset(self, key: Key) -> tuple[None, TimeStep]:
        return None, TimeStep.make(self.spec.observation.zeros())

    def step(self, *_: Any) -> NoReturn:
        raise UsageError(self.refusal)
