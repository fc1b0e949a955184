import importlib.util
import os
import re
import subprocess
import sys
import types
from pathlib import Path

import jax
import pytest

from metaopt._utils.promotion import lenient_promotion
from metaopt.cli.main import collect_garbage_rarely

pytest_plugins = ["tests.run_fixtures"]

collect_garbage_rarely()  # It saves a seventh of the tests' time.
# Two devices, as the command line sets up on two cores, so that sharding is always exercised.
jax.config.update("jax_num_cpu_devices", 2)
# An implicit broadcast or cast in our code is an error.
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers share a GPU.
# The tolerances are float32's, not those of an accelerator's quick matrix products.
ACCELERATED = any(importlib.util.find_spec(name) for name in ("jax_plugins", "libtpu"))
if ACCELERATED:
    jax.config.update("jax_default_matmul_precision", "highest")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cpu") and jax.default_backend() != "cpu":
        pytest.skip("it is about what happens on a CPU")


def pytest_configure(config):
    """Make compilation cheap, in subprocesses too: it is most of what most tests cost."""
    if config.option.markexpr in ("not slow", "slow and not learning") and not ACCELERATED:
        flags = (
            "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters",
            "--xla_cpu_parallel_codegen_split_count=1",  # The other workers fill the cores.
        )
        os.environ["XLA_FLAGS"] = " ".join((*flags, os.environ.get("XLA_FLAGS", "")))
        os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
        jax.config.update("jax_disable_most_optimizations", True)
    if hasattr(config, "cache"):  # Shared by the workers, and apart from the user's own.
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(config.cache.mkdir("jax")))
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"
        jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


@pytest.fixture
def lenient():
    """For tests that call a library which broadcasts or casts implicitly."""
    with lenient_promotion():
        yield


@pytest.fixture
def optimised():
    """For the few tests that cost more to run than to compile."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture(scope="session")
def fit():
    """A user's own loop: all of a learner's updates, giving the state and stacked metrics."""

    def run(learner, key):
        keys = jax.random.split(jax.random.fold_in(key, 1), learner.updates)
        return jax.lax.scan(lambda state, key: learner.step(key, state), learner.init(key), keys)

    return run


@pytest.fixture
def launch():
    """Start a script of launch/ in a process of its own, which ends with the test."""
    started = []

    def start(command, *flags, devices=2, **options):
        script = Path(__file__).parents[1] / "launch" / f"{command}.py"
        process = subprocess.Popen(
            [sys.executable, script, *flags],
            env=os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)},
            text=True,
            **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options,
        )
        started.append(process)
        return process

    yield start
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture
def run_examples(tmp_path, monkeypatch, lenient):
    """Run a page's Python blocks in order. A block under a `file` comment is saved as that file."""
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", module)
    block = re.compile(r"(?:<!-- file: (\S+) -->\n)?^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)

    def run(text, page):
        for name, kind, code in block.findall(text):
            if name:
                Path(name).write_text(code, encoding="utf-8")
            elif kind == "python":
                if "gymnax" in code:
                    pytest.importorskip("gymnax")
                exec(compile(code, page, "exec"), vars(module))

    return run
