"""Models, networks and executors on NumPy arrays."""

import gc
import logging
import os
import signal
import threading

import numpy as np
import onnx
import pytest

import tegula
from tegula._library import ffi

random = np.random.default_rng(0)
X = random.standard_normal((8, 3), np.float32)
Y = random.standard_normal((8, 2), np.float32)
W = random.standard_normal((3, 2), np.float32)


def linear():
    network = tegula.Network()
    network.add_input("x", np.float32, [None, 3])
    network.add_weight("w", W)
    network.add_node("MatMul", ["x", "w"], ["out"])
    network.add_output("out")
    return network.finish()


def trainer(model, **options):
    return tegula.Executor(model, heads=[tegula.Head("mse")], micro_batch=8, **options)


def gradient(w):
    return X.T @ (X @ w - Y) * 2 / Y.size


def test_a_step_follows_the_formula():
    model = linear()
    executor = trainer(model, optimizer=tegula.OptimizerOptions(learning_rate=0.1), gradients=["w"])
    outputs = executor(x=X, y=Y)
    np.testing.assert_allclose(outputs["loss"], np.mean((X @ W - Y) ** 2), rtol=1e-5)
    np.testing.assert_allclose(outputs["w.grad"], gradient(W), rtol=1e-5)
    assert executor.transfers["downloads"] == 0
    np.testing.assert_allclose(model["w"], W - 0.1 * gradient(W), rtol=1e-5)
    assert executor.transfers["downloads"] == 1


