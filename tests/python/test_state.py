"""Shapes, optimisers and entry points on one state, against a reference in f64."""

import numpy as np
import pytest

import tegula
from tegula import Head, OptimizerOptions

random = np.random.default_rng(0)
FIRST = {"a": random.standard_normal((5, 19)) / 2, "b": random.standard_normal((19, 3)) / 4}
LAYOUTS = [
    {},
    {"accumulate": 2, "replicas": 3},
    {"accumulate": 2, "devices": 2},
    {"replicas": 2, "devices": 2, "machine": tegula.Machine("ipu-mk2", tile_count=6, exchange="isolated")},
    {"replicas": 2, "tensor_parallel": 3},
]


@pytest.fixture(autouse=True)
def _same_batches():
    random.bit_generator.state = np.random.default_rng(1).bit_generator.state


def network(weights=None):
    built = tegula.Network()
    built.add_input("x", np.float32, [None, None, 5])
    for name, value in (weights or {name: value.astype(np.float32) for name, value in FIRST.items()}).items():
        built.add_weight(name, value)
    built.add_node("MatMul", ["x", "a"], ["h"], layer="first")
    built.add_node("Tanh", ["h"], ["t"], layer="first")
    built.add_node("MatMul", ["t", "b"], ["out"], layer="second")
    built.add_output("out")
    return built.finish()


def batch(rows, length):
    return {
        "x": random.standard_normal((rows, length, 5), np.float32),
        "y": random.standard_normal((rows, length, 3), np.float32),
    }


def trainer(model, optimizer, **options):
    options = {"heads": [Head("mse")], "micro_batch": 2} | options
    return tegula.Executor(model, sample=batch(2, 4), optimizer=optimizer, **options)


class Reference:
    def __init__(self, optimizer):
        self.optimizer = optimizer
        self.weights = dict(FIRST)
        self.slots = {name: [0, 0, 0] for name in FIRST}
        self.steps = dict.fromkeys(FIRST, 0)

    def gradients(self, x, y=None, seed=None):
        x = x.reshape(-1, 5).astype(np.float64)
        hidden = np.tanh(x @ self.weights["a"])
        out = hidden @ self.weights["b"]
        seed = 2 * (out - y.reshape(-1, 3)) / out.size if seed is None else seed.reshape(-1, 3)
        return {"a": x.T @ (seed @ self.weights["b"].T * (1 - hidden**2)), "b": hidden.T @ seed}

    def step(self, data, trained=FIRST):
        gradients = self.gradients(**data)
        self.update({name: gradients[name] for name in trained})

    def update(self, gradients):
        norm = np.sqrt(sum((gradient**2).sum() for gradient in gradients.values()))
        scale = min(1, (self.optimizer.clip_norm or np.inf) / (norm + 1e-6))
        for name, gradient in gradients.items():
            self.steps[name] += 1
            direction = getattr(self, self.optimizer.kind)(
                self.weights[name], gradient * scale, self.slots[name], self.steps[name]
            )
            self.weights[name] = self.weights[name] - self.optimizer.learning_rate * direction

    def adamw(self, weight, gradient, slots, step):
        slots[0] = 0.9 * slots[0] + 0.1 * gradient
        slots[1] = 0.999 * slots[1] + 0.001 * gradient**2
        first, second = (1, 1) if self.optimizer.no_bias_correction else (1 - 0.9**step, 1 - 0.999**step)
        return slots[0] / first / (np.sqrt(slots[1] / second) + 1e-8) + self.optimizer.weight_decay * weight

    def lamb(self, weight, *rest):
        direction = self.adamw(weight, *rest)
        return (
            direction
            * min(np.linalg.norm(weight), self.optimizer.max_weight_norm or np.inf)
            / np.linalg.norm(direction)
        )

    def rmsprop(self, weight, gradient, slots, _step):
        gradient = gradient + self.optimizer.weight_decay * weight
        slots[0] = 0.99 * slots[0] + 0.01 * gradient**2
        slots[1] = 0.99 * slots[1] + 0.01 * gradient if self.optimizer.centered else 0
        slots[2] = (self.optimizer.momentum or 0) * slots[2] + gradient / (
            np.sqrt(slots[0] - slots[1] ** 2) + 1e-8
        )
        return slots[2]

    def check(self, model):
        for name, weight in self.weights.items():
            np.testing.assert_allclose(model[name], weight, atol=2e-5)
            assert np.abs(weight - FIRST[name]).max() > 1e-3


