import functools
import itertools
import logging

import jax
import numpy as np
import pytest
from scipy import optimize, sparse

import metaopt
from metaopt import Percept, UsageError, make_env, rollout
from metaopt.bayes.optimum import optimum_of
from metaopt.bayes.pomdp import mixtures, solve, solver
from metaopt.bayes.pomdp.budget import Budget
from metaopt.bayes.pomdp.dynamics import Dynamics
from metaopt.bayes.pomdp.memoryless import best_memoryless, memoryless_value
from metaopt.bayes.pomdp.qmdp import qmdp_returns
from metaopt.envs.pomdp import cassandra
from metaopt.envs.pomdp.dense import from_tables

KEY = jax.random.key(0)


def random_tables(seed, states=2, discount=0.9):
    rng = np.random.default_rng(seed)
    transitions = 0.7 * np.eye(states)[:, None] + 0.3 * rng.dirichlet([0.3] * states, (states, 3))
    observations = rng.dirichlet([1, 1], (3, states))
    rewards = rng.normal(size=(states, 3)) * 10.0 ** rng.integers(-6, 7)
    return transitions, observations, rewards, discount


def grid_values(transitions, observations, rewards, discount):
    """V of a two-state model on a fine grid of beliefs, by plain value iteration."""
    grid = np.linspace(0, 1, 2001)
    beliefs, values = np.stack([grid, 1 - grid], 1), np.zeros_like(grid)
    joint = np.einsum("bs,sat,ato->baot", beliefs, transitions, observations)
    mass = joint.sum(-1)
    for _ in range(200):
        onward = (mass * np.interp(joint[..., 0] / mass, grid, values)).sum(-1)
        values = (beliefs @ rewards + discount * onward).max(1)
    return beliefs, values


@pytest.fixture
def work(monkeypatch):
    """Set the solver's default amount of work."""
    return lambda work: monkeypatch.setattr(solver, "Budget", functools.partial(Budget, work=work))


# Bounds from SARSOP on the public files of these problems, which give six digits.
@pytest.mark.parametrize(
    ("task", "low", "high"),
    [
        ("tiger", 19.3711, 19.3721),
        ("voicemail", 2.72893, 2.72992),
        ("cheese_maze", 3.48525, 3.48624),
        ("t_maze", 4 * 0.9**7 - 1e-9, 4 * 0.9**7 + 1e-9),
    ],
)
def test_the_bounds_close_on_known_values(task, low, high):
    lower, upper = optimum_of(make_env(task)).bounds()
    assert lower <= high and low <= upper <= lower * (1 + solver.TOLERANCE)


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_the_bounds_hold_at_every_belief_wherever_the_solver_stops(seed, work):
    tables = random_tables(seed)
    beliefs, values = grid_values(*tables)
    error = 1e-5 * np.abs(tables[2]).max()
    for amount in (1, 1e6, 5e7, 1e9):
        work(amount)
        found = solve(from_tables(*tables))
        assert found.lower - error <= values[1000] <= found.upper + error
        assert ((beliefs @ found.vectors.T).max(1) <= values + error).all()
        assert ((beliefs @ found.state_q_values).max(1) >= values - error).all()
        at_points = np.interp(found.points[:, 0], beliefs[:, 0], values)
        assert (found.point_values >= at_points - error).all()
    assert found.upper - found.lower <= solver.TOLERANCE * abs(found.lower)


def test_splitting_states_into_many_keeps_the_value(work):
    """With 80 states the solver takes sparse blocks and the sawtooth, in place of the simplex."""
    transitions, observations, rewards, discount = tables = random_tables(1)
    ring = np.roll(np.eye(40), 1, axis=1)
    model = from_tables(
        np.einsum("sat,ij->isajt", transitions, ring).reshape(80, 3, 80),
        np.tile(observations, (1, 40, 1)),
        np.tile(rewards, (40, 1)),
        discount,
        start=np.repeat(np.eye(40)[0] / 2, 2),
    )
    work(1e9)
    found, value = solve(model), grid_values(*tables)[1][1000]
    error = 1e-5 * np.abs(rewards).max()
    assert found.lower - error <= value <= found.upper + error
    assert found.upper - found.lower < 0.01 * abs(value)


def expectimax(belief, transitions, observations, rewards, discount, depth):
    """The value of `depth` steps from unnormalised beliefs [..., state], by the whole tree."""
    q_values = belief @ rewards
    if depth > 1:
        joint = np.einsum("...s,sat,ato->...aot", belief, transitions, observations)
        onward = expectimax(joint, transitions, observations, rewards, discount, depth - 1)
        q_values = q_values + discount * onward.sum(-1)
    return q_values.max(-1)


