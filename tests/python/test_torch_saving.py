"""The file of `tegula.torch`'s `save`: going on from it, and its earlier versions."""

import collections
import dataclasses
import functools
import json
import logging
import os
import types
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from following_torch import WithLoss, assert_close, classifier
from saved_models import Classifier, Config, Pair, Pooling, Tagger, classifier_call, tagger_call
from torch import nn

import tegula
import tegula.torch as poptorch

STORED = Path(__file__).parents[1] / "stored"
FIRST_VERSION = {
    "torch-adamw-1.pt": (classifier_call(), 1e-5),
    "torch-half-1.pt": (classifier_call(torch.half), 2e-3),
    "torch-inference-1.pt": (tagger_call(), 1e-5),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "folder" / "saved.pt"


def saved_and_loaded(executor, path):
    executor.save(path)
    loaded = poptorch.load(path)
    assert loaded.isCompiled()
    return loaded


def assert_go_on_alike(executor, loaded, *batches):
    for batch in batches:
        torch.testing.assert_close(loaded(*batch), executor(*batch), rtol=0, atol=0)
    torch.testing.assert_close(loaded.state_dict(), executor.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("is_saved_again", [False, True])
@pytest.mark.parametrize("name", FIRST_VERSION)
def test_a_file_of_the_first_version_goes_on_as_it_did_there(name, is_saved_again, path):
    """The modes were changed after compiling, and a step of AdamW's scheduler was not passed on."""
    (args, kwargs), tolerance = FIRST_VERSION[name]
    expected = json.loads((STORED / "torch-next.json").read_text())[name]
    executor = poptorch.load(STORED / name)
    assert executor.isCompiled()
    if is_saved_again:
        executor = saved_and_loaded(executor, path)
    for output in expected["outputs"]:
        assert_close(executor(*args, **kwargs).flatten(), torch.tensor(output), tolerance)
    for key, weight in expected["weights"].items():
        assert_close(executor.state_dict()[key].flatten(), torch.tensor(weight), tolerance, key)


@pytest.mark.parametrize("version", [2, 3])
def test_a_stored_file_of_a_later_version_goes_on(version):
    """It is the first version's sample, saved again."""
    (args, kwargs), tolerance = FIRST_VERSION["torch-adamw-1.pt"]
    executor = poptorch.load(STORED / f"torch-adamw-{version}.safetensors")
    for output in json.loads((STORED / "torch-next.json").read_text())["torch-adamw-1.pt"]["outputs"]:
        assert_close(executor(*args, **kwargs).flatten(), torch.tensor(output), tolerance)


def bert():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=9, **sizes))
    return model, {"input_ids": torch.randint(9, (2, 5)), "labels": torch.arange(2)}


def from_timm():
    model = pytest.importorskip("timm").create_model("test_resnet", num_classes=2)
    return WithLoss(model, F.cross_entropy), {"x": torch.randn(2, 3, 64, 64), "labels": torch.arange(2)}


def encoder():
    model = nn.TransformerEncoderLayer(8, 2, 8, activation=F.gelu)
    return WithLoss(model, F.mse_loss), {"x": torch.randn(3, 2, 8), "labels": torch.randn(3, 2, 8)}


@pytest.mark.parametrize(
    ("make", "optimizer"),
    [(bert, poptorch.optim.LAMB), (from_timm, torch.optim.RMSprop), (encoder, torch.optim.AdamW)],
)
def test_real_models_go_on(make, optimizer, path):
    model, batch = make()
    executor = poptorch.trainingModel(model, optimizer=optimizer(model.parameters(), lr=1e-3))
    executor(**batch)
    loaded = saved_and_loaded(executor, path)
    torch.testing.assert_close(loaded(**batch), executor(**batch), rtol=0, atol=0)
    assert_go_on_alike(executor, loaded)


