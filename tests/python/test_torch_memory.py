"""PyTorch's tensors are the only copy of the weights on the host."""

import weakref

import torch
from following_torch import WithLoss, assert_close
from twins import Twins, perceptron, rows

import tegula.torch as poptorch


def test_training_reading_and_editing_take_one_more_copy(script):
    source = """
        import torch, tegula.torch as poptorch
        from following_torch import WithLoss

        def peak_after_training(rows):
            model = WithLoss(torch.nn.Embedding(rows, 256))
            trainer = poptorch.trainingModel(model, None, torch.optim.SGD(model.parameters(), 0.1))
            batch = torch.arange(4), torch.arange(4)
            for _ in range(2):
                trainer(*batch)
                model.body.weight.data[0] = 0
            trainer.destroy()
            return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])

        before = peak_after_training(10)
        print((peak_after_training(200_000) - before) / 200_000)
    """
    assert 1.5 < float(script(source)) < 2.3  # the tensor, and the device's


def test_a_loop_over_models_keeps_none_that_it_has_dropped():
    earlier = []
    for _ in range(3):
        model = WithLoss(torch.nn.Embedding(40_000, 256))
        trainer = poptorch.trainingModel(model, None, torch.optim.SGD(model.parameters(), 0.1))
        trainer(torch.arange(4), torch.arange(4))
        assert not any(dropped() for dropped in earlier)
        earlier.append(weakref.ref(model))


def test_tensors_may_move_and_change_their_type():
    twins = Twins(perceptron(), lambda model: torch.optim.SGD(model.parameters(), 0.1))
    executor = twins.executor()

    def scale_and_widen(model):
        model.body[0].weight.data *= 0.5
        model.double()

    def transpose_storage(model):
        weight = model.body[0].weight
        weight.data = weight.data.T.contiguous().T

    for change in torch.nn.Module.share_memory, transpose_storage, scale_and_widen, torch.nn.Module.float:
        x, labels = rows(8)
        twins.step(executor, x.to(twins.model.body[0].weight.dtype), labels)
        change(twins.model)
        change(twins.reference)
    twins.step(executor, *rows(8))
    twins.compare()


def test_memory_that_a_tensor_has_left_is_not_written():
    twins = Twins(perceptron())
    executor, weight = twins.executor(), twins.model.body[0].weight
    twins.step(executor, *rows(8))
    left, weight.data = weight.data, weight.data.clone()
    expected = left.clone()
    twins.step(executor, *rows(8))
    executor.destroy()
    twins.compare()
    assert torch.equal(left, expected)


def test_the_hosts_steps_reach_no_layout_of_an_inference_model():
    model, (x, labels) = perceptron(), rows(8)
    inference = poptorch.inferenceModel(model)
    before = inference(x)
    model(x, labels)[-1].backward()
    torch.optim.SGD(model.parameters(), 1).step()
    assert_close(inference(x[:3]), before[:3])
    inference.copyWeightsToDevice()
    assert_close(inference(x), model(x))
