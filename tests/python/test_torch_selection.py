"""Masked selection, against PyTorch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from following_torch import Function, assert_close, captures, follow, follow_batches, sgd
from selecting import Selecting, batches
from torch import nn

import tegula.torch as poptorch
from tegula.errors import Error, UnsupportedError


def written(m, h, mask, _labels):
    h = h.clone()
    h[mask] = m.second(h[mask]).tanh()
    h[~mask] *= 2
    h[mask.roll(1, 0) & ~mask] = m.norm.weight
    h[h > 1.5] = 1.5
    rows, columns = torch.where(mask)
    h[rows, columns, 0] += 1
    return h.masked_scatter(~mask[..., None], h.flip(0)).square().mean()


def counted(m, h, mask, _labels):
    picked = m.norm(h[mask])
    count = mask.sum().item()
    return picked.sin().sum() / max(len(picked), 1) + picked.sum() / (picked.numel() + 1) + h.mean() * count


def skipped_if_empty(m, h, mask, _labels):
    loss, picked = h.square().mean(), h[mask]
    if mask.any():
        loss = loss + m.second(h[mask]).mean() * m.norm.weight.sum()
    if len(picked) > 0:
        loss = loss + picked.max() + picked[0, 1]
    return loss


def pairs(m, h, mask, _labels):
    picked = F.normalize(h[mask], dim=1)
    return (picked @ picked.T).logsumexp(1).sum() + (picked.T @ m.second(picked)).sum()


# These also hold where nothing is selected.
OF_ANY_COUNT = {
    "poles": lambda m, h, mask, y: (h[(h > 0) & mask[..., None]].log() * m.norm.weight[0]).sum() / 50,
    "masked_select": lambda m, h, mask, y: h.masked_select(mask[..., None]).cumsum(0).cos().sum() / 50,
    "nonzero": lambda m, h, mask, y: (h.flatten(0, 1)[mask.nonzero()[:, 1]] * y[mask][:, None]).sum(),
    "twice": lambda m, h, mask, y: m.second(h[mask][y[mask] > 1]).softmax(0).square().sum(),
    "joined": lambda m, h, mask, y: torch.cat([h[mask], h[0], -h[~mask]]).cumsum(0)[1::2].sin().mean(),
    "columns": lambda m, h, mask, y: h[:, mask[0]].reshape(-1, 4).cumsum(0).sin().sum(),
    "written": written,
    "counted": counted,
    "skipped": skipped_if_empty,
    "pairs": pairs,
}
OF_SOME = {
    "cross_entropy": lambda m, h, mask, y: F.cross_entropy(m.second(h[mask]), y[mask.clone()]),
    "regrouped": lambda m, h, mask, y: F.cross_entropy(h.masked_select(mask[..., None]).view(-1, 4), y[mask]),
    "losses": lambda m, h, mask, y: (
        F.mse_loss(h[mask][:, 0], y[mask].float())
        + F.binary_cross_entropy(h[mask].sigmoid()[:, 1], (y[mask] > 1).float(), reduction="sum")
        + F.kl_div(h[mask].log_softmax(1), h[mask].flip(1).softmax(1), reduction="batchmean")
    ),
    "statistics": lambda m, h, mask, y: (
        h[mask].mean(0).sum() + h[mask].std() + h[mask].var(0, correction=0).sum() + h[mask].norm()
    ),
    "extremes": lambda m, h, mask, y: (
        h[mask].amin(0).sum() + h[mask].topk(2, 0)[0].sum() + h[mask].sort(0)[0][-1].square().sum()
    ),
    "cut": lambda m, h, mask, y: h[:, : mask.sum(1).max()].mean() + h[y[0, 0]].sum(),
}


@pytest.mark.parametrize("name", [*OF_ANY_COUNT, *OF_SOME])
def test_selections_train_as_in_pytorch(name):
    if name == "cut" and torch.__version__ < "2.10":
        pytest.skip("its fake tensors take no tensor for a slice's bound")
    chances = (0.5, 0, 1, 0.2) if name in OF_ANY_COUNT else (0.5, 1, 0.3)
    executor = follow_batches(Selecting((OF_ANY_COUNT | OF_SOME)[name]), batches(*chances))
    assert captures(executor) == 1


@pytest.mark.parametrize("name", ["cross_entropy", "mse"])
def test_a_mean_loss_of_a_selection_is_over_the_whole_step(name):
    function = OF_SOME.get(name, lambda m, h, mask, y: F.mse_loss(h[mask][:, 0], y[mask].float()))
    options = poptorch.Options().replicationFactor(2).outputMode(poptorch.OutputMode.All)
    options.Training.gradientAccumulation(2)
    model, (batch,) = Selecting(function), batches(0.3)
    reference = copy.deepcopy(model)
    poptorch.trainingModel(model, options, sgd(model))(*batch)
    reference(*batch).backward()
    sgd(reference).step()
    assert_close(model.first.weight, reference.first.weight)


def test_a_returned_selection_has_its_own_size():
    model = Function(lambda x: (x[x[:, 0] > 0] * 2, x[x > 1]))
    x = torch.randn(8, 3, generator=torch.Generator().manual_seed(0))
    for options in None, poptorch.Options().deviceIterations(2):
        for actual, expected in zip(poptorch.inferenceModel(model, options)(x), model(x), strict=True):
            assert_close(actual, expected)
    with pytest.raises(UnsupportedError, match="cannot be joined"):
        poptorch.inferenceModel(Function(lambda x: x[:, x[0] > 0]), options)(x)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x[x > 0] + x[x < 0], "does not fit|check"),
        (lambda x: x[x < 0][1], "out of range|check"),
        (lambda x: x[x > 9].max(), "at least 1|check"),
        (lambda x: x.index_put((x > 0,), x[:2]), "does not fit"),
        (lambda x: x.masked_scatter(x > 0, x[:2]), "fewer elements"),
    ],
)
def test_what_pytorch_rejects_of_a_selection_is_rejected(function, cause):
    with pytest.raises(Error, match=rf"test_torch_selection.py:\d+.*({cause})"):
        poptorch.inferenceModel(Function(function))(torch.tensor([1.0, -1, 2, 3]))


def test_an_operator_that_would_read_dead_rows_is_refused():
    with pytest.raises(UnsupportedError, match=r"aten.flip.*size depends on values"):
        poptorch.inferenceModel(Function(lambda x: x[x > 0].flip(0)))(torch.ones(4))


class Transcriber(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 5)

    def forward(self, x, labels):
        logs, is_label = self.linear(x).log_softmax(-1).transpose(0, 1), labels >= 0
        steps = torch.full((len(x),), x.shape[1])
        return F.ctc_loss(logs, labels.masked_select(is_label), steps, is_label.sum(1))


def test_ctc_takes_selected_targets():
    torch.manual_seed(0)
    labels = torch.tensor([[1, -100, -100], [2, 2, 4], [-100] * 3, [3, 1, -100]])
    options = poptorch.Options()
    options.Training.gradientAccumulation(2)
    follow(Transcriber(), (torch.randn(4, 7, 3), labels), options)


def with_a_spare_expert(m, h, _mask, labels):
    """The last class marks tokens that have no expert."""
    tokens, chosen = h.flatten(0, 1), F.one_hot(labels.flatten(), 5).T
    result = torch.zeros_like(tokens)
    for expert in (chosen.sum(1) > 0).nonzero():
        (rows,) = torch.where(chosen[expert[0]])
        result.index_add_(0, rows, tokens[rows] * m.second.weight[expert[0]])
    return result.square().mean()


def with_a_described_failure(m, h, _mask, labels):
    is_bad = labels > 3
    if is_bad.any():
        torch._assert(False, f"bad labels, as in {labels[torch.where(is_bad)[0][0]].tolist()}")
    scale = [0.5][int(torch.empty(1).uniform_(0.0, 1.0).item())]
    return m.second(h * scale).square().mean()


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (with_a_spare_expert, "index 4"),
        pytest.param(
            with_a_described_failure,
            "bad labels",
            marks=pytest.mark.skipif(torch.__version__ < "2.10", reason="it indexes a selection"),
        ),
    ],
)
def test_a_block_that_can_only_fail_raises_when_it_runs(function, cause):
    executor = follow_batches(Selecting(function), given := batches(0.5, 0.5))
    x, mask, labels = given[0]
    with pytest.raises(Error, match=cause):
        executor(x, mask, labels + 1)
