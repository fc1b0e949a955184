"""Score any agent against the optimum, beside the reference agents on the same episodes."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from metaopt._utils import checks, programs
from metaopt._utils.checks import UsageError
from metaopt._utils.fingerprints import fingerprint
from metaopt._utils.keys import Purpose, key_for
from metaopt._utils.programs import Sealed
from metaopt._utils.subclasses import follows
from metaopt.analysis import advantages, contradictions, divergence, gap, intervals, python_agents
from metaopt.analysis.agent_checks import check_fit
from metaopt.analysis.episodes import (
    MAX_EPISODES,
    Batch,
    Episode,
    batches,
    discounts,
    episode_keys,
    sealed_batch,
)
from metaopt.analysis.measures import Measure
from metaopt.analysis.mistakes import Worst
from metaopt.analysis.results import Result, Score
from metaopt.analysis.statistics import RunningMean, mean_of
from metaopt.bayes.agent import BayesAgent
from metaopt.bayes.base import Optimum, Trust
from metaopt.bayes.optimum import Supplied, optimum_of
from metaopt.bayes.policies import training_optimum
from metaopt.envs.host_calls import original_errors
from metaopt.envs.registry import make_env
from metaopt.types import Agent, Array, Box, Environment, Key, Params, Policy

Scorable = Policy | Agent | Callable[[list], Any]
_EPISODES, _FEWEST_EPISODES = 1000, 20
_LONG_HORIZON = 300


class InvalidDecisionError(UsageError):
    """An agent gave a distribution that cannot be scored."""


@original_errors()
def score(
    agent: Scorable,
    env: Environment | str,
    *,
    params: Params = None,
    episodes: int | None = None,
    seed: int = 0,
    references: bool = True,
    worst: int = 3,
    training_env: Environment | str | None = None,
    optimal: Policy | Agent | None = None,
    batched: bool = False,
) -> Score:
    """Measure how far an agent is from optimal, and where it loses most.

    On a task with no known optimum, the result has the log loss or the return alone.

    A function may return lists, arrays or tensors. Its episodes are played one after another, so it
    may keep state. A batched one gets the histories in a fixed order, and its outputs for episodes
    that have ended are ignored.

    You may edit a task or an agent between calls. A change of content clears JAX's compilation
    caches in the whole process, so put what changes often in a policy's `params`.

    Args:
        agent: A `Policy`; an `Agent`, with `params`; or a Python function of the history so far.
            A predictor's history is a list of observations. It returns probabilities (for a coin,
            that of a 1 will do), or a dict of `mean` and `variance` or of `shape` and `scale`.
            A bandit player's history is a list of (arm, reward), and on other decision tasks of
            (observation, action, reward). It returns probabilities, or one action.
        env: A task, or its name.
        params: The parameters of an `Agent`.
        episodes: How many to play, up to 10 million. By default 1,000, or fewer on a decision
            task whose episodes are very long.
        seed: Chooses the episodes, which are those of `metaopt evaluate` for that first seed.
        references: Whether to play the reference agents too.
        worst: How many of the episodes with the largest gaps to return. There are none where the
            optimum has no Q-values, as no single step can then be blamed.
        training_env: The task that the agent was trained on, if its prior or horizon is another.
            Its Bayes agent joins the references as `training_optimal`.
        optimal: Your own optimal agent, in place of the task's. On a decision task it needs a
            method `q_values(params, memory)` or `advantage(params, memory, action)`.
        batched: Call the function once a step, with a list of all the episodes' histories. It
            returns one output for each.

    Returns:
        The mean gap and total with their standard errors. It prints as a table.

    Raises:
        UsageError: For malformed output, naming the episode and the step, counted from 0. Also
            if the episodes show that a supplied optimum is none.

    Example:
        >>> def laplace(history):
        ...     return (sum(history) + 1) / (len(history) + 2)
        >>> metaopt.score(laplace, "bernoulli_uniform", episodes=100).gap < 1e-6
        True
    """
    task = make_env(env)
    checks.count(0, 2**32 - 1, seed=seed)
    checks.count(0, worst=worst)
    checks.flag(references=references, batched=batched)
    agent = as_player(agent, params, task, batched)
    optimum = optimum_of(task) if optimal is None else Supplied(task, optimal)
    episodes = _default_episodes(optimum, agent) if episodes is None else episodes
    episodes = checks.whole("episodes", episodes)
    trained_on = None if training_env is None else make_env(training_env)
    scorer = Scorer(optimum, episodes, seed, trained_on)
    largest = None
    if worst and optimum.policy and not gap.is_paired(task, optimum.policy):
        largest = Worst(task, optimum.policy, worst)
    result = scorer.measure(agent, batched=batched, worst=largest)
    others = scorer.references() if references else {}
    return Score(
        **vars(result),
        episodes=episodes,
        measure=Measure.total(task.spec).name,
        optimum=scorer.trust,
        references=others,
        worst=largest.mistakes if largest else [],
        notes=scorer.notes,
    )


def _default_episodes(optimum: Optimum, agent: Any) -> int:
    spec = optimum.env.spec
    is_long = spec.horizon > _LONG_HORIZON and not spec.forecast
    if not (is_long or (optimum.outlasts_horizon and spec.truncates)):
        return _EPISODES
    steps = 2_000_000 if isinstance(agent, Policy) else 300_000
    return int(np.clip(steps // spec.horizon, _FEWEST_EPISODES, _EPISODES))


def _one_ahead(batches: Iterator[Any]) -> Iterator[Any]:
    """Starts the device on the next batch, before the host adds up this one."""
    current = next(batches)
    for following in batches:
        yield current
        current = following
    yield current


def as_player(agent: Any, params: Params, env: Environment, batched: bool) -> Any:
    if follows(agent, Agent) and not isinstance(agent, Policy):
        agent = Policy(agent, params)
    elif params is not None:
        raise UsageError("params goes with an Agent, not with a Policy or a function.")
    if isinstance(agent, Policy):
        if batched:
            raise UsageError("batched goes with a function. A Policy is always played in batches.")
        check_fit(agent, env.spec)
    elif not callable(agent):
        raise UsageError(f"agent must be a Policy, an Agent or a function, got {agent!r:.200}.")
    return agent


class Scorer:
    """Measures any number of agents on one set of episodes.

    Attributes:
        trust: How far the gaps can be trusted, or None if there are none.
        notes: What a reader of the gaps has to know. It grows as agents are measured.
    """

    def __init__(
        self, optimum: Optimum, episodes: int, seed: int, training_env: Environment | None = None
    ) -> None:
        checks.count(1, MAX_EPISODES, episodes=episodes)
        self._optimum, self._env, self._episodes = optimum, optimum.env, episodes
        self._key = key_for(seed, Purpose.EVALUATE)
        self._judges = {} if optimum.policy is None else {"gap": optimum.policy}
        self.trust: Trust | None = optimum.trust if self._judges else None
        self.notes: list[str] = []
        if self.trust == "supplied":
            check_fit(self._judges["gap"], self._env.spec, "the optimal agent")
        elif self.trust and optimum.cuts_off_losses:
            self.trust = "bounded"
        if training_env is not None and (believer := training_optimum(training_env, self._env)):
            self._judges["training_gap"] = believer
            if self.trust == "exact" and optimum_of(training_env).trust == "numerical":
                self.trust = "numerical"

    def references(self) -> dict[str, Result]:
        believer = self._judges.get("training_gap")
        players = {} if believer is None else {"training_optimal": believer}
        players |= self._optimum.scored_references()
        return {name: self.measure(player, name) for name, player in players.items()}

    def measure(
        self, agent: Any, name: str = "agent", *, batched: bool = False, worst: Worst | None = None
    ) -> Result:
        result = self._measure(agent, name, batched, worst)
        if not self._weighs_continuous_actions:
            return result
        # A function returns the action itself.
        if (quiet := advantages.at_mean(agent) if isinstance(agent, Policy) else agent) is None:
            return result
        mean = result if quiet is agent else self._measure(quiet, name, False, None)
        return dataclasses.replace(
            result, mean_action_gap=mean.gap, mean_action_gap_stderr=mean.gap_stderr
        )

    @property
    def _weighs_continuous_actions(self) -> bool:
        spec = self._env.spec
        return bool(self._judges) and not spec.forecast and isinstance(spec.action, Box)

    def _measure(self, agent: Any, name: str, batched: bool, worst: Worst | None) -> Result:
        parts, per_step = collections.defaultdict(list), RunningMean()
        judged = (
            (batch, played, _judge(self._env, self.trust, self._judges, played, batch.keys))
            for batch, played in self._play(agent, batched)
        )
        for batch, played, terms in _one_ahead(judged):
            found = {key: np.array(x, np.float64) for key, x in batch.kept(terms).items()}
            self._refuse_nan(found, batch.first, name)
            self._charge_for_divergence(found)
            for key, values in found.items():
                parts[key].append(values.sum(-1) if values.ndim == 2 else values)
            if "gap" in found:
                per_step.add(found["gap"])
                if worst:
                    worst.add(played.opened(), found["gap"], batch.first)
        samples = {key: np.concatenate(values) for key, values in parts.items()}
        self._check_optimum(name, samples)
        fields: dict[str, Any] = {"episode_gaps": samples.get("gap")}
        if "gap" in samples:
            fields |= {"gap_per_step": per_step.mean, "gap_per_step_stderr": per_step.stderr}
        for key in ("total", *self._judges):
            fields[key], fields[f"{key}_stderr"] = mean_of(samples[key])
        if self.trust in ("bounded", "supplied") and not self._env.spec.forecast:
            is_optimal = _is_same(agent, self._judges["gap"])
            ends, notes = intervals.around(
                fields["gap"], self._optimum, samples, is_optimal=is_optimal
            )
            fields["gap_lower"], fields["gap_upper"] = ends or (None, None)
            errors, more = intervals.simulation_errors(fields["gap_stderr"], self._optimum)
            fields |= errors
            self._note(*notes, *more)
        if self._weighs_continuous_actions and not _is_same(agent, self._judges["gap"]):
            notes = intervals.unsettled(per_step.mean, samples)
            fields |= {"gap_lower": fields["gap"], "gap_upper": math.inf} if notes else {}
            self._note(*notes)
        return Result(**fields, diverged=int(np.sum(samples.get("diverged", 0))))

    def play(self, agent: Any, batched: bool) -> Iterator[tuple[Batch, Episode]]:
        return ((batch, played.opened()) for batch, played in self._play(agent, batched))

    def _play(self, agent: Any, batched: bool) -> Iterator[tuple[Batch, Sealed]]:
        env = self._env
        if batched:
            keys = episode_keys(self._key, self._episodes)
            whole = python_agents.ask(agent, env, keys, 0, batched=True)
        for batch in batches(self._key, self._episodes, env.spec.horizon):
            if isinstance(agent, Policy):
                yield batch, sealed_batch(env, agent, batch.keys)
                continue
            keys = batch.keys[: batch.used]
            if batched:
                record = batch.kept(jax.tree.map(lambda x, start=batch.first: x[start:], whole))
            else:
                record = python_agents.ask(agent, env, keys, batch.first, batched=False)
            yield batch, Sealed.of(python_agents.as_episodes(env, keys, record))

    def _refuse_nan(self, found: dict[str, np.ndarray], first: int, name: str) -> None:
        invalid = np.isnan(found["total"])
        if invalid.any() and (name != "optimal" or self.trust != "supplied"):
            episode, step = np.argwhere(invalid)[0]
            raise InvalidDecisionError(
                f"Episode {first + episode}, step {step}: the agent's decision holds NaN or an "
                "invalid parameter."
            )
        if (invalid := np.isnan(found.get("gap", found["total"]))).any():
            episode, step = np.argwhere(invalid)[0]
            supplied = self.trust == "supplied"
            raise (UsageError if supplied else InvalidDecisionError)(
                f"Episode {first + episode}, step {step}: the gap is NaN. The decision of the agent"
                f"{', or what the supplied optimum makes of this history,' * supplied} is invalid."
            )

    @functools.cached_property
    def _charge(self) -> divergence.Charge:
        return divergence.charge_for(self._env, self._judges.get("gap"))

    def _charge_for_divergence(self, found: dict[str, np.ndarray]) -> None:
        lost, lowest = found.pop("lost", None), found.pop("lowest", None)
        if lost is None or not lost.any():
            return
        self._note(divergence.note(self._env, self._charge, "gap" in found))
        if lowest is not None:
            weights = lost * discounts(self._env.spec.discount, lost.shape[1])
            found["total"] += weights * np.minimum(lowest, self._charge.reward)[:, None]
            for name in self._judges:
                found[name] += weights * self._charge.regret

    def _check_optimum(self, name: str, samples: dict[str, np.ndarray]) -> None:
        if "claimed" in samples and (why := contradictions.contradiction(self._env, name, samples)):
            message = f"The supplied agent does not look optimal: {why}."
            if not BayesAgent.of(self._judges["gap"].agent).approximate:
                raise contradictions.ContradictionError(
                    f"{message} Mend it, or give it the attribute `approximate = True` to measure "
                    "the distance from it anyway. If outcomes are rare, play more episodes."
                )
            if not any(note.startswith(message[:30]) for note in self.notes):
                self._note(message)

    def _note(self, *notes: str) -> None:
        self.notes += [note for note in notes if note not in self.notes]


def _is_same(agent: Any, optimal: Policy) -> bool:
    if not isinstance(agent, Policy) or type(agent.agent) is not type(optimal.agent):
        return False
    return agent is optimal or fingerprint(agent) == fingerprint(optimal)


@functools.partial(programs.Jitted, static=2)
def _judge(
    env: Environment, trust: Trust | None, judges: dict[str, Policy], played: Sealed, keys: Key
) -> dict[str, Array]:
    """Arrays [episode, time] or [episode]."""

    def judge(episode: Episode, key: Key) -> dict[str, Array]:
        found = {name: gap.gaps_of(env, one, episode, key=key) for name, one in judges.items()}
        if episode.cut_off is not None:
            found["cut_off"] = episode.cut_off
            found["lowest"] = episode.outcomes.min(where=episode.mask, initial=0.0)
        if episode.lost is not None:
            found |= {"lost": episode.lost, "diverged": episode.lost[-1]}
        if trust in ("bounded", "supplied") and not env.spec.forecast:
            found |= intervals.terms(env, trust, judges["gap"], episode)
        if trust == "supplied":
            found |= contradictions.evidence(env, judges["gap"], episode, key)
        return found | {"total": episode.payoffs}

    episodes = played.opened()
    return jax.vmap(judge)(episodes, keys[: len(episodes.mask)])
