"""A run on an environment object knows that object again."""

import subprocess
import sys
from pathlib import Path

import pytest

import metaopt
from metaopt._utils import plugins

COIN = """
import numpy as np
import metaopt
from my_task import Lever


class Coin:
    spec, reset = Lever().spec, Lever().reset

    def __init__(self, biases):
        self._biases, self.labels = np.array(biases), {"heads", "tails", "edge"}

    def step(self, key, state, action):
        return Lever(payoff=self._biases[1]).step(key, state, action)


if __name__ == "__main__":
    metaopt.train("own.toml", "run", env=Coin([0.1, 0.9]))
"""


@pytest.mark.slow
def test_a_folder_resumes_for_an_equal_object_and_refuses_any_other(project):
    Path("coin.py").write_text(COIN)
    subprocess.run([sys.executable, "coin.py"], check=True)
    coin = plugins.resolve(f"{project}/coin.py:Coin")([0.1, 0.9])
    assert metaopt.train("own.toml", "run", env=coin).finished
    assert metaopt.load("run").env is coin

    coin._biases[1] = 0.2
    with pytest.raises(metaopt.UsageError, match="object has other attributes"):
        metaopt.train("own.toml", "run", env=coin)
    assert metaopt.load("run").env is not coin
