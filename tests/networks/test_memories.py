import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import metaopt
from metaopt.agents.network import NetworkAgent
from metaopt.networks import recurrent
from metaopt.networks.config import NetworkConfig
from metaopt.networks.layers import Mlp
from metaopt.networks.lstm import Lstm
from metaopt.types import Box, Discrete, Percept, Spec

KEY = jax.random.key(0)
SPEC = Spec(observation=Box((3,)), action=Discrete(2), horizon=9)
RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def random_like(shapes):
    return jax.tree.map(lambda x: 0.4 * normal(*x.shape), shapes)


def percepts(first):
    shape = first.shape
    return Percept(normal(*shape, 3), RANDOM.integers(2, size=shape), normal(*shape), first)


def assert_close(found, wanted):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-4, rtol=1e-3), found, wanted)


CHANGE = {"sees_change": True}


@pytest.mark.parametrize(
    ("memory", "symbols", "batch", "settings"),
    [
        *(
            (memory, False, 3, {})
            for memory in (
                "lstm",
                "gru",
                "rnn",
                "window",
                "transformer",
                "ssm",
                "none",
                "flax.linen:MGUCell",
            )
        ),
        ("lstm", False, 9, {}),
        ("gru", False, 9, {}),
        ("lstm", True, 9, {}),
        ("window", True, 3, {}),
        ("gru", False, 3, CHANGE),
        ("none", True, 3, CHANGE),
        ("none", False, 3, {"lags": 2}),
    ],
)
def test_the_whole_sequence_path_equals_stepping(memory, symbols, batch, settings):
    sees = {"sees_action": not symbols, "sees_reward": not symbols} | settings
    spec = metaopt.make_env("bernoulli_uniform").spec if symbols else SPEC
    agent = NetworkAgent(spec, NetworkConfig(memory=memory, width=8, window=4, **sees))
    params = random_like(jax.eval_shape(agent.init, KEY))
    direction = jax.tree.map(lambda x: x / 4, random_like(params))
    first = np.zeros((12, batch), bool)
    first[0], first[5, 0], first[6, 0], first[3, 1] = True, True, True, True
    inputs = percepts(first)
    if symbols:
        inputs = inputs._replace(observation=inputs.action)

    def stepping(params):
        def step(memory, percept):
            fresh = agent.initial_memory()
            memory = jax.tree.map(lambda a, b: jnp.where(percept.first, a, b), fresh, memory)
            memory = agent.observe(params, KEY, memory, percept)
            return memory, agent.features(params, memory)

        return jax.vmap(lambda p: jax.lax.scan(step, agent.initial_memory(), p)[1], 1, 1)(inputs)

    def in_two_parts(params):
        memory = jax.vmap(agent.initial_memory, axis_size=batch)()
        memory, early = agent.unroll(params, memory, jax.tree.map(lambda x: x[:7], inputs))
        _, late = agent.unroll(params, memory, jax.tree.map(lambda x: x[7:], inputs), resets=False)
        return jnp.concatenate([early, late])

    def values_and_gradients(path):
        features, pull_back = jax.vjp(path, params)
        return features, pull_back(jnp.cos(features)), jax.jvp(path, (params,), (direction,))[1]

    found, wanted = (
        jax.jit(values_and_gradients, static_argnums=0)(path) for path in (in_two_parts, stepping)
    )
    assert np.std(wanted[0]) > 0.01
    assert_close(found, wanted)


def test_the_change_is_of_the_observation_alone_and_never_spans_two_episodes():
    bare = {"memory": "none", "encoder_layers": 0, "decoder_layers": 0}
    agent = NetworkAgent(SPEC, NetworkConfig(sees_change=True, sees_reward=True, **bare))
    inputs = percepts(np.arange(6)[:, None] % 4 == 0)
    memory = jax.vmap(agent.initial_memory, axis_size=1)()
    _, features = agent.unroll(agent.init(KEY), memory, inputs)
    seen, rewards = inputs.observation[:, 0], inputs.reward[:, 0]
    for t in range(6):
        change = np.zeros(3) if t in (0, 4) else np.arcsinh(10 * (seen[t] - seen[t - 1])) / 2
        assert_close(features[t, 0], np.concatenate([seen[t], [rewards[t]], change]))


