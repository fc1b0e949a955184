import itertools

import jax
import numpy as np
import pytest

from metaopt._utils.checks import UsageError
from metaopt.envs.finite_mdp import FiniteMDP, evaluate, solve, solver


def random_mdp(seed, discount=0.9):
    rng = np.random.default_rng(seed)
    transitions = rng.dirichlet(np.full(4, 0.3), (4, 3))
    return FiniteMDP(transitions=transitions, rewards=rng.normal(size=(4, 3)), discount=discount)


@pytest.mark.parametrize("discount", [0.1, 0.9, 0.9999])
def test_optimal_values_are_the_best_of_all_policies(discount):
    for seed in range(10):
        mdp, states = random_mdp(seed, discount), np.arange(4)
        values = [
            np.linalg.solve(
                np.eye(4) - discount * mdp.transitions[states, actions],
                mdp.rewards[states, actions],
            )
            for actions in itertools.product(range(3), repeat=4)
        ]
        best = np.max(values, axis=0)
        np.testing.assert_allclose(mdp.optimal_values, best, rtol=1e-10)
        q = mdp.rewards + discount * mdp.transitions @ best
        np.testing.assert_allclose(mdp.optimal_q, q, rtol=1e-10)


def test_policy_values_match_repeated_backups():
    mdp, policy = random_mdp(0), np.random.default_rng(1).dirichlet(np.ones(3), 4)
    values = np.zeros(4)
    for _ in range(400):
        values = (policy * (mdp.rewards + 0.9 * mdp.transitions @ values)).sum(-1)
    np.testing.assert_allclose(mdp.policy_values(policy), values, rtol=1e-12)


def test_solvers_run_under_the_callers_jit_and_vmap_at_the_highest_precision():
    mdps = [random_mdp(seed) for seed in range(3)]
    tables = np.array([m.transitions for m in mdps]), np.array([m.rewards for m in mdps])
    uniform = np.full((4, 3), 1 / 3)
    both = jax.jit(jax.vmap(lambda p, r: (solve(p, r, 0.9), evaluate(p, r, 0.9, uniform))))
    q, values = both(*tables)
    np.testing.assert_allclose(q, [m.optimal_q for m in mdps], atol=1e-4)
    np.testing.assert_allclose(values, [m.policy_values(uniform) for m in mdps], atol=1e-4)
    products = [line for line in both.lower(*tables).as_text().splitlines() if "dot_gen" in line]
    assert products and all("HIGHEST" in line for line in products)


def test_concrete_tables_are_solved_in_float64_even_inside_jit():
    seen = []
    jax.jit(lambda: seen.append(random_mdp(5).optimal_q))()
    assert seen[0].dtype == np.float64
    assert not jax.config.jax_enable_x64


def test_mdps_compare_by_content_and_keep_their_own_copy():
    assert len({random_mdp(0), random_mdp(0), random_mdp(1), random_mdp(0, 0.5)}) == 3
    rewards = np.ones((1, 1))
    mdp = FiniteMDP(transitions=[[[1]]], rewards=rewards, discount=0.5)
    rewards[:] = 7
    assert mdp.optimal_values == pytest.approx([2])


@pytest.mark.parametrize(
    ("shape", "message"),
    [((1001, 1, 1001), "1,001 states; the limit is 1,000"), ((1000, 11, 1000), "10,000,000")],
)
def test_size_limits(shape, message):
    with pytest.raises(UsageError, match=message):
        FiniteMDP(transitions=np.broadcast_to(0.0, shape), rewards=[0], discount=0.9)


@pytest.mark.parametrize("penalty", [1e16, 1e30])
def test_a_huge_penalty_costs_no_precision_where_it_can_be_avoided(penalty):
    for seed in range(5):
        mdp = random_mdp(seed)
        # A fourth action leads to a trap, which is listed first and leads back.
        transitions, rewards = np.zeros((5, 4, 5)), np.full((5, 4), 10.0)
        transitions[1:, :3, 1:], rewards[1:, :3] = mdp.transitions, mdp.rewards
        transitions[1:, 3, 0] = transitions[0, :, 2] = 1
        rewards[0] = -penalty
        trapped = FiniteMDP(transitions=transitions, rewards=rewards, discount=0.9)
        np.testing.assert_allclose(trapped.optimal_values[1:], mdp.optimal_values, rtol=1e-12)
        expected = mdp.optimal_values[:, None] - mdp.optimal_q
        np.testing.assert_allclose(trapped.regrets[1:, :3], expected, rtol=1e-9)


def test_actions_that_tie_up_to_rounding_have_no_regret():
    transitions = np.random.default_rng(0).dirichlet(np.ones(30), (30, 3))
    values = np.linspace(-1, 1, 30)  # Shaped rewards, under which every policy is optimal.
    rewards = values[:, None] - 0.99 * transitions @ values
    mdp = FiniteMDP(transitions=transitions, rewards=rewards, discount=0.99)
    np.testing.assert_allclose(mdp.optimal_values, values, atol=1e-12)
    assert not mdp.regrets.any()


def test_concrete_tables_are_solved_on_the_first_cpu(monkeypatch):
    devices = []
    monkeypatch.setattr(
        jax, "jit", lambda _: lambda x: devices.append(jax.config.jax_default_device) or x
    )
    with jax.default_device(jax.devices()[-1]):
        solver(abs)(np.ones(1))
    assert devices == jax.local_devices(backend="cpu")[:1]


@pytest.mark.parametrize("actions", [2, 3])
def test_pymdptoolboxs_order_and_rewards_that_depend_on_the_next_state(actions):
    rng = np.random.default_rng(0)
    transitions, rewards = rng.dirichlet(np.ones(3), (actions, 3)), rng.normal(size=(actions, 3, 3))
    expected = [[transitions[a, s] @ rewards[a, s] for a in range(actions)] for s in range(3)]
    usual = {"transitions": transitions.swapaxes(0, 1), "rewards": rewards.swapaxes(0, 1)}
    for mdp in (
        FiniteMDP(transitions=transitions, rewards=rewards, discount=0.9, axes="ASS"),
        FiniteMDP(transitions=transitions, rewards=expected, discount=0.9, axes="ASS"),
        FiniteMDP(**usual, discount=0.9, axes="SAS"),
    ):
        np.testing.assert_allclose(mdp.transitions, usual["transitions"])
        np.testing.assert_allclose(mdp.rewards, expected)
