"""Operators' attributes against ONNX's schemas, and what its node tests leave out: gradients and mixtures."""

import json
import random
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from onnx import helper
from onnx.helper import make_node
from onnx_files import OPERATORS, normal, run, train_once, write_model

UNSUPPORTED = {("Constant", name) for name in ("sparse_value", "value_string", "value_strings")}
UNSUPPORTED |= {
    (layer, name)
    for layer in ("GRU", "LSTM", "RNN")
    for name in ("activation_alpha", "activation_beta", "clip")
}


def single(tegula, node, arrays, stored=(), opset=25):
    shapes = {name: array.shape for name, array in arrays.items()}
    dtype = next(iter(arrays.values())).dtype
    return write_model(tegula.folder / "model.onnx", [node], shapes, dict(stored), opset, dtype)


def passing_on(inputs, outputs):
    described = [[helper.make_empty_tensor_value_info(name) for name in names] for names in (inputs, outputs)]
    return helper.make_graph([], "body", *described)


# The inputs and attributes that an operator with subgraphs is read only with.
CONTROL = {
    "If": (1, {"then_branch": passing_on([], ["x"]), "else_branch": passing_on([], ["x"])}),
    "Loop": (3, {"body": passing_on(["i", "c", "a"], ["c", "a"])}),
    "Scan": (1, {"body": passing_on(["a"], ["a"]), "num_scan_inputs": 1}),
}


def test_each_operator_takes_the_attributes_of_its_schemas_and_no_other(tegula, newest_onnx):
    known = json.loads((newest_onnx / "schemas.json").read_text())
    for name in sorted(OPERATORS):
        versions = {each["since"]: each for each in known["schemas"] if each["name"] == name}
        oldest = max((since for since in versions if since <= 11), default=0)
        wanted = {key for since, each in versions.items() if since >= oldest for key in each["attributes"]}
        count, needed = CONTROL.get(name, (versions[max(versions)]["inputs"], {}))
        wanted -= {key for key, value in needed.items() if not isinstance(value, int)}
        node = make_node(name, ["x"] * count, ["y"], name="probe", novel=1, **needed)
        message = tegula.fails("run", single(tegula, node, {"x": normal(2)}, opset=known["opset"]))
        assert f"{name} node 'probe': attribute 'novel' is not supported" in message
        listed = set(re.search("The operator takes (.*)", message)[1].split(", ")) - {"none"}
        assert listed == {key for key in wanted if (name, key) not in UNSUPPORTED}, name


def twice():
    node = make_node("Elu", ["x"], ["y"], alpha=1.0)
    node.attribute.append(helper.make_attribute("alpha", 2.0))
    return node


@pytest.mark.parametrize(
    ("node", "words"),
    [
        (twice(), "given twice"),
        (make_node("Elu", ["x"], ["y"], alpha=1), "must be a real"),
        (make_node("Relu", ["x"], ["y"], names=["a"]), "attribute 'names' is not supported"),
        (make_node("Gelu", ["x"], ["y"], approximate="sigmoid"), "use one of none, tanh"),
        (make_node("Gelu", ["x"], ["y"], approximate="tanh\0ish"), "zero byte"),
        (make_node("Cast", ["x"], ["y"], to=1, round_mode="odd"), "round_mode 'odd'"),
        (make_node("ReduceMax", ["x"], ["y"], keepdims=2), "use one of 0, 1"),
        (make_node("ReduceMax", ["x", "one"], ["y"], axes=[2]), "both an attribute and an input"),
        (make_node("LayerNormalization", ["x", "x"], ["y"], stash_type=7), "stash_type 7"),
        (make_node("Attention", ["x"] * 3, ["y"], qk_matmul_output_mode=4), "use one of 0, 1, 2, 3"),
        (make_node("Attention", ["x"] * 3, ["y"], q_num_heads=3), "q_num_heads"),
        (make_node("Attention", ["x"] * 3, ["y"], softcap=-1.0), "softcap"),
        (make_node("Attention", ["x"] * 3, ["y"], left_window_size=-2), "left_window_size"),
        (make_node("Conv", ["x", "x"], ["y"], kernel_shape=[1, 1]), "kernel_shape"),
        (make_node("Conv", ["x", "x"], ["y"], auto_pad="VALID", pads=[1] * 4), "disagree"),
        (make_node("Split", ["x"], ["y", "z"], num_outputs=3), "num_outputs"),
        (make_node("Resize", ["x", "", "one", "one"], ["y"], axes=[2]), "not both"),
        (make_node("Constant", [], ["y"], value_int=1.5), "must be an integer"),
    ],
)
def test_unknown_or_contradictory_values_are_refused(tegula, node, words):
    path = single(tegula, node, {"x": normal(2, 2, 4, 4)}, {"one": np.array([1])})
    assert words in tegula.fails("run", path, "--data", "synthetic")


