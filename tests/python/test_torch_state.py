"""Many programs and executors on one state: shapes, short batches, thawing, and the optimiser's state."""

import copy
import gc
import random
import weakref

import numpy as np
import pytest
import torch
from following_torch import WithLoss, assert_close, classifier, next_token_loss
from torch import nn
from twins import Twins, adamw, layout, perceptron, rows

import tegula.torch as poptorch


class Text(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, ids, mask, labels):
        outputs = self.body(input_ids=ids, attention_mask=mask, labels=labels)
        return outputs.logits, outputs.loss


def padded(count, length):
    mask = torch.arange(length) < torch.randint(2, length + 1, (count, 1))
    return torch.randint(1, 50, (count, length)) * mask, mask.long(), torch.randint(2, (count,))


@pytest.mark.parametrize(("devices", "replicas"), [(1, 1), (2, 1), (1, 2), (2, 2)])
def test_a_classifier_fine_tunes_with_dynamic_padding_and_short_batches(devices, replicas):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    rates = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "initializer_range": 0.2}
    config = transformers.BertConfig(num_hidden_layers=2, **sizes, **rates)
    model = Text(transformers.BertForSequenceClassification(config))
    start = copy.deepcopy(model.state_dict())
    twins = Twins(model, lambda model: torch.optim.AdamW(model.parameters(), 0.002, eps=1e-6))
    executor = twins.executor(layout(devices, replicas, devices))
    for shape in (8, 9), (8, 14), (8, 5), (6, 9), (8, 9), (5, 11), (8, 14), (1, 7), (7, 3), (8, 12):
        twins.step(executor, *padded(*shape))
    assert executor.transfers["downloads"] == 0
    for name, expected in twins.reference.state_dict().items():
        error, change = model.state_dict()[name] - expected, expected - start[name]
        assert error.norm() < 0.03 * change.norm() or name.endswith("key.bias"), name  # its gradient is noise


def test_labels_that_forward_computes_follow_the_shape():
    torch.manual_seed(0)
    twins = Twins(WithLoss(nn.Linear(4, 5), next_token_loss))
    executor = twins.executor(layout(2, 2))
    for shape in (8, 6), (8, 4), (5, 6), (1, 3), (8, 6):
        batch = torch.randn(*shape, 4), torch.randint(5, shape)
        batch[1][0, 2:] = -100
        executor(*batch)
        twins.step_reference(*batch)
    twins.compare()


def test_a_loader_keeps_its_last_rows():
    twins, options = Twins(perceptron()), layout(2, iterations=2)
    executor = twins.executor(options)
    for count, last_steps in (22, 2), (19, 1):
        dataset = torch.utils.data.TensorDataset(*rows(count))
        loader = poptorch.DataLoader(options, dataset, 4, drop_last=False)
        for (x, labels), steps in zip(loader, (2, last_steps), strict=True):
            scores = [
                twins.step_reference(*s)[0] for s in zip(x.chunk(steps), labels.chunk(steps), strict=True)
            ]
            assert_close(executor(x, labels)[0], torch.cat(scores))
    twins.compare()


def test_a_sum_over_micro_batches_has_each_row_once():
    model = perceptron()
    model.loss = nn.CrossEntropyLoss(reduction="sum")
    twins, options = Twins(model, lambda model: torch.optim.SGD(model.parameters(), 0.02)), layout(2, 2)
    options.Training.accumulationAndReplicationReductionType(poptorch.ReductionType.Sum)
    executor = twins.executor(options)
    for count in 8, 7, 6, 1:
        batch = rows(count)
        assert_close(executor(*batch)[1].sum(), twins.step_reference(*batch)[1])
    twins.compare()


def test_batch_norm_counts_its_micro_batches_and_keeps_its_mode():
    model, _ = classifier()
    reference = copy.deepcopy(model)
    executor = poptorch.trainingModel(model, layout(4), torch.optim.SGD(model.parameters(), 0))
    for count in 16, 9, 11, 16:
        x, labels = rows(count)
        for piece in x.chunk(len(executor(x, labels)[1].view(-1))):
            reference(piece)
        model.eval()
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    assert not model.body[1].training and executor.transfers["downloads"] == 1


def test_more_shapes_than_are_kept():
    twins = Twins(perceptron())
    executor = twins.executor()
    for count in [*range(2, 40), 2, 39]:
        twins.step(executor, *rows(count))
    twins.compare()
    assert len(executor._programs._kept) == 32


