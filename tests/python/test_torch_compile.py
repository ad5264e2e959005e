"""torch.compile(backend="tegula"), in loops that users write, beside eager PyTorch."""

import copy
import logging
from importlib import metadata
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from following_torch import Function, assert_close
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from watching_backend import watching

import tegula
from tegula.torch.backend import _executors, _partitions


@pytest.fixture(autouse=True)
def seen(monkeypatch, caplog):
    yield from watching(monkeypatch, caplog)


def compiled(model, **options):
    return torch.compile(model, backend="tegula", **options)


@pytest.fixture
def follow(seen):
    def run(model, loop, notice=None, tolerance=1e-4, **options):
        """The loop takes what to call and the model. Its results, state and gradients must agree."""
        results = []
        for own, is_compiled in (copy.deepcopy(model), False), (model, True):
            torch.manual_seed(1)
            given = loop(compiled(own, **options) if is_compiled else own, own)
            results.append(tree_leaves([given, own.state_dict(), [p.grad for p in own.parameters()]]))
        for index, (expected, actual) in enumerate(zip(*results, strict=True)):
            if isinstance(expected, torch.Tensor):
                kinds = [(x.dtype, x.layout, x.requires_grad) for x in (actual, expected)]
                assert kinds[0] == kinds[1], index
                assert_close(actual.to_dense(), expected.to_dense(), tolerance, index)
            else:
                assert actual == expected, index
        assert seen.calls
        assert [text.rpartition(": ")[2] for text in seen.warnings] == ([notice] if notice else [])

    return run


def mlp(*middle):
    return nn.Sequential(nn.Linear(6, 16), *middle, nn.Tanh(), nn.Linear(16, 3))


class With(nn.Module):
    """Two layers, and a function that uses them."""

    def __init__(self, function, **others):
        super().__init__()
        self.a, self.b, self.function = nn.Linear(6, 6), nn.Linear(6, 6), function
        for name, other in others.items():
            setattr(self, name, other)

    def forward(self, *arguments):
        return self.function(self, *arguments)


def one_step(call, _model):
    x = torch.randn(5, 6, requires_grad=True)
    results = call(x)
    sum(y.sin().sum() for y in tree_leaves(results) if y.requires_grad).backward()
    return results, x.grad


def test_a_checkout_has_the_packages_entry_point():
    [point] = {x.value for x in metadata.entry_points(group="torch_dynamo_backends", name="tegula")}
    assert f'tegula = "{point}"' in (Path(__file__).parents[2] / "pyproject.toml").read_text()


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_training_with_accumulation_clipping_and_evaluation(follow, seen, memory_format):
    layers = nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.SiLU(), nn.Conv2d(8, 4, 3)

    def loop(call, model):
        optimizer, results = torch.optim.Rprop(model.parameters(), 1e-3), []
        for _ in range(3):
            optimizer.zero_grad()
            for _ in range(2):
                y = call(x := torch.randn(4, 3, 8, 8).to(memory_format=memory_format))
                y.square().mean().backward()
            results += [y, y.stride(), nn.utils.clip_grad_norm_(model.parameters(), 0.1)]
            optimizer.step()
            model[3].bias.data.mul_(0.5)  # which no version counter shows
            with torch.no_grad():
                results.append(call(x))
                model.eval()
                results.append(call(x))
                model.train()
        return results

    follow(nn.Sequential(*layers).to(memory_format=memory_format), loop)
    assert (seen.programs, seen.calls.count("forward"), seen.calls.count("backward")) == (3, 6, 6)


@pytest.mark.parametrize("executors", [1, 8])
def test_several_forward_passes_and_a_retained_graph(follow, monkeypatch, executors):
    monkeypatch.setattr(_executors, "_MOST_EXECUTORS", executors)
    monkeypatch.setattr(_executors, "_all", [])

    def loop(call, _model):
        inputs = [torch.randn(4, 6, requires_grad=True) for _ in range(3)]
        first, second, third = (call(x).square().sum() for x in inputs)
        (first + third).backward(retain_graph=True)
        (second - 2 * first).backward()
        with pytest.raises(RuntimeError, match="second time"):
            first.backward()
        return [x.grad for x in inputs]

    follow(mlp(nn.BatchNorm1d(16, affine=False)), loop, tolerance=1e-3)


