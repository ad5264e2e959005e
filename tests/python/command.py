"""Runs the tegula command of the build that TEGULA_BUILD names."""

import json
import os
import subprocess
from pathlib import Path

PROGRAM = Path(os.environ.get("TEGULA_BUILD", Path(__file__).parents[2] / "build")).resolve() / "tegula"


class Command:
    def __init__(self, folder):
        self.folder = folder
        self.stderr = ""

    def run(self, *arguments):
        done = subprocess.run(
            [PROGRAM, *map(str, arguments)], cwd=self.folder, capture_output=True, text=True, timeout=600
        )
        self.stderr = done.stderr
        return done

    def __call__(self, *arguments):
        """The JSON results of a call that must succeed."""
        done = self.run(*arguments, "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def fails(self, *arguments, status=2):
        """The message of a call that must fail."""
        done = self.run(*arguments)
        assert done.returncode == status, done.stderr
        return done.stderr
