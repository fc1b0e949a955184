import itertools
import subprocess
import sys

import jax
import numpy as np
import pytest
from scipy import stats

from metaopt._utils.checks import UsageError
from metaopt.bounds import (
    Abstraction,
    Approximator,
    FiniteMDP,
    Wasserstein,
    aggregation,
    ais_q,
    certify,
    fit,
    value_losses,
    window,
)
from metaopt.bounds.abstractions import reachable

STATES, ACTIONS, MEMORIES = 5, 2, 4  # One shape, so that the solvers compile once.


def apart(line):
    return np.abs(np.subtract.outer(line, line))


def random_problem(seed):
    """States and memories lie on lines, at their distances from point 0, where SciPy can check."""
    rng = np.random.default_rng(seed)
    ground = apart(np.cumsum(rng.uniform(0.2, 2, STATES)))
    transitions = rng.dirichlet(np.ones(STATES), (STATES, ACTIONS))
    transitions *= transitions >= rng.choice([0, 0.5, 1]) * transitions.max(-1, keepdims=True)
    mdp = FiniteMDP(
        transitions=transitions / transitions.sum(-1, keepdims=True),
        rewards=rng.normal(size=(STATES, ACTIONS)),
        discount=rng.uniform(0.05, 0.95),
        start=np.eye(STATES)[0] if seed % 2 else None,
        state_metric=ground,
        kernel=np.exp(-ground),
    )
    features = rng.permutation([*range(MEMORIES), rng.integers(MEMORIES)])
    if seed % 3 == 0:
        update = rng.integers(MEMORIES, size=(MEMORIES, STATES, ACTIONS))
    else:
        update = (
            aggregation(mdp, features) if seed % 3 == 1 else window(mdp, features % 2, 2)
        ).update
    memory_metric = apart(np.cumsum(rng.uniform(1, 2, MEMORIES))) * 10 ** rng.uniform(-1, 1)
    abstraction = Abstraction(first_memory=features, update=update, memory_metric=memory_metric)
    model, noise = fit(mdp, abstraction), rng.choice([0, 0.3])
    guesses = rng.dirichlet(np.ones(STATES), (MEMORIES, ACTIONS))
    return (
        mdp,
        abstraction,
        Approximator(
            rewards=model.rewards + noise * rng.normal(size=model.rewards.shape),
            transitions=(1 - noise) * model.transitions + noise * guesses,
        ),
    )


def test_true_gap_is_below_the_theorem_which_is_below_each_corollary():
    lossy = lipschitz = both = 0
    for seed in range(400):
        certificate = certify(*random_problem(seed))
        assert certificate.true_gap <= certificate.trivial_bound
        for name, found in certificate.bounds.items():
            assert certificate.true_gap <= found.bound, (seed, name)
            if found.corollary is None:
                assert name == "wasserstein" and "does not apply" in found.note
            else:
                assert found.bound <= found.corollary * (1 + 1e-12), (seed, name)
        applies = certificate.bounds["wasserstein"].corollary is not None
        lossy += certificate.true_gap > 1e-3
        lipschitz += applies
        both += applies and certificate.true_gap > 1e-3
    assert lossy >= 200 and 50 <= both <= lipschitz < 400


def slow_pairs(mdp, abstraction):
    pairs = [(s, abstraction.first_memory[s]) for s in range(mdp.states) if mdp.start[s] > 0]
    for s, z in pairs:
        for a, t in np.argwhere(mdp.transitions[s] > 0):
            if (t, abstraction.update[z, t, a]) not in pairs:
                pairs.append((t, abstraction.update[z, t, a]))
    return pairs


def slow_losses(mdp, abstraction, policy):
    pairs = {pair: i for i, pair in enumerate(slow_pairs(mdp, abstraction))}
    chain, rewards = np.zeros((len(pairs), len(pairs))), np.zeros(len(pairs))
    for (s, z), i in pairs.items():
        rewards[i] = policy[z] @ mdp.rewards[s]
        for a, t in np.argwhere(mdp.transitions[s] > 0):
            chain[i, pairs[t, abstraction.update[z, t, a]]] += (
                policy[z, a] * mdp.transitions[s, a, t]
            )
    values = np.linalg.solve(np.eye(len(pairs)) - mdp.discount * chain, rewards)
    losses = np.full((mdp.states, abstraction.memories), np.nan)
    for (s, z), i in pairs.items():
        losses[s, z] = mdp.optimal_values[s] - values[i]
    return losses