def joined(kernels):
    return jnp.concatenate([kernels["input"], kernels["hidden"]], axis=1).T


def as_flax_lstm(kernel, bias, inputs):
    bias = jnp.split(bias, 4)
    bias[1] += 1
    cell = {}
    for gate, weights, offset in zip("ifgo", jnp.split(kernel, 4, 1), bias, strict=True):
        cell[f"i{gate}"] = {"kernel": weights[:inputs]}
        cell[f"h{gate}"] = {"kernel": weights[inputs:], "bias": offset}
    return cell


def as_flax_gru(kernel, bias, inputs):
    cell = {}
    for gate, weights, offset in zip(
        "rzn", jnp.split(kernel, 3, 1), jnp.split(bias, 3), strict=True
    ):
        cell[f"i{gate}"] = {"kernel": weights[:inputs], "bias": offset}
        cell[f"h{gate}"] = {"kernel": weights[inputs:]}
    cell["hn"]["bias"] = jnp.zeros(len(bias) // 3)
    return cell


def as_flax_rnn(kernel, bias, inputs):
    return {"i": {"kernel": kernel[:inputs], "bias": bias}, "h": {"kernel": kernel[inputs:]}}


@pytest.mark.parametrize(
    ("ours", "theirs", "convert", "batch"),
    [
        (Lstm, nn.LSTMCell, as_flax_lstm, 2),
        (Lstm, nn.LSTMCell, as_flax_lstm, 9),  # A wider batch takes another path.
        (recurrent.Gru, nn.GRUCell, as_flax_gru, 9),
        (recurrent.Gru, nn.GRUCell, as_flax_gru, 2),
        (recurrent.Rnn, nn.SimpleCell, as_flax_rnn, 2),
        (recurrent.Rnn, nn.SimpleCell, as_flax_rnn, 9),
    ],
)
def test_values_and_gradients_equal_the_plain_flax_cell(ours, theirs, convert, batch):
    module, size = ours(inputs=3, width=5), 5 * ours.gate_count
    kernels = {"input": 0.5 * normal(size, 3), "hidden": 0.5 * normal(size, 5)}
    params = {"kernels": kernels, "bias": normal(size)}
    memory = jax.tree.map(lambda x: normal(batch, *x.shape), module.initial())
    x, weights = normal(6, batch, 3), normal(6, batch, 5)

    def tuned(params, memory, x):
        return (
            weights * module.apply({"params": params}, memory, x, None, method="unroll")[1]
        ).sum()

    def plain(params, memory, x):
        cell = {"params": convert(joined(params["kernels"]), params["bias"], inputs=3)}
        return (
            weights * jax.lax.scan(lambda c, x: theirs(5).apply(cell, c, x), memory, x)[1]
        ).sum()

    assert_close(
        *(jax.jit(jax.value_and_grad(f, (0, 1, 2)))(params, memory, x) for f in (tuned, plain))
    )


@pytest.mark.parametrize("memory", ["window", "transformer"])
def test_a_window_sees_exactly_its_last_steps(memory):
    agent = NetworkAgent(SPEC, NetworkConfig(memory=memory, width=8, window=3, activation="tanh"))
    params, inputs = random_like(jax.eval_shape(agent.init, KEY)), percepts(np.zeros((6, 1), bool))

    def last(observation):
        memory = jax.vmap(agent.initial_memory, axis_size=1)()
        return agent.unroll(params, memory, inputs._replace(observation=observation))[1][-1].sum()

    influence = np.abs(jax.jit(jax.grad(last))(inputs.observation)).sum((1, 2))
    np.testing.assert_array_equal(influence > 0, [0, 0, 0, 1, 1, 1])


def test_the_paper_initialises_with_a_truncated_normal_of_one_over_root_inputs():
    params = jax.jit(metaopt.make_learner("bandit_bernoulli_uniform/paper").agent.init)(KEY)
    trunk = params["trunk"]["params"]
    assert joined(trunk["memory"]["kernels"]).shape == (512, 1024)
    for kernel in (joined(trunk["memory"]["kernels"]), trunk["decoder"]["Dense_0"]["kernel"]):
        scaled = np.asarray(kernel) * np.sqrt(len(kernel))
        assert scaled.std() == pytest.approx(1, abs=0.02)
        assert np.abs(scaled).max() <= 2.001 / stats.truncnorm(-2, 2).std()


@pytest.mark.parametrize(
    ("task", "outputs", "x", "wanted"),
    [
        ("bernoulli_uniform", [0.7], 1, -np.log1p(np.exp(-0.7))),
        ("categorical_uniform", np.log([1, 2, 5]), 2, np.log(5 / 8)),
        ("gaussian_standard", [0.3, np.log(4)], 1.0, stats.norm(0.3, 0.5).logpdf(1)),
        ("exponential_broad", np.log([3, 2]), 1.5, stats.lomax(3, scale=2).logpdf(1.5)),
    ],
)
def test_outputs_are_parametrised_as_in_the_paper(task, outputs, x, wanted):
    agent = metaopt.make_learner(f"{task}/paper").agent
    params = random_like(jax.eval_shape(agent.init, KEY))
    params["actor"]["params"]["Mlp_0"]["Dense_0"]["bias"] = np.float32(outputs)
    assert agent.decision(params, jnp.zeros(32)).log_prob(x) == pytest.approx(wanted, abs=1e-5)


@pytest.mark.parametrize(("inputs", "outputs"), [(3, 5), (5, 3)])
def test_a_dense_layer_on_many_rows_equals_the_plain_one(inputs, outputs):
    x, ours = normal(30, 10, inputs), Mlp(0, 1, outputs=outputs)
    params = ours.init(KEY, x)["params"]

    def tuned(params, x):
        return jnp.sin(ours.apply({"params": params}, x)).mean()

    def plain(params, x):
        return jnp.sin(nn.Dense(outputs).apply({"params": params["Dense_0"]}, x)).mean()

    def derivatives(f):
        gradient = jax.value_and_grad(f, (0, 1))
        return jax.jit(lambda: jax.jvp(gradient, (params, x), (params, x)))()

    assert_close(derivatives(tuned), derivatives(plain))


@pytest.mark.slow
def test_a_transformer_at_a_horizon_of_2000_needs_under_3_gb():
    settings = {"env.horizon": 2000, "network.memory": "transformer", "learner.batch_size": 128}
    learner = metaopt.make_learner("bernoulli_uniform/fast", settings)
    with jax.numpy_dtype_promotion("standard"):  # distrax multiplies floats by integer outcomes.
        program = jax.jit(learner.step).lower(KEY, jax.eval_shape(learner.init, KEY)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 3e9


@pytest.mark.parametrize("memory", ["lstm", "gru"])
def test_gradients_hold_under_vmap_shard_map_and_a_second_derivative(memory):
    agent = NetworkAgent(SPEC, NetworkConfig(memory=memory, width=4, activation="tanh"))
    params, inputs = random_like(jax.eval_shape(agent.init, KEY)), percepts(np.zeros((4, 64), bool))
    empty = jax.vmap(agent.initial_memory, axis_size=64)()

    def total(scale):
        scaled = jax.tree.map(lambda x: scale * x, params)
        return jnp.sin(agent.unroll(scaled, empty, inputs)[1]).mean()

    each = jax.P("seed")
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("seed",))
    sharded = jax.shard_map(
        jax.vmap(jax.value_and_grad(jax.grad(total))),
        mesh=mesh,
        in_specs=each,
        out_specs=each,
        check_vma=False,
    )
    slopes, curvatures = np.asarray(jax.jit(sharded)(np.float32([0.98, 1.0, 1.02])))
    assert curvatures[1] == pytest.approx((slopes[2] - slopes[0]) / 0.04, rel=0.01)
