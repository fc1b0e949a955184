"""Properties that hold on any POMDP, at any discount, scale and shift of the rewards."""

import dataclasses

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import metaopt
from metaopt import Percept, Policy, rollout
from metaopt.bayes.optimum import optimum_of
from metaopt.bayes.solutions import carrying
from metaopt.envs.pomdp.classics import tiger


@dataclasses.dataclass(frozen=True)
class Controller:
    """A finite-state agent, which begins at node 0."""

    def initial_memory(self):
        return jnp.zeros((), jnp.int32)

    def observe(self, params, key, memory, percept):
        return jnp.where(percept.first, 0, params["links"][memory, percept.observation])

    def decide(self, params, key, memory):
        return distrax.Categorical(probs=params["actions"][memory], dtype=jnp.int32)


def controller_value(tables, links, actions):
    """By a linear solve over (node, state)."""
    nodes, states = len(links), len(tables["rewards"])
    parts = actions, tables["transitions"], tables["observations"], np.eye(nodes)[links]
    moves = np.einsum("na,sat,ato,nom->nsmt", *parts).reshape(nodes * states, -1)
    rewards = (actions @ tables["rewards"].T).ravel()
    values = np.linalg.solve(np.eye(len(moves)) - tables["discount"] * moves, rewards)
    return values[:states].mean()


def random_tables(rng, discount, scale, shift):
    stay = rng.choice([0, 0.7, 0.99])
    return dict(
        transitions=stay * np.eye(3)[:, None] + (1 - stay) * rng.dirichlet([0.3] * 3, (3, 2)),
        observations=rng.dirichlet([0.5] * 2, (2, 3)),
        rewards=scale * (rng.normal(size=(3, 2)) + shift),
        discount=discount,
    )


def score(policy, env, episodes=64):
    return metaopt.score(policy, env, episodes=episodes, references=False, worst=0)


SLOW_CASES = [
    pytest.param(discount, scale, shift, None, marks=pytest.mark.slow)
    for discount, scale, shift in [
        (0.5, 1e6, 1e5),
        (0.95, 1, 0),
        (0.95, 1e-9, -1e3),
        (0.999, 1e6, 1e5),
        (0.999, 1e-9, 0),
        (0.9999, 1, -1e3),
    ]
]


@pytest.mark.parametrize(
    ("discount", "scale", "shift", "horizon"), [(0.9999, 1e-3, 1e3, 200), *SLOW_CASES]
)
def test_intervals_hold_the_true_gaps(discount, scale, shift, horizon):
    rng = np.random.default_rng([int(discount * 1e4), int(abs(shift))])
    tables = random_tables(rng, discount, scale, shift)
    env = metaopt.make_env("pomdp", **tables, horizon=horizon)
    env = carrying(env, optimum_of(env).solve(seconds=1))
    optimum = optimum_of(env)
    lower, upper = optimum.bounds()

    best = score(optimum.policy, env)
    assert best.gap_lower - 4 * best.gap_stderr <= 0 <= best.gap_upper + 4 * best.gap_stderr
    # What the episode leaves out is worth as much as its weight says, give or take the rewards.
    later = discount**env.horizon
    error = 4 * best.total_stderr + 1e-6 * abs(upper)
    error += later * np.ptp(tables["rewards"]) / (1 - discount)
    assert lower * (1 - later) - error <= best.total <= upper * (1 - later) + error

    for _ in range(3):
        links, actions = rng.integers(3, size=(3, 2)), rng.dirichlet([0.3] * 2, 3)
        value = controller_value(tables, links, actions)
        params = {"links": jnp.asarray(links, jnp.int32), "actions": jnp.float32(actions)}
        found = score(Policy(Controller(), params), env)
        assert value <= upper
        assert found.gap_lower - 4 * found.gap_stderr <= upper - value
        assert found.gap_upper + 4 * found.gap_stderr >= lower - value


def tiger_tables(discount, shift):
    hearing, noise = [[0.85, 0.15], [0.15, 0.85]], np.full((2, 2), 0.5)
    return dict(
        transitions=np.stack([np.eye(2), noise, noise], axis=1),
        observations=np.stack([hearing, noise, noise]),
        rewards=np.array([[-1, -100, 10], [-1, 10, -100]]) + shift,
        discount=discount,
    )


@pytest.mark.slow
@pytest.mark.parametrize(("discount", "shift"), [(0.999, 1000), (0.9999, 0), (0.95, 1e6)])
def test_tigers_optimal_agent_loses_nothing_and_a_listener_its_exact_gap(discount, shift):
    tables = tiger_tables(discount, shift)
    env = metaopt.make_env("pomdp", **tables)
    best = score(optimum_of(env).policy, env, episodes=16)
    assert best.gap == best.gap_lower == 0

    # The optimal controller opens a door once it has heard the other twice more.
    links = np.array([[1, 2], [3, 0], [0, 4], [0, 0], [0, 0]])
    value = controller_value(tables, links, np.eye(3)[[0, 0, 0, 2, 1]])
    lower, upper = optimum_of(env).bounds()
    assert lower <= value <= upper
    assert best.gap_upper < 1e-3 * (value - shift / (1 - discount))
    listens = {"links": jnp.zeros((1, 2), jnp.int32), "actions": jnp.eye(3)[:1]}
    found, gap = score(Policy(Controller(), listens), env, 16), value - (shift - 1) / (1 - discount)
    assert found.gap_lower - 4 * found.gap_stderr <= gap <= found.gap_upper + 4 * found.gap_stderr


def test_the_belief_does_not_drift_over_the_longest_default_episode():
    """The state hardly changes and the hints are weak, so the filter forgets no error."""
    stay, hints = np.array([[1 - 1e-5, 1e-5], [3e-5, 1 - 3e-5]]), np.eye(2) * 0.004 + 0.498
    steps = tiger(discount=0.9999).horizon
    env = metaopt.make_env(
        "pomdp", transitions=stay[:, None], observations=hints, rewards=[0, 1], discount=0.5
    )
    symbols = np.random.default_rng(0).integers(2, size=steps)
    percepts = Percept(symbols, 0 * symbols, np.zeros(steps), np.arange(steps) == 0)
    memories, _ = rollout.replay(optimum_of(env).policy, jax.random.key(0), percepts)
    beliefs = [np.full(2, 0.5)]
    for symbol in symbols[1:]:
        joint = beliefs[-1] @ stay * hints[:, symbol]
        beliefs.append(joint / joint.sum())
    np.testing.assert_allclose(memories, beliefs, atol=1e-5)
