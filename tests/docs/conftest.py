"""Makes the files that the manual speaks of, and the environment of someone who has installed Tegula."""

import os
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from pages import ROOT
from torch import nn

BUILD = Path(os.environ.get("TEGULA_BUILD", ROOT / "build")).resolve()


def export(model, example, path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(model, (example,), path, dynamo=False, do_constant_folding=False)


@pytest.fixture(scope="session")
def environment(tmp_path_factory):
    prefix = tmp_path_factory.mktemp("prefix")
    subprocess.run(["cmake", "--install", BUILD, "--prefix", prefix], check=True, capture_output=True)
    libraries = next(prefix.rglob("libtegula.so")).parent
    return os.environ | {
        "PATH": os.pathsep.join([str(prefix / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PKG_CONFIG_PATH": str(libraries / "pkgconfig"),
        "CMAKE_PREFIX_PATH": str(prefix),
        "LD_LIBRARY_PATH": str(libraries),
        "PYTHONPATH": str(ROOT / "python"),
        "TEGULA_BUILD": str(BUILD),
        "XDG_CACHE_HOME": str(prefix / "cache"),
        # More ranks than cores, for Open MPI 4 and 5, and as root.
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
        "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_pml": "ob1",
        "OMPI_MCA_btl": "self,vader",
    }


@pytest.fixture(scope="session")
def samples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("samples")
    random = np.random.default_rng(0)
    torch.manual_seed(0)

    images, labels = random.random((256, 1, 28, 28), np.float32), random.integers(10, size=256)
    np.savez(folder / "train.npz", x=images, y=labels)
    np.savez(folder / "test.npz", x=images[:50], y=labels[:50])
    np.save(folder / "images.npy", images)
    np.save(folder / "labels.npy", labels)
    layers = nn.Flatten(), nn.Linear(784, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU()
    layers += nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 10)
    export(nn.Sequential(*layers), torch.tensor(images[:32]), folder / "model.onnx")
    weights = ["train", "mlp", "--steps", "0", "--save", folder / "weights.safetensors"]
    subprocess.run([BUILD / "tegula", *weights], check=True, capture_output=True)

    tokens = random.integers(256, size=(128, 129))
    np.savez(folder / "tokens.npz", x=tokens[:, :-1], y=tokens[:, 1:])

    rows = [
        ",".join(f"{x:.1f}" for x in random.random(4)) + "," + name for name in ["setosa", "virginica"] * 32
    ]
    (folder / "iris.csv").write_text("\n".join(["a,b,c,d,species", *rows, ""]))
    export(nn.Linear(4, 2), torch.zeros(32, 4), folder / "net.onnx")

    (folder / "build").symlink_to(BUILD)
    shutil.copytree(ROOT / "examples", folder / "examples")
    return folder


@pytest.fixture
def folder(samples, tmp_path):
    """A page's own copy."""
    return shutil.copytree(samples, tmp_path / "page", symlinks=True)
