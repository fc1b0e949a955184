"""Each source's optimum: its exact predictor, its references and its expected log losses."""

import jax
import numpy as np

from metaopt.bayes.base import Optimum, Values
from metaopt.bayes.sources import context_tree
from metaopt.bayes.sources.enumeration import expected_log_loss
from metaopt.bayes.sources.hmm import ForwardPredictor
from metaopt.bayes.sources.predictor import Counting, Predictor
from metaopt.bayes.sources.switching import PartitionTreePredictor, RunLengthPredictor
from metaopt.types import Policy

WINDOW = 8
_MAX_AVERAGED_STEPS = 1024
_EVALUATION_WORK, _MIN_EPISODES = 400_000_000, 200


class _SourceOptimum(Optimum):
    names = ("optimal", "counting", "window", "prior")

    def predictor(self) -> Predictor:
        raise NotImplementedError

    def pseudo_counts(self) -> tuple[float, ...]:
        """What the counting references add to each symbol's count."""
        return (0.5,) * self.env.symbols

    def frequencies(self) -> tuple[float, ...]:
        """In proportion to what the reference `prior` predicts, whatever it has seen."""
        return self.pseudo_counts()

    def optimal_policy(self) -> Policy:
        return self.predictor().policy()

    def baselines(self) -> dict[str, Policy]:
        return {name: one.policy() for name, one in self._simple_predictors().items()}

    def values(self) -> Values | None:
        truth, found = self.predictor(), {}
        for name, one in ({"optimal": truth} | self._simple_predictors()).items():
            if (log_loss := expected_log_loss(truth, one, self.env.horizon)) is not None:
                found[name] = log_loss
            elif one is truth:
                return None
        return Values("enumeration", found)

    @property
    def episodes(self) -> int:
        """Fewer than usual where the predictor's memory is large, as each step reads all of it."""
        size = sum(part.size for part in jax.tree.leaves(self.predictor().prior()))
        affordable = _EVALUATION_WORK // (self.env.horizon * size)
        return min(super().episodes, max(affordable, _MIN_EPISODES))

    def _simple_predictors(self) -> dict[str, Predictor]:
        return {
            "counting": Counting(self.pseudo_counts()),
            "window": Counting(self.pseudo_counts(), WINDOW),
            "prior": Counting(self.frequencies(), 0),
        }


class RunLengthOptimum(_SourceOptimum):
    def predictor(self) -> Predictor:
        return RunLengthPredictor(self.env)

    def pseudo_counts(self) -> tuple[float, ...]:
        return float(self.env.beta), float(self.env.alpha)


class PartitionTreeOptimum(_SourceOptimum):
    def predictor(self) -> Predictor:
        return PartitionTreePredictor(self.env)


class ContextTreeOptimum(_SourceOptimum):
    def predictor(self) -> Predictor:
        return context_tree.predictor(self.env)


class HiddenMarkovOptimum(_SourceOptimum):
    def predictor(self) -> Predictor:
        return ForwardPredictor(self.env)

    def frequencies(self) -> tuple[float, ...]:
        # Not the first symbol's chances, which can rule out what comes later.
        states, visits = self.env.start, np.zeros(len(self.env.start))
        for _ in range(min(self.env.horizon, _MAX_AVERAGED_STEPS)):
            visits += states
            states = states @ self.env.chain
        return tuple((visits @ self.env.symbol_chances).tolist())
