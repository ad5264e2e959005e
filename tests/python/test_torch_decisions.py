"""Branches and sizes that integer arguments decide, `unique` and sparse matrices, against PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from following_torch import Function, assert_close, captures, follow_batches
from selecting import Selecting, batches
from torch import nn

import tegula.torch as poptorch
from tegula.errors import UnsupportedError


def with_else(_m, h, mask, labels):
    places = mask.flatten().nonzero()[:, 0]
    if places.size(0) > 0:
        return F.cross_entropy(h.flatten(0, 1)[places], labels.flatten()[places])
    return h.square().mean()


def overwritten(_m, h, mask, _labels):
    counts = mask.long()
    before = counts.sum()
    counts.zero_()
    h = h * 2 if counts.any() else h
    return h.square().mean() if before > 3 else h.mean()


@pytest.mark.parametrize("function", [with_else, overwritten])
def test_a_branch_on_integers_has_a_program_for_each_side(function):
    executor = follow_batches(Selecting(function), batches(0.5, 0, 0.8, 0, 0.6))
    assert captures(executor) == 2


def test_a_branch_on_a_count_of_reals_holds_for_other_shapes():
    class Detector(nn.Linear):
        def forward(self, x):
            positive = x[:, 0] > 0
            return super().forward(x)[positive].square().mean() if positive.sum() > 0 else self.bias.sum()

    torch.manual_seed(0)
    given = [(sign * torch.rand(rows, 3),) for sign, rows in [(1, 4), (-1, 4), (1, 6), (-1, 5)]]
    given += [(torch.randn(7, 3),)]
    assert captures(follow_batches(Detector(3, 2), given[:1] + given[2::2])) == 1
    follow_batches(Detector(3, 2), given[1::2])


def longest(_m, h, mask, _labels):
    lengths = mask.sum(1)
    return (h[:, : lengths.max()].sum(2) * (torch.arange(lengths.max()) < lengths[:, None])).square().mean()


def pieces(m, h, mask, _labels):
    return sum(m.second(x.flip(0)).cumsum(0).square().sum() for x in h[mask].split(mask.sum(1).tolist())) / 99


def classes(_m, h, mask, labels):
    return sum(h[labels == c].mean(0).square().sum() * c for c in labels[mask].unique())


def repeated(_m, h, mask, _labels):
    return h.repeat_interleave(mask.sum(1), 0).cumsum(0).square().mean() / 99


def binned(_m, h, mask, _labels):
    lengths = mask.sum(1)
    return (F.one_hot(lengths) / torch.bincount(lengths).clamp(min=1) * h[:, :1, 0]).square().mean()


@pytest.mark.parametrize("function", [longest, pieces, classes, repeated, binned])
def test_sizes_from_integers_are_compiled_in(function):
    given = batches(0.2, 0.9)
    assert captures(follow_batches(Selecting(function), given * 2)) == 2


def test_micro_batches_must_be_decided_alike():
    x, mask, labels = batches(1)[0]
    options = poptorch.Options().deviceIterations(2)
    model = Selecting(lambda m, h, mask, _labels: m.second(h) if mask.all() else h)
    executor = poptorch.inferenceModel(model, options)
    for each in mask, ~mask:
        assert_close(executor(x, each, labels), model(x, each, labels))
    mask[3] = False
    with pytest.raises(UnsupportedError, match="micro-batches differ"):
        executor(x, mask, labels)


def test_a_branch_on_weights_is_refused_beside_integers():
    model = Selecting(lambda _m, h, mask, _labels: h if (mask & (h[..., 0] > 0)).sum() > 2 else -h)
    with pytest.raises(UnsupportedError, match='backend="tegula"'):
        poptorch.inferenceModel(model)(*batches(0.5)[0])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.unique(return_inverse=True, return_counts=True),
        lambda x: torch.unique(x[:, :2], dim=0, return_inverse=True, return_counts=True),
        lambda x: (torch.unique(x > 0), x[x > 0].unique()),
        lambda x: torch.unique_consecutive(x, return_counts=True, return_inverse=True),
        lambda x: (x[:1].unique_consecutive(dim=1), torch.nonzero_static(x > 1, size=9, fill_value=-2)),
        lambda x: torch.tensor([[x.sum(), 2], [x.argmax(), x[0, :1]]]),
        pytest.param(
            lambda x: [y.sum(0) for y in x.tensor_split(x[0, :2].long().cumsum(0))],
            marks=pytest.mark.skipif(torch.__version__ < "2.10", reason="a slice's bound must be a number"),
        ),
    ],
)
def test_operators_whose_sizes_depend_on_values(function):
    torch.manual_seed(0)
    executor = poptorch.inferenceModel(Function(function))
    for high in 3, 2, 5:
        x = torch.randint(high, (7, 4)).float()
        torch.testing.assert_close(executor(x), function(x))
    assert captures(executor) == 1


def adjacency(layout=torch.sparse_coo):
    return (torch.rand(6, 6) * (torch.rand(6, 6) < 0.4)).to_sparse(layout=layout)


class Graph(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.register_buffer("buffer", adjacency(), persistent=False)
        self.plain = adjacency()

    def forward(self, x, given, edges):
        h = torch.sparse.mm(self.buffer, super().forward(x)).tanh() + (x.T @ self.plain.t()).T
        built = torch.sparse_coo_tensor(edges, h[edges[0], 0], (6, 6)).coalesce()
        return (torch.spmm(given, h) + torch.sparse.mm(built, h) + (h @ h.T / 9 - built) @ h).square().mean()


@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_matrices_and_their_changes():
    torch.manual_seed(0)
    model, x, edges = Graph(), torch.randn(6, 3), torch.randint(6, (2, 20))
    given = adjacency(torch.sparse_csr)
    executor = follow_batches(model, [(x, given, edges), (x, given.clone(), edges.flip(0))])
    assert captures(executor) == 1
    for change in (
        lambda: given.values().mul_(2),
        lambda: model.plain._values().data.add_(1),
        lambda: model.buffer._values().neg_(),
        lambda: setattr(model, "buffer", adjacency()),
    ):
        change()
        expected = model(x, given, edges)
        assert_close(executor(x, given, edges), expected)