@pytest.mark.parametrize("models", [6, pytest.param(80, marks=pytest.mark.slow)])
def test_sparse_models_with_terminal_states_agree_with_the_whole_tree(models, work):
    rng = np.random.default_rng(models)
    work(1e8)
    for _ in range(models):
        transitions, observations, start = (
            rng.multinomial(draws := rng.integers(1, 4), [1 / size] * size, shape) / draws
            for size, shape in [(4, (4, 2)), (2, (2, 4)), (4, ())]
        )
        rewards = rng.integers(-2, 3, (4, 2)) + rng.choice([-3, 0, 3])
        ends = np.flatnonzero(rng.random(4) < 0.25)
        transitions[ends], rewards[ends] = np.eye(4)[ends, None], 0
        found = solve(from_tables(transitions, observations, rewards, 0.3, start))
        value = expectimax(start, transitions, observations, rewards, 0.3, depth=9)
        tail = 0.3**9 * 5 / 0.7
        assert value - tail - 1e-3 <= found.lower <= value + tail
        assert value - tail <= found.upper <= value + tail + 1e-3


def test_the_simplex_agrees_with_scipy():
    rng, model = np.random.default_rng(0), make_env("cheese_maze").model
    points, beliefs = (rng.multinomial(n, [1 / 11] * 11, 60) / n for n in (4, 25))
    gains, dynamics = rng.random(60), Dynamics(model, Budget())
    weights = mixtures.mixture_weights(dynamics, *map(sparse.csr_array, (beliefs, points)), gains)
    best = [-optimize.linprog(-gains, points.T, belief).fun for belief in beliefs]
    np.testing.assert_allclose(weights @ gains, best, atol=1e-9)
    assert (weights @ points <= beliefs + 1e-12).all()


@pytest.mark.parametrize("discount", [0, 0.99999])
def test_extreme_discounts(discount):
    """The state is shown after each step and never changes, so only the first guess can miss."""
    model = from_tables(np.eye(2)[:, None].repeat(2, 1), np.eye(2), np.eye(2), discount)
    found = solve(model, tolerance=1e-9)
    assert [found.lower, found.upper] == pytest.approx([1 / (1 - discount) - 0.5] * 2, rel=1e-9)


def test_a_discount_of_one_gets_no_bounds_and_says_why():
    optimum = optimum_of(make_env("tiger", discount=1))
    assert list(optimum.references) == ["random"]
    with pytest.raises(UsageError, match="`discount` below 1"):
        optimum.values()


def test_the_references_values_do_not_depend_on_the_horizon():
    values = optimum_of(make_env("tiger", horizon=5)).values().agents
    assert values["memoryless"] == pytest.approx(-1 / (1 - 0.95))
    assert values["qmdp"] == pytest.approx(19.3714, abs=1e-3)


def ring(states, discount):
    """Stay, or step on. Only the last state pays, and nothing is shown."""
    lines = [f"discount: {discount} states: {states} actions: 2 observations: 1 start: 0"]
    lines += [f"T: 1 : {state} : {(state + 1) % states} 1" for state in range(states)]
    return cassandra.parse([*lines, f"T: 0 identity O: * uniform R: * : {states - 1} : * : * 1"])


def test_a_memoryless_value_is_exact_on_a_long_chain_that_mixes_slowly():
    value = memoryless_value(ring(600, 0.999), np.eye(2)[[1, 1]])
    assert value == pytest.approx(0.999**599 / (1 - 0.999**600), rel=1e-9)


def test_qmdp_is_simulated_only_as_far_as_the_budget_goes():
    model, vectors = ring(4, 0.5), np.zeros((1, 4))
    returns = qmdp_returns(Dynamics(model, Budget(work=1e9)), vectors)
    np.testing.assert_allclose(returns, np.full(500, 0.5**3 / 0.5), atol=2e-4)
    assert not qmdp_returns(Dynamics(model, Budget(work=2e6)), vectors).size


def test_a_model_without_rewards_is_worth_nothing():
    transitions, observations, rewards, discount = random_tables(0)
    assert solve(from_tables(transitions, observations, 0 * rewards, discount))[:2] == (0, 0)


