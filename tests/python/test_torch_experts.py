"""Mixtures of experts, against PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from following_torch import follow_batches, sgd
from selecting import batches
from torch import nn

import tegula.torch as poptorch


class Experts(nn.Module):
    """Each form is a way that people write the same mixture."""

    def __init__(self, form, count=4, width=20, hidden=72):
        super().__init__()
        torch.manual_seed(0)
        self.form, self.first, self.router = form, nn.Linear(4, width), nn.Linear(width, count)
        self.up = nn.Parameter(torch.randn(count, hidden, width) / 4)
        self.down = nn.Parameter(torch.randn(count, hidden, width) / 8)
        self.last = nn.Linear(width, 4)
        self.router.bias.data[1] = -30  # an expert that gets no token

    def expert(self, index, x):
        return F.silu(F.linear(x, self.up[index])) @ self.down[index]

    def hit(self, x, shares, chosen):
        y, masks = torch.zeros_like(x), F.one_hot(chosen, len(self.up)).permute(2, 1, 0)
        for index in (masks.sum((1, 2)) > 0).nonzero():
            ranks, tokens = torch.where(masks[index[0]])
            y.index_add_(0, tokens, self.expert(index[0], x[tokens]) * shares[tokens, ranks, None])
        return y

    def masked(self, x, shares, chosen):
        y = torch.zeros_like(x)
        for index in torch.bincount(chosen.flatten(), minlength=len(self.up)).nonzero()[:, 0].tolist():
            mask = (chosen == index).any(1)
            if not mask.any():
                continue
            y[mask] += self.expert(index, x[mask]) * shares[chosen == index][:, None]
        return y

    def listed(self, x, shares, chosen):
        y, counts = 0, torch.bincount(chosen.flatten(), minlength=len(self.up)).tolist()
        for index in range(len(self.up)):
            if counts[index] == 0:
                continue
            tokens, ranks = (chosen == index).nonzero(as_tuple=True)
            if tokens.numel() == 0:
                continue
            y = y + torch.zeros_like(x).index_add(
                0, tokens, self.expert(index, x[tokens]) * shares[tokens, ranks, None]
            )
        return y

    def grouped(self, x, shares, chosen):
        experts, order = chosen.flatten().sort()
        ends = torch.bincount(experts, minlength=len(self.up)).cumsum(0).int()
        hidden = F.silu(torch._grouped_mm(x[order // 2], self.up.mT, ends))
        y = torch._grouped_mm(hidden, self.down, ends) * shares.flatten()[order, None]
        return torch.zeros_like(x).index_add(0, order // 2, y)

    def batched(self, x, shares, chosen):
        hidden = F.silu(self.up[chosen.flatten()] @ x.repeat_interleave(2, 0)[..., None])
        return ((hidden.mT @ self.down[chosen.flatten()]).view(len(x), 2, -1) * shares[..., None]).sum(1)

    def both(self, x, shares, chosen):
        return self.hit(x, shares, chosen) + self.batched(x, shares, chosen)

    def forward(self, x, _mask, labels):
        x = self.first(x).flatten(0, 1)
        y = getattr(self, self.form)(x, *self.router(x).softmax(1).topk(2))
        return F.cross_entropy(self.last(x + y), labels.flatten())


@pytest.mark.parametrize("form", ["hit", "masked", "listed", "grouped", "batched"])
def test_experts_train_as_in_pytorch(form):
    if form == "grouped" and torch.__version__ < "2.10":
        pytest.skip("PyTorch has no grouped product for CPUs")
    executor = follow_batches(Experts(form), batches(0, 0, 0))
    assert any(node.op_type == "tegula.GroupedMatMul" for node in executor._compiled.program.graph.nodes)


def test_experts_on_small_tiles():
    options = poptorch.Options().setTarget(
        "ipu-mk2", tile_count=48, tile_memory=64 << 10, exchange="isolated"
    )
    follow_batches(Experts("batched"), batches(0, 0), options)


def test_experts_give_the_same_bits_however_they_run():
    def trained(machine, **compiler):
        options, model = poptorch.Options().replicationFactor(2), Experts("both", count=3)
        options.Training.gradientAccumulation(2)
        options.setTarget(**machine).setSchedule(devices=2, **compiler)
        executor = poptorch.trainingModel(model, options, sgd(model))
        for batch in batches(0, 0):
            executor(*batch)
        return torch.cat([x.flatten() for x in model.state_dict().values()])

    other = trained({"exchange": "isolated", "worker_count": 3}, schedule="gpipe", recompute=True)
    assert torch.equal(trained({}), other)