def test_results_that_the_user_keeps_are_never_written_again(follow):
    def loop(call, model):
        kept = []
        for step in range(6):
            model.zero_grad()
            (y := call(torch.randn(160, 160))).sum().backward()
            ways = [y, model.weight.grad[1:]], [y.detach().numpy()], [y.untyped_storage()], [], [], []
            kept += ways[step]
        return [
            torch.empty(0).set_(x) if isinstance(x, torch.UntypedStorage) else torch.as_tensor(x)
            for x in kept
        ]

    follow(nn.Linear(160, 160), loop)


def test_an_unused_output_gives_no_gradient(follow, seen):
    def loop(call, model):
        results = []
        for used in (0,), (0,), (1,), (0, 1):
            model.zero_grad()
            outputs = call(torch.randn(5, 6))
            sum(outputs[at].sin().sum() for at in used).backward()
            results.append([p.grad for p in model.parameters()])
        return results

    def forward(m, x):
        return m.a(x).mean(), m.norm(m.b(x).tanh()).cos(), (m.a.weight * 0).sqrt()

    follow(With(forward, norm=nn.BatchNorm1d(6)), loop, tolerance=1e-3)
    assert seen.calls.count("forward") == 6


def test_an_input_may_change_before_the_backward_pass_but_no_weight(follow):
    def loop(call, model):
        used, _unused = call(x := torch.randn(5, 6))
        x.zero_()
        used.sum().backward()
        gradient, (y, _unused) = model.b.weight.grad.clone(), call(x)
        with torch.no_grad():
            model.b.weight.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()
        model.zero_grad()
        return gradient

    follow(With(lambda m, x: (m.b(m.a(x * 2)), m.a(x + 1))), loop)


def test_a_weight_that_the_backward_pass_does_not_read_may_change(follow, seen):
    def loop(call, model):
        loss = call(torch.randn(5, 6))
        with torch.no_grad():
            for changed in model.a.bias, *model.b.parameters():
                changed.mul_(0.5)
        loss.backward()

    model = With(lambda m, x: F.mse_loss(m.a(x), m.b(x).tanh().detach()))
    model.b.requires_grad_(False)
    follow(model, loop)
    assert seen.calls == ["forward", "backward"]


def test_a_buffer_may_change_before_the_heads_are_known(follow):
    def loop(call, model):
        y, penalty = call(torch.randn(5, 6))
        model.centre.add_(1)
        (y.sin().sum() + penalty).backward()

    follow(With(lambda m, x: ((m.a(x) - m.centre).tanh(), m.b(x).mean()), centre=torch.ones(6)), loop)


def test_outputs_that_share_no_activations_have_their_own_backward_passes(follow):
    def loop(call, model):
        x, y = (torch.randn(5, 6, requires_grad=True).sin() for _ in range(2))
        actor, entropy, critic = call(x, y)
        for output, layer in (actor, model.a), (critic, model.b):
            output.square().sum().backward()
            torch.optim.SGD(layer.parameters(), 0.1).step()
        with pytest.raises(RuntimeError, match="second time"):
            entropy.backward()

    follow(With(lambda m, x, y: (p := m.a(x).softmax(1), (p * p.log()).sum(), m.b(y).tanh())), loop)


def test_no_hook_is_called_for_what_the_loss_does_not_use(follow):
    def loop(call, model):
        called, (used, unused) = [], call(torch.randn(5, 6))
        for name, x in *model.named_parameters(), ("used", used), ("unused", unused):
            x.register_hook(lambda _gradient, name=name: called.append(name))
        used.sum().backward()
        return sorted(called)

    follow(With(lambda m, x: (y := m.a(x) * m.b.bias.detach(), m.b(y))), loop)


def test_inputs_change_in_place_and_views_stay_views(follow):
    def forward(m, x, count):
        x.mul_(m.a.bias)
        count[1:] += 1
        y = m.b(x)
        return y, y.t()[1:], y.detach(), x[0], y.chunk(2)[1].shape

    def loop(call, _model):
        leaf, count = torch.randn(5, 6, requires_grad=True), torch.arange(3)
        y, view, detached, row, shape = call(x := leaf + 1, count)
        view.mul_(2)
        (y.square().sum() + x.sum() + row.sum()).backward()
        with torch.no_grad():
            row.zero_()
        return x, y, detached, count, leaf.grad, tuple(shape)

    follow(With(forward), loop)


