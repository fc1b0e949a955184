"""Section 2's comparison on the toy MDP: one bit per step, with and without a memory."""

import itertools
from typing import NamedTuple

import numpy as np

from metaopt.bounds.abstractions import Abstraction
from metaopt.envs.finite_mdp import FiniteMDP

_ = 0  # A transition that cannot happen, so its code does not matter.
# The paper's F(1), F(2), F(3): the bit sent, by action, state and next state.
ENCODER = (
    ((0, 1, _, _), (_, 0, 1, _), (_, _, 0, 1), (1, _, _, 0)),
    ((1, _, _, 0), (0, 1, _, _), (_, 0, 1, _), (_, _, 0, 1)),
    ((_, 0, _, 1), (0, _, 1, _), (_, 0, _, 1), (0, _, 1, _)),
)
# The paper's D(0), D(1), D(2): the next memory, by action, memory and bit.
DECODER = (
    ((0, 1), (1, 2), (2, 3), (3, 0)),
    ((3, 0), (0, 1), (1, 2), (2, 3)),
    ((1, 3), (0, 2), (1, 3), (0, 2)),
)


class Memoryless(NamedTuple):
    """Each state's feature [states], each feature's action [2], and the values [states]."""

    features: tuple[int, ...]
    actions: tuple[int, ...]
    values: np.ndarray


def codebook_machine(toy: FiniteMDP) -> Abstraction:
    """The machine that decodes the state from a known start and one bit per step.

    Its memory equals the state at all times, so it stands in for the state that the encoder reads.
    """
    update = np.take_along_axis(np.array(DECODER), np.array(ENCODER), axis=-1)
    return Abstraction(
        first_memory=np.arange(4), update=update.transpose(1, 2, 0), memory_metric=toy.state_metric
    )


def best_memoryless(toy: FiniteMDP) -> Memoryless:
    """The two-valued feature and deterministic policy that lose least from their worst state."""
    candidates = (
        Memoryless(bits, actions, toy.policy_values(np.eye(toy.actions)[np.take(actions, bits)]))
        for bits in itertools.product(range(2), repeat=toy.states)
        for actions in itertools.product(range(toy.actions), repeat=2)
    )
    return min(candidates, key=lambda candidate: (toy.optimal_values - candidate.values).max())