def test_executors_share_their_optimiser_which_outlives_them():
    twins = Twins(perceptron())
    first, second = twins.executor(), twins.executor(layout(2, 2, 2))
    for executor in first, second, second, first, second:
        twins.step(executor, *rows(8))
    first.destroy()
    twins.step(second, *rows(8))
    twins.model.state_dict()
    gone = weakref.ref(second)
    del executor, second
    gc.collect()
    assert gone() is None
    twins.compare()
    twins.step(twins.executor(layout(replicas=2)), *rows(8))
    twins.step(first, *rows(3))
    twins.compare()


def test_the_optimiser_takes_turns_with_the_devices():
    twins, batch = Twins(perceptron()), rows(8)
    executor = twins.executor()
    for _ in range(2):
        twins.step(executor, *batch)
        twins.optimizer.zero_grad()
        twins.model(*batch)[1].backward()
        twins.optimizer.step()
        twins.step_reference(*batch)
        executor.copyWeightsToDevice()
    empty = adamw(twins.model.parameters()).state_dict()
    for _model, optimizer in twins.both:
        optimizer.load_state_dict(empty)
    twins.step(executor, *batch)
    twins.compare()


def test_a_layer_thawed_after_many_steps_starts_at_its_own_first():
    model, batch = perceptron(), rows(8)
    model.body[0].requires_grad_(False)
    twins = Twins(model, lambda model: torch.optim.Adam(model.parameters(), 1e-3))
    executor = twins.executor()
    for is_thawed, steps in (False, 1000), (True, 10), (False, 2), (True, 2):
        for model, _optimizer in twins.both:
            model.body[0].requires_grad_(is_thawed)
        for _ in range(steps):
            executor(*batch)
            twins.step_reference(*batch)
    assert executor.transfers["downloads"] == 0
    twins.compare(1e-3)


def test_groups_and_optimisers_may_be_added():
    twins = Twins(perceptron(), lambda model: adamw(model.body[2].parameters()))
    executor = twins.executor()
    twins.step(executor, *rows(8))
    for model, optimizer in twins.both:
        optimizer.add_param_group({"params": model.body[0].weight, "lr": 0.05})
    twins.step(executor, *rows(8))
    others = [torch.optim.SGD(model.body[0].parameters(), 0.1, momentum=0.9) for model, _ in twins.both]
    pairs = [others, (twins.optimizer, twins.stepper)]
    for optimizer, twins.stepper in 2 * pairs:
        executor.setOptimizer(optimizer)
        twins.step(executor, *rows(8))
    twins.compare()


def test_a_new_optimiser_that_only_changes_the_rates_goes_on():
    twins = Twins(perceptron())
    executor = twins.executor()
    twins.step(executor, *rows(8))
    executor.setOptimizer(torch.optim.AdamW(twins.model.parameters(), 0.003, weight_decay=0.1))
    twins.stepper.param_groups[0]["lr"] = 0.003
    for _ in range(2):
        twins.step(executor, *rows(8))
    assert_close(twins.model.body[0].weight, twins.reference.body[0].weight)


def test_a_part_of_a_model_has_its_trained_weights():
    twins = Twins(perceptron())
    part, x = poptorch.inferenceModel(twins.model.body[0]), rows(5)[0]
    part(x)
    executor = twins.executor(layout(2, devices=2))
    for count in 5, 3:
        twins.step(executor, *rows(8))
        assert_close(part(x[:count]), twins.reference.body[0](x[:count]))


@pytest.mark.parametrize(
    "move",
    [
        lambda model: model.share_memory(),
        lambda model: model.double(),
        lambda model: model.load_state_dict(copy.deepcopy(model.state_dict())),
        lambda model: [setattr(x, "data", x.data.clone()) for x in model.parameters()],
    ],
)
def test_a_parameter_may_move_to_other_memory(move):
    twins = Twins(perceptron())
    executor, inference = twins.executor(), poptorch.inferenceModel(twins.model, layout(replicas=2))
    x = rows(8)[0]
    inference(x)
    for _ in range(2):
        twins.step(executor, *rows(8))
        move(twins.model)
        assert_close(inference(x), twins.reference(x))
    twins.compare()


