"""The quantities by which agents are scored."""

import dataclasses

from metaopt.types import Spec


@dataclasses.dataclass(frozen=True, kw_only=True)
class Measure:
    """What a number means. Each is a mean over episodes of a sum over steps.

    Attributes:
        name: `gap`, `log_loss` or `return`: its key in the JSON.
        unit: `nats` or `reward`.
        discounted: Whether later rewards count for less.
        greedy: Whether the agent takes its most likely action, or else samples one.
    """

    name: str
    unit: str
    discounted: bool = False
    greedy: bool = False

    @classmethod
    def gap(cls, spec: Spec) -> "Measure":
        return dataclasses.replace(cls.total(spec), name="gap")

    @classmethod
    def total(cls, spec: Spec) -> "Measure":
        """The task's own objective."""
        if spec.forecast:
            return cls(name="log_loss", unit="nats")
        return cls(name="return", unit="reward", discounted=spec.discount < 1)

    @property
    def lower_is_better(self) -> bool:
        return self.name != "return"

    @property
    def metric(self) -> str:
        """Its key among the metrics that training logs, where `return` is undiscounted."""
        return "discounted_return" if self.name == "return" and self.discounted else self.name

    @property
    def title(self) -> str:
        return self.metric.replace("_", " ")

    @property
    def label(self) -> str:
        """For an axis or a column."""
        if self.name == "return":
            return f"{self.title} per episode"
        return f"{self.title} ({'discounted ' * self.discounted}{self.unit})"

    @property
    def caption(self) -> str:
        if self.name == "log_loss":
            return "The log loss is summed over an episode, in nats. Lower is better."
        if self.name == "gap" and self.unit == "nats":
            return (
                "In prediction, the gap is an episode's log loss beyond the Bayes-optimal agent's, "
                "in nats."
            )
        if self.name == "gap":
            return (
                f"With actions, the gap is how far the expected {'discounted ' * self.discounted}"
                "return falls short of the Bayes-optimal agent's."
            )
        return (
            f"The return is the {'' if self.discounted else 'un'}discounted sum of an episode's "
            f"rewards, {'with the most likely' if self.greedy else 'with sampled'} actions. "
            "Higher is better."
        )

    def shares_axis_with(self, other: "Measure") -> bool:
        return (self.metric, self.unit) == (other.metric, other.unit)


GREEDY_RETURN = Measure(name="return", unit="reward", greedy=True)
TRAINING_RETURN = Measure(name="return", unit="reward")