@pytest.mark.parametrize("seed", range(24))
def test_every_number_matches_plain_loops(seed):
    mdp, abstraction, model = random_problem(seed)
    certificate, gamma, f = certify(mdp, abstraction, model), mdp.discount, abstraction.update
    values = np.zeros(MEMORIES)
    for _ in range(700):
        q = model.rewards + gamma * np.einsum("zas,zsa->za", model.transitions, values[f])
        values = q.max(-1)
    np.testing.assert_allclose(certificate.values, values, atol=1e-10)
    np.testing.assert_array_equal(certificate.policy, q.argmax(-1))
    losses = slow_losses(mdp, abstraction, np.eye(ACTIONS)[certificate.policy])
    assert certificate.true_gap == pytest.approx(np.nanmax(losses), abs=1e-10)

    line, d, dz = mdp.state_metric[0], mdp.state_metric, abstraction.memory_metric
    memory_pairs, state_pairs = (list(itertools.combinations(range(n), 2)) for n in f.shape[:2])
    metrics = {
        "tv": (lambda p, q: np.abs(p - q).sum(), lambda v: np.ptp(v) / 2),
        "wasserstein": (
            lambda p, q: stats.wasserstein_distance(line, line, p, q),
            lambda v: max(abs(v[s] - v[t]) / d[s, t] for s, t in state_pairs),
        ),
        "mmd": (
            lambda p, q: np.sqrt((p - q) @ mdp.kernel @ (p - q)),
            lambda v: np.sqrt(v @ np.linalg.solve(mdp.kernel, v)),
        ),
    }
    cases = [(s, z, a) for s, z in slow_pairs(mdp, abstraction) for a in range(ACTIONS)]
    epsilon = max(abs(mdp.rewards[s, a] - model.rewards[z, a]) for s, z, a in cases)
    for name, (distance, functional) in metrics.items():
        delta = max(distance(mdp.transitions[s, a], model.transitions[z, a]) for s, z, a in cases)
        kappa = max(functional(values[f[z, :, a]]) for z, a in np.ndindex(MEMORIES, ACTIONS))
        found = certificate.bounds[name]
        expected = epsilon, delta, kappa, 2 * (epsilon + gamma * delta * kappa) / (1 - gamma)
        assert (found.epsilon, found.delta, found.kappa, found.bound) == pytest.approx(expected)

    l_s = max(dz[f[:, s], f[:, t]].max() / d[s, t] for s, t in state_pairs)
    l_z = max(dz[f[y], f[z]].max() / dz[y, z] for y, z in memory_pairs)
    l_r = max(np.abs(model.rewards[y] - model.rewards[z]).max() / dz[y, z] for y, z in memory_pairs)
    l_p = max(
        metrics["wasserstein"][0](*model.transitions[[y, z], a]) / dz[y, z]
        for (y, z), a in itertools.product(memory_pairs, range(ACTIONS))
    )
    found, slack = certificate.bounds["wasserstein"], 1 - gamma * (l_s * l_p + l_z)
    corollary = 2 * (epsilon + gamma * found.delta * l_s * l_r / slack) / (1 - gamma)
    assert found.corollary == (pytest.approx(corollary) if slack > 0 else None)