def test_swapping_weights_in_and_out_leaves_both_sets_whole():
    model, x = nn.Linear(3, 2, bias=False), torch.eye(3)
    executor = poptorch.inferenceModel(model)
    executor(x)
    sets = model.weight.data, torch.ones(2, 3)
    for values, expected in zip(sets[::-1], copy.deepcopy(sets[::-1]), strict=True):
        model.weight.data = values
        executor.copyWeightsToDevice()
        assert torch.equal(executor(x).T, expected)
    executor.load_state_dict({"weight": torch.zeros(2, 3)})
    model.weight = nn.Parameter(torch.full((2, 3), 2.0))
    executor.copyWeightsToDevice()
    assert (executor(x) == 2).all() and (sets[1] == 1).all()


def test_a_short_batch_has_outputs_in_every_mode():
    model, options = perceptron(), layout(replicas=2, iterations=2)
    model.loss = lambda scores, _labels: scores.sum(0)
    x, labels = rows(7)
    for mode in (poptorch.OutputMode.EveryN, 2), (poptorch.OutputMode.Final,), (poptorch.OutputMode.Sum,):
        scores, sums = poptorch.inferenceModel(model, options.outputMode(*mode))(x, labels)
        assert_close(scores.sum(0), sums.view(-1, 3).sum(0))
        if mode[0] == poptorch.OutputMode.Final:
            assert len(scores) == 2 and all(torch.cdist(scores, model(x)[-2:]).amin(1) < 1e-3)
        else:
            assert_close(scores.sum(0), model(x).sum(0))


def test_a_layer_may_be_replaced():
    twins = Twins(perceptron())
    executor, inference = twins.executor(), poptorch.inferenceModel(twins.model)
    for classes in 5, 3:
        batch, head = rows(8), nn.Linear(8, classes)
        twins.step(executor, *batch)
        assert_close(inference(batch[0]), twins.reference(batch[0]))
        for model, optimizer in twins.both:
            model.body[2] = copy.deepcopy(head)
            optimizer.add_param_group({"params": model.body[2].parameters()})
    twins.step(executor, *rows(8))
    twins.compare()


def test_a_buffer_may_be_made_and_used_in_inference_mode():
    model, x = nn.Linear(6, 3), rows(24)[0]
    with torch.inference_mode():
        model.register_buffer("cache", torch.ones(3))
        executor = poptorch.inferenceModel(model.eval())
        for count in 24, 5:
            assert_close(executor(x[:count]), model(x[:count]))


def test_a_scheduler_costs_no_program():
    twins = Twins(perceptron(), lambda model: torch.optim.SGD(two_groups(model), torch.tensor(0.1), 0.9))
    schedulers = [torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.3, 10) for _model, optimizer in twins.both]
    executor = twins.executor()
    for count in 8, 8, 5, 8, 5, 5:
        twins.step(executor, *rows(count))
        for scheduler in schedulers:
            scheduler.step()
    assert (executor._programs.executor.compilations, executor.transfers["downloads"]) == (2, 0)
    twins.compare()


def test_each_executor_keeps_to_its_own_mode():
    model, (x, labels) = classifier(0.5)
    trainer = poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), 0))
    inference = poptorch.inferenceModel(model)

    def drops(executor):
        return not torch.equal(executor(x, labels)[0], executor(x, labels)[0])

    assert drops(inference)
    model.eval()
    assert drops(trainer) and not drops(inference)
    model.train()
    assert drops(trainer) and not drops(inference)
    model.body[3].eval()
    assert not drops(trainer)
    assert drops(inference.train()) and drops(trainer) and not drops(trainer.eval())


def test_no_executor_replays_dropout_masks():
    model, batch = classifier(0.5)
    optimizer = torch.optim.SGD(model.parameters(), 0)
    first, second = (poptorch.trainingModel(model, optimizer=optimizer) for _ in range(2))
    losses = [first(*batch)[1], second(*batch)[1], first(*(x[:9] for x in batch))[1], first(*batch)[1]]
    first.destroy()
    assert len({float(loss) for loss in (*losses, first(*batch)[1])}) == 5


def test_an_integer_buffer_that_changes_is_compiled_in_again():
    class Shuffle(nn.Module):
        def forward(self, x):
            return x[:, self.order]

    model, x = Shuffle(), torch.randn(2, 3)
    model.register_buffer("order", torch.arange(3))
    executor = poptorch.inferenceModel(model)
    for order in [0, 1, 2], [2, 0, 1]:
        model.load_state_dict({"order": torch.tensor(order)})
        assert torch.equal(executor(x), x[:, order])