def test_inputs_that_share_memory(follow):
    def loop(call, _model):
        x = torch.randn(6)
        return call(x.clone(), x.clone()), call(x, x[:]), x

    follow(Function(lambda a, b: a.add_(1) * b), loop)


def test_dropout_follows_pytorchs_generator():
    function = compiled(lambda x: (F.dropout(x, 0.25), x.sum()))

    def masks():
        torch.manual_seed(3)
        inputs = [torch.ones(4000, requires_grad=True) for _ in range(2)]
        outputs = [function(x)[0] for x in inputs]
        sum(outputs).sum().backward()
        assert all(torch.equal(x.grad, y) for x, y in zip(inputs, outputs, strict=True))
        return outputs

    first, second = masks()
    assert 0.22 < (first == 0).float().mean() < 0.28
    assert not torch.equal(first, second)
    assert all(map(torch.equal, masks(), (first, second)))
    x = torch.ones(4000, requires_grad=True)
    with pytest.raises(tegula.UnsupportedError, match="double backward"):
        torch.autograd.grad(function(x)[0].sum(), x, create_graph=True)


def test_a_double_backward_pass(follow):
    def loop(call, _model):
        x = torch.randn(5, 6, requires_grad=True)
        [slope] = torch.autograd.grad(call(x, x.sin()).square().sum(), x, create_graph=True)
        slope.square().sum().backward()
        return slope, x.grad

    follow(With(lambda m, x, y: m.norm(m.a(x).tanh()) * m.b(y), norm=nn.BatchNorm1d(6)), loop)


def test_gradients_that_have_no_plain_memory(follow):
    def loop(call, _model):
        x = torch.randn(2, 6, requires_grad=True)
        call(x).sgn().sum().backward()
        call(empty := torch.ones(0, 6, requires_grad=True)).sum().backward()
        return x.grad, empty.grad, torch.autograd.functional.jacobian(call, x, vectorize=True)

    follow(mlp(), loop, mode="max-autotune")


def test_ignored_labels_in_products_that_skip_rows(follow):
    def loop(call, _model):
        x, labels = torch.randn(96, 160, requires_grad=True), torch.randint(160, (96,))
        losses = [call(x, labels.masked_fill(torch.rand(96) < share, -100)) for share in (0.5, 1)]
        torch.autograd.backward(losses)
        return losses, x.grad

    weights = {"turned": nn.Linear(160, 160), "plain": nn.Parameter(torch.randn(160, 160) / 12)}
    follow(With(lambda m, x, y: F.cross_entropy(m.turned(x).tanh() @ m.plain, y), **weights), loop)


def test_autocast(follow):
    def loop(call, model):
        with torch.autocast("cpu", torch.bfloat16):
            return one_step(call, model)

    follow(mlp(nn.LayerNorm(16)), loop, tolerance=3e-2)


def test_tied_and_sparse_embeddings(follow):
    def loop(call, _model):
        ids = torch.randint(6, (4, 3))
        F.cross_entropy(call(ids).flatten(0, 1), ids.flatten()).backward()

    tables = {"tied": nn.Embedding(6, 6), "sparse": nn.Embedding(9, 6, sparse=True)}
    model = With(lambda m, ids: m.b(m.a(m.tied(ids)) + m.sparse(ids)), **tables)
    model.b.weight = model.tied.weight
    follow(model, loop)


def test_graph_breaks_hooks_and_checkpoints(follow):
    def forward(m, x):
        for layer in m.a, m.b:
            x = checkpoint(lambda x, layer=layer: layer(x).tanh(), x, use_reentrant=False)
        x.register_hook(lambda gradient: gradient * 3)
        return m.a(x) if x.sum() > 0 else -x

    def loop(call, model):
        model.b.weight.register_hook(lambda gradient: gradient * 2)
        model.a.register_forward_hook(lambda _module, _inputs, y: y + 1)
        return one_step(call, model)

    follow(With(forward), loop)


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("is_outer", [False, True])
def test_a_checkpoint_advances_batch_norms_again(follow, is_reentrant, is_outer):
    def forward(m, x):
        return m.body(x) if is_outer else checkpoint(m.body, x, use_reentrant=is_reentrant)

    def loop(call, model):
        step = (lambda x: checkpoint(call, x, use_reentrant=is_reentrant)) if is_outer else call
        return [one_step(step, model) for _ in range(2)]

    follow(With(forward, body=mlp(nn.BatchNorm1d(16))), loop)


