"""Bernoulli Gittins indices by calibration, in NumPy: one backward pass over a grid of rewards."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.sides import Side
from metaopt._utils.hardware import usable_cores

# About the least that keeps every index within 1e-5, for α + β ≤ 100 at discount 0.95.
REWARDS, LOOK_AHEAD = 7001, 70
_BLOCK = 1024  # Rewards solved together, so that their values stay in cache.


def indices(largest_count: int, discount: float) -> np.ndarray:
    """For whole α, β ≥ 1 with α + β ≤ `largest_count`, ordered by α and then β."""
    rewards = np.linspace(0, 1, REWARDS)
    table = np.full((largest_count, largest_count), np.nan)
    # Blocks overlap by one reward, so that every crossing lies within one of them.
    blocks = [rewards[start : start + _BLOCK + 1] for start in range(0, REWARDS - 1, _BLOCK)]
    with ThreadPoolExecutor(usable_cores()) as pool:
        list(pool.map(lambda block: _calibrate(table, block, discount), blocks))
    counts = np.arange(1, largest_count)
    return table[1:, 1:][counts[:, None] + counts <= largest_count]


def _calibrate(table: np.ndarray, rewards: np.ndarray, discount: float) -> None:
    """Fill in the indices that lie among `rewards`. Values are per step."""
    deepest = len(table) + LOOK_AHEAD
    values = np.maximum(np.arange(1, deepest)[:, None] / deepest, rewards)
    for count in range(deepest - 1, 1, -1):
        mean = np.arange(1, count)[:, None] / count
        play = np.diff(values, axis=0)
        play *= discount * mean
        play += discount * values[:-1]
        play += (1 - discount) * mean
        if count <= len(table):
            rows = np.flatnonzero((play[:, 0] > rewards[0]) & (play[:, -1] <= rewards[-1]))
            gain = play[rows] - rewards
            last = (gain > 0).sum(1) - 1
            above, below = gain[np.arange(len(rows)), [last, last + 1]]
            index = rewards[last] + (rewards[1] - rewards[0]) * above / (above - below)
            table[rows + 1, count - 1 - rows] = index
        values = np.maximum(play, rewards, out=play)


def gittins_table(largest_count: int, discount: float) -> Side:
    def run() -> int:
        indices(largest_count, discount)
        return 1

    return Side(run)
