"""Recurrent layers on packed sequences, against PyTorch."""

import pytest
import torch
from following_torch import Function, assert_close, captures, follow_batches
from torch import nn
from torch.nn.utils import rnn

import tegula.torch as poptorch
from tegula.errors import Error


class Reader(nn.Module):
    def __init__(self, layer, is_sorted=False, total=None):
        super().__init__()
        self.layer, self.is_sorted, self.total = layer, is_sorted, total

    def forward(self, x, lengths):
        packed = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=self.is_sorted)
        output, last = self.layer(packed)
        padded, again = rnn.pad_packed_sequence(output, True, 0.25, self.total)
        ends = padded[torch.arange(len(x)), again - 1]
        states = torch.cat(last, -1) if isinstance(last, tuple) else last
        order = torch.arange(len(x))[:, None]
        return (
            padded.flatten(0, 1).cumsum(0).sin().mean()
            + output.data.mean()
            + ((ends + states.sum((0, 2))[:, None]) * order).mean()
        )


@pytest.mark.parametrize(
    ("layer", "is_sorted", "total"),
    [
        (lambda: nn.LSTM(3, 4, 2, bidirectional=True), False, None),
        (lambda: nn.GRU(3, 4, bidirectional=True, batch_first=True), True, 7),
        (lambda: nn.RNN(3, 4), False, 5),
    ],
)
def test_packed_sequences_with_lengths_that_change(layer, is_sorted, total):
    torch.manual_seed(0)
    lengths = [sorted(each, reverse=True) if is_sorted else each for each in ([2, 5, 1], [3, 1, 3])]
    steps = [(torch.randn(3, 6, 3), torch.tensor(each)) for each in lengths]
    executor = follow_batches(Reader(layer(), is_sorted, total), steps)
    assert captures(executor) == 1
    with pytest.raises(Error, match="lengths must be"):
        executor(steps[0][0], torch.tensor([2, 1, 0]))


def test_packed_sequences_of_known_lengths():
    torch.manual_seed(0)
    model = Function(
        lambda x: rnn.pad_packed_sequence(model.layer(rnn.pack_sequence([x[:2], x], False))[0])[0]
    )
    model.layer, x = nn.GRU(3, 4), torch.randn(5, 3)
    assert_close(poptorch.inferenceModel(model)(x), model(x))
