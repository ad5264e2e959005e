"""Many calls of operators in one model, with their results and gradients compared with eager PyTorch's."""

import copy
import itertools
import math

import torch
from torch import nn

import tegula.torch as poptorch

SIZES = [1e-30, 1e-7, 0.03, 0.1, 0.5, 1, 1.5, 2, 2.5, 3, 6, 8, 20, 80, 100, 1000, 1e10, 1e30, math.inf]
REALS = [0.0, math.nan, *SIZES, *(-size for size in SIZES)]
FEWER_REALS = [0.0, 1e-10, 0.1, -0.1, 1, -1, 2, 3, -3, 100, -100, 1e10, math.inf, -math.inf]


class Cases(nn.Module):
    """Real operands are parameters, and the others are inputs, so that nothing is worked out in PyTorch."""

    def __init__(self, cases):
        super().__init__()
        self.cases, self.given, self.reals = {}, [], nn.ParameterDict()
        for name, (function, *operands) in cases.items():
            self.cases[name] = function, [self.hold(f"{name} {i}", x) for i, x in enumerate(operands)]

    def hold(self, name, x):
        if x.is_floating_point():
            self.reals[name] = nn.Parameter(x.clone())
            return name
        self.given.append(x)
        return len(self.given) - 1

    def forward(self, given, upstream=None):
        results = {}
        for name, (function, places) in self.cases.items():
            result = function(*(self.reals[at] if isinstance(at, str) else given[at] for at in places))
            for index, part in enumerate(result if isinstance(result, tuple) else [result]):
                results[f"{name}, result {index}"] = part
        if not upstream:
            return results, None
        terms = [(results[name].float().where(w != 0, 0) * w).sum() for name, w in upstream.items()]
        return results, poptorch.identity_loss(torch.stack(terms), "sum")


def differences(name, actual, expected, counts=True):
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return [f"{name}: {actual.dtype} {actual.shape} for {expected.dtype} {expected.shape}"]
    is_same = actual == expected
    if expected.is_floating_point():
        relative, absolute = (1e-4, 1e-5) if expected.dtype == torch.float32 else (2e-2, 4e-3)
        is_same = torch.isclose(actual.double(), expected.double(), relative, absolute, equal_nan=True)
    wrong = (~is_same & counts).flatten().nonzero()[:4, 0].tolist()
    return [f"{name}, at {i}: {actual.flatten()[i]} for {expected.flatten()[i]}" for i in wrong]


def check(cases):
    """A case is a function and its operands. Any gradient will do where PyTorch's is not finite, and for an
    element that is not."""
    torch.manual_seed(0)
    model = Cases(cases)
    reference = copy.deepcopy(model)
    expected, _ = reference(model.given)
    upstream = {
        name: (torch.rand(y.shape) + 0.5) * (y.float().abs() < 1e31)
        for name, y in expected.items()
        if y.requires_grad
    }
    options, gradients = poptorch.Options(), {}
    if upstream:
        reference(model.given, upstream)[1].backward()
        gradients = {name: x for name, x in reference.named_parameters() if x.grad is not None and x.numel()}
    for name in gradients:
        options.anchorTensor(name, "Gradient___" + name)
    executor = (poptorch.trainingModel if upstream else poptorch.inferenceModel)(model, options)
    actual, _ = executor(model.given, upstream)
    found = [line for name, y in expected.items() for line in differences(name, actual[name], y.detach())]
    for name, x in gradients.items():
        gradient = executor.getAnchoredTensor(name).to(x.dtype)
        found += differences(f"gradient of {name}", gradient, x.grad, x.grad.isfinite() & x.isfinite())
    assert not found, "\n".join(found)


def named(module, names):
    return {name: getattr(module, name) for name in names.split()}


def on(functions, *operands):
    return {name: (function, *operands) for name, function in functions.items()}


def pairs(numbers, dtype=torch.float32):
    return torch.tensor(list(itertools.product(numbers, numbers)), dtype=dtype).unbind(1)


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