def test_a_case_in_closed_form():
    """Three states on a line, γ = ½; 0 and 1 share a memory. 0 -> 1, 1 -> 2, 2 -> 2.

    r = (0, 2, 5), so r̂ = (1, 5) and ε = 1. P̂(0) = (0, ½, ½) is ½ off in two places: δ is 1 in
    L1, ½ in Wasserstein and √½ in MMD with K = I. V̂(1) = 10, and V̂(0) = 1 + ¼ V̂(0) + 5/2 = 14/3.
    V̂ ∘ f̂ = (14, 14, 30)/3 has the half span 8/3, the slope 16/3 and the norm √1292 / 3.
    L_s = 1, L_z = 0, L_r = 4 and L_P = ½, so Corollary 3.7 has κ ≤ 16/3.
    """
    mdp = FiniteMDP(
        transitions=np.eye(3)[[1, 2, 2], None],
        rewards=[0, 2, 5],
        discount=0.5,
        state_metric=apart(np.arange(3)),
    )
    certificate = certify(mdp, aggregation(mdp, [0, 0, 1]))
    norm = np.sqrt(1292) / 3
    expected = {
        "tv": (1, 1, 8 / 3, 28 / 3, 12),
        "wasserstein": (1, 0.5, 16 / 3, 28 / 3, 28 / 3),
        "mmd": (1, 0.5**0.5, norm, 4 + 2**0.5 * norm, 4 + 2**0.5 * norm),
    }
    for name, found in certificate.bounds.items():
        numbers = found.epsilon, found.delta, found.kappa, found.bound, found.corollary
        assert numbers == pytest.approx(expected[name], rel=1e-12)
    assert certificate.trivial_bound == 10


def test_the_identity_abstraction_gives_exactly_zero():
    for seed in range(20):
        mdp = random_problem(seed)[0]
        certificate = certify(mdp, aggregation(mdp, range(STATES)))
        assert certificate.true_gap == 0
        assert {(b.epsilon, b.delta, b.bound) for b in certificate.bounds.values()} == {(0, 0, 0)}


def test_corollary_3_7_is_false_as_printed():
    """Action a leads to state a, but P̂ has the actions swapped."""
    moves = np.array([np.eye(2), np.eye(2)])
    mdp = FiniteMDP(transitions=moves, rewards=[0, 1], discount=0.9, axes="SAS")
    identity = aggregation(mdp, [0, 1])
    abstraction = Abstraction(
        first_memory=[0, 1], update=identity.update, memory_metric=[[0, 10], [10, 0]]
    )
    model = Approximator(rewards=mdp.rewards, transitions=moves[:, ::-1])
    certificate = certify(mdp, abstraction, model)
    found = certificate.bounds["wasserstein"]
    l_r, l_p, l_f = Wasserstein(abstraction.memory_metric).functional(model.rewards.T).max(), 0, 10
    printed = (2 * found.epsilon + 2 * 0.9 * found.delta * l_r / (1 - 0.9 * l_f * l_p)) / (1 - 0.9)
    assert (printed, certificate.true_gap) == pytest.approx((1.8, 9))
    assert (found.bound, found.corollary) == pytest.approx((18, 18))


def test_theorem_c_6_is_false_when_the_update_depends_on_the_memory():
    """A memory that never changes: L_P = 0, so C.6 claims that V̂ is no steeper than r̂."""
    update, rewards = np.array([[[0]], [[1]]]), np.array([[0.0], [1.0]])
    values = ais_q(update, np.ones((2, 1, 1)), rewards, 0.9).max(-1)
    assert np.ptp(values) == pytest.approx(np.ptp(rewards) / (1 - 0.9))


def test_a_kernel_that_cannot_measure_the_values_gives_no_number():
    mdp = FiniteMDP(
        transitions=np.eye(2)[:, None], rewards=[0, 1], discount=0.9, kernel=np.ones((2, 2))
    )
    model = Approximator(rewards=mdp.rewards, transitions=mdp.transitions[::-1])
    found = certify(mdp, aggregation(mdp, [0, 1]), model).bounds["mmd"]
    assert found.delta == pytest.approx(0, abs=1e-12)
    assert (found.bound, found.corollary) == (None, None) and "singular" in found.note


def test_the_dynamic_program_runs_under_the_callers_jit_and_vmap():
    problems = [random_problem(seed) for seed in range(3)]
    arguments = [(z.update, m.transitions, m.rewards, mdp.discount) for mdp, z, m in problems]
    batched = jax.jit(jax.vmap(ais_q))(*map(np.array, zip(*arguments, strict=True)))
    np.testing.assert_allclose(batched, [ais_q(*each) for each in arguments], atol=1e-4)