@pytest.mark.parametrize("seed", range(8))
def test_a_random_script_ends_as_in_pytorch(seed):
    draw = random.Random(seed)
    kinds = [
        adamw,
        lambda parameters: torch.optim.SGD(parameters, 0.05, 0.9),
        lambda parameters: torch.optim.RMSprop(parameters, 0.003, eps=1e-4, momentum=0.5),
        lambda parameters: poptorch.optim.LAMB(parameters, 0.02),
    ]
    twins = Twins(perceptron(), lambda model: kinds[seed % 4](model.parameters()))
    layouts = None, layout(2, 2), layout(2, devices=2)
    trainers = [twins.executor(options) for options in layouts]
    inference = poptorch.inferenceModel(twins.model)
    start = copy.deepcopy(twins.model.state_dict())
    edits = [
        lambda model, _: model.body[0].requires_grad_(not model.body[0].weight.requires_grad),
        lambda model, _: model.load_state_dict(start),
        lambda model, _: model.body[2].weight.data.mul_(0.9),
        lambda _, optimizer: optimizer.param_groups[0].update(lr=optimizer.param_groups[0]["lr"] * 0.7),
        lambda _, optimizer: optimizer.state.clear(),
        lambda model, optimizer: optimizer.state.pop(model.body[2].bias, None),
        lambda _, optimizer: optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict())),
    ]
    for _ in range(25):
        trainer, (x, labels) = draw.choice(trainers), rows(draw.choice([8, 8, 3]))
        twins.step(trainer, x, labels)
        if edit := draw.choice([*edits, None, None, None]):
            for pair in twins.both:
                edit(*pair)
        if draw.random() < 0.3:
            assert_close(inference(x), twins.reference(x), 1e-3)
        if draw.random() < 0.3:
            draw.choice([trainer.destroy, trainer.detachFromDevice, twins.compare])()
    twins.compare(1e-3)


def test_a_download_that_fails_leaves_the_tensors_stale(monkeypatch):
    def interrupt(*_arguments):
        raise KeyboardInterrupt

    twins = Twins(perceptron())
    twins.step(twins.executor(), *rows(8))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("tegula.torch._variables.TensorVariable._view_with", interrupt)
        twins.model.state_dict()
    twins.compare()


def two_groups(model, **second):
    return [{"params": model.body[0].parameters()}, {"params": model.body[2].parameters(), **second}]


@pytest.mark.parametrize("options", [None, layout(2, 3, 2)])
@pytest.mark.parametrize(
    "optimizer",
    [
        lambda m: torch.optim.RMSprop(m.parameters()),
        lambda m: poptorch.optim.RMSprop(two_groups(m, alpha=0.8), 0.003, 0.9, 1e-4, 0.1, 0.5, centered=True),
        lambda m: poptorch.optim.LAMB(m.parameters(), 0.02),
        lambda m: poptorch.optim.LAMB(
            two_groups(m, max_weight_norm=0), 0.01, bias_correction=False, max_weight_norm=1
        ),
    ],
)
def test_lamb_and_rmsprop(optimizer, options):
    model = perceptron()
    nn.init.zeros_(model.body[0].bias)
    twins = Twins(model, optimizer)
    executor = twins.executor(options)
    for count in 12, 12, 5, 12:
        twins.step(executor, *rows(count))
    twins.compare()


def test_lamb_on_the_host_is_the_papers():
    weights = np.random.default_rng(0).normal(size=(2, 5)) * [[3], [0]]
    gradients = np.random.default_rng(1).normal(size=(4, 2, 5))
    parameters = [nn.Parameter(torch.tensor(row)) for row in weights]
    optimizer = copy.deepcopy(poptorch.optim.LAMB(parameters, 0.1, max_weight_norm=2))
    parameters = optimizer.param_groups[0]["params"]
    m = v = 0
    for t, g in enumerate(gradients, 1):
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        r = m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8) + 0.01 * weights
        ratio = np.minimum(np.linalg.norm(weights, axis=1), 2) / np.linalg.norm(r, axis=1)
        weights = weights - 0.1 * np.where(ratio == 0, 1, ratio)[:, None] * r
        for parameter, row in zip(parameters, g, strict=True):
            parameter.grad = torch.tensor(row)
        optimizer.step()
    np.testing.assert_allclose(torch.stack(parameters).detach(), weights, 1e-10)
