"""Threads take turns, and closing or forking never crashes or hangs. Each case has a process of its own."""

import importlib.util

import pytest

needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")

START = """
        import gc, os, signal, sys, threading, time, numpy as np, tegula
        from concurrent.futures import ThreadPoolExecutor
        signal.alarm(120)
        sys.setswitchinterval(1e-5)

        def in_child(function):
            if not (child := os.fork()):
                signal.alarm(60)
                try:
                    print(function(), flush=True)
                except tegula.Error as error:
                    print(type(error).__name__, flush=True)
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
"""


def test_threads_get_their_own_outputs_while_executors_come_and_go(script):
    source = """
        model = tegula.open_model("mlp:width=16")
        executor = tegula.Executor(model, mode="inference", micro_batch=4)
        inputs = np.random.rand(4, 4, 1, 28, 28).astype(np.float32)
        expected = [executor(x=x) for x in inputs]

        def serve(k):
            for turn in range(500):
                own = tegula.Executor(model, mode="inference", micro_batch=4) if turn % 50 == k else executor
                np.testing.assert_equal(own(x=inputs[k]), expected[k])
            return "same"

        print(*ThreadPoolExecutor(4).map(serve, range(4)))
    """
    assert script(START + source).split() == 4 * ["same"]


def test_a_long_call_blocks_no_other_model_and_closing_stops_it(script):
    source = """
        def trainer():
            executor = tegula.Executor(tegula.open_model("mlp:width=16"), micro_batch=8)
            executor.set_data(executor.synthetic_data())
            return executor

        executor = trainer()
        training = ThreadPoolExecutor(1).submit(executor.train, 10**8)
        while executor.handle.turns.is_free():
            time.sleep(0.001)
        print(len(trainer().train(3)))
        in_child(lambda: executor.train(1))
        in_child(lambda: dict(executor.model))
        in_child(lambda: len(trainer().train(2)))
        executor.close()
        executor.request_stop()
        for call in training, ThreadPoolExecutor(1).submit(executor.train, 1):
            print(type(call.exception()).__name__)
    """
    assert script(START + source).split() == [
        "3",
        "InvalidError",
        "InvalidError",
        "2",
        "StoppedError",
        "InvalidError",
    ]


@needs_torch
def test_threads_share_a_pytorch_model(script):
    source = """
        import torch, tegula.torch as poptorch
        from twins import Twins, perceptron, rows
        twins, batch = Twins(perceptron()), rows(8)
        trainer, inference = twins.executor(), poptorch.inferenceModel(twins.model)
        fixed, inputs = poptorch.inferenceModel(perceptron()), [rows(k + 2)[0] for k in range(4)]
        expected = [fixed(x) for x in inputs]
        trainer(*batch), inference(batch[0])

        others = lambda: inference(batch[0]), trainer.detachFromDevice, trainer.copyWeightsToHost, gc.collect

        def work(k):
            for turn in range(40):
                assert torch.equal(fixed(inputs[k]), expected[k])
                trainer(*batch)
                if turn % 8 == 0:
                    others[k]()

        list(ThreadPoolExecutor(4).map(work, range(4)))
        for _ in range(161):
            twins.step_reference(*batch)
        twins.compare(1e-3)
        print("same")
    """
    assert script(START + source).split() == ["same"]


@needs_torch
def test_a_forked_child_reads_the_trained_weights_and_makes_its_own_executor(script):
    source = """
        import torch, tegula.torch as poptorch
        from twins import Twins, layout, perceptron, rows
        torch.set_num_threads(1)
        twins, batch = Twins(perceptron()), rows(8)
        trainer = twins.executor(layout(2, 2))
        twins.step(trainer, *batch)
        in_child(lambda: trainer(*batch))
        in_child(twins.compare)
        # PyTorch's own backward cannot run in a forked child.
        in_child(lambda: torch.allclose(twins.executor()(*batch)[0], twins.reference(*batch)[0], atol=1e-4))
        twins.step(trainer, *batch)
        twins.compare()
    """
    assert script(START + source).split() == ["InvalidError", "None", "True"]


def test_the_collector_may_use_the_library_while_cffi_parses_a_type(script):
    source = """
        import gc, signal, tegula
        from tegula._library import ffi, lib

        signal.alarm(60)
        names = [name for name in dir(lib) if name.startswith("tg_")]
        gc.callbacks.append(lambda *_: names and getattr(lib, names.pop()))
        gc.set_threshold(10)
        ffi.new("float[12345]")
        print("done")
    """
    assert script(source) == "done\n"


@needs_torch
def test_openmp_s_binding_leaves_the_workers(script):
    source = """
        import os, pathlib, sys
        os.environ["OMP_PROC_BIND"] = sys.argv[1]
        import tegula, torch
        torch.ones(512, 512).square()
        executor = tegula.Executor(tegula.open_model("mlp"))
        executor.set_data(executor.synthetic_data())
        executor.train(1)
        names = [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
        sys.stdout.write(str(sum(name.startswith("tegula-") for name in names)))
    """
    assert script(source, "true") == script(source, "false")
