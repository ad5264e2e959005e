"""Training follows PyTorch: the workloads, optimisers, losses, blocks and other libraries' models."""

import copy

import models as workloads
import pytest
import torch
import torch.nn.functional as F
from following_torch import WithLoss, assert_close, classifier, follow, next_token_loss, sgd
from torch import nn

import tegula
import tegula.torch as poptorch


def gentle(model):
    return torch.optim.SGD(model.parameters(), 0.002, momentum=0.9)


def accumulating(count):
    options = poptorch.Options()
    options.Training.gradientAccumulation(count)
    return options


@pytest.mark.parametrize("name", workloads.WORKLOADS)
def test_workload(name):
    torch.manual_seed(0)
    workload = workloads.WORKLOADS[name]
    # A ReLU or a maximum that falls the other way moves a bias that started at zero by more than rounding.
    follow(
        WithLoss(workload.model(), workload.loss), workload.data(4), optimizer=gentle, steps=2, tolerance=2e-2
    )


def grouped(model):
    return [
        {"params": model.body[0].parameters(), "lr": 0.02, "weight_decay": 0.3},
        {"params": model.body[4].parameters()},
    ]


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda m: torch.optim.SGD(grouped(m), 0.1, momentum=0.5, nesterov=True),
        lambda m: torch.optim.Adam(grouped(m), 0.01, (0.8, 0.9), 1e-4),
        lambda m: poptorch.optim.AdamW(m.parameters(), 0.01, loss_scaling=64, accum_type=torch.float16),
        lambda m: poptorch.optim.SGD(m.parameters(), lr=0.5, max_grad_norm=0.1),
    ],
)
def test_optimiser(optimizer):
    follow(*classifier(), optimizer=optimizer)


def test_optimiser_state_goes_both_ways():
    model, batch = classifier()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    executor = poptorch.trainingModel(model, optimizer=optimizer)
    executor(*batch)
    reference, state = copy.deepcopy((model, optimizer.state_dict()))
    stepper = torch.optim.Adam(reference.parameters())
    stepper.load_state_dict(state)
    reference(*batch)[1].backward()
    stepper.step()
    executor.load_state_dict(reference.state_dict())
    optimizer.load_state_dict(copy.deepcopy(stepper.state_dict()))
    executor(*batch)
    stepper.zero_grad()
    reference(*batch)[1].backward()
    stepper.step()
    assert_close(model.body[0].weight, reference.body[0].weight)


def test_batch_norm_follows_its_mode_whatever_is_frozen():
    model, batch = classifier()
    model.body[1].requires_grad_(False)
    follow(model, batch)
    model.body[1].requires_grad_(True).eval()
    follow(model, batch)


@pytest.mark.parametrize(
    "loss",
    [
        workloads.cross_entropy,
        next_token_loss,
        lambda scores, labels: F.nll_loss(scores.log_softmax(2).mT, labels.clamp(min=0), ignore_index=0),
        lambda scores, labels: (
            next_token_loss(scores, labels) / 2 + 0.1 * F.mse_loss(scores, scores.detach() * 0)
        ),
    ],
)
def test_ignored_labels_are_counted_over_the_whole_step(loss):
    torch.manual_seed(0)
    labels = torch.randint(5, (8, 6))
    labels[:2], labels[3, 2:] = -100, -100
    options = accumulating(2).replicationFactor(2)
    follow(WithLoss(nn.Linear(4, 5), loss), (torch.randn(8, 6, 4), labels), options)


def test_the_loss_must_be_clear():
    batch = torch.ones(2, 2), torch.ones(2, 2)
    with pytest.raises(tegula.InvalidError, match="no loss"):
        poptorch.trainingModel(nn.Linear(2, 2))(batch[0])
    with pytest.raises(tegula.InvalidError, match="several losses"):
        poptorch.trainingModel(WithLoss(nn.Linear(2, 2), lambda *x: (F.mse_loss(*x), F.l1_loss(*x))))(*batch)


class Staged(nn.Module):
    def __init__(self, devices):
        super().__init__()
        self.devices = devices
        self.layers = nn.ModuleList(nn.Linear(5, 5) for _ in devices)

    def forward(self, x, labels):
        for index, (layer, device) in enumerate(zip(self.layers, self.devices, strict=True)):
            with poptorch.Block(f"block {index}", device):
                x = poptorch.recomputationCheckpoint(layer(x).tanh() + x)
        return F.cross_entropy(x, labels)


@pytest.mark.parametrize(
    ("devices", "strategy", "expected"),
    [
        ([0, 0, 1], poptorch.PipelinedExecution(), (2, 1)),
        ([0, 1, 0, 1], poptorch.PipelinedExecution(poptorch.AutoStage.AutoIncrement), (2, 2)),
        ([0, 1, 1, 0], poptorch.PipelinedExecution(poptorch.AutoStage.AutoIncrement), (2, 2)),
        ([0, 1, 0], poptorch.ShardedExecution(), (3, 1)),
        (
            [None] * 3,
            poptorch.PipelinedExecution("block 0", poptorch.Stage("block 1", "block 2").ipu(1)),
            (2, 1),
        ),
    ],
)
def test_blocks_become_stages(devices, strategy, expected):
    torch.manual_seed(0)
    batch = torch.randn(8, 5), torch.randint(5, (8,))
    executor = follow(Staged(devices), batch, accumulating(4).setExecutionStrategy(strategy))
    settings = executor._compiled.settings
    assert (settings.devices, settings.chunks, settings.recompute) == (*expected, True)


class Text(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask, labels):
        return self.model(input_ids=ids, attention_mask=mask, labels=labels).loss


def text_batch():
    ids, mask = torch.randint(1, 50, (4, 9)), torch.arange(9) < torch.tensor([[9], [4], [7], [9]])
    return ids, mask.long(), ids.masked_fill(~mask, -100)


def test_gpt2_on_two_stages():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    rates = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    config = transformers.GPT2Config(vocab_size=50, n_positions=16, n_embd=16, n_layer=2, n_head=2, **rates)
    model = Text(transformers.GPT2LMHeadModel(config))
    poptorch.BeginBlock(model.model.transformer.h[1], ipu_id=1)
    follow(model, text_batch(), accumulating(2))


def test_distilbert():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "dim": 16, "hidden_dim": 32, "n_layers": 2, "n_heads": 2}
    config = transformers.DistilBertConfig(dropout=0, attention_dropout=0, **sizes)
    follow(Text(transformers.DistilBertForMaskedLM(config)), text_batch())


def test_timm_resnet_and_vision_transformer():
    timm = pytest.importorskip("timm")
    torch.manual_seed(0)
    resnet = timm.models.ResNet(timm.models.resnet.BasicBlock, (1, 1, 1, 1), 5, channels=(8, 8, 16, 16))
    transformer = timm.models.VisionTransformer(64, 16, num_classes=5, embed_dim=16, depth=1, num_heads=2)
    for body in resnet, transformer:
        follow(WithLoss(body), (torch.randn(4, 3, 64, 64), torch.randint(5, (4,))), steps=2, tolerance=1e-3)


def test_pytorchs_own_transformer_and_recurrent_layers():
    class Sequence(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = nn.TransformerEncoderLayer(8, 2, 16, 0, batch_first=True)
            self.memory = nn.LSTM(8, 4, batch_first=True)

        def forward(self, x):
            return self.memory(self.encoder(x, src_key_padding_mask=x[..., 0] > 1))[0][:, -1]

    torch.manual_seed(0)
    follow(WithLoss(Sequence()), (torch.randn(3, 4, 8), torch.randint(4, (3,))), optimizer=sgd)
