"""Each memory against a slow loop in NumPy, written from its paper's equations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit, softmax

from metaopt._utils import hardware
from metaopt.networks import attention, stack, transformer
from metaopt.networks.checking import check_memory
from metaopt.networks.config import NetworkConfig
from metaopt.networks.trunk import make_trunk

KEY = jax.random.key(0)
WIDTH, HEADS, WINDOW, HORIZON = 8, 2, 6, 9


def dense(p, x):
    return x @ p["kernel"] + p.get("bias", 0)


def silu(x):
    return x * expit(x)


def rms_norm(p, x):
    return p["scale"] * x / np.sqrt(np.mean(x**2, -1, keepdims=True) + 1e-5)


def layer_norm(p, x):
    return p["scale"] * (x - x.mean(-1)[:, None]) / np.sqrt(x.var(-1)[:, None] + 1e-6) + p["bias"]


def convolved(p, xs):
    projected, taps = dense(p["project"], xs), p["kernel"][::-1, 0]
    rows = [sum(w * projected[t - k] for k, w in enumerate(taps[: t + 1])) for t in range(len(xs))]
    return silu(np.array(rows) + p.get("bias", 0))


def steps_and_decays(p, xs):
    steps = np.logaddexp(0, dense(p["step"], xs))
    return steps, np.exp(-np.exp(p["log_rate"]) * steps)


def min_gru(p, xs):
    h = np.zeros(WIDTH)
    for x in xs:
        z = expit(dense(p["gate"], x))
        h = (1 - z) * h + z * dense(p["candidate"], x)
        yield h


def lru(p, xs):
    eigenvalues = np.exp(-np.exp(p["log_rate"]) + 1j * np.exp(p["log_phase"]))
    b, c = (
        p[f"{side}_real"]["kernel"] + 1j * p[f"{side}_imag"]["kernel"] for side in ("in", "out")
    )
    h = np.zeros(WIDTH, complex)
    for x in xs:
        h = eigenvalues * h + np.exp(p["log_gain"]) * (x @ b)
        yield (h @ c).real + (p["skip"] * x if "skip" in p else dense(p["dense_skip"], x))


def mamba(p, xs):
    values = convolved(p["value"], xs).reshape(len(xs), HEADS, -1)
    b, c = np.split(convolved(p["key_query"], xs), 2, -1)
    steps, decays = steps_and_decays(p["decay"], xs)
    states = [0] * HEADS
    for t, x in enumerate(xs):
        y = []
        for h, value in enumerate(values[t]):
            states[h] = decays[t, h] * states[h] + steps[t, h] * np.outer(value, b[t])
            y.extend(states[h] @ c[t] + p["skip"][h] * value)
        yield dense(p["out"], rms_norm(p["norm"], y * silu(dense(p["gate"], x))))


def delta(p, xs):
    parts = (
        convolved(p[name], xs).reshape(len(xs), HEADS, -1) for name in ("query", "key", "value")
    )
    queries, keys, values = parts
    alpha, beta = steps_and_decays(p["decay"], xs)[1], expit(dense(p["strength"], xs))
    size = WIDTH // HEADS
    states = np.zeros((HEADS, size, size))
    for t, x in enumerate(xs):
        y = []
        for h in range(HEADS):
            q, k = (a[t, h] / np.sqrt(a[t, h] @ a[t, h] + 1e-6) for a in (queries, keys))
            erase = alpha[t, h] * (np.eye(size) - beta[t, h] * np.outer(k, k))
            states[h] = states[h] @ erase + beta[t, h] * np.outer(values[t, h], k)
            y.extend(rms_norm(p["norm"], states[h] @ q / np.sqrt(size)))
        yield dense(p["out"], y * silu(dense(p["gate"], x)))


def summed(p, xs):
    return np.hstack([np.cumsum(dense(p["project"], xs), 0) / np.sqrt(HORIZON), xs])


def maximised(p, xs):
    for t, x in enumerate(xs):
        yield np.hstack([dense(p["project"], xs[:t]).max(0, initial=0), x])


def pushdown(p, xs):
    empty = np.zeros_like(p["pushed"]["bias"])
    cells = [empty] * WINDOW
    for x in xs:
        outcomes = [dense(p["pushed"], x), *cells[:-1]], [*cells[1:], empty], cells
        cells = list(np.tensordot(softmax(dense(p["moves"], x)), outcomes, 1))
        yield np.hstack([cells[0], x])


def traced(p, xs):
    for t, x in enumerate(xs):
        yield np.hstack([2 * np.tanh(0.8 ** np.arange(t, -1, -1) @ xs[: t + 1] / 3), x])


def attend(p, xs):
    size = WIDTH // HEADS
    q, k, v = dense(p["query_key_value"], xs).reshape(-1, 3, HEADS, size).swapaxes(0, 1)
    bias = p.get("age_bias", np.zeros(HEADS * WINDOW)).reshape(HEADS, WINDOW)
    if "age_bias" not in p:
        angles = np.arange(len(xs))[:, None, None] / 10_000 ** (np.arange(0, size, 2) / size)
        q, k = (
            (a[..., : size // 2] + 1j * a[..., size // 2 :]) * np.exp(1j * angles) for a in (q, k)
        )
    for t in range(len(xs)):
        seen, y = np.arange(max(t - WINDOW + 1, 0), t + 1), []
        for h in range(HEADS):
            scores = (k[seen, h].conj() @ q[t, h]).real / np.sqrt(size) + bias[h, t - seen]
            y.extend(softmax(scores) @ v[seen, h])
        yield dense(p["merge"], np.array(y))


def lone_block(p, xs):
    xs = dense(p["embed"], xs)
    xs += list(attend(p, layer_norm(p["attention_norm"], xs)))
    hidden = np.maximum(dense(p["mlp"]["Dense_0"], layer_norm(p["mlp_norm"], xs)), 0)
    return xs + dense(p["mlp"]["Dense_1"], hidden)


def stacked(memory):
    def blocks(p, xs):
        xs = dense(p["embed"], xs)
        for block in (p[name] for name in sorted(p) if name.startswith("blocks")):
            xs += list(memory(block["memory"], rms_norm(block["memory_norm"], xs)))
            normed = rms_norm(block["mlp_norm"], xs)
            xs += dense(
                block["down"], silu(dense(block["gate"], normed)) * dense(block["up"], normed)
            )
        return rms_norm(p["norm"], xs)

    return blocks


def module_of(memory, inputs=3, **table):
    table = {"width": WIDTH, "heads": HEADS, "window": WINDOW, "encoder_layers": 0} | table
    config = NetworkConfig.for_memory(memory)(memory=memory, **table)
    return make_trunk(config, inputs, HORIZON).memory


def init(module):
    x = jnp.zeros(module.inputs)
    return module.init(KEY, method=lambda m: m.read(m.update(m.initial(), x)))


def drawn(module, random):
    def draw(path, like):
        slow = -2.0 * (path[-1].key == "log_rate")  # So that a state outlasts a chunk.
        return np.float32(slow + 0.5 * random.standard_normal(like.shape))

    return jax.tree.map_with_path(draw, jax.eval_shape(lambda: init(module)))


def by_steps(module, params, memory, x, first):
    def step(memory, given):
        memory = module.apply(params, module.emptied(memory, given[1]), given[0], method="update")
        return memory, module.apply(params, memory, method="read")

    return jax.lax.scan(step, memory, (x, first))


@pytest.mark.parametrize(
    ("memory", "table", "equations", "on_cpu"),
    [
        ("min_gru", {"layers": 2}, stacked(min_gru), True),
        ("min_gru", {}, min_gru, False),
        ("lru", {"inputs": WIDTH}, lru, True),
        ("lru", {}, lru, False),
        ("mamba", {"state_size": 3}, mamba, True),
        ("mamba", {"state_size": 3, "convolution": 1}, mamba, False),
        ("delta", {}, delta, True),
        ("delta", {"convolution": 2}, delta, False),
        ("aggregate", {}, summed, True),
        ("aggregate", {"pooling": "max"}, maximised, True),
        ("pushdown", {"cell_size": 2}, pushdown, True),
        ("trace", {"decay": 0.8, "scale": 3.0}, traced, True),
        ("transformer", {}, lone_block, True),
        ("transformer", {"layers": 1, "positions": "rotary"}, stacked(attend), False),
    ],
)
def test_steps_and_both_parallel_forms_follow_the_equations(
    monkeypatch, memory, table, equations, on_cpu
):
    monkeypatch.setattr(hardware, "on_cpu", lambda: on_cpu)
    module, random = module_of(memory, **table), np.random.default_rng(0)
    params, x = drawn(module, random), random.standard_normal((80, 3, module.inputs), np.float32)
    starts = [[4, 20, 21, 68], [9, 73], []]
    first = np.array([[t in own for own in starts] for t in range(80)])

    @jax.jit
    def outputs(params, x, first):
        memory = jax.vmap(module.initial, axis_size=3)()
        memory, early = by_steps(module, params, memory, x[:4], first[:4])
        memory, middle = module.apply(params, memory, x[4:75], first[4:75], method="unroll")
        memory, late = module.apply(params, memory, x[75:], None, method="unroll")
        return jnp.concatenate([early, middle, late])

    found = np.asarray(outputs(params, x, first))
    exact = jax.tree.map(np.float64, params.get("params"))
    for i, own in enumerate(starts):
        wanted = [y for episode in np.split(x[:, i], own) for y in equations(exact, episode)]
        np.testing.assert_allclose(found[:, i], wanted, atol=2e-4, rtol=1e-3)

    x[:21, 0] = x[:21, 1]
    np.testing.assert_array_equal(outputs(params, x, first)[21:, 0], found[21:, 0])


@pytest.mark.slow
@pytest.mark.parametrize("on_cpu", [True, False])
@pytest.mark.parametrize(
    "memory", ["min_gru", "lru", "mamba", "delta", "transformer", "aggregate", "pushdown", "trace"]
)
def test_the_built_in_memories_pass_the_users_check(monkeypatch, memory, on_cpu):
    monkeypatch.setattr(hardware, "on_cpu", lambda: on_cpu)
    check_memory(memory, width=WIDTH, inputs=3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("window", "resets", "layers"), [(5, True, None), (30, True, 1), (30, False, None)]
)
def test_attention_in_pieces_has_the_values_and_gradients_of_its_steps(
    monkeypatch, window, resets, layers
):
    monkeypatch.setattr(stack, "_LONG", 8)
    monkeypatch.setattr(stack, "_CPU_STEPS", 26)
    monkeypatch.setattr(attention, "_CPU_SCORES", 1)
    monkeypatch.setattr(attention, "_LEAST_BLOCK", 8)
    module, random = (
        module_of("transformer", window=window, layers=layers),
        np.random.default_rng(0),
    )
    params, x = drawn(module, random), random.standard_normal((13, 4, 3), np.float32)
    first = random.random((13, 4)) < 0.2 * resets
    empty = jax.vmap(module.initial, axis_size=4)()

    def derivatives(form):
        def loss(params):
            memory, outputs = form(params)
            kept = sum(x[1].mean() for x in jax.tree.leaves(module.state_of(memory)) if x.ndim == 2)
            return jnp.sin(outputs).mean() + kept

        return jax.jit(jax.value_and_grad(loss))(params)

    starts = first if resets else None
    found = derivatives(lambda p: module.apply(p, empty, x, starts, method="unroll"))
    wanted = derivatives(lambda p: by_steps(module, p, empty, x, first))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), found, wanted)


def test_a_step_writes_one_slot_of_the_ring_and_probes_see_it_in_order():
    module, random = module_of("transformer"), np.random.default_rng(0)
    params, x = drawn(module, random), random.standard_normal((9, 3), np.float32)
    update = jax.jit(lambda cache, x: module.apply(params, cache, x, method="update"))
    cache, written = module.initial(), []
    for t in range(9):
        before, cache = cache, update(cache, x[t])
        (changed,) = np.nonzero(np.any(np.asarray(cache.keys) != np.asarray(before.keys), 1))
        assert changed.tolist() == [t % WINDOW]
        written.append(np.asarray(cache.keys)[t % WINDOW])
    ordered = jax.jit(transformer.oldest_first)(cache)
    np.testing.assert_array_equal(ordered.keys, written[-WINDOW:])
    # Run folders hold caches in that order, with no mark on the newest step.
    np.testing.assert_array_equal(ordered.filled, np.ones(WINDOW))
    np.testing.assert_allclose(update(ordered, x[0]).output, update(cache, x[0]).output, atol=1e-5)


@pytest.mark.slow
def test_the_delta_rule_stays_exact_when_a_key_repeats():
    module = module_of("delta", convolution=1)
    params, x = drawn(module, np.random.default_rng(0)), np.ones((32, 1, 3), np.float32)
    params["params"]["strength"]["kernel"][:], params["params"]["decay"]["log_rate"][:] = 5, -20
    empty = jax.vmap(module.initial, axis_size=1)()
    found = jax.jit(lambda: module.apply(params, empty, x, None, method="unroll")[1])()
    np.testing.assert_allclose(found[:, 0], list(delta(params["params"], x[:, 0])), atol=1e-5)


@pytest.mark.parametrize("memory", ["min_gru", "lru", "mamba", "delta", "transformer"])
def test_only_linear_maps_have_two_axes_since_muon_takes_those_for_matrices(memory):
    shapes = jax.eval_shape(lambda: init(module_of(memory, layers=1, window=5)))
    for path, leaf in jax.tree.leaves_with_path(shapes):
        if leaf.ndim == 2:
            assert path[-1].key == "kernel" and leaf.shape[0] in (3, WIDTH, 2 * WIDTH), path


def test_the_lru_starts_on_its_ring_with_a_state_of_its_inputs_variance():
    module = module_of("lru", width=512, min_radius=0.8, max_radius=0.99, max_phase=0.3)
    p = jax.tree.map(np.asarray, jax.jit(lambda: init(module))()["params"])
    squared, phase = np.exp(-2 * np.exp(p["log_rate"])), np.exp(p["log_phase"])
    quartiles = np.linspace(0, 1, 5)
    np.testing.assert_allclose(
        np.quantile(squared, quartiles), np.linspace(0.64, 0.98, 5), atol=0.02
    )
    np.testing.assert_allclose(np.quantile(phase, quartiles), 0.3 * quartiles, atol=0.02)
    np.testing.assert_allclose(np.exp(2 * p["log_gain"]), 1 - squared, atol=1e-5)
