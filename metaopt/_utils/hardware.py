"""Whether code is being compiled for a CPU, whose caches and registers call for other layouts."""

import jax


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"
