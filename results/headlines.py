"""The README's headline results, whose figures come from the records."""

import textwrap

import numpy as np
from scipy import stats

from metaopt.reports.groups import Group, by_task
from results.records import groups


def _number(value: float) -> str:
    return f"{value:#.2g}".rstrip(".")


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
        "**Bandit agents beat the Gittins index on Bernoulli arms, but not on Gaussian ones.** "
        f"Their gap is {_span(ratios['bernoulli'])} times that of the index on the former, and "
        f"{_span(ratios['gaussian'])} times on the latter."
    )


def _beliefs() -> str:
    (mess3,) = (group for group in groups("sources") if group.task == "mess3")
    after, before = (100 * np.median(mess3.numbers(f"probe.{x}")) for x in ("final", "init"))
    return (
        "**A memory can hold the posterior.** On the task in the picture, a linear map misses "
        f"{_number(after)}% of its variance after training, and {_number(before)}% before."
    )


def _control() -> str:
    runs = (group for group in groups("control_fast") if group.label == "ppo_fast")
    found = {group.experiment.task: np.median(group.values) for group in runs}
    shown = {"half_cheetah": "HalfCheetah", "walker2d": "Walker2d", "humanoid": "Humanoid"}
    first, second, third = (f"{found[task]:,.0f} on {name}" for task, name in shown.items())
    return (
        "**The recipe `ppo_fast` learns MuJoCo tasks in a million steps.** Its median return is "
        f"{first}, {second} and {third}."
    )


def _ais() -> str:
    """A lead is clear if Welch's 95% interval excludes 0, beside every other agent."""
    clear = []
    for agents in by_task(groups("control_ablations")):
        (whole,) = (x for x in agents if x.label == "ais_fast")
        tests = [stats.ttest_ind(whole.values, x.values, equal_var=False) for x in agents]
        lows = [test.confidence_interval().low for test in tests]
        clear.append(sum(low > 0 for low in lows) == len(agents) - 1)
    return (
        "**Training a memory to predict, as Patil et al. propose, is no sure gain.** It clearly "
        f"beats our other memories on {sum(clear) or 'none'} of {len(clear)} MuJoCo tasks."
    )


def _benchmarks() -> str:
    (rocks,) = (group for group in groups("rock_sample") if group.experiment.auxiliary is None)
    earned = float(np.median([seed.others["return"] for seed in rocks.seeds]))
    best, rule = (rocks.results.references[x].others["return"] for x in ("optimal", "memoryless"))
    return (
        "**The memory benchmarks come with their optima.** On RockSample(11, 11), recurrent PPO is "
        f"published at about 13, and our recipe earns {_number(earned)} in six times the steps. "
        f"But a rule without memory earns {_number(rule)}, and a planner {_number(best)}."
    )


def headlines() -> str:
    found = [_prediction(), _bandits(), _beliefs(), _benchmarks(), _control(), _ais()]
    wrapper = textwrap.TextWrapper(100, "- ", "  ", break_on_hyphens=False, break_long_words=False)
    return "\n".join(map(wrapper.fill, found))
