"""ONNX's If, Loop and Scan, against ONNX Runtime and PyTorch."""

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node
from onnx_files import data_flags, normal, run, run_onnxruntime, train_once, write_model

BOOL, I64 = TensorProto.BOOL, TensorProto.INT64


def graph(nodes, inputs, outputs, **initializers):
    def ends(names):
        kinds = {"i": (I64, []), "on": (BOOL, []), "more": (BOOL, [])}
        kinds |= dict.fromkeys(["state", "column", "sum", "out"], (TensorProto.FLOAT, ["rows"]))
        return [helper.make_tensor_value_info(n, *kinds.get(n, (TensorProto.FLOAT, None))) for n in names]

    tensors = [numpy_helper.from_array(np.asarray(array), name) for name, array in initializers.items()]
    return helper.make_graph(nodes, "inner", ends(inputs), ends(outputs), tensors)


def least(x, name):
    return make_node("ReduceMin", [x], [name], keepdims=0)


# The first branch takes a logarithm, and a column that exists only if x is positive.
FRAGILE = [
    make_node("Log", ["x"], ["logs"]),
    make_node("Mul", ["logs", "scale"], ["scaled"]),
    make_node("Cast", ["low"], ["place"], to=I64),
    make_node("Gather", ["w", "place"], ["row"]),
    make_node("Add", ["scaled", "row"], ["z"]),
]
BRANCH = [
    least("x", "low"),
    make_node("Greater", ["low", "zero"], ["is_positive"]),
    make_node(
        "If",
        ["is_positive"],
        ["y"],
        then_branch=graph(FRAGILE, [], ["z"], scale=normal(3)),
        else_branch=graph([make_node("MatMul", ["x", "w"], ["z"])], [], ["z"]),
    ),
]
TRIP = [
    make_node("MatMul", ["h", "w"], ["product"]),
    make_node("Tanh", ["product"], ["step"]),
    make_node("Sub", ["h", "step"], ["next"]),
    least("next", "low"),
    make_node("Less", ["low", "zero"], ["more"]),
]
LOOP = [make_node("Loop", ["count", "yes", "x"], ["y"], body=graph(TRIP, ["i", "on", "h"], ["more", "next"]))]
CONSTANTS = {
    "w": np.eye(3, dtype="f") + normal(3, 3) / 8,
    "zero": np.float32(0),
    "count": np.int64(6),
    "yes": True,
}


def branch(x, w, scale):
    return x.log() * scale + w[int(x.min())] if x.min() > 0 else x @ w


def loop(x, w, _scale):
    for _ in range(6):
        x = x - (x @ w).tanh()
        if x.min() >= 0:
            break
    return x


@pytest.mark.parametrize("shift", [3, -9])
@pytest.mark.parametrize(("nodes", "function"), [(BRANCH, branch), (LOOP, loop)])
def test_data_decide_and_the_step_is_pytorchs(tegula, nodes, function, shift):
    path = write_model(tegula.folder / "model.onnx", nodes, {"x": ["rows", 3]}, CONSTANTS)
    x, labels = normal(4, 3) + shift, np.arange(4) % 3
    weights = {"w": torch.tensor(CONSTANTS["w"]), "scale": torch.tensor(normal(3))}
    y = function(torch.tensor(x), *(weight.requires_grad_() for weight in weights.values()))
    np.testing.assert_allclose(run(tegula, path, {"x": x})["y"], y.detach(), atol=1e-5)
    torch.nn.functional.cross_entropy(y, torch.tensor(labels)).backward()
    trained = train_once(tegula, path, {"x": x, "label": labels}, "--loss", "cross-entropy", "--lr", 1)
    for name, array in trained.items():
        gradient = 0 if weights[name].grad is None else weights[name].grad
        np.testing.assert_allclose(array, (weights[name] - gradient).detach(), atol=1e-5)


def test_nested_graphs_run_and_are_saved_as_they_were(tegula):
    """The condition is known, and the other branch would not fit these shapes."""
    first = graph([make_node("Add", ["state", "column"], ["z"])], [], ["z"])
    second = graph([make_node("Concat", ["column", "column"], ["z"], axis=0)], [], ["z"])
    step = [
        make_node("If", ["yes"], ["sum"], then_branch=first, else_branch=second),
        make_node("Sin", ["sum"], ["out"]),
    ]
    backwards = {"scan_input_directions": [1], "scan_input_axes": [1], "scan_output_axes": [-1]}
    body = graph(step, ["state", "column"], ["sum", "out"])
    nodes = [
        *LOOP,
        make_node("ReduceSum", ["x", "one"], ["start"], keepdims=0),
        make_node("Scan", ["start", "y"], ["last", "all"], body=body, num_scan_inputs=1, **backwards),
        make_node("Identity", ["all"], ["result"]),
    ]
    path = write_model(tegula.folder / "model.onnx", nodes, {"x": ["rows", 3]}, CONSTANTS | {"one": [1]})
    x = normal(4, 3)
    np.testing.assert_allclose(
        run(tegula, path, {"x": x})["result"], run_onnxruntime(path, [x])["result"], atol=1e-5
    )
    arrays = {"x": x, "label": np.arange(4) % 3}
    flags = "--loss", "cross-entropy", "--micro-batch", 4, "--steps", 1, "--save", "saved.onnx"
    tegula("train", path, *data_flags(tegula, arrays), *flags)
    saved = tegula.folder / "saved.onnx"
    np.testing.assert_allclose(
        run(tegula, saved, {"x": x})["result"], run_onnxruntime(saved, [x])["result"], atol=1e-5
    )


