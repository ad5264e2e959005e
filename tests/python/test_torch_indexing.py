"""Sorting, scans, sampling and writing at indices, beside eager PyTorch: ties, zeros, NaN and repeats."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from following_torch import follow
from operator_cases import Cases, check, on
from torch import nn

import tegula
import tegula.torch as poptorch

REDUCTIONS = list(itertools.product(["sum", "prod", "mean", "amax", "amin"], [True, False]))


def whole(*shape, low=-2, high=3, dtype=torch.float32):
    seeded = torch.Generator().manual_seed(math.prod(shape))
    return torch.randint(low, high, shape, generator=seeded).to(dtype)


def places(end, *shape, low=0):
    return whole(*shape, low=low, high=end, dtype=torch.int64)


def test_sorting():
    ties = whole(3, 300, 2)
    ties[0, ::7], ties[1, ::5], ties[2, ::3] = math.nan, -math.inf, -0.0
    stable = {
        "sort": lambda x: tuple(x.sort(dim=1, stable=True)),
        "descending": lambda x: tuple(x.sort(dim=1, descending=True, stable=True)),
        "argsort": lambda x: x.argsort(dim=0, stable=True),
    }
    distinct = {
        "topk": lambda x: tuple(x.topk(5)),
        "smallest": lambda x: tuple(x.topk(2, 0, largest=False)),
        "none": lambda x: tuple(x.topk(0)),
        "msort": torch.msort,
    }
    check(
        on(stable, ties)
        | {f"{name} of integers": (f, places(9, 2, 40) << 31) for name, f in stable.items()}
        | {f"{name} of truths": (f, places(2, 2, 40).bool()) for name, f in stable.items()}
        | on(distinct, torch.arange(400.0).view(4, 100).sin())
        | {"scalar": (lambda x: tuple(x.sort()), torch.tensor(2.0))}
    )


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32])
def test_reductions_at_indices(dtype):
    x, source, cases = whole(6, 5, dtype=dtype), whole(9, 5, dtype=dtype), {}
    for how, includes in REDUCTIONS:

        def by_element(x, i, y, how=how, includes=includes):
            return x.scatter_reduce(
                0, i.expand(9, -1 if i.shape[1] > 1 else 5), y, how, include_self=includes
            )

        def by_row(x, i, y, how=how, includes=includes):
            return x.t().index_reduce(1, i, y.t(), how, include_self=includes)

        cases[f"{how} {includes}"] = by_element, x, places(5, 9, 4), source[:, :4]
        cases[f"{how} {includes} of rows"] = by_element, x, places(5, 9, 1), source
        if how != "sum":
            cases[f"index_reduce {how} {includes}"] = by_row, x, places(5, 9), source
    check(cases)


def assigned(x, key, value):
    x = x.clone()
    x[key] = value
    return x


def test_writing_at_indices():
    functions = {
        "scatter": lambda x, i: x.scatter(1, i.view(1, 6, 1).expand(2, 6, 5), x.repeat(1, 2, 1)[:2, :6] * 2),
        "scatter a number": lambda x, i: x.scatter(-1, i.view(3, 2, 1), 7),
        "scatter_add": lambda x, i: x.scatter_add(2, i.view(3, 1, 2), x[:, :1, :2]),
        "index_add": lambda x, i: torch.zeros(3, 4, 5).index_add_(1, i[:4], x, alpha=2),
        "index_copy": lambda x, i: x.index_copy(2, i[:1], x[..., 4:]),
        "index_fill": lambda x, i: x.index_fill(1, i, x[0, 0, 0]).index_fill(2, i - 3, 9),
        "put": lambda x, i: x.put(i * 7 - 9, x[1].flatten()[:6], accumulate=True),
        "take": lambda x, i: x.take(i.view(2, 3) * 7 - 9),
        "rows": lambda x, i: assigned(x, (slice(None), i[:1] - 3), x[:, :1] * 3),
        "apart": lambda x, i: assigned(x, (torch.arange(3), slice(None), i[:3]), x[0, :, 0]),
        "broadcast": lambda x, i: x.index_put((i[:, None], i[:2].int()), x[0, 0], accumulate=True),
        "known mask": lambda x, i: assigned(x, (torch.tensor([True, False, True]), i[:2]), x[0, :2]),
        "mask": lambda x, i: assigned(x, (slice(None), i[:4] > 0), x[0, 0]),
        "add under a mask": lambda x, i: x.index_put((x > 0,), i[0].float() + 1, accumulate=True),
        "slice": lambda x, i: x.slice_scatter(x[:, 2:] + i[0], 1, 1, None, 2),
        "truths": lambda x, i: (x > 0).scatter(2, i.view(3, 2, 1), True),
    }
    check(on(functions, whole(3, 4, 5), places(3, 6)))


def spread(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(math.prod(shape)))


def test_order_statistics():
    x, holed = spread(3, 8), spread(3, 8)
    holed[0, 2], holed[1, 1:6] = math.nan, math.nan
    shares, cases = torch.tensor([0, 0.3, 0.5, 1]), {}
    for name, f in {"median": torch.median, "nanmedian": torch.nanmedian}.items():
        for kind, given in {"ties": whole(4, 6), "holes": holed, "integers": places(5, 3, 6)}.items():
            cases[f"{name} of {kind}"] = (lambda x, f=f: (*f(x, 1), *f(x, 0, keepdim=True), f(x))), given
    for way in "linear", "lower", "higher", "midpoint", "nearest":
        cases[way] = (lambda x, q, w=way: x.quantile(q, 1, True, interpolation=w)), x, shares
        cases[f"{way} with holes"] = (
            lambda x, w=way: (x.nanquantile(0.4, interpolation=w), x.quantile(0.7, 1, interpolation=w)),
            holed,
        )
    bounds = torch.tensor([[-1, 0, 0, 1, math.inf], [-2, -1, 2, 2, math.nan]])
    sought = torch.cat([whole(2, 20), torch.full([2, 1], math.nan)], 1)
    cases["search"] = (
        (lambda a, x: (torch.searchsorted(a, x), torch.searchsorted(a, x, side="right"))),
        bounds,
        sought,
    )
    cases["sorter"] = (lambda a: torch.searchsorted(a, 2.5, sorter=a.argsort(), out_int32=True)), places(9, 7)
    cases["bucketize"] = (
        (lambda x, a: torch.bucketize(x, a, right=True)),
        places(9, 3, 7) << 33,
        torch.arange(5) << 34,
    )
    cases["kthvalue"] = (lambda x: (*x.kthvalue(3), *x.kthvalue(1, 0, True))), x
    cases["mode"] = (lambda x: tuple(x.mode())), whole(5, 9)
    cases["bincount"] = (
        (lambda i, w: (i.bincount(minlength=7), i.bincount(w.detach(), 6))),
        places(6, 20),
        spread(20),
    )
    check(cases)


def test_scans():
    x, holed = whole(18, 7, 3) * 0.75, whole(4, 9)
    holed[0, 3::2], holed[1, :2] = math.nan, -math.inf
    products = {"cumprod": lambda x: (x.cumprod(1), x.cumprod(2))}
    extremes = {"extremes": lambda x: (*x.cummax(1), *x.cummin(-1), *x.cummax(0))}
    sums = {"logcumsumexp": lambda x: (x.logcumsumexp(1), (x * 40).logcumsumexp(2))}
    check(
        on(products | extremes | sums, x)
        | {f"{name} of integers": (f, x.long()) for name, f in (products | extremes).items()}
        | {"NaN": (extremes["extremes"], holed), "infinity": (lambda x: x.logcumsumexp(1), holed[1:])}
    )


def test_passing_messages():
    def summed(messages, targets):
        return messages.new_zeros(5, *messages.shape[1:]).index_add(0, targets, messages)

    functions = {
        "sum": lambda x, w, i, j: summed(x[i - 7], j),
        "weights": lambda x, w, i, j: x[:5].index_add(0, j, x.index_select(0, i) * w[:, :1, None]),
        "heads": lambda x, w, i, j: summed(w[..., None] * x[i], j),
        "one weight": lambda x, w, i, j: summed(x[i] * w[0, 0], j),
        "a weight for each column": lambda x, w, i, j: summed(x[i] * x[0], j),
        "detached": lambda x, w, i, j: summed(x[i].detach() * w[..., None], j),
        "mean": lambda x, w, i, j: x[:5].scatter_reduce(0, j.view(-1, 1, 1).expand(30, 3, 18), x[i], "mean"),
        "inner axis": lambda x, w, i, j: x.index_add(1, j % 3, x[:, i % 3] * w[:, :1]),
    }
    check(on(functions, spread(7, 3, 18), spread(30, 3), places(7, 30), places(5, 30)))


def test_embedding_bags():
    offsets, cases = torch.tensor([0, 3, 3, 7, 12]), {}
    for mode, padding in itertools.product(["sum", "mean", "max"], [None, 2]):

        def bags(table, i, offsets, w, mode=mode, padding=padding):
            how = {"mode": mode, "padding_idx": padding}
            return (
                F.embedding_bag(
                    i, table, offsets[:-1], per_sample_weights=w if mode == "sum" else None, **how
                ),
                F.embedding_bag(i, table, offsets, include_last_offset=True, **how),
                F.embedding_bag(i.view(4, 3), table, **how),
            )

        cases[f"{mode} {padding}"] = bags, whole(6, 5), places(6, 12), offsets, spread(12)
    check(cases)


class Bags(nn.Module):
    def __init__(self):
        super().__init__()
        self.bags = nn.EmbeddingBag(500, 8, mode="mean")

    def forward(self, indices, offsets):
        return F.mse_loss(self.bags(indices, offsets), torch.ones(3, 8))


def test_a_bag_of_a_tall_table_has_a_sparse_gradient(monkeypatch, capfd):
    monkeypatch.setenv("TEGULA_PRINT", "updates")
    model, indices = Bags(), places(500, 10)
    trainer = poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), 0.1))
    trainer(indices, torch.tensor([0, 2, 7]))
    graph = capfd.readouterr().err
    assert "sparse_product" in graph and "unique_rows" in graph
    for offsets in [1, 2, 7], [0, 7, 2], [0, 2, 11]:
        with pytest.raises(tegula.Error, match=r"range|offsets"):
            trainer(indices, torch.tensor(offsets))
    follow(Bags(), [indices, torch.tensor([0, 2, 7])])


def test_sampling():
    grid, cases = spread(2, 4, 5, 2) * 1.5, {}
    grid[0, 0, :, 0], grid[0, 0, :, 1] = torch.tensor([-1, 1, 0, -1, 7]), torch.tensor([-1, 1, 0, 0.3, 1])
    for how in itertools.product(
        ["bilinear", "nearest", "bicubic"], ["zeros", "border", "reflection"], [False, True]
    ):
        sample = lambda x, grid, how=how: F.grid_sample(x, grid, *how)  # noqa: E731
        cases[f"{how}"] = sample, spread(2, 3, 5, 9), grid
        if how[0] == "bilinear":
            cases[f"{how} of volumes"] = sample, spread(1, 2, 3, 1, 4), spread(1, 2, 3, 4, 3)
    patches = {"kernel_size": (2, 3), "dilation": (2, 1), "padding": (1, 2), "stride": (1, 2)}
    cases["affine"] = (lambda m: F.affine_grid(m, (2, 1, 3, 4), False)), spread(2, 2, 3)
    cases["affine volumes"] = (lambda m: F.affine_grid(m, (2, 1, 2, 3, 4), True)), spread(2, 3, 4)
    cases["unfold"] = (lambda x: (F.unfold(x, **patches), F.unfold(x[0], 2))), spread(2, 3, 4, 5)
    cases["fold"] = (lambda x: F.fold(x, (4, 5), **patches)), spread(2, 18, 16)
    cases["unpool"] = (
        (lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2)),
        spread(2, 3, 4, 6),
    )
    check(cases)


def test_distances():
    x, y, cases = whole(2, 1, 5, 6), whole(3, 19, 6), {}
    y[0, 0] = x[0, 0, 0]
    for p in 0, 0.5, 1, 1.5, 2, 3, math.inf:
        cases[f"{p}".replace(".", ",")] = (lambda x, y, p=p: (torch.cdist(x, y, p), F.pdist(y[0], p))), x, y
    cases["by a product"] = torch.cdist, whole(30, 3), whole(8, 3)
    check(cases)


def test_ctc_loss():
    scores, targets = spread(4, 12, 5), places(5, 4, 9, low=1)
    steps, lengths = torch.tensor([12, 7, 3, 12]), torch.tensor([9, 3, 4, 0])
    joined = torch.cat([row[:length] for row, length in zip(targets, lengths, strict=True)])

    def losses(x, targets, steps, lengths):
        logs = x.transpose(0, 1).log_softmax(-1)
        return (
            F.ctc_loss(logs, targets, steps, lengths, zero_infinity=True),
            F.ctc_loss(x.transpose(0, 1) - 2, targets, steps, lengths, reduction="none", zero_infinity=True),
            F.ctc_loss(logs, targets, [12] * 4, [9, 3, 4, 0], zero_infinity=True),
            F.ctc_loss(logs.detach(), targets - 1, (12, 7, 3, 12), (9, 3, 4, 0), blank=4, reduction="none"),
        )

    check(
        {
            "rows": (losses, scores, targets, steps, lengths),
            "joined": (losses, scores, joined, steps, lengths),
        }
    )


class Overwriting(nn.Module):
    def forward(self, x):
        return assigned(x, (slice(1, None), slice(None, None, 2)), x[1:, 1::2] * 2)


def test_a_large_assignment_fits_small_tiles():
    x = spread(400, 500)
    executor = poptorch.inferenceModel(Overwriting(), poptorch.Options().useIpuModel(True))
    assert torch.equal(executor(x), Overwriting()(x))


def test_places_are_exact_where_activations_are_stored_in_half():
    x, i, bags = spread(700, 3), places(700, 900), torch.tensor([0, 300, 301])
    model = Cases(
        {
            "quantile": (
                lambda x: x.nanquantile(torch.tensor([0.61, 0.9]), 0, interpolation="lower"),
                torch.arange(701.0)[:, None] % 7,
            ),
            "bag": (
                lambda x, i, bags: F.embedding_bag(i, x, bags, mode="max"),
                x.bfloat16().float(),
                i,
                bags,
            ),
            "extreme": (lambda x, i: x[:9].scatter_reduce(0, i.view(300, 3) % 9, x[9:309], "amax"), x, i),
            "median": (torch.median, x),
        }
    )
    expected, _ = model(model.given)
    upstream = {name: torch.ones_like(y) for name, y in expected.items()}
    model(model.given, upstream)[1].backward()
    totals = {name: float(x.grad.sum()) for name, x in model.named_parameters()}
    options = poptorch.Options().setPrecision("bf16")
    for name in totals:
        options.anchorTensor(name, "Gradient___" + name)
    trainer = poptorch.trainingModel(model, options)
    torch.testing.assert_close(trainer(model.given, upstream)[0], expected, rtol=1e-2, atol=0)
    assert {name: float(trainer.getAnchoredTensor(name).sum()) for name in totals} == pytest.approx(
        totals, 1e-2
    )
