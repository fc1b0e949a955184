"""Value bounds for history-based abstractions of finite MDPs.

`abstractions` defines the memory and what it predicts, `dynamic_program` plans with them, and
`distances` measures their errors, by `transport` for Wasserstein. `certificate` joins the three
into the bounds. An abstraction comes from a file (`problems`), a trained agent (`learned`) or the
paper (`toy`).
"""

from metaopt.bounds.abstractions import Abstraction, Approximator, aggregation, fit, window
from metaopt.bounds.certificate import Bound, Certificate, certify
from metaopt.bounds.distances import MMD, TotalVariation, Wasserstein
from metaopt.bounds.dynamic_program import ais_q, value_losses
from metaopt.bounds.problems import load_problem
from metaopt.envs.finite_mdp import FiniteMDP

__all__ = [
    "MMD",
    "Abstraction",
    "Approximator",
    "Bound",
    "Certificate",
    "FiniteMDP",
    "TotalVariation",
    "Wasserstein",
    "aggregation",
    "ais_q",
    "certify",
    "fit",
    "load_problem",
    "value_losses",
    "window",
]
