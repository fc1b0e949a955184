"""The built-in POMDPs.

Tiger is from Kaelbling, Littman and Cassandra (1998), voicemail from Williams and Young (2007), the
cheese maze from McCallum (1993), and the T-maze from Bakker (2002).
"""

import numpy as np

from metaopt._utils import checks
from metaopt.envs.pomdp.dense import from_tables
from metaopt.envs.pomdp.task import PomdpTask, as_task

MAX_CORRIDOR = 1_000
_NORTH, _SOUTH, _EAST, _WEST = range(4)
_MOVES = {_NORTH: (-1, 0), _SOUTH: (1, 0), _EAST: (0, 1), _WEST: (0, -1)}
# Cells that look alike share a digit, and 6 is the cheese.
_CHEESE_MAZE = ("01213", "4#4#4", "5#6#5")


def _binary_channel(first_right: float, second_right: float) -> np.ndarray:
    return np.array([[first_right, 1 - first_right], [1 - second_right, second_right]])


def _ask_or_commit(
    hearing: np.ndarray, prior: list[float], rewards: list[list[float]], discount: float
) -> tuple[np.ndarray, np.ndarray, list[list[float]], float]:
    """Action 0 gives a noisy hint of the state. Actions 1 and 2 commit, and redraw the state."""
    redraw, noise = np.tile(prior, (2, 1)), np.full((2, 2), 0.5)
    transitions = np.stack([np.eye(2), redraw, redraw], axis=1)
    return transitions, np.stack([hearing, noise, noise]), rewards, discount


def tiger(
    *, accuracy: float = 0.85, discount: float = 0.95, horizon: int | None = None
) -> PomdpTask:
    """A tiger is behind the left or the right door. Listen, open the left, or open the right.

    Listening costs 1, and is right with probability `accuracy`. The tiger's door costs 100 and the
    other pays 10, and then the tiger hides anew.
    """
    checks.fraction(accuracy=accuracy)
    rewards = [[-1.0, -100.0, 10.0], [-1.0, 10.0, -100.0]]
    tables = _ask_or_commit(_binary_channel(accuracy, accuracy), [0.5, 0.5], rewards, discount)
    return as_task(from_tables(*tables), horizon)


def voicemail(*, discount: float = 0.95, horizon: int | None = None) -> PomdpTask:
    """A caller wants a message saved or deleted. Ask again, save it, or delete it.

    Asking costs 1. "Save" is heard rightly 80% of the time, and "delete" 70%. The right action pays
    5, a wrong saving costs 10 and a wrong deletion 20. Of later callers, 65% want to save.
    """
    rewards = [[-1.0, 5.0, -20.0], [-1.0, -10.0, 5.0]]
    tables = _ask_or_commit(_binary_channel(0.8, 0.7), [0.65, 0.35], rewards, discount)
    return as_task(from_tables(*tables), horizon)


def cheese_maze(*, discount: float = 0.95, horizon: int | None = None) -> PomdpTask:
    """A mouse sees only the walls around it. The cheese pays 1, and then it starts anew."""
    looks = {
        (row, column): int(look)
        for row, line in enumerate(_CHEESE_MAZE)
        for column, look in enumerate(line)
        if look != "#"
    }
    states = {cell: state for state, cell in enumerate(looks)}
    cheese = states[2, 2]
    start = np.where(np.arange(len(states)) == cheese, 0, 1 / (len(states) - 1))
    transitions = np.zeros((len(states), len(_MOVES), len(states)))
    for (row, column), state in states.items():
        for action, (down, right) in _MOVES.items():
            transitions[state, action, states.get((row + down, column + right), state)] = 1
    transitions[cheese] = start
    rewards = np.zeros_like(transitions)
    rewards[:, :, cheese] = 1
    observations = np.eye(7)[list(looks.values())]
    return as_task(from_tables(transitions, observations, rewards, discount, start), horizon)


def t_maze(
    *, length: int = 5, discount: float | None = None, horizon: int | None = None
) -> PomdpTask:
    """A sign in the first cell says which way to turn after a corridor of `length` cells.

    The right turn pays 4 and the wrong one −0.1. The default discount is 0.9, or
    1 − 1 / (2 length) if that is more, so that a long walk stays worth taking.
    """
    checks.count(1, MAX_CORRIDOR, length=length)
    discount = max(0.9, 1 - 1 / (2 * length)) if discount is None else discount
    junction = length + 1
    end = 2 * (junction + 1)  # The other states are 2 × cell + goal.
    transitions, rewards = np.zeros((end + 1, 4, end + 1), bool), np.zeros((end + 1, 4))
    looks = np.full(end + 1, 4)
    transitions[end, :, end] = True
    for state in range(end):
        cell, goal = divmod(state, 2)
        looks[state] = {0: goal, junction: 3}.get(cell, 2)
        for action, (_, right) in _MOVES.items():
            if cell == junction and action in (_NORTH, _SOUTH):
                transitions[state, action, end] = True
                rewards[state, action] = 4.0 if action == goal else -0.1
            else:
                transitions[state, action, 2 * min(max(cell + right, 0), junction) + goal] = True
    start = np.where(np.arange(end + 1) < 2, 0.5, 0)
    task = as_task(from_tables(transitions, np.eye(5)[looks], rewards, discount, start), horizon)
    # The longest default horizon would end a very long maze before its junction.
    return task if horizon is not None else as_task(task.model, max(task.horizon, 4 * junction))


def reversal_bandit(
    *,
    good: float = 0.8,
    bad: float = 0.2,
    hazard: float = 0.05,
    discount: float = 0.95,
    horizon: int | None = None,
) -> PomdpTask:
    """Two arms pay with probabilities `good` and `bad`, and swap with probability `hazard`.

    They may swap before each pull. The payment is the observation.
    """
    checks.fraction(good=good, bad=bad, hazard=hazard)
    transitions = np.stack([_binary_channel(1 - hazard, 1 - hazard)] * 2, axis=1)
    pays = np.array([[good, bad], [bad, good]])
    observations = np.stack([1 - pays, pays], axis=-1)
    rewards = np.broadcast_to([0.0, 1.0], (2, 2, 2, 2))
    return as_task(from_tables(transitions, observations, rewards, discount), horizon)