# It counts x down, so it makes as many trips as its least element says.
COUNTDOWN = [make_node("Abs", ["h"], ["size"]), make_node("Sub", ["size", "unit"], ["next"])]
COUNTDOWN += [least("next", "low"), make_node("Greater", ["low", "zero"], ["more"])]
COUNTED = [least("x", "limit"), make_node("Cast", ["limit"], ["trips"], to=I64)]


@pytest.mark.parametrize("ends", [["", "yes"], ["trips", ""]])
def test_data_decide_any_number_of_trips(tegula, ends):
    body = graph(COUNTDOWN, ["i", "on", "h"], ["more", "next"])
    nodes = [*COUNTED, make_node("Add", ["x", "bias"], ["start"])]
    nodes += [make_node("Loop", [*ends, "start"], ["y"], body=body)]
    constants = CONSTANTS | {"unit": np.float32(1), "bias": np.array([0.25, 0.5, 0.75], "f")}
    path = write_model(tegula.folder / "model.onnx", nodes, {"x": ["rows", 3]}, constants)
    x = np.full((4, 3), 3000, "f") + np.arange(4, dtype="f")[:, None]
    np.testing.assert_array_equal(run(tegula, path, {"x": x})["y"], run_onnxruntime(path, [x])["y"])
    flags = *data_flags(tegula, {"x": x, "label": np.arange(4) % 3}), "--micro-batch", 4, "--steps", 1
    assert "keeps 1024 trips" in tegula.fails("train", path, *flags, "--loss", "cross-entropy", status=1)


def test_a_scan_trains_as_in_pytorch(tegula):
    step = [make_node("Mul", ["state", "column"], ["z"]), make_node("Cos", ["z"], ["sum"])]
    body = graph([*step, make_node("Sin", ["z"], ["out"])], ["state", "column"], ["sum", "out"])
    backwards = {"scan_input_directions": [1], "scan_input_axes": [1], "scan_output_axes": [1]}
    nodes = [
        make_node("MatMul", ["x", "w"], ["columns"]),
        make_node("ReduceSum", ["x", "one"], ["start"], keepdims=0),
        make_node("Scan", ["start", "columns"], ["last", "all"], body=body, num_scan_inputs=1, **backwards),
        make_node("Identity", ["all"], ["y"]),
    ]
    path = write_model(tegula.folder / "model.onnx", nodes, {"x": ["rows", 3]}, CONSTANTS | {"one": [1]})
    x, labels, w = normal(4, 3), np.arange(4) % 3, torch.tensor(CONSTANTS["w"], requires_grad=True)
    state, outputs = torch.tensor(x).sum(1), []
    for column in (torch.tensor(x) @ w).T.flip(0):
        outputs.append((state * column).sin())
        state = (state * column).cos()
    torch.nn.functional.cross_entropy(torch.stack(outputs, 1), torch.tensor(labels)).backward()
    trained = train_once(tegula, path, {"x": x, "label": labels}, "--loss", "cross-entropy", "--lr", 1)
    np.testing.assert_allclose(trained["w"], (w - w.grad).detach(), atol=1e-5)


DOUBLING = [make_node("Concat", ["h", "h"], ["next"], axis=0), least("h", "low")]
DOUBLING += [make_node("Less", ["low", "zero"], ["more"])]
GROWING = graph(DOUBLING, ["i", "on", "h"], ["more", "next"])
LISTING = graph(TRIP, ["i", "on", "h"], ["more", "next", "step"])


def test_a_state_that_grows_is_written_out(tegula):
    nodes = [make_node("Loop", ["count", "", "x"], ["y"], body=GROWING)]
    path = write_model(tegula.folder / "model.onnx", nodes, {"x": [4, 3]}, CONSTANTS)
    x = normal(4, 3)
    np.testing.assert_array_equal(run(tegula, path, {"x": x})["y"], np.tile(x, (64, 1)))


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        (make_node("Loop", ["", "yes", "x"], ["y"], body=GROWING), "give both one shape"),
        (make_node("Loop", ["", "yes", "x"], ["z", "y"], body=LISTING), "no scan outputs"),
        (make_node("Loop", ["count", "yes"], ["y"], body=LOOP[0].attribute[0].g), "do not match"),
        (make_node("If", ["yes"], ["y"]), "lacks the graph 'then_branch'"),
        (make_node("Else", [], ["y"], domain="tegula"), "brackets do not match"),
    ],
)
def test_what_cannot_be_written_out_is_refused(tegula, node, cause):
    path = write_model(tegula.folder / "model.onnx", [node], {"x": [4, 3]}, CONSTANTS)
    assert cause in tegula.fails("run", path, "--data", "synthetic", "--output", "out.npz")