def test_a_window_holds_the_last_features():
    mdp, features = random_problem(0)[0], np.array([0, 2, 1, 1, 0])
    abstraction, path = window(mdp, features, 3), np.random.default_rng(0).integers(5, size=30)
    memory, seen = abstraction.first_memory[path[0]], [features[path[0]]] * 3
    for state in path[1:]:
        assert memory == int("".join(map(str, seen[-3:])), 3)
        memory, seen = abstraction.update[memory, state, 1], [*seen, features[state]]


@pytest.mark.parametrize(("states", "mixing"), [(5, True), (40, True), (600, False)])
def test_losses_of_a_random_policy_on_small_dense_and_slow_chains(states, mixing):
    rng, memories = np.random.default_rng(0), 15 if mixing else 1
    cycle = np.repeat(np.roll(np.eye(states), 1, axis=1)[:, None], 2, axis=1)
    mdp = FiniteMDP(
        transitions=rng.dirichlet(np.ones(states), (states, 2)) if mixing else cycle,
        rewards=rng.normal(size=(states, 2)),
        discount=0.999,
    )
    abstraction = Abstraction(
        first_memory=np.zeros(states), update=rng.integers(memories, size=(memories, states, 2))
    )
    policy = rng.dirichlet(np.ones(2), memories)
    expected = slow_losses(mdp, abstraction, policy)
    np.testing.assert_allclose(value_losses(mdp, abstraction, policy), expected, rtol=1e-9)


def test_tables_that_do_not_belong_together_are_refused():
    mdp, abstraction, model = random_problem(0)
    with pytest.raises(UsageError, match=r"update must have the shape \[memories, 5 states"):
        certify(mdp, Abstraction(first_memory=[0], update=[[[0]]]))
    with pytest.raises(UsageError, match=r"P̂ must have the shape"):
        certify(mdp, window(mdp, [0, 1, 0, 1, 0], 3), model)
    with pytest.raises(UsageError, match=r"policy\[0\] sums to 2"):
        value_losses(mdp, abstraction, np.ones((MEMORIES, ACTIONS)))


def test_a_product_chain_past_the_limit_is_refused():
    mdp = FiniteMDP(transitions=np.full((300, 2, 300), 1 / 300), rewards=np.ones(300), discount=0.9)
    sums = np.broadcast_to((np.arange(300)[:, None] + np.arange(300))[..., None], (300, 300, 2))
    with pytest.raises(UsageError, match="90,000 reachable pairs"):
        reachable(mdp, Abstraction(first_memory=np.zeros(300), update=sums % 300))


LARGE = """
import resource, sys
import numpy as np
from scipy.spatial.distance import cdist
from metaopt.bounds import Abstraction, FiniteMDP, certify
rng = np.random.default_rng(0)
points = {points}
mdp = FiniteMDP(
    transitions=rng.dirichlet(np.ones(200), (200, 5)), rewards=rng.random((200, 5)), discount=0.95,
    state_metric=cdist(points, points), kernel=np.exp(-cdist(points, points)),
)
update = rng.integers(50, size=(50, 200, 5))
found = certify(mdp, Abstraction(first_memory=update[0, :, 0], update=update))
assert found.reachable_pairs > 9000
assert all(0 < found.true_gap <= each.bound for each in found.bounds.values())
unit = 1 if sys.platform == "darwin" else 1024
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit)
"""


@pytest.mark.slow
@pytest.mark.parametrize("points", ["np.eye(200)", "rng.random((200, 2))"])
def test_200_states_5_actions_and_50_memories_fit_in_2_gb(points):
    script = LARGE.format(points=points)
    # The extra process in between keeps the peak of pytest itself out of the measurement.
    relay = (
        f"import subprocess, sys; subprocess.run([sys.executable, '-c', {script!r}], check=True)"
    )
    assert int(subprocess.check_output([sys.executable, "-c", relay])) < 2e9
