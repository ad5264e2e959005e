"""Makes the package, the workloads and the census importable, and gives each test the command."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

sys.path[:0] = [str(Path(__file__).parents[2] / f) for f in ("python", "bench/workloads", "tests/census")]
sys.path.append(str(Path(__file__).parents[1] / "python"))
pytest.register_assert_rewrite("command", "following", "killing")

from command import Command  # noqa: E402
from seeding import seeded  # noqa: E402, F401


@pytest.fixture
def tegula(tmp_path):
    return Command(tmp_path)


@pytest.fixture(scope="session")
def newest_onnx(tmp_path_factory):
    """The folder that newest_onnx.py fills."""
    environment = Path(os.environ.get("TEGULA_NEWEST_ONNX", Path.home() / ".cache/tegula/newest-onnx"))
    assert (environment / "bin/python").exists(), f"{environment} is missing; '.ci/run parity' makes it"
    folder = tmp_path_factory.mktemp("newest_onnx")
    script = Path(__file__).with_name("newest_onnx.py")
    subprocess.run([environment / "bin/python", "-I", script, folder], check=True)
    return folder
