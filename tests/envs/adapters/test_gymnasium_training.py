"""Gymnasium environments through the runner, from training to a loaded policy."""

import jax
import numpy as np
import pytest

import metaopt
from metaopt.evaluation.scores import evaluate

pytest.importorskip("gymnasium")

TINY = {"network.width": 4, "network.head_layers": 0, "log.rows": 2, "log.snapshots": 1}
TINY_PPO = TINY | {
    "steps": 128,
    "learner": {"num_envs": 2, "unroll_length": 16, "minibatch_size": 32, "epochs": 1},
}
FACTORY = """
import os
import gymnasium

class Fragile(gymnasium.Wrapper):
    steps = 0

    def step(self, action):
        self.steps += 1
        if self.steps > 40 and os.environ.get("FRAGILE"):
            raise OSError("the cart left the rails")
        return super().step(action)

def make():
    return Fragile(gymnasium.make("CartPole-v1"))
"""


@pytest.mark.slow
def test_a_factorys_run_fails_with_its_own_error_resumes_and_is_evaluated(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(FACTORY)
    name, folder = f"{tmp_path}/mine.py:make/ppo_discrete", tmp_path / "run"
    settings = {"seeds": 2, "overrides": TINY_PPO | {"env.hide": [1, 3]}, "checkpoint_seconds": 0}
    monkeypatch.setenv("FRAGILE", "1")
    with pytest.raises(OSError, match="left the rails"):
        metaopt.train(name, folder, **settings)
    assert metaopt.Run(folder).steps == 64
    monkeypatch.delenv("FRAGILE")
    run = metaopt.train(name, folder, **settings)
    assert run.finished
    assert metaopt.load(folder).agent.spec.observation.shape == (2,)
    for entry in evaluate(run, episodes=3).seeds:
        assert 8 <= entry.value <= 500


@pytest.mark.parametrize("learner", ["ppo", "ais", "impala"])
@pytest.mark.parametrize(
    "task", ["gymnasium:Blackjack-v1/{}_discrete", "gymnasium:FrozenLake-v1/{}_discrete"]
)
def test_recipes_fit_other_observations(task, learner):
    ours, key = metaopt.make_learner(task.format(learner), TINY), jax.random.key(0)
    assert "return" in jax.eval_shape(lambda: ours.step(key, ours.init(key)))[1]


@pytest.mark.slow
@pytest.mark.parametrize("learner", ["ppo", "ais", "impala"])
def test_multidiscrete_actions_are_learnt_from_an_object(learner, tmp_path):
    import gymnasium
    from gymnasium import spaces

    class Lock(gymnasium.Env):
        """Pays for each dial that is set as the cue shows."""

        action_space = spaces.MultiDiscrete([2, 3], start=[1, -1])
        observation_space = spaces.Dict(cue=action_space)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.cue = self.np_random.integers([1, -1], [3, 2])
            return {"cue": self.cue}, {}

        def step(self, action):
            return {"cue": self.cue}, np.sum(action == self.cue), True, False, {}

    run = metaopt.train(f"{learner}_discrete", tmp_path, env=Lock(), overrides={"steps": 2e4})
    assert evaluate(run, episodes=50).seeds[0].value == 2


@pytest.mark.slow
@pytest.mark.learning
@pytest.mark.parametrize("hide", [[], [1, 3]])
def test_cartpole_is_solved(hide, tmp_path):
    overrides = {"seed": 200, "env.hide": hide}
    run = metaopt.train("gymnasium:CartPole-v1/ppo_discrete", tmp_path, overrides=overrides)
    assert run.total_steps <= 5e5
    assert evaluate(run, episodes=50).seeds[0].value >= 475
