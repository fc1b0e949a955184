import os
import subprocess
import sys

PROGRAM = """
from metaopt.cli.compilation_cache import cache_compiled_programs
cache_compiled_programs()
import jax, pathlib

def double(x):
    return 2 * x

for _ in range(2):
    jax.clear_caches()
    jax.jit(double)(1.0)
    (entry,) = pathlib.Path(jax.config.jax_compilation_cache_dir).glob("jit_double-*-cache")
    print(entry.stat().st_size)
    entry.write_bytes(entry.read_bytes()[:20])
"""


def test_a_damaged_entry_is_replaced(tmp_path):
    env = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    env |= {"XDG_CACHE_HOME": str(tmp_path), "JAX_PLATFORMS": "cpu"}
    done = subprocess.run([sys.executable, "-c", PROGRAM], env=env, capture_output=True, text=True)
    assert "Error" not in done.stderr
    assert [int(size) > 20 for size in done.stdout.split()] == [True, True]
