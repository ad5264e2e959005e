"""A fixture for the conftest.py of each folder of Python tests."""

import sys

import numpy as np
import pytest


@pytest.fixture(autouse=True)
def seeded():
    """A test draws the same numbers whichever ran before it. Some files need no PyTorch."""
    np.random.seed(0)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)
