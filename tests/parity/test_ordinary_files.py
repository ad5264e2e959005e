"""Data as NumPy, PyTorch and the csv module really save it trains to the bits that a clean file gives."""

import csv
import gzip
import pickle
import struct
import zipfile

import numpy as np
import pytest
import safetensors.numpy
import torch
from command import Command

# Every type holds the whole numbers, and f16 the eighths.
WHOLE = np.random.default_rng(0).integers(0, 100, (12, 3))
EIGHTHS = (WHOLE / 8 - 5).astype(np.float32)
LABELS = np.arange(12) % 3
CLASSES = np.array(["ant", "bee", "élan"])
HEADER = ["width", "height, cm", "depth", "kind"]
INTEGERS = [kind + size for kind in "iu" for size in "1248"]
TRAIN = ["train", "tiny:width=3,classes=3", "--micro-batch", 4, "--epochs", 2, "--workers", 1]


def bits(tegula, *data):
    tegula(*TRAIN, *data, "--save", "trained.safetensors")
    weights = safetensors.numpy.load_file(tegula.folder / "trained.safetensors")
    return {name: weight.tobytes() for name, weight in weights.items()}


def npz_bits(tegula, x, y=LABELS, save=np.savez):
    save(tegula.folder / "données 1.npz", x=x, y=y)
    return bits(tegula, "--data", "données 1.npz")


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    tegula = Command(tmp_path_factory.mktemp("clean"))
    found = {"eighths": npz_bits(tegula, EIGHTHS), "whole": npz_bits(tegula, WHOLE.astype(np.float32))}
    assert found["eighths"] != found["whole"]
    return found


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("kind", ["f2", "f4", "f8", *INTEGERS])
def test_types_and_orders(tegula, clean, order, kind):
    name, x = ("eighths", EIGHTHS) if kind[0] == "f" else ("whole", WHOLE)
    x, y = x.astype(order + kind), LABELS.astype(order + kind)
    assert npz_bits(tegula, x, y) == clean[name]
    assert npz_bits(tegula, np.asfortranarray(x), y[:, None], np.savez_compressed) == clean[name]


def test_zip64(tegula, clean, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 16)
    for save in np.savez, np.savez_compressed:
        assert npz_bits(tegula, EIGHTHS, save=save) == clean["eighths"]
        assert b"PK\6\6" in (tegula.folder / "données 1.npz").read_bytes()


def write_idx(file, array):
    code = {"f": 0x0D, "i": 0x0C}[array.dtype.kind]
    file.write(struct.pack(f">HBB{array.ndim}I", 0, code, array.ndim, *array.shape))
    file.write(array.astype(f">{array.dtype.kind}4").tobytes())


@pytest.mark.parametrize("opener", [open, gzip.open])
@pytest.mark.parametrize("version", [1, 2, 3, "idx"])
def test_files_of_one_array(tegula, clean, opener, version):
    for name, array in ("x é", EIGHTHS), ("y=1 é", LABELS):
        with opener(tegula.folder / name, "wb") as file:
            if version == "idx":
                write_idx(file, array)
            else:
                np.lib.format.write_array(file, array, (version, 0))
    assert bits(tegula, "--data", "x=x é", "--data", "y=y=1 é") == clean["eighths"]


def test_a_folder_with_an_equals_sign(tegula, clean):
    (tegula.folder / "fold=1").mkdir()
    np.savez(tegula.folder / "fold=1" / "train.npz", x=EIGHTHS, y=LABELS)
    assert bits(tegula, "--data", "fold=1/train.npz") == clean["eighths"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(("separator", "mark"), [",.", ",,", ";,", ";.", "\t.", "\t,"])
def test_spreadsheets(tegula, clean, encoding, separator, mark):
    rows = [
        [*(str(cell).replace(".", mark) for cell in x), y]
        for x, y in zip(EIGHTHS, CLASSES[LABELS], strict=True)
    ]
    empty = [""] * 4
    sheets = [
        (
            csv.QUOTE_MINIMAL,
            [["Survey of 2024", "", "", ""], empty, HEADER, *rows[:5], empty, *rows[5:], empty],
        ),
        (csv.QUOTE_ALL, [[f" {name.upper()} " for name in HEADER], *rows]),
        (csv.QUOTE_MINIMAL, rows),
    ]
    for quoting, sheet in sheets:
        with open(tegula.folder / "sheet.csv", "w", encoding=encoding, newline="") as file:
            csv.writer(file, "excel", delimiter=separator, quoting=quoting).writerows(sheet)
        label = "last" if sheet is rows else "kind"
        assert bits(tegula, "--data", "sheet.csv", "--label-column", label) == clean["eighths"]


@pytest.mark.parametrize(
    "options",
    [{}, {"delimiter": ",", "header": "a,b,c,kind"}, {"fmt": "%10.3f"}, {"fmt": "%-9g", "header": "a b c d"}],
)
def test_savetxt(tegula, clean, options):
    np.savetxt(tegula.folder / "table.txt", np.column_stack([EIGHTHS, LABELS]), **options)
    assert bits(tegula, "--data", "table.txt", "--label-column", "last") == clean["eighths"]


def test_pickles_are_refused_with_the_remedy(tegula):
    arrays = {"x": EIGHTHS, "y": LABELS}
    for protocol in range(pickle.HIGHEST_PROTOCOL + 1):
        (tegula.folder / f"dictionary{protocol}").write_bytes(pickle.dumps(arrays, protocol))
        (tegula.folder / f"pair{protocol}").write_bytes(pickle.dumps((EIGHTHS, LABELS), protocol))
    np.save(tegula.folder / "dictionary.npy", arrays)
    np.savez(tegula.folder / "objects.npz", x=EIGHTHS.astype(object), y=LABELS)
    torch.save(arrays, tegula.folder / "new.pt")
    torch.save(arrays, tegula.folder / "old.pt", _use_new_zipfile_serialization=False)
    for path in sorted(tegula.folder.iterdir()):
        message = tegula.fails(*TRAIN, "--data", path.name)
        assert "pickle" in message and "numpy.savez" in message, message