def test_hooks_that_forward_adds_are_not_left_in_the_model(path):
    model, batch = bert()
    executor = poptorch.inferenceModel(model.eval())
    executor(batch["input_ids"], output_hidden_states=True)
    for other in executor, saved_and_loaded(executor, path):
        assert len(other(**batch, output_hidden_states=True).hidden_states) == 2


def test_changes_since_the_last_call_are_saved(path):
    model, (args, _) = Classifier(), classifier_call()
    executor = poptorch.trainingModel(model, optimizer=torch.optim.Adam(model.parameters()))
    executor(*args)
    model.last = nn.Linear(4, 5)
    model.first.weight.data.mul_(2)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    ones = torch.ones(4, 4)
    optimizer.state[model.first.weight] = {"step": torch.tensor(7.0), "exp_avg": ones, "exp_avg_sq": 2 * ones}
    executor.setOptimizer(optimizer)
    assert_go_on_alike(executor, saved_and_loaded(executor, path), args, args)


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.count, self.total = nn.Buffer(torch.tensor(0)), nn.Buffer(torch.zeros(2))

    def forward(self, x):
        self.count += 1
        self.total += x
        return F.mse_loss(super().forward(self.total) * self.count, x)


@pytest.mark.parametrize("wrap", [poptorch.trainingModel, poptorch.inferenceModel])
def test_buffers_that_forward_changes_go_on(wrap, path):
    executor, x = wrap(Counting()), torch.ones(2)
    executor(x)
    assert_go_on_alike(executor, saved_and_loaded(executor, path), [x], [x])
    assert executor.count == 3


def test_a_new_optimiser_goes_on_from_the_loaded_one(path):
    model, (args, _) = Classifier(), classifier_call()
    executor = poptorch.trainingModel(model, optimizer=torch.optim.Adam(model.parameters()))
    executor(*args)
    loaded = saved_and_loaded(executor, path)
    for each in executor, loaded:
        each.setOptimizer(torch.optim.Adam(each.parameters(), lr=0.1))
    assert_go_on_alike(executor, loaded, args)


