"""The fast control recipes take Muon from optax, so a change of its defaults would change them."""

import jax.numpy as jnp
import numpy as np

from metaopt.learners.optimiser import Optimiser
from metaopt.training.catalogue import load_experiment


def orthogonalised(matrix):
    """Five Newton-Schulz steps on the singular values, with the coefficients of Jordan et al."""
    left, values, right = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return left * values @ right


def test_a_weight_matrix_steps_along_its_orthogonalised_nesterov_momentum():
    rate, decay, random = 0.1, 0.95, np.random.default_rng(0)
    method = load_experiment("hopper/ais_fast").learner.optimiser
    optimiser = Optimiser({"all": ("kernel",)}, max_gradient_norm=1e9, method=method)
    expected, momentum = random.normal(size=(3, 12)), 0.0
    params = {"kernel": jnp.asarray(expected, jnp.float32)}
    state = optimiser.init(params)
    for step, gradient in enumerate(random.normal(size=(3, 3, 12)), 1):
        given = {"kernel": jnp.asarray(gradient, jnp.float32)}
        params, state = optimiser.descend(params, given, state, {"all": rate})
        momentum = decay * momentum + (1 - decay) * gradient
        ahead = decay * momentum / (1 - decay ** (step + 1))
        ahead += (1 - decay) * gradient / (1 - decay**step)
        expected = expected - rate * np.sqrt(12 / 3) * orthogonalised(ahead)
    np.testing.assert_allclose(params["kernel"], expected, atol=1e-4)
