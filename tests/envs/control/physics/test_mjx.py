"""Each task compiles once here, as that takes tens of seconds."""

import jax
import pytest

from metaopt.envs.registry import make_env

pytest.importorskip("mujoco.mjx")

# Of |ours − Gymnasium| / (1 + |Gymnasium|), for (observation, reward).
TOLERANCES = {
    "half_cheetah": (3e-4, 5e-5),
    "hopper": (1e-4, 5e-5),
    "walker2d": (3e-4, 5e-5),
    "ant": (3e-3, 5e-5),
    "humanoid": (1e-3, 1e-4),
    "swimmer": (1e-4, 5e-5),
}
QUICK_COMPILATION = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}


@pytest.mark.slow  # Each takes half a minute to compile.
@pytest.mark.parametrize("task", TOLERANCES)
def test_steps_match_gymnasium_at_the_highest_precision(task, compare_with_gymnasium):
    env = make_env(task, backend="mjx")
    options = QUICK_COMPILATION if jax.default_backend() == "cpu" else {}
    errors, lowered = compare_with_gymnasium(env, 2, options)

    program = lowered.as_text()
    products = [line for line in program.splitlines() if "stablehlo.dot_general" in line]
    assert products
    assert all("precision = [HIGHEST, HIGHEST]" in line for line in products)
    assert "callback" not in program
    assert errors.observation < TOLERANCES[task][0]
    assert errors.reward < TOLERANCES[task][1]


def test_the_state_is_small_and_the_spec_is_the_native_one():
    env = make_env("half_cheetah", backend="mjx")
    leaves = jax.tree.leaves(jax.eval_shape(env.reset, jax.random.key(0))[0])
    assert sorted(leaf.size for leaf in leaves) == [1, 1, 1, 9, 9, 9]
    assert not any(leaf.weak_type for leaf in leaves)
    assert env.backend == "mjx"
    assert env.spec == make_env("half_cheetah", backend="native").spec