@pytest.mark.parametrize("is_last", [False, True])
def test_an_outer_checkpoint_repeats_the_writes_that_pytorch_does(follow, is_last):
    def forward(m, x):
        y = m.a(x).tanh()
        m.total.add_(y.detach().sum())
        return y if is_last else m.b(y).tanh()

    def loop(call, model):
        return one_step(call, model), one_step(lambda x: checkpoint(call, x, use_reentrant=False), model)

    follow(With(forward, total=nn.Buffer(torch.zeros(()))), loop)


def test_a_fault_in_translating_is_a_warning(monkeypatch):
    monkeypatch.setattr(_partitions, "Program", lambda *_arguments: {}["a slip"])
    with pytest.warns(RuntimeWarning, match="Tegula failed.*a slip"):
        assert torch.equal(compiled(lambda x: x * 2 + 1)(torch.ones(2)), torch.full((2,), 3.0))


def test_checkpoints_keep_no_activations_and_repeat_their_masks(seen, monkeypatch):
    def function(x):
        for _ in range(3):
            x = checkpoint(lambda x: F.dropout(x, 0.5), x, use_reentrant=False)
        return x

    monkeypatch.setattr(_executors, "_all", [])
    y = compiled(function)(x := torch.ones(400, requires_grad=True))
    for times in 1, 2:
        y.sum().backward(retain_graph=True)
        assert torch.equal(x.grad, times * y)
    assert set(y.tolist()) == {0, 8}
    assert (len(_executors._all), seen.calls.count("forward")) == (1, 9)


@pytest.mark.filterwarnings("ignore:Dynamo does not know")
@pytest.mark.parametrize("is_packed", [False, True])
def test_a_recurrent_layer(follow, seen, is_packed):
    def forward(m, x):
        x = m.a(x).view(5, 2, 3)
        if is_packed:
            return m.b(
                nn.utils.rnn.pad_packed_sequence(m.gru(nn.utils.rnn.pack_padded_sequence(x, [5, 3]))[0])[0]
            )
        return m.b(m.gru(x)[0])

    follow(With(forward, gru=nn.GRU(3, 6)), one_step)
    assert is_packed or seen.calls == ["forward", "backward"]


def test_one_graph_serves_a_recurrent_layer_at_all_lengths(follow, seen):
    def loop(call, _model):
        for length in 2, 3, 4:
            y, (_hidden, cell) = call(torch.randn(2, length, 3))
            (y.sin().sum() + cell.sum()).backward()
        return y, cell

    with torch._dynamo.config.patch(cache_size_limit=2):
        follow(nn.LSTM(3, 4, batch_first=True, bidirectional=True), loop)
    assert seen.calls.count("backward") == 3


def test_other_back_ends_still_get_no_recurrent_layer():
    graphs = []
    torch.compile(nn.LSTM(3, 4), backend=lambda graph, _examples: graphs.append(graph) or graph)(
        torch.ones(2, 3)
    )
    assert not graphs


def test_one_graph_for_several_layers(follow, seen):
    def loop(call, model):
        if call is not model:
            for layer in model:
                layer.compile(backend="tegula")
        return one_step(model, model)

    follow(nn.Sequential(*(With(lambda m, x: m.a(x).tanh()) for _ in range(3))), loop)
    assert seen.programs == 1


def test_shapes_that_vary(follow, seen, monkeypatch):
    monkeypatch.setattr(_partitions, "CACHED_PROGRAMS", 2)
    monkeypatch.setattr(_partitions, "CALLS_TO_REPLACE", 2)

    def loop(call, _model):
        for rows in 3, 4, 3, 5, 4, 5, 5:
            call(torch.randn(rows, 6)).backward()

    model = With(lambda m, x: m.norm(m.a(x)).view(x.shape[0] * 2, 3).sin().sum(), norm=nn.LayerNorm(6))
    follow(model, loop, dynamic=True)
    assert (seen.programs, seen.calls.count("backward")) == (3, 6)


