"""Small ONNX models, and running files in Tegula and in ONNX Runtime."""

import re
import warnings
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import safetensors
import safetensors.numpy
import torch
from onnx import helper, numpy_helper

LOSSLESS = "dynamo=False, training=TRAINING, do_constant_folding=False"
TYPES = {
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "I32": np.int32,
    "I64": np.int64,
    "U8": np.uint8,
    "BOOL": np.bool_,
}


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(dtype)


def default_export(model, x, path, dynamo, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(model.eval(), (x,), path, dynamo=dynamo, verbose=False, **options)
    return path


def save_arrays(path, arrays):
    safetensors.numpy.save_file({name: np.array(array, order="C") for name, array in arrays.items()}, path)


def load_arrays(path):
    return {
        name: np.frombuffer(array["data"], TYPES[array["dtype"]]).reshape(array["shape"])
        for name, array in safetensors.deserialize(path.read_bytes())
    }


def stored_tensors(path):
    return {
        tensor.name: torch.tensor(numpy_helper.to_array(tensor))
        for tensor in onnx.load(path).graph.initializer
    }


def data_flags(tegula, arrays):
    if not arrays:
        return []
    save_arrays(tegula.folder / "in.safetensors", arrays)
    return ["--data", "in.safetensors"]


def run(tegula, model, arrays, *flags):
    tegula("run", model, *data_flags(tegula, arrays), "--output", "out.safetensors", *flags)
    return load_arrays(tegula.folder / "out.safetensors")


def train_once(tegula, model, arrays, *flags):
    """The weights after one step on all the rows."""
    rows = len(next(iter(arrays.values())))
    options = ["--micro-batch", rows, "--steps", 1, "--save", "weights.safetensors"]
    tegula("train", model, *data_flags(tegula, arrays), *options, *flags)
    return load_arrays(tegula.folder / "weights.safetensors")


def run_onnxruntime(path, arrays):
    """The arrays are in the order of the inputs."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    outputs = session.run(None, dict(zip((end.name for end in session.get_inputs()), arrays, strict=True)))
    return dict(zip((end.name for end in session.get_outputs()), outputs, strict=True))


def write_model(path, nodes, inputs, initializers, opset=18, dtype=np.float32, **save_options):
    """`inputs` maps names to shapes. The output is the last node's."""
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info(name, kind, shape) for name, shape in inputs.items()],
        [helper.make_tensor_value_info(nodes[-1].output[0], kind, None)],
        [numpy_helper.from_array(np.asarray(array), name) for name, array in initializers.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
    onnx.save(model, path, **save_options)
    return path


def documented_operators():
    page = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
    return set(re.findall(r"`([A-Z]\w+)`", page.split("## Operators")[1].split("\n\n")[2]))


OPERATORS = documented_operators()
