"""Properties that hold on any small MDP or hidden Markov model, against exact values."""

import dataclasses
import itertools

import distrax
import jax.numpy as jnp
import numpy as np
import pytest

import metaopt
from metaopt import Policy
from metaopt.bayes.optimum import optimum_of
from metaopt.envs.finite.tabular import Tabular
from metaopt.envs.finite_mdp import FiniteMDP
from metaopt.envs.sources.hmm import HiddenMarkov


@dataclasses.dataclass(frozen=True)
class Table:
    """Decides by the row of `params` that the last observation picks."""

    def initial_memory(self):
        return jnp.int32(0)

    def observe(self, params, key, memory, percept):
        return percept.observation

    def decide(self, params, key, memory):
        return distrax.Categorical(probs=params[memory])


def value(transitions, rewards, discount, policy):
    chain = np.einsum("sa,sat->st", policy, transitions)
    return np.linalg.solve(np.eye(len(chain)) - discount * chain, (policy * rewards).sum(1)).mean()


QUICK = [(0.5, 1, 0, None), (0.9999, 1e-3, 1e6, 300), (0.99, 1e9, -1e12, None)]
ALL = itertools.product((0.9, 0.9999), ((1e-9, 0), (1, 1e3), (1e4, -1e12)), (7, None))
CASES = QUICK + [
    pytest.param(discount, scale, shift, horizon, marks=pytest.mark.slow)
    for discount, (scale, shift), horizon in ALL
]


@pytest.mark.parametrize(("discount", "scale", "shift", "horizon"), CASES)
def test_gaps_on_a_random_mdp(discount, scale, shift, horizon):
    rng = np.random.default_rng(np.array([discount, scale, shift, horizon or 0]).view(np.uint64))
    transitions = rng.dirichlet(np.full(3, 0.5), (3, 2))
    rewards = scale * rng.normal(size=(3, 2)) + shift
    env = Tabular(FiniteMDP(transitions=transitions, rewards=rewards, discount=discount), horizon)
    problem = transitions, rewards - shift, discount
    best = max(value(*problem, np.eye(2)[list(x)]) for x in itertools.product((0, 1), repeat=3))
    optimum, settings = optimum_of(env), {"episodes": 32, "references": False, "worst": 0}
    assert optimum.bounds() == pytest.approx([best + shift / (1 - discount)] * 2, rel=1e-9)

    found = metaopt.score(optimum.policy, env, **settings)
    assert found.gap == 0 and not found.gap_upper
    # The return is that of the steps played, and what follows is worth some state's V*.
    later = discount**env.horizon * env.mdp.optimal_values
    noise = 5 * found.total_stderr + 1e-6 * np.abs(rewards).max() / (1 - discount)
    assert later.min() - noise <= optimum.bounds().lower - found.total <= later.max() + noise

    policy = rng.dirichlet(np.ones(2), 3)
    found = metaopt.score(Policy(Table(), policy.astype(np.float32)), env, **settings)
    lost = best - value(*problem, policy)
    ends = [found.gap] * 2 if found.optimum == "exact" else [found.gap_lower, found.gap_upper]
    noise = 5 * found.gap_stderr + 1e-5 * lost
    assert ends[0] - noise <= lost <= ends[1] + noise


def test_a_shift_of_the_rewards_hides_no_small_regret():
    rewards = 1e6 + np.array([[0, 2.0**-12]])
    mdp = FiniteMDP(transitions=[[[1], [1]]], rewards=rewards, discount=0.9999)
    np.testing.assert_allclose(mdp.regrets, [[2.0**-12, 0]])


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 3))])
def test_gaps_on_a_random_hidden_markov_model(seed):
    rng = np.random.default_rng(seed)
    moves, shows, guesses = (rng.dirichlet(np.full(3, x), 3) for x in (0.3, 0.3, 3))
    env = HiddenMarkov(transitions=moves, emissions=shows, horizon=4)
    entropy = log_loss = 0.0
    for symbols in itertools.product(range(3), repeat=4):
        forward = np.full(3, 1 / 3)
        for symbol in symbols:
            forward = (forward * shows[:, symbol]) @ moves
        entropy -= forward.sum() * np.log(forward.sum())
        log_loss -= forward.sum() * np.log(guesses[(0, *symbols[:-1]), symbols]).sum()
    found = metaopt.score(Policy(Table(), guesses.astype(np.float32)), env, worst=0)
    assert found.gap == pytest.approx(log_loss - entropy, abs=5 * found.gap_stderr)
    best = found.references["optimal"]
    assert abs(best.gap) < 1e-6 and best.total == pytest.approx(entropy, abs=5 * best.total_stderr)


def test_probabilities_rounded_to_three_decimals_are_read():
    thirds = np.full((3, 3), 0.333)
    plain = HiddenMarkov(transitions=thirds, emissions=thirds, start=thirds[0])
    joint = HiddenMarkov(transitions=np.full((3, 3, 3), 0.111))
    mdp = FiniteMDP(transitions=thirds[:, None], rewards=[0, 0, 1], discount=0.5)
    for table in plain.start, plain.chain, plain.symbol_chances, joint.chain, mdp.transitions:
        np.testing.assert_allclose(table, 1 / 3)
