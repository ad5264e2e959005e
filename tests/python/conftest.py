"""Tests the checkout's package, against the library in $TEGULA_BUILD."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FOLDERS = [str(ROOT / "python"), str(ROOT / "bench" / "workloads"), str(Path(__file__).parent)]
sys.path[:0] = FOLDERS
os.environ["PYTHONPATH"] = os.pathsep.join(FOLDERS)
pytest.register_assert_rewrite(
    "command", "following_optimizers", "following_torch", "operator_cases", "twins"
)

from seeding import seeded  # noqa: E402, F401


@pytest.fixture
def medium():
    """The precision of matrix products."""
    torch = sys.modules["torch"]
    torch.set_float32_matmul_precision("medium")
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.fixture
def script(tmp_path):
    """Runs Python source in another process, and gives what it printed."""

    def run(source, *arguments, launcher=()):
        path = tmp_path / "script.py"
        path.write_text(textwrap.dedent(source))
        command = [*launcher, sys.executable, path, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run
