"""Offloaded and sharded tensors, through `tegula.torch`."""

import pytest
import torch
from following_torch import WithLoss, follow
from torch import nn

import tegula
import tegula.torch as poptorch

EVERYTHING = ["optimizer", "weights", "activations"]


def wide_classifier():
    torch.manual_seed(0)
    layers = nn.Linear(70, 96), nn.Tanh(), nn.Linear(96, 65), nn.Tanh(), nn.Linear(65, 40)
    return WithLoss(nn.Sequential(*layers)), (torch.randn(48, 70), torch.randint(40, (48,)))


def off_chip():
    return poptorch.TensorLocationSettings().useOnChipStorage(False)


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.Adagrad, torch.optim.Adafactor])
@pytest.mark.parametrize("replicas", [1, 3])
def test_training_follows_pytorch(optimizer, replicas, tmp_path):
    options = poptorch.Options().replicationFactor(replicas)
    options.setLayout(shard="weights", offload=EVERYTHING, offload_dir=tmp_path)
    follow(*wide_classifier(), options, lambda model: optimizer(model.parameters(), 0.01), tolerance=1e-3)


def test_edits_and_inference_reach_offloaded_weights():
    model, batch = wide_classifier()
    options = poptorch.Options().replicationFactor(2).setLayout(shard="weights", offload=EVERYTHING)
    trainer = poptorch.trainingModel(model, options, torch.optim.AdamW(model.parameters(), 0.01))
    evaluator = poptorch.inferenceModel(model, options.outputMode(poptorch.OutputMode.All))
    for _ in range(2):
        trainer(*batch)
        torch.testing.assert_close(evaluator(*batch)[0], model(*batch)[0])
        with torch.no_grad():
            next(model.parameters()).mul_(0.5)


@pytest.mark.parametrize("kind", ["Activation", "Weight", "Optimizer", "Accumulator"])
def test_tensor_locations_offload(kind, tmp_path):
    options = poptorch.Options().setLayout(offload_dir=tmp_path / "missing")
    follow(*wide_classifier(), options, steps=1)
    options = options.clone()
    getattr(options.TensorLocations, f"set{kind}Location")(off_chip())
    with pytest.raises(tegula.InvalidError, match=r"cannot offload .* to .*missing"):
        follow(*wide_classifier(), options, steps=1)


def test_tensor_locations_are_saved_and_fixed_by_compiling(tmp_path):
    model, batch = wide_classifier()
    options = poptorch.Options()
    options.TensorLocations.setOptimizerLocation(off_chip())
    trainer = poptorch.trainingModel(model, options)
    trainer(*batch)
    trainer.save(tmp_path / "saved")
    assert poptorch.load(tmp_path / "saved").options.TensorLocations.off_chip == {"optimizer"}
    trainer.options.TensorLocations.setWeightLocation(off_chip())
    with pytest.raises(tegula.InvalidError, match="off_chip has changed"):
        trainer(*batch)


def test_tensor_locations_shard_weights_to_fit():
    def train(is_sharded):
        torch.manual_seed(0)
        model = WithLoss(nn.Sequential(*(nn.Linear(128, 128) for _ in range(24))))
        options = poptorch.Options().replicationFactor(8)
        options.machine.target, options.machine.tile_count = "ipu-mk2", 4
        settings = poptorch.TensorLocationSettings().useReplicatedTensorSharding(is_sharded)
        options.TensorLocations.setWeightLocation(settings)
        follow(model, (torch.randn(8, 128), torch.randint(128, (8,))), options, steps=1)

    train(True)
    with pytest.raises(tegula.DoesNotFitError):
        train(False)