ADAMW = OptimizerOptions("adamw", 0.01, 0.1)
OPTIMIZERS = [
    ADAMW,
    OptimizerOptions("lamb", 0.02, 0.1),
    OptimizerOptions("lamb", 0.02, 0.0, clip_norm=0.2, max_weight_norm=2, no_bias_correction=True),
    OptimizerOptions("rmsprop", 0.002, 0.0),
    OptimizerOptions("rmsprop", 0.002, 0.1, momentum=0.8, centered=True, clip_norm=0.2),
]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_any_rows_and_lengths_follow_the_reference(optimizer, layout):
    model, reference = network(), Reference(optimizer)
    executor = trainer(model, optimizer, return_outputs=True, **layout)
    for rows, length in [(12, 4), (12, 9), (7, 4), (1, 2), (12, 4), (10, 9), (13, 1)]:
        data = batch(rows, length)
        expected = np.tanh(data["x"] @ reference.weights["a"]) @ reference.weights["b"]
        np.testing.assert_allclose(executor(data, output_mode="all")["out"], expected, atol=1e-4)
        reference.step(data)
    assert executor.transfers["uploads"] == 1
    reference.check(model)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_thawed_weight_counts_its_own_steps(layout):
    model, reference = network(), Reference(ADAMW)
    model.set_trained("a", False)
    executor = trainer(model, ADAMW, **layout)
    for step in range(12):
        if step == 9:
            model.set_trained("a")
            executor.select(model, sample=batch(2, 4))
        executor(data := batch(12, 4))
        reference.step(data, "b" if step < 9 else "ab")
    reference.check(model)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_executors_share_weights_and_an_optimiser_that_outlives_them(layout):
    weights = {name: tegula.Variable(value) for name, value in FIRST.items()}
    state, reference = tegula.OptimizerState(), Reference(ADAMW)
    for _ in range(2):
        with (
            trainer(network(weights), ADAMW, optimizer_state=state) as one,
            trainer(network(weights), ADAMW, optimizer_state=state, **layout) as other,
        ):
            for executor in (one, other, other, one, other):
                executor(data := batch(12, 4))
                reference.step(data)
    reference.check({name: weight.read() for name, weight in weights.items()})
    assert state.steps(weights["a"]) == 10
    assert state.slot_names(weights["a"]) == ["first_moment", "second_moment"]
    np.testing.assert_allclose(
        state.slot(weights["a"], "first_moment").read(), reference.slots["a"][0], atol=1e-6
    )


def test_an_upload_keeps_the_training_of_an_executor_that_has_gone():
    model, reference, data = network(), Reference(ADAMW), batch(2, 4)
    training = trainer(model, ADAMW)
    training(data)
    inference = tegula.Executor(model, mode="inference", sample={"x": data["x"]}, micro_batch=2)
    inference({"x": data["x"]})
    training(data)
    del training  # whose copies stay on the devices, since the other has them too
    inference.upload()
    for _ in range(2):
        reference.step(data)
    reference.check(dict(model))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_backward_passes_add_up_in_any_order(layout):
    model, reference = network(), Reference(ADAMW)
    executor = trainer(model, ADAMW, **layout)
    for _ in range(3):
        batches = [batch(12, 4), batch(12, 4), batch(5, 3)]
        passes = [executor.forward(data)[1] for data in batches]
        order = [1, 0, 0, 2, 1]
        for index in order:
            executor.backward(passes[index])
        executor.update()
        reference.update(
            {name: sum(reference.gradients(**batches[i])[name] for i in order) for name in FIRST}
        )
    reference.check(model)


def test_a_backward_pass_is_seeded_from_outside():
    weights = {name: tegula.Variable(value) for name, value in FIRST.items()}
    executor = trainer(network(weights), ADAMW, heads=[Head("product")], entry_point="backward")
    data = batch(2, 6)
    _, activations = executor.forward(x=data["x"])
    assert weights["a"].gradient is None
    executor.backward(activations, {"label": data["y"]})
    expected = Reference(ADAMW).gradients(data["x"], seed=data["y"])
    for name, weight in weights.items():
        np.testing.assert_allclose(weight.gradient.read(), expected[name], atol=1e-5)
    executor.update()
    assert weights["a"].gradient is None
    executor.close()
    with pytest.raises(tegula.InvalidError, match="closed"):
        executor.backward(activations)


def test_a_trainer_evaluates_and_infers_other_shapes():
    model, reference = network(), Reference(ADAMW)
    executor = trainer(model, ADAMW, accumulate=2)
    executor(data := batch(4, 4))
    reference.step(data)
    data = batch(11, 7)
    expected = np.tanh(data["x"] @ reference.weights["a"]) @ reference.weights["b"]
    np.testing.assert_allclose(executor.infer(data)["out"], expected, atol=1e-5)
    assert executor.evaluate(data).loss == pytest.approx(np.mean((expected - data["y"]) ** 2), rel=1e-5)
    assert (executor.steps, executor.transfers["downloads"]) == (1, 0)