def test_a_dynamic_loss_scale_goes_on(path):
    model, x = WithLoss(nn.Linear(4, 4), F.mse_loss), torch.full((2, 4), 20.0)
    executor = poptorch.trainingModel(
        model, poptorch.Options().setPrecision("f16"), torch.optim.SGD(model.parameters(), 1e-5)
    )
    before = model.body.weight.clone()
    for _ in range(30):  # until it has fallen far enough for an update
        executor(x, x)
        if not torch.equal(model.body.weight, before):
            break
    assert executor._require("the test").steps > 1
    assert_go_on_alike(executor, saved_and_loaded(executor, path), (x, x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_several_shapes_go_on_with_the_same_cuts(dtype, path):
    model, (x, labels) = classifier(0.3, dtype)
    options = poptorch.Options().setSchedule("1f1b", devices=2).outputMode(poptorch.OutputMode.All)
    options.Training.gradientAccumulation(2)
    optimizer = poptorch.optim.AdamW(model.parameters(), max_grad_norm=0.5)
    executor = poptorch.trainingModel(model, options, optimizer)
    batches = [(x[:rows], labels[:rows]) for rows in (24, 8, 12)]
    for batch in batches[:2]:
        executor(*batch)
    optimizer.param_groups[0]["lr"] = 0.1
    executor.setOptimizer(optimizer)
    model.eval()
    assert_go_on_alike(executor, saved_and_loaded(executor, path), *batches)


class Switch(nn.Module):
    """Each of its calls uses one layer alone."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

    def forward(self, x, which):
        return F.mse_loss(self.layers[which](x), x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_state_that_the_last_call_did_not_use_is_kept(dtype, path):
    model, x = Switch().to(dtype), torch.randn(2, 4, dtype=dtype)
    executor = poptorch.trainingModel(model, optimizer=torch.optim.Adam(model.parameters()))
    for which in 0, 0, 1:
        executor(x, which)
    assert_go_on_alike(executor, saved_and_loaded(executor, path), *((x, which) for which in (0, 1, 2, 0)))


def test_the_file_is_a_checkpoint_with_one_copy_of_the_state(path):
    model = WithLoss(nn.Conv2d(32, 32, 4).to(memory_format=torch.channels_last), F.mse_loss)
    optimizer = torch.optim.Adam(model.parameters())
    executor = poptorch.trainingModel(model, optimizer=optimizer)
    executor(torch.randn(1, 32, 4, 4), torch.randn(1, 32, 1, 1))
    optimizer.state_dict()
    loaded = saved_and_loaded(executor, path)
    assert loaded.model.body.weight.stride() == model.body.weight.stride()
    assert 3 < path.stat().st_size / model.body.weight.nbytes < 3.5
    assert np.array_equal(tegula.Dataset.read(path)["body.weight"], model.body.weight.detach())
    assert b"tegula.torch._" not in path.read_bytes()
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize(
    "make",
    [
        torch.optim.AdamW,
        torch.optim.SGD,
        functools.partial(torch.optim.SGD, momentum=0.9),
        functools.partial(torch.optim.RMSprop, momentum=0.5, centered=True),
    ],
)
@pytest.mark.parametrize("has_own_key", [False, True])
def test_the_optimisers_state_comes_back_as_pytorch_keeps_it(make, has_own_key, path):
    model, (args, _) = Classifier(), classifier_call()
    optimizer = make(model.parameters())
    executor = poptorch.trainingModel(model, optimizer=optimizer)
    executor(*args)
    if has_own_key:
        optimizer.state[model.last.bias]["seen"] = 3
    executor(*args)
    loaded = saved_and_loaded(executor, path)
    states = [each.state_dict()["state"] for each in (loaded._optimizer, optimizer)]
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert_go_on_alike(executor, loaded, args)


def test_a_loaded_module_has_its_own_tables_of_hooks(path):
    executor = poptorch.inferenceModel(nn.Sequential(nn.Linear(2, 2), nn.ReLU()))
    executor.compile(torch.ones(2))
    model, calls = saved_and_loaded(executor, path).model, []
    assert vars(model[0]).keys() == vars(nn.Linear(2, 2)).keys()
    model[0].register_forward_hook(lambda module, *_: calls.append(module))
    model(torch.ones(2))
    assert calls == [model[0]]


def test_a_hooks_handle_outlasts_two_files(path):
    model = nn.Linear(2, 2)
    model.handle = model.register_forward_hook(leave_unchanged)
    executor = poptorch.inferenceModel(model)
    executor.compile(torch.ones(2))
    loaded = saved_and_loaded(saved_and_loaded(executor, path), path).model
    assert loaded._forward_hooks
    loaded.handle.remove()
    assert not loaded._forward_hooks


def leave_unchanged(*_arguments):
    pass


def test_options_are_kept_and_can_be_edited(path, tmp_path):
    model, (args, _) = Classifier(), classifier_call()
    poptorch.BeginBlock(model.first, "a")
    poptorch.BeginBlock(model.last, "b")
    options = poptorch.Options().anchorTensor("g", "Gradient___last.bias").enableProfiling(tmp_path)
    options.setExecutionStrategy(poptorch.ShardedExecution(poptorch.Stage("a").ipu(0), "b"))
    options.Training.gradientAccumulation(2).accumulationAndReplicationReductionType(
        poptorch.ReductionType.Sum
    )
    executor = poptorch.trainingModel(model, options.randomSeed(2**63 + 1))
    executor.compileAndExport(path, *args)
    loaded = poptorch.load(path, lambda options: options.setTarget(exchange="isolated"))
    assert loaded.options.machine.exchange == "isolated"
    assert_go_on_alike(executor, loaded, args, args)
    assert torch.equal(loaded.getAnchoredTensor("g"), executor.getAnchoredTensor("g"))


def test_a_file_that_is_not_whole_or_not_ours_is_refused(path):
    executor = poptorch.inferenceModel(nn.Linear(2, 2))
    executor.compileAndExport(path, torch.ones(2))
    whole, first = path.read_bytes(), (STORED / "torch-half-1.pt").read_bytes()

    def flipped(data, at):
        return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]

    for data, cause in [
        (flipped(whole, len(whole) - 9), "checksum"),
        (whole[:-9], "saved.pt"),
        (b"", "saved.pt"),
        (flipped(first, 999), "CRC"),
        (first[:999], "not a whole file"),
        ((STORED / "checkpoint-1.safetensors").read_bytes(), "not written by"),
    ]:
        path.write_bytes(data)
        with pytest.raises(tegula.InvalidError, match=cause):
            poptorch.load(path)


def test_a_later_version_is_refused(path, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr("tegula.torch._files._VERSION", 99)
        poptorch.inferenceModel(nn.Linear(2, 2)).compileAndExport(path, torch.ones(2))
    with pytest.raises(tegula.UnsupportedError, match="version 99"):
        poptorch.load(path)


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    activation: object = torch.tanh


class Settings:
    def __init__(self):
        self.layer, self.method = nn.LayerNorm, self.__init__


class Restoring(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.config, self.activation, self.wrapped = Config(), F.gelu, lambda x: 4 * F.gelu(x)

    def __getstate__(self):
        return vars(self) | {"wrapped": None}

    def __setstate__(self, state):
        super().__setstate__(state)
        width, activation = self.config.width, self.activation
        self.wrapped = lambda x: width * activation(x)

    def forward(self, x):
        return self.wrapped(super().forward(x))


def test_ordinary_attributes_are_kept(path):
    model, x = nn.Sequential(nn.utils.spectral_norm(nn.Linear(2, 2)), Restoring()).eval(), torch.ones(2)
    model.values = [
        *(Config(), Frozen(), Pooling.LAST, Pair(F.relu, 1j), types.SimpleNamespace(f=torch.Tensor.abs)),
        *(Path("a"), range(3), torch.half, torch.device("cpu"), torch.Size([2]), logging.getLogger("a")),
        *({nn.Linear: {F.elu}}, collections.defaultdict(Config, a=1), collections.deque([np.tanh], 2)),
    ]
    model.settings, model.bound = Settings(), functools.partial(model.train, mode=False)
    model.arrays = [np.arange(6).reshape(2, 3)[:, ::2], np.array(["ab"]), np.float16(2)]
    model.random, model.view = np.random.default_rng(0), model[1].weight.detach().t()
    model.indices = nn.Buffer(torch.arange(3))
    executor = poptorch.inferenceModel(model)
    executor.compile(x)
    loaded = saved_and_loaded(executor, path)
    assert_go_on_alike(executor, loaded, [x])
    copy = loaded.model
    assert copy.values == model.values and copy.values[-2].default_factory is Config
    assert copy.settings.layer is nn.LayerNorm and copy.settings.method.__self__ is copy.settings
    assert copy.bound() is copy and copy.view.data_ptr() == copy[1].weight.data_ptr()
    np.testing.assert_equal(copy.arrays, model.arrays)
    assert copy.random.random() == model.random.random()


def test_tied_weights_and_nested_arguments(path):
    executor, (args, kwargs) = poptorch.inferenceModel(Tagger()), tagger_call()
    executor(*args, **kwargs)
    loaded = saved_and_loaded(executor, path)
    assert loaded.model.head.weight is loaded.model.embedding.weight
    assert torch.equal(loaded(*args, **kwargs), executor(*args, **kwargs))


def test_what_cannot_be_pickled_is_named(path):
    model = nn.Sequential(nn.Linear(2, 2))
    model[0].activation = lambda x: x
    with pytest.raises(tegula.InvalidError, match=r"'model\.0\.activation'.*top level"):
        poptorch.inferenceModel(model).compileAndExport(path, torch.ones(2))
    assert not path.exists()