def test_a_budget_of_work_repeats_exactly_and_one_of_time_reports_progress(
    work, caplog, monkeypatch
):
    model = make_env("reversal_bandit").model
    work(1e8)
    np.testing.assert_equal(*(tuple(solve(model)) for _ in range(2)))
    monkeypatch.setattr(solver, "_SECONDS_BETWEEN_LINES", 0)
    with caplog.at_level(logging.INFO, "metaopt"):
        solve(model, seconds=1, tolerance=1e-15)
    assert "Stopped after" in caplog.text and "the optimal value is between" in caplog.text


@pytest.mark.parametrize("x64", [False, True])
def test_the_belief_agent_filters_and_its_q_values_are_the_optimal_ones(x64):
    transitions, observations, rewards, discount = tables = random_tables(2)
    beliefs, values = grid_values(*tables)
    env = make_env(
        "pomdp", transitions=transitions, observations=observations, rewards=rewards, discount=0.9
    )
    actions, symbols = np.random.default_rng(0).integers([[3], [2]], size=(2, 8))
    percepts = Percept(symbols, actions, np.zeros(8), np.arange(8) == 0)
    with jax.enable_x64(x64):
        best = optimum_of(env).policy
        memories, _ = rollout.replay(best, KEY, percepts)
        methods = best.agent.q_values, best.agent.value, best.agent.slack
        each = jax.vmap(lambda memory: [method(best.params, memory) for method in methods])
        q_values, lower, slack = map(np.asarray, jax.jit(each)(memories))

    belief, error = np.full(2, 0.5), 2e-3 * np.abs(rewards).max()
    for t in range(1, 8):
        belief = belief @ transitions[:, actions[t]] * observations[actions[t], :, symbols[t]]
        belief /= belief.sum()
        np.testing.assert_allclose(memories[t], belief, atol=1e-6)
        joint = np.einsum("s,sat,ato->aot", belief, transitions, observations)
        onward = joint.sum(-1) * np.interp(joint[..., 0] / joint.sum(-1), beliefs[:, 0], values)
        expected = belief @ rewards + discount * onward.sum(-1)
        np.testing.assert_allclose(q_values[t], expected, atol=error)
        assert lower[t] + slack[t] >= expected.max() - error / 100


@pytest.mark.parametrize("task", [pytest.param("tiger", marks=pytest.mark.slow), "t_maze"])
def test_gaps_equal_the_exact_losses_of_the_references(task):
    """The T-maze terminates, and the tiger task is truncated."""
    env = make_env(task)
    optimum = optimum_of(env)
    values = optimum.values().agents
    assert values["optimal"] >= values["qmdp"] - 1e-3
    assert values["optimal"] > values["memoryless"] > values["random"]
    result = metaopt.score(
        optimum.references["random"], env, episodes=1000, references=False, worst=0
    )
    loss = values["optimal"] - values["random"]
    assert result.gap == pytest.approx(loss, abs=4 * result.gap_stderr + 1e-3 * loss)
    assert result.gap_stderr < 0.02 * loss


def test_the_memoryless_search_finds_a_random_policy_where_that_is_best():
    """Changing sides pays, and the agent is blind (Singh et al. 1994)."""
    transitions = np.broadcast_to(np.eye(2), (2, 2, 2))
    model = from_tables(transitions, np.ones((2, 1)), 1 - 2 * np.eye(2), 0.9)
    policy, value = best_memoryless(model)
    np.testing.assert_allclose(policy[0], 0.5, atol=0.05)
    assert 0 <= value < 0.1
    assert memoryless_value(model, np.eye(2)[[0, 0]]) == pytest.approx(-9)


def test_the_memoryless_search_matches_every_deterministic_policy():
    model = from_tables(*random_tables(3, states=4))
    every = [np.eye(3)[list(actions)] for actions in itertools.product(range(3), repeat=3)]
    best = max(memoryless_value(model, policy) for policy in every)
    assert best_memoryless(model)[1] >= best - 1e-9 * abs(best)


@pytest.mark.slow
def test_a_long_t_maze_is_solved():
    found = solve(make_env("t_maze", length=60).model, seconds=120)
    assert [found.lower, found.upper] == pytest.approx([4 * (1 - 1 / 120) ** 62] * 2, rel=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("length", [50, 300])
def test_the_optimal_agent_earns_the_lower_bound_in_a_long_t_maze(length):
    env = make_env("t_maze", length=length, horizon=2 * length)
    optimum = optimum_of(env)
    result = metaopt.score(optimum.policy, env, episodes=8, references=False, worst=0)
    assert result.gap <= 1e-6 and result.total >= optimum.bounds().lower - 1e-5
