"""Bounds on a POMDP's optimal value, and its reference agents."""

from metaopt.bayes.pomdp.solver import Solution, solve

__all__ = ["Solution", "solve"]