def test_a_number_that_keeps_changing(follow, seen):
    def loop(call, _model):
        return [call(torch.ones(5, 6), step) for step in range(2, 20)]

    follow(With(lambda m, x, step: m.a(x) * step), loop, "mul", dynamic=True)
    assert seen.programs == _partitions.VALUES_OF_A_NUMBER + 1


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(_context, x):
        return x.clone()

    @staticmethod
    def backward(_context, gradient):
        return -gradient


def test_what_tegula_lacks_runs_in_pytorch(follow, seen):
    def forward(m, x):
        y = m.a(x)
        with torch.no_grad():
            scale = torch.linalg.svd(y * 2).S[0] + 1
        y[0] *= 2
        exact = y.double().cumsum(0)
        return m.b(Reversal.apply(torch.fft.rfft(y, 10).abs() / scale)), exact

    notice = "abs, autograd_function_apply, cumsum, double, fft_rfft, linalg_svd"
    follow(With(forward), lambda *both: [one_step(*both) for _ in range(2)], notice)
    assert torch.is_grad_enabled()


def test_an_instance_norm_tracks_and_an_offset_counts_from_the_storage():
    def run(norm, x):
        return norm(x) + x.as_strided((5,), (1,), 16)

    norms, x = [nn.InstanceNorm1d(3, track_running_stats=True) for _ in range(2)], torch.randn(4, 3, 5)[1:]
    torch.testing.assert_close(torch.compile(run, backend="tegula")(norms[0], x), run(norms[1], x))
    torch.testing.assert_close(*(norm.state_dict() for norm in norms))


@pytest.mark.filterwarnings("ignore:Tegula failed")
def test_a_failure_that_names_no_call_is_found_by_halving(follow, monkeypatch):
    plain = _partitions.Program

    def failing(capture, *rest):
        if any("tanh" in str(node.target) for node in capture.tracer.graph.nodes):
            raise KeyError
        return plain(capture, *rest)

    monkeypatch.setattr(_partitions, "Program", failing)
    follow(mlp(), one_step, "tanh")


def test_a_bad_index_raises_pytorchs_error():
    table = compiled(With(lambda m, ids: m.table(ids), table=nn.Embedding(4, 3)))
    with pytest.raises(IndexError):
        table(torch.tensor([1, 4]))
    assert table(torch.tensor([1, 3])).shape == (2, 3)


def test_distributed_data_parallel(seen, monkeypatch):
    """Dynamo cuts the graph between the buckets. The hook stands for a second rank with no gradients."""

    def halve(_state, bucket):
        reduced = torch.distributed.all_reduce(bucket.buffer(), async_op=True).get_future()
        return reduced.then(lambda future: future.value()[0] / 2)

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        model = With(lambda m, x: m.b(m.a(x).tanh()), a=nn.Linear(600, 600), b=nn.Linear(600, 600))
        whole, parallel = copy.deepcopy(model), nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
        parallel.register_comm_hook(None, halve)
        for x in torch.randn(3, 4, 600):
            for call, share in (compiled(parallel), 1), (whole, 0.5):
                call.zero_grad()
                (call(x).square().sum() * share).backward()
            for own, expected in zip(model.parameters(), whole.parameters(), strict=True):
                assert_close(own.grad, expected.grad)
    finally:
        torch.distributed.destroy_process_group()
    assert (seen.calls.count("backward"), seen.warnings) == (6, [])


def test_pytorchs_threads_go_on_after_a_program(follow):
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        follow(
            nn.Sequential(nn.Linear(6, 9000), nn.Tanh()), lambda *both: [one_step(*both) for _ in range(2)]
        )
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(threads)


def test_a_constant_message_is_logged_in_each_call_and_breaks_no_graph(follow, seen, caplog):
    log = logging.getLogger("model")

    def noted(x):
        log.warning("step %d", 1)
        return x.tanh()

    def loop(call, _model):
        for _ in range(2):
            call(torch.randn(4, 6)).sum().backward()

    follow(With(lambda m, x: m.b(noted(m.a(x)))), loop)
    assert seen.programs == 1
    assert [x.getMessage() for x in caplog.records if x.name == "model"] == ["step 1"] * 4
