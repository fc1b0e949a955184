import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metaopt
from metaopt._utils.promotion import lenient_promotion
from metaopt.config.catalogue import load_experiment
from metaopt.learners.optimiser import Optimiser


@pytest.mark.parametrize(
    ("method", "step"),
    [("sgd", 0.05), (optax.sgd, 0.05), (optax.sgd(0.3), 0.15), ("optax:sign_sgd", 0.1)],
)
def test_any_optax_transformation_follows_the_clipping(method, step):
    optimiser, params = Optimiser({"all": ("w",)}, 0.5, method=method), {"w": jnp.ones(1)}
    after, _ = optimiser.apply_gradients(
        params, {"w": jnp.full(1, 7.0)}, optimiser.init(params), {"all": 0.1}
    )
    assert after["w"] == pytest.approx(1 - step)


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("adamm", "Did you mean"),
        ("muon", "'optax.contrib:muon'"),
        ("q", "from: adabelief"),
        ("math:sqrt", "gave 1.0"),
        (3, "must be an"),
    ],
)
def test_other_optimisers_are_refused(method, message):
    with pytest.raises(metaopt.UsageError, match=message):
        Optimiser({"all": ("w",)}, 0.5, method=method).init({"w": jnp.ones(1)})


@pytest.mark.parametrize("size", [3, 100])
def test_adam_steps_as_optaxs_with_and_without_clipping(size):
    random, optimiser = np.random.default_rng(0), Optimiser({"all": ("w", "b")}, 1.0)
    plain = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.1))
    params = expected = {"w": np.zeros((size, 2), np.float32), "b": np.zeros(1, np.float32)}
    state, plain_state = optimiser.init(params), plain.init(params)
    step, plain_step = jax.jit(optimiser.apply_gradients_by_group), jax.jit(plain.update)
    for scale in (0.0, 5.0, 0.01):
        gradients = {k: np.float32(random.normal(0, scale, x.shape)) for k, x in params.items()}
        params, state, norms = step(params, {"all": gradients}, state, {"all": 0.1})
        with lenient_promotion():
            updates, plain_state = plain_step(gradients, plain_state)
        expected = {k: x + np.asarray(updates[k]) for k, x in expected.items()}
        whole = np.append(gradients["w"], gradients["b"])
        assert norms["all"] == pytest.approx(np.linalg.norm(whole), rel=1e-5)
    for name, value in expected.items():
        np.testing.assert_allclose(params[name], value, atol=1e-6)


def orthogonalised(matrix):
    """Five Newton-Schulz steps on the singular values, with the coefficients of Jordan et al."""
    left, values, right = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return left * values @ right


def test_a_weight_matrix_steps_along_its_orthogonalised_nesterov_momentum():
    """The fast control recipes take Muon from optax, so its defaults are part of them."""
    rate, decay, random = 0.1, 0.95, np.random.default_rng(0)
    method = load_experiment("hopper/ais_fast").learner.optimiser
    optimiser = Optimiser({"all": ("kernel",)}, max_gradient_norm=1e9, method=method)
    expected, momentum = random.normal(size=(3, 12)), 0.0
    params = {"kernel": jnp.asarray(expected, jnp.float32)}
    state = optimiser.init(params)
    for step, gradient in enumerate(random.normal(size=(3, 3, 12)), 1):
        given = {"kernel": jnp.asarray(gradient, jnp.float32)}
        params, state = optimiser.apply_gradients(params, given, state, {"all": rate})
        momentum = decay * momentum + (1 - decay) * gradient
        ahead = decay * momentum / (1 - decay ** (step + 1))
        ahead += (1 - decay) * gradient / (1 - decay**step)
        expected = expected - rate * np.sqrt(12 / 3) * orthogonalised(ahead)
    np.testing.assert_allclose(params["kernel"], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "changes", "scale"),
    [
        ("bernoulli_uniform/fast", {"learner.optimiser": "optax.contrib:muon"}, 2),
        ("bernoulli_uniform/fast", {"learner.optimiser": lambda x: optax.contrib.muon(x)}, 2),
        ("switching_ptw/fast", {"task": "switching_coin"}, 2),
        ("switching_ptw/fast", {}, 1),  # As it was tuned and recorded.
    ],
)
def test_a_recurrent_kernels_step_is_scaled_by_its_true_axes(name, changes, scale):
    """An LSTM's hidden kernel has four outputs for each input, so the scale is √4."""
    learner = metaopt.make_learner(name, changes | {"network.width": 3})
    optimiser = learner.config.make_optimiser({"all": ("trunk",)}, 1e9)
    random = np.random.default_rng(0)
    shapes = jax.eval_shape(learner.agent.init, jax.random.key(0))
    params = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
    gradients = jax.tree.map(lambda x: random.normal(size=x.shape).astype(x.dtype), shapes)
    step = jax.jit(
        lambda: optimiser.apply_gradients(params, gradients, optimiser.init(params), {"all": 1})
    )

    def hidden(tree):
        return tree["trunk"]["params"]["memory"]["kernels"]["hidden"]

    expected = -scale * orthogonalised(hidden(gradients))
    np.testing.assert_allclose(hidden(step()[0]), expected, atol=1e-3)