def check_with_gradient(tegula, node, x, stored, reference, opset=25):
    """`reference` takes x, to which the model first adds a parameter of zeros."""
    nodes = [make_node("Add", ["x", "shift"], ["shifted"]), node]
    stored = stored | {"shift": np.zeros_like(x)}
    path = write_model(tegula.folder / "model.onnx", nodes, {"x": x.shape}, stored, opset)
    given = torch.tensor(x, requires_grad=True)
    expected = reference(given)
    np.testing.assert_allclose(run(tegula, path, {"x": x})["out"], expected.detach(), rtol=1e-4, atol=1e-5)
    label = normal(*expected.shape)
    F.mse_loss(expected, torch.tensor(label)).backward()
    flags = ["--loss", "mse", "--lr", 1, "--no-shuffle"]
    gradient = -train_once(tegula, path, {"x": x, "label": label}, *flags)["shift"]
    np.testing.assert_allclose(gradient, given.grad, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("seed", range(24))
def test_attention_with_caps_windows_and_caches(tegula, seed):
    draw = random.Random(seed)
    queries, past = draw.randint(1, 6), draw.choice([0, 0, 3])
    keys, is_causal, cap = queries + past, draw.randint(0, 1), draw.choice([0.0, 1.5])
    left, right = draw.randint(-1, 2), draw.randint(-1, 2)
    stored = {"mask": normal(queries, keys) > -0.5} if draw.random() < 0.5 else {}
    if past:
        stored["past"] = normal(2, 2, past, 4)
    elif draw.random() < 0.6:
        stored["valid"] = np.array([draw.randint(0, keys) for _ in range(2)])

    def reference(x):
        cache = torch.cat([torch.tensor(stored["past"]), x], 2) if past else x
        valid = torch.tensor(stored.get("valid", [keys] * 2)).view(2, 1, 1, 1)
        ahead = torch.arange(keys) - (torch.arange(queries)[:, None] + valid - queries)
        seen = (torch.arange(keys) < valid) & torch.tensor(stored.get("mask", True))
        seen = seen & (ahead >= (-left if left >= 0 else -99))
        seen = seen & (ahead <= (0 if is_causal else right if right >= 0 else 99))
        scores = x @ cache.mT / 2
        scores = cap * (scores / cap).tanh() if cap else scores
        return (scores.masked_fill(~seen, -1e9).softmax(-1) * seen) @ cache

    inputs = ["shifted"] * 3 + [name * (name in stored) for name in ("mask", "past", "past", "valid")]
    settings = {"is_causal": is_causal, "softcap": cap, "left_window_size": left, "right_window_size": right}
    node = make_node("Attention", inputs, ["out"], **settings)
    check_with_gradient(tegula, node, normal(2, 2, queries, 4), stored, reference)


@pytest.mark.parametrize("reduction", ["add", "mul", "max", "min", "mean"])
def test_scatter_reductions(tegula, reduction):
    rows, data = np.array([2, 0, 2, -1, 2]), normal(5, 3) + 0.3
    word = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}[reduction]
    places = torch.tensor(rows % 5)[:, None].expand(5, 3)
    node = make_node("ScatterND", ["data", "rows", "shifted"], ["out"], reduction=reduction)
    stored = {"data": data, "rows": rows[:, None]}
    check_with_gradient(
        tegula,
        node,
        normal(3, 5).T.copy(),
        stored,
        lambda x: torch.tensor(data).scatter_reduce(0, places, x, word),
        29,
    )


@pytest.mark.parametrize("scale", [0.5, 0.75, 1.5, 2.25])
@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("coordinates", ["align_corners", "half_pixel"])
def test_resize_by_scales(tegula, coordinates, mode, scale):
    node = make_node(
        "Resize", ["shifted", "", "by"], ["out"], mode=mode, coordinate_transformation_mode=coordinates
    )
    options = {"scale_factor": scale, "mode": f"bi{mode}", "align_corners": coordinates == "align_corners"}
    stored = {"by": np.array([1, 1, scale, scale], "f")}
    check_with_gradient(tegula, node, normal(2, 3, 5, 7), stored, lambda x: F.interpolate(x, **options))


@pytest.mark.parametrize("swaps", [0, 1])
def test_gemm_of_higher_rank_changes_its_batch(tegula, swaps):
    stored = {"w": normal(3, 4), "b": normal(3)}
    node = make_node("Gemm", ["x", "w", "b"], ["y"], transA=swaps, transB=1)
    x = normal(5, 4, 4)
    actual = run(tegula, single(tegula, node, {"x": x[:2]}, stored, opset=29), {"x": x})["y"]
    np.testing.assert_allclose(
        actual, (x.swapaxes(1, 2) if swaps else x) @ stored["w"].T + stored["b"], atol=1e-5
    )


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("ReduceLogSumExp", [0] * 70000, np.log(70000)),
        ("ReduceLogSum", [60000] * 4, np.log(240000)),
        ("ReduceProd", [1000, 0.001, 1000, 0.001], 1),
        ("ReduceL2", [3000, 4000], 5000),
        ("ReduceMean", [60000] * 4, 60000),
    ],
)
def test_half_precision_does_not_overflow_on_the_way(tegula, name, values, expected):
    arrays = {"x": np.array([values], np.float16)}
    actual = run(tegula, single(tegula, make_node(name, ["x"], ["y"]), arrays), arrays)["y"]
    assert actual.dtype == np.float16
    np.testing.assert_allclose(actual, expected, rtol=2e-3)


def test_remainder_of_zero_has_the_divisors_sign(tegula):
    arrays = {"a": np.array([0, -0.0, 0, 4, -4, 5], "f"), "b": np.array([-2, 2, 2, -2, 2, -3], "f")}
    actual = run(tegula, single(tegula, make_node("Mod", ["a", "b"], ["y"]), arrays, opset=28), arrays)["y"]
    assert actual.tobytes() == np.mod(*arrays.values()).tobytes()


def test_dropout_follows_its_own_seed(tegula):
    nodes = [
        make_node("Dropout", ["x", "", "on"], [name], seed=seed)
        for name, seed in zip("abc", [7, 8, 7], strict=True)
    ]
    nodes.append(make_node("Concat", [*"abc"], ["y"], axis=0))
    path = write_model(tegula.folder / "model.onnx", nodes, {"x": [1, 200]}, {"on": np.array(True)})
    first, other, same = run(tegula, path, {"x": np.ones((1, 200), "f")}, "--training-mode")["y"]
    assert (first == same).all() and 60 < (first != other).sum() < 140
