"""A model whose middle is any function of its activations, a mask and labels."""

import torch
from torch import nn


class Selecting(nn.Module):
    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.function = nn.Linear(4, 4), nn.Linear(4, 4), function
        self.norm = nn.LayerNorm(4)

    def forward(self, x, mask, labels):
        return self.function(self, self.first(x), mask, labels)


def batches(*chances):
    torch.manual_seed(1)
    return [(torch.randn(4, 6, 4), torch.rand(4, 6) < p, torch.randint(4, (4, 6))) for p in chances]
