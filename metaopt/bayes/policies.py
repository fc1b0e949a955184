"""The optimal agent and the reference agents of a task, as plain functions."""

from metaopt._utils.checks import UsageError
from metaopt.bayes.optimum import optimum_of
from metaopt.bayes.stationary.bandit_players import sharing_a_program
from metaopt.bayes.stationary.optima import conjugate_arms, gittins_player
from metaopt.types import Environment, Policy

__all__ = [
    "conjugate_arms",
    "gittins_player",
    "optimal_policy",
    "optimal_within_limits",
    "reference_players",
    "sharing_a_program",
    "training_optimum",
]


def optimal_policy(env: Environment) -> Policy | None:
    """The Bayes-optimal agent, or None if none is known.

    Raises:
        TooLargeError: Its table would exceed the size limit.
    """
    optimum = optimum_of(env)
    return optimum.policy or optimum.optimal_policy()


def optimal_within_limits(env: Environment) -> Policy | None:
    """As `optimal_policy`, with None too for a table over the limit."""
    return optimum_of(env).policy


def reference_players(env: Environment) -> dict[str, Policy]:
    """The optimal agent and the simpler ones that a task has within the size limits, by name."""
    return dict(optimum_of(env).references)


def training_optimum(training_env: Environment, test_env: Environment) -> Policy | None:
    """The Bayes agent that believes the training prior, for the test horizon and discount."""
    trained, tested = training_env.spec, test_env.spec
    for field in ("observation", "action", "forecast"):
        if getattr(trained, field) != getattr(tested, field):
            raise UsageError(
                f"The test task's {field} is {getattr(tested, field)}, "
                f"but the training task's is {getattr(trained, field)}."
            )
    return optimum_of(training_env).policy_for_horizon_of(test_env)
