"""The README's headline results, whose figures come from the records."""

import textwrap

import numpy as np

from metaopt.reports.groups import Group
from results.records import groups


def _number(value: float) -> str:
    return np.format_float_positional(value, 2, fractional=False, trim="-")


def _span(values: list[float]) -> str:
    return f"{_number(min(values))} to {_number(max(values))}"


def _gap(group: Group) -> float:
    return float(np.median(group.values))


def _reference(group: Group, name: str) -> float:
    return group.results.references[name].value


def _prediction() -> str:
    found = [group for group in groups("all_tasks") if not group.task.startswith("bandit")]
    return (
        f"**Meta-trained predictors come very near the optimum.** On {len(found)} tasks, an LSTM "
        f"loses {_span([_gap(group) for group in found])} nats an episode, where never learning "
        f"costs {_span([_reference(group, 'prior') for group in found])}."
    )


def _bandits() -> str:
    ratios: dict[str, list[float]] = {"bernoulli": [], "gaussian": []}
    for group in groups("all_tasks"):
        if group.task.startswith("bandit"):
            ratios[group.task.split("_")[1]].append(_gap(group) / _reference(group, "gittins"))
    assert max(ratios["bernoulli"]) < 1 <= min(ratios["gaussian"])
    return (
        "**They beat the Gittins index player on Bernoulli bandits, but not on Gaussian ones.** "
        f"Their gap is {_span(ratios['bernoulli'])} times that player's on the former, and "
        f"{_span(ratios['gaussian'])} times on the latter."
    )


def _beliefs() -> str:
    (mess3,) = (group for group in groups("sources") if group.task == "mess3")
    after, before = (100 * np.median(mess3.numbers(f"probe.{x}")) for x in ("final", "init"))
    return (
        "**Their memory holds the posterior.** On the task in the picture, a linear map misses "
        f"{_number(after)}% of its variance after training, and {_number(before)}% before."
    )


def headlines() -> str:
    found = [_prediction(), _bandits(), _beliefs()]
    wrapper = textwrap.TextWrapper(100, "- ", "  ", break_on_hyphens=False, break_long_words=False)
    return "\n".join(map(wrapper.fill, found))
