"""The lowest versions that pyproject.toml allows really work."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
UV = Path(sys.executable).with_name("uv")


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info >= (3, 13), reason="NumPy 2.0 has no wheel for this Python")
def test_the_quick_tests_pass_with_the_lowest_versions(tmp_path):
    python = tmp_path / "venv" / "bin" / "python"
    subprocess.run(
        [UV, "venv", "--quiet", "--python", sys.executable, tmp_path / "venv"], check=True
    )
    install = [UV, "pip", "install", "--quiet", "--python", python, "--resolution=lowest-direct"]
    extras = "control,warp,video,adapters,test"
    subprocess.run([*install, "--editable", f"{ROOT}[{extras}]"], check=True)
    oldest = "import numpy, scipy; print(numpy.__version__, scipy.__version__)"
    assert subprocess.check_output([python, "-c", oldest], text=True).split() == ["2.0.0", "1.14.0"]
    environment = {name: value for name, value in os.environ.items() if "PYTEST" not in name}
    suite = [python, "-m", "pytest", "--numprocesses=auto", "--dist=worksteal", "-q", "--tb=short"]
    assert subprocess.run(suite, cwd=ROOT, env=environment).returncode == 0
