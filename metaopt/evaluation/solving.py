"""What the optimal agent and the reference agents achieve on a task."""

from collections.abc import Mapping
from typing import NamedTuple

from metaopt._utils import checks
from metaopt._utils.checks import UsageError
from metaopt.analysis.episodes import MAX_EPISODES
from metaopt.bayes.base import Bounds
from metaopt.bayes.optimum import optimum_of
from metaopt.bayes.solutions import carrying
from metaopt.types import Environment


class Solved(NamedTuple):
    """Expected log losses or discounted returns.

    Attributes:
        values: By agent. None for one that this task lacks.
        stderrs: By agent. None where the value was not simulated.
        bounds: On the optimal value, where a solver gives them.
    """

    method: str
    values: Mapping[str, float | None]
    stderrs: Mapping[str, float | None]
    bounds: Bounds | None


def solve(env: Environment, name: str, episodes: int, seconds: float | None = None) -> Solved:
    """Use the task's exact values if it has any, and else simulate `episodes` episodes."""
    checks.count(2, MAX_EPISODES, episodes=episodes)
    optimum = optimum_of(env)
    if seconds is not None:
        checks.positive(seconds=seconds)
        optimum = optimum_of(carrying(env, optimum.solve(seconds)))
    values: dict[str, float | None] = dict.fromkeys(optimum.names)
    stderrs, simulated = dict(values), f"{episodes:,} simulated episodes"
    if exact := optimum.values():
        values |= exact.agents
        stderrs |= dict.fromkeys(exact.agents) | dict(exact.stderrs)
        lacking = [agent for agent, value in values.items() if value is None and env.spec.forecast]
        players = {a: optimum.references[a] for a in lacking if a in optimum.references}
        if not players:
            return Solved(exact.method, values, stderrs, optimum.bounds())
        method = f"{exact.method}, and {simulated} where there is a stderr"
    else:
        if optimum.policy is None:
            optimum.optimal_policy()  # It refuses a table over the size limit, and says why.
        if not optimum.references:
            raise UsageError(
                f"{name} has no known optimum. A task gives one by a method optimal()."
            )
        players, method = optimum.scored_references(), simulated
        if env.spec.forecast:
            method = f"{optimum.trust} predictor, {method}"
        elif optimum.trust == "supplied":
            method = f"supplied optimum, {method}"

    from metaopt.analysis.scoring import Scorer

    scorer = Scorer(optimum, episodes, seed=0)
    for agent, player in players.items():
        result = scorer.measure(player, agent)
        values[agent], stderrs[agent] = result.total, result.total_stderr
    return Solved(method, values, stderrs, optimum.bounds())
