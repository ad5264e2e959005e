"""ONNX's own node tests: those within our operators and types pass, the others exit 2, and none is wrong."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
from command import Command
from onnx import TensorProto, numpy_helper
from onnx_files import OPERATORS, TYPES, data_flags, load_arrays

DEBIAN_SUITE = Path("/usr/share/libonnx-testdata/data/node")
# Their numbers are drawn by NumPy's generator.
RANDOM = r"test_training_dropout(_default)?(_mask)?$|test_bernoulli"
# ONNX has since corrected their results to what ONNX Runtime and PyTorch give.
CORRECTED = r"test_resize_downsample_scales_(linear|cubic)_align_corners$"
ELEMENT_TYPES = {onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)) for dtype in TYPES.values()}
TOLERANCES = {np.dtype(np.float16): 4e-3, np.dtype(ml_dtypes.bfloat16): 2e-2}


def nodes_of(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from nodes_of(attribute.g)


def is_promised(model):
    opset = max((entry.version for entry in model.opset_import if not entry.domain), default=0)
    ends = [*model.graph.input, *model.graph.output]
    return (
        opset >= 11
        and all(node.op_type in OPERATORS and not node.domain for node in nodes_of(model.graph))
        and all(end.type.tensor_type.elem_type in ELEMENT_TYPES for end in ends)
    )


def read_arrays(folder, word, ends):
    """Older suites store bf16 as uint16."""
    arrays = {}
    for index, end in enumerate(ends):
        array = numpy_helper.to_array(onnx.load_tensor(folder / "test_data_set_0" / f"{word}_{index}.pb"))
        is_bf16 = end.type.tensor_type.elem_type == TensorProto.BFLOAT16
        arrays[end.name] = array.view(ml_dtypes.bfloat16) if is_bf16 else array
    return arrays


def agrees(actual, expected, is_relative):
    dtype = np.dtype(np.float32) if expected.dtype == np.float64 else expected.dtype
    if actual.shape != expected.shape or actual.dtype != dtype:
        return False
    if dtype.kind in "iub":
        return np.array_equal(actual, expected)
    tolerance = TOLERANCES.get(dtype, 1e-3)
    floor = 0 if is_relative else tolerance / 100
    return np.allclose(actual.astype("d"), expected.astype("d"), tolerance, floor, equal_nan=True)


def outcome(folder, model, tegula):
    ends = [*model.graph.input, *model.graph.output]
    has_arrays = all(end.type.tensor_type.elem_type in ELEMENT_TYPES | {TensorProto.DOUBLE} for end in ends)
    flags = data_flags(tegula, read_arrays(folder, "input", model.graph.input)) if has_arrays else []
    flags += ["--output", "out.safetensors", "--workers", 1, "--training-mode"]
    done = tegula.run("run", folder / "model.onnx", *flags)
    if done.returncode:
        return ("refused" if done.returncode == 2 else "wrong"), done.stderr
    actual = load_arrays(tegula.folder / "out.safetensors")
    expected = read_arrays(folder, "output", model.graph.output)
    is_relative = (folder / "data.json").exists() and not json.loads((folder / "data.json").read_text())[
        "atol"
    ]
    is_right = all(agrees(actual[name], array, is_relative) for name, array in expected.items())
    return ("passed" if is_right else "wrong"), ""


def check_suite(suite, left_out, least, tmp_path):
    def check(folder):
        model = onnx.load(folder / "model.onnx")
        (tmp_path / folder.name).mkdir()
        return folder.name, is_promised(model), *outcome(folder, model, Command(tmp_path / folder.name))

    folders = [path for path in sorted(suite.iterdir()) if not re.match(left_out, path.name)]
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(check, folders))
    assert [(name, message) for name, _, result, message in results if result == "wrong"] == []
    promised = [(name, result, message) for name, is_ours, result, message in results if is_ours]
    refused = [(name, message) for name, result, message in promised if result == "refused"]
    print(f"{len(promised) - len(refused)} of {len(promised)} pass; refused: {refused}")
    assert len(promised) > least
    assert len(refused) <= 0.02 * len(promised), refused


def test_newest_node_tests(newest_onnx, tmp_path):
    check_suite(newest_onnx / "node", RANDOM, 1100, tmp_path)


def test_older_opsets_node_tests(tmp_path):
    assert DEBIAN_SUITE.is_dir(), "install libonnx-testdata"
    check_suite(DEBIAN_SUITE, f"{RANDOM}|{CORRECTED}", 450, tmp_path)