def test_a_watcher_gets_the_gradient_norm_until_it_is_removed():
    optimizer, reports = tegula.OptimizerOptions(learning_rate=0.25), []
    executor = trainer(linear(), optimizer=optimizer, measures_gradient_norm=True)
    executor.watch(reports.append)
    gc.collect()
    executor(x=X, y=Y)
    executor.watch(None)
    executor(x=X, y=Y)
    loss, norm = (pytest.approx(x, 1e-5) for x in (np.mean((X @ W - Y) ** 2), np.linalg.norm(gradient(W))))
    assert reports == [tegula.StepReport(1, loss, 0.25, norm, 1)]
    executor.watch(lambda report: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        executor(x=X, y=Y)


@pytest.mark.parametrize(
    ("kind", "struct"),
    [
        (tegula.Options, "tg_options"),
        (tegula.Machine, "tg_machine_options"),
        (tegula.OptimizerOptions, "tg_optimizer"),
    ],
)
def test_options_have_every_field_of_their_struct(kind, struct):
    derived = {"size", "head_count", "gradient_count", "group_count", "group_max_weight_norms"}
    assert set(vars(kind())) == set(dict(ffi.typeof(struct).fields)) - derived


def test_a_saved_onnx_model_infers_every_row_of_any_layout(tmp_path):
    linear().save(tmp_path / "linear.onnx")
    executor = tegula.Executor(tegula.open_model(tmp_path / "linear.onnx"), mode="inference", micro_batch=3)
    for x in X, np.asfortranarray(X), X.astype(">f8"):
        np.testing.assert_allclose(executor.infer({"x": x})["out"], X @ W, rtol=1e-5)


def test_a_files_defaults_and_modes_follow_each_call(tmp_path):
    text = """<ir_version: 9, opset_import: ["" : 20]>
    scaled (float[rows, 3] x, float[rows, 3] gain) => (float[rows, 3] out)
    <float[1, 3] gain = {2, 2, 2}, float rate = {0.5}, bool on = {1}> {
        kept = Dropout(x, rate, on)
        out = Mul(kept, gain)
    }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    model = tegula.open_model(tmp_path / "model.onnx")
    executor = tegula.Executor(model, mode="inference", micro_batch=4)
    for data, expected in [({"x": X}, 2 * X), ({"x": X, "gain": X}, X * X)] * 2:
        np.testing.assert_array_equal(executor.infer(data)["out"], expected)
    dropping = tegula.Executor(model, mode="inference", micro_batch=4, training_mode=True)
    assert set((dropping.infer({"x": X})["out"] / X).flat) == {0, 4}


def test_a_built_in_learns_from_a_stream():
    x = random.standard_normal((512, 10), np.float32)
    data = {"x": x, "y": x.argmax(1)}
    model = tegula.open_model("tiny")
    executor = tegula.Executor(model, micro_batch=16)
    assert executor.set_data(data) == 32
    assert executor.train(640).shape == (640,)
    assert tegula.Executor(model, mode="evaluation", micro_batch=100).evaluate(data).accuracy > 0.9


def test_arrays_are_shared_and_keep_their_owner():
    assert np.shares_memory(tegula.Dataset({"x": X})["x"], X)
    weight = linear()["w"]
    gc.collect()
    np.testing.assert_array_equal(weight, W)


def test_a_cycle_is_collected_with_the_executor_first():
    cycle = [linear(), tegula.Dataset({"x": X, "y": Y})]
    cycle += [trainer(cycle[0]), cycle]
    cycle[2].set_data(cycle[1])
    cycle[2].train(1)
    weight = cycle[0]
    del cycle
    gc.collect()
    np.testing.assert_allclose(weight["w"], W - 0.01 * gradient(W), rtol=1e-5)


def test_errors_carry_the_message():
    with pytest.raises(tegula.InvalidError, match="has 7 rows"):
        trainer(linear())(x=X, y=Y[:7])
    with pytest.raises(ValueError, match="cross-entropy"):
        tegula.Executor(linear(), heads=[tegula.Head("hinge")])
    with trainer(linear()) as executor:
        pass
    with pytest.raises(tegula.Error, match="closed"):
        executor(x=X, y=Y)


def test_transfers_are_logged(caplog):
    with caplog.at_level(logging.DEBUG, "tegula"):
        trainer(linear())
    assert "to the devices" in caplog.text


def test_ctrl_c_stops_a_long_call_which_does_not_hold_the_gil():
    executor = trainer(linear())
    executor.set_data({"x": X, "y": Y})
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        executor.train(10**8)
    signal.signal(signal.SIGINT, previous)
    steps = executor.steps
    assert 0 < steps < 10**8
    executor.train(3)
    assert executor.steps == steps + 3


@pytest.mark.parametrize("limit", ["RLIMIT_AS", "RLIMIT_RSS"])
def test_a_model_too_large_for_the_process_raises(script, limit):
    source = """
        import resource, sys, tegula
        resource.setrlimit(getattr(resource, sys.argv[1]), (8 << 30, 8 << 30))
        model = tegula.open_model("tiny:width=262144,classes=10000")
        for act in lambda: tegula.Executor(model), lambda: model["weight"]:
            try:
                act()
            except tegula.Error as error:
                print(type(error).__name__, str(error).splitlines()[0])
    """
    compiling, reading = script(source, limit).splitlines()
    assert compiling.startswith("DoesNotFitError") and " needs " in compiling
    assert reading.startswith("NoMemoryError") and "may use" in reading


def test_a_table_is_read_with_its_label(tmp_path):
    (tmp_path / "rows.csv").write_text("a,kind,b\n1.5,dog,-2\n3,cat,0.25\n")
    data = tegula.Dataset.read(tmp_path / "rows.csv", label_column="kind")
    assert data["x"].tolist() == [[1.5, -2], [3, 0.25]] and data["label"].tolist() == [1, 0]


def test_selecting_other_options_keeps_the_executors_tensor_parallelism():
    rows = {"x": random.random((4, 1, 4, 4), np.float32), "y": np.arange(4)}
    losses = []
    for asked in 2, 1:
        model = tegula.open_model("mlp:layers=2,width=16,image=4")
        with tegula.Executor(model, micro_batch=4, tensor_parallel=2) as executor:
            executor(rows)
            executor.select(model, tegula.Options(micro_batch=4, tensor_parallel=asked))
            losses.append([executor(rows)["loss"].item() for _ in range(2)])
    assert losses[0] == losses[1]
