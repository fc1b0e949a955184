"""The manual's tables of tasks, recipes, studies, settings and flags, made from the code.

A task is described by the first line of its factory's docstring, a setting by the `Attributes` of
its dataclass, and a flag by its help.
"""

import collections
import dataclasses
import functools
import importlib
import inspect
import json
import re
import textwrap
import typing
from collections.abc import Callable, Iterable
from typing import Any, Literal

from absl import flags

from benchmarks.tables import markdown
from metaopt.cli.main import COMMANDS
from metaopt.config import catalogue, methods, settings
from metaopt.config.experiment import Experiment, LogConfig
from metaopt.envs.tasks import FAMILIES, Task
from metaopt.networks import registry
from metaopt.networks.config import NetworkConfig

_SHARED = ("optimiser", "transpose_recurrent_kernels")  # Listed once, for all learners.
_ATTRIBUTE = re.compile(r"^    (\w[\w, ]*): (.*(?:\n        .*)*)", re.MULTILINE)


def _code(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _link(name: str, code: Any) -> str:
    """From a page of docs/reference/ to the file that defines `code`."""
    return f"[`{name}`](../../{code.__module__.replace('.', '/')}.py)"


def _value(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, tuple):
        return ",".join(map(_value, value))
    if isinstance(value, float):
        return f"{value:.4g}"
    return str(getattr(value, "kind", value))


def _options(options: dict[str, Any]) -> str:
    return _code(name if x is None else f"{name}={_value(x)}" for name, x in options.items())


def tasks(*families: str) -> str:
    """Tasks with one factory share a row, and what tells them apart follows each name."""
    groups: dict[Any, dict[str, dict[str, Any]]] = collections.defaultdict(dict)
    listed: dict[str, Task] = {k: v for family in families for k, v in FAMILIES[family].items()}
    for name, task in listed.items():
        factory: Any = task.factory()
        parameters = inspect.signature(factory).parameters
        groups[factory.func][name] = {option: x.default for option, x in parameters.items()}
    rows = []
    for function, named in groups.items():
        first = next(iter(named.values()))
        varied = [k for k in first if any(own[k] != first[k] for own in named.values())]
        names = [
            _link(name, function)
            + (f" ({_options({k: own[k] for k in varied})})" if varied else "")
            for name, own in named.items()
        ]
        shared = {k: x for k, x in first.items() if k not in varied}
        separator = "<br>" if varied else ", "
        rows.append([separator.join(names), function.__doc__.splitlines()[0], _options(shared)])
    return markdown(["Task", "Definition", "Options and defaults"], rows)


def recipes() -> str:
    rows = []
    for family, members in FAMILIES.items():
        first: dict[str, None] = {}
        learners: dict[str, None] = {}
        found: dict[str, list[str]] = collections.defaultdict(list)
        with_recipes = [task for task in members if catalogue.recipes_for(task)]
        for task in with_recipes:
            start, *rest = catalogue.recipes_for(task)
            first[start] = learners[catalogue.load_experiment(f"{task}/{start}").kind] = None
            for name in rest:
                found[name].append(task)
        others = [f"`{name}`" + "†" * (found[name] != with_recipes) for name in sorted(found)]
        rows.append([family, _code(first), _code(learners), ", ".join(others)])
    return markdown(["Tasks", "Start from", "Its learner", "Other recipes"], rows)


def studies() -> str:
    folder = catalogue.PINNED / "studies"
    rows = [
        [f"`{name}`", settings.read_toml(folder / f"{name}.toml")["title"]]
        for name in catalogue.study_names()
    ]
    return markdown(["Study", "Subject"], rows)


def descriptions(config: type) -> dict[str, str]:
    """By one name or several, what the class and its bases say under `Attributes`."""
    found: dict[str, str] = {}
    for cls in config.__mro__:
        section = inspect.cleandoc(cls.__doc__ or "").partition("Attributes:\n")[2]
        for names, text in _ATTRIBUTE.findall(section.partition("\n\n")[0]):
            if not set(names.split(", ")) & {x for known in found for x in known.split(", ")}:
                found[names] = " ".join(text.split())
    return found


def _defaults(config: type) -> dict[str, str]:
    """Each setting's default, followed by its other choices."""
    found = {}
    for field in dataclasses.fields(config):
        choices = typing.get_args(field.type) if typing.get_origin(field.type) is Literal else ()
        others = [choice for choice in choices if choice != field.default]
        text = "" if field.default is dataclasses.MISSING else _value(field.default)
        found[field.name] = text + (f" (or {', '.join(others)})" if others else "")
    return found


def _rows(config: type, names: Iterable[str], prefix: str = "") -> list[list[str]]:
    defaults, rows = _defaults(config), {}
    described = {x: (k, v) for k, v in descriptions(config).items() for x in k.split(", ")}
    for name in names:
        if name not in described:
            raise KeyError(f"Describe {name} under Attributes in the docstring of {config}.")
        key, text = described[name]
        group = key.split(", ")
        rows[key] = [_code(prefix + x for x in group), "; ".join(defaults[x] for x in group), text]
    return list(rows.values())


def _settings(config: type, section: str, beyond: type | None = None) -> str:
    """The settings that `config` has beyond another's, or whose defaults differ from those."""
    before = _defaults(beyond) if beyond else {}
    names = [k for k, x in _defaults(config).items() if k not in _SHARED and before.get(k) != x]
    return markdown([_link(f"{section}.", config), "Default", "Meaning"], _rows(config, names))


def _learner(kind: str, beyond: str | None = None) -> str:
    other = methods.learner(beyond).config if beyond else None
    return _settings(methods.learner(kind).config, "learner", other)


def general_settings() -> str:
    rows = _rows(Experiment, ["name", "task", "steps", "seed", "shards", "sweep"])
    rows += _rows(LogConfig, _defaults(LogConfig), "log.")
    rows += _rows(methods.learner("ppo").config, _SHARED, "learner.")
    return markdown(["Setting", "Default", "Meaning"], rows)


def memory_settings() -> str:
    memories: dict[tuple[str, ...], list[str]] = collections.defaultdict(list)
    usual = _defaults(NetworkConfig)
    for memory in registry.MEMORIES:
        own = [x for x in _defaults(NetworkConfig.for_memory(memory)) if x not in usual]
        for row in _rows(registry.memory_class(memory), own):
            memories[tuple(row)].append(memory)
    rows = [[name, _code(names), *rest] for (name, *rest), names in memories.items()]
    return markdown(["`network.`", "Memory", "Default", "Meaning"], rows)


def _with_code(text: str) -> str:
    return re.sub(r"(?<!`)--\w+(=\S*\w)?", r"`\g<0>`", text)


def command_flags() -> str:
    """A section for each command. A flag is described at the first command that has it."""
    sections, seen = [], set()
    for command in COMMANDS:
        args = flags.FlagValues()
        module = importlib.import_module(f"metaopt.cli.{command}")
        module.define_flags(args)
        rows, repeated = [], []
        for name in args:
            text, default = args[name].help.splitlines()[0].rstrip(";"), args[name].default
            if default not in (None, []) and default is not False:
                text += f" Default: {_value(default)}."
            if (name, text) in seen:
                repeated.append(f"--{name}")
            else:
                rows.append([f"`--{name}`", _with_code(text)])
            seen.add((name, text))
        also = f" It also takes {_code(repeated)}, as above." if repeated else ""
        about = _with_code(" ".join(str(module.__doc__).split()))
        sections += [f"### `{command}`", textwrap.fill(about + also, 100, break_on_hyphens=False)]
        sections += [markdown(["Flag", "Meaning"], rows)] if rows else []
    return "\n\n".join(sections)


def _network_of(kind: str) -> str:
    return _settings(methods.learner(kind).network, "network")


TABLES: dict[str, Callable[[], str]] = {
    "tasks_stationary": lambda: tasks("Prediction under a prior"),
    "tasks_prediction": lambda: tasks("Sources with hidden state", "In-context learning"),
    "tasks_bandits": lambda: tasks("Bandits"),
    "tasks_pomdps": lambda: tasks("POMDPs", "Finite MDPs"),
    "tasks_benchmarks": lambda: tasks("Memory benchmarks"),
    "tasks_control": lambda: tasks("Linear control", "Continuous control"),
    "recipes": recipes,
    "studies": studies,
    "flags": command_flags,
    "settings": general_settings,
    "settings_network": lambda: _settings(NetworkConfig, "network"),
    "settings_memories": memory_settings,
    **{f"settings_{kind}": functools.partial(_learner, kind) for kind in methods.LEARNERS},
    "settings_policy_gradient": lambda: _learner("policy_gradient", beyond="ppo"),
    "settings_actor_critic": lambda: _learner("actor_critic", beyond="policy_gradient"),
    "settings_dreamer": lambda: _learner("dreamer", beyond="planet"),
    "settings_varibad": lambda: _learner("varibad", beyond="ppo"),
    **{f"network_{kind}": functools.partial(_network_of, kind) for kind in methods.LEARNERS},
    "settings_ais": lambda: _settings(methods.auxiliary("ais").config, "auxiliary"),
    "settings_deepmdp": lambda: _settings(methods.auxiliary("deepmdp").config, "auxiliary"),
}
