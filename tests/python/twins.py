"""A model that a test trains step by step, beside a copy in PyTorch."""

import copy

import torch
from following_torch import WithLoss, assert_close
from torch import nn

import tegula.torch as poptorch


def layout(accumulate=1, replicas=1, devices=1, iterations=1):
    options = poptorch.Options().replicationFactor(replicas).deviceIterations(iterations)
    options.Training.gradientAccumulation(accumulate)
    return options.setSchedule(devices=devices).outputMode(poptorch.OutputMode.All)


def perceptron():
    torch.manual_seed(0)
    return WithLoss(nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3)))


def rows(count):
    return torch.randn(count, 6), torch.randint(3, (count,))


def adamw(parameters):
    return torch.optim.AdamW(parameters, 0.01, weight_decay=0.1)


class Twins:
    """A model and its optimiser for Tegula, and copies that PyTorch trains."""

    def __init__(self, model, optimizer=lambda model: adamw(model.parameters())):
        self.model, self.reference = model, copy.deepcopy(model)
        self.optimizer, self.stepper = optimizer(model), optimizer(self.reference)
        self.both = (self.model, self.optimizer), (self.reference, self.stepper)

    def executor(self, options=None):
        return poptorch.trainingModel(self.model, options, self.optimizer)

    def step_reference(self, *batch):
        self.stepper.zero_grad()
        outputs = self.reference(*batch)
        outputs[1].backward()
        self.stepper.step()
        return outputs

    def step(self, executor, *batch):
        (scores, losses), (expected_scores, loss) = executor(*batch), self.step_reference(*batch)
        assert_close(scores, expected_scores, 1e-3, "scores")
        assert_close(losses.mean(), loss, 1e-3, "loss")

    def compare(self, tolerance=1e-4):
        for name, expected in self.reference.state_dict().items():
            assert_close(self.model.state_dict()[name], expected, tolerance, name)
        actual, expected = (optimizer.state_dict()["state"] for _model, optimizer in self.both)
        torch.testing.assert_close(actual, expected, rtol=10 * tolerance, atol=tolerance / 10)
