"""The same script gives the same bits alone and over MPI ranks."""

import shutil

import pytest

MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "2"]
pytestmark = pytest.mark.skipif(not shutil.which("mpirun"), reason="MPI is not installed")


def test_a_torch_model_trains_over_ranks(script, tmp_path):
    source = """
        import sys, tegula.torch as poptorch
        from following_torch import classifier
        model, batch = classifier(0.2)
        poptorch.BeginBlock(model.body[4], ipu_id=1)
        options = poptorch.Options().replicationFactor(2)
        options.Training.gradientAccumulation(2)
        executor = poptorch.trainingModel(model, options, poptorch.optim.Adam(model.parameters()))
        losses = executor(*batch)[1].tolist()
        executor.save(sys.argv[1])
        executor = poptorch.load(sys.argv[1])
        losses += executor(*batch)[1].tolist()
        sys.stdout.write(f"{losses} {[x.sum().item() for x in executor.state_dict().values()]}\\n")
    """
    assert script(source, tmp_path / "shared", launcher=MPIRUN) == 2 * script(source, tmp_path / "alone")


def test_ranks_take_their_own_branches_and_trips(script):
    source = """
        import sys, torch, tegula.torch as poptorch
        from control_flow import ROWS, WIDTH, Program
        from following_torch import sgd
        for seed, replicas, members, devices in (0, 2, 1, 1), (7, 1, 1, 2), (9, 1, 2, 1):
            model = Program(seed)
            options = poptorch.Options().replicationFactor(replicas).setSchedule(devices=devices)
            options.setLayout(tensor_parallel=members).Training.gradientAccumulation(4)
            executor = poptorch.trainingModel(model, options, sgd(model))
            losses = [executor(torch.randn(4 * replicas * ROWS, WIDTH))[1].tolist() for _ in range(2)]
            sys.stdout.write(f"{losses}\\n")
    """
    assert sorted(script(source, launcher=MPIRUN).splitlines()) == sorted(2 * script(source).splitlines())


def test_shapes_and_executors_share_their_state_over_ranks(script):
    source = """
        import gc, sys, tegula.torch as poptorch
        from twins import Twins, layout, perceptron, rows
        twins = Twins(perceptron(), lambda model: poptorch.optim.LAMB(model.parameters(), 0.02))
        for options in layout(2, 2), layout(2, devices=2):
            executor = twins.executor(options)
            for count in 8, 7, 1, 8:
                twins.step(executor, *rows(count))
            twins.model.state_dict()
            del executor
            gc.collect()
        twins.compare()
        sys.stdout.write("same ")
    """
    assert script(source, launcher=MPIRUN) == 2 * "same "


def test_whoever_uses_the_weights_between_steps_gets_them_whole(script):
    """A trainer leaves its all-gathers to its next step. No size here divides among the replicas."""
    source = """
        import sys, zlib, torch, tegula.torch as poptorch

        class Model(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.first, self.last = torch.nn.Linear(7, 301), torch.nn.Linear(301, 257)

            def forward(self, x):
                return self.last(self.first(x).tanh()).square().mean()

        torch.manual_seed(0)
        model, x = Model(), torch.randn(8, 7)
        options = poptorch.Options().replicationFactor(4)
        both, one = (
            poptorch.trainingModel(model, options, poptorch.optim.SGD(part.parameters(), 0.5))
            for part in (model, model.last)
        )
        seen = [executor(x).tolist() for executor in (both, both, one, both, one, one, both)]
        evaluator = poptorch.inferenceModel(model, options)
        seen += [executor(x).tolist() for executor in (evaluator, both, evaluator, one, evaluator, both)]
        with torch.no_grad():
            model.first.bias.mul_(2)
        seen += [executor(x).tolist() for executor in (both, evaluator, both)]
        sys.stdout.write(f"{seen} {[zlib.crc32(x.numpy()) for x in model.state_dict().values()]}\\n")
    """
    assert script(source, launcher=MPIRUN) == 2 * script(source)


TRAINING = """
    import sys, numpy, tegula
    machine = tegula.Machine(ranks={ranks})
    executor = tegula.Executor(tegula.open_model("tiny"), machine=machine, replicas=2)
    executor.set_data(executor.synthetic_data())
    if executor.ranks.rank == 1:
        {on_rank_1}
    sys.stdout.write(f"{{executor.ranks.count}} {{executor.train(3).tolist()}}\\n")
"""


def test_an_mpi4py_communicator(script):
    pytest.importorskip("mpi4py")
    source = TRAINING.format(ranks="__import__('mpi4py.MPI').MPI.COMM_WORLD.Dup()", on_rank_1="pass")
    alone = script(TRAINING.format(ranks=None, on_rank_1="pass"))
    assert script(source, launcher=MPIRUN) == 2 * ("2" + alone[1:])


def test_an_exception_on_one_rank_ends_all(script):
    source = TRAINING.format(ranks="'launcher'", on_rank_1="raise KeyError('only here')")
    with pytest.raises(AssertionError, match="only here"):
        script(source, launcher=MPIRUN)


def test_ranks_that_add_up_other_counts_are_told_so(script):
    source = """
        import numpy, tegula
        executor = tegula.Executor(tegula.open_model("tiny"), replicas=2)
        executor.ranks.add_up("the marks", numpy.ones(1 + executor.ranks.rank, numpy.int64))
    """
    with pytest.raises(AssertionError, match="adds up 1 values of the marks, but rank 1 adds up 2"):
        script(source, launcher=MPIRUN)


def test_a_rank_that_exits_ends_all(script):
    source = TRAINING.format(ranks="'launcher'", on_rank_1="sys.exit(0)")
    with pytest.raises(AssertionError, match="rank 1 finished before the others"):
        script(source, launcher=MPIRUN)


def test_one_rank_reads_the_model_and_the_optimiser_alone(script):
    source = """
        import os, sys, tegula.torch as poptorch
        from following_torch import classifier

        def show(model, optimizer):
            states = [model.state_dict(), *optimizer.state_dict()["state"].values()]
            sys.stdout.write(f"{[float(x.sum()) for state in states for x in state.values()]}\\n")

        def main(rank):
            model, batch = classifier(0.2)
            optimizer = poptorch.optim.Adam(model.parameters())
            executor = poptorch.trainingModel(model, poptorch.Options().replicationFactor(2), optimizer)
            for step in range(3):
                executor(*batch)
                if rank in (None, str(step % 2)):
                    show(model, optimizer)

        main(os.environ.get("OMPI_COMM_WORLD_RANK"))
        __import__("gc").collect()
    """
    assert sorted(script(source, launcher=MPIRUN).splitlines()) == sorted(script(source).splitlines())


def test_large_outputs_travel_only_when_they_are_used(script):
    source = """
        import copy, os, pickle, sys, numpy, torch, tegula.torch as poptorch

        class Model(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.first = torch.nn.Linear(4, 8)
                self.last = poptorch.BeginBlock(torch.nn.Linear(8, 600), ipu_id=1)

            def forward(self, x):
                y = self.last(hidden := self.first(x))
                return hidden.repeat(1, 80).double(), y, y.square().mean()

        uses = [
            torch.tensor, torch.as_tensor, numpy.asarray, copy.deepcopy, lambda x: x[1:],
            lambda x: torch.cat([x, x]), lambda x: x.add_(1), lambda x: torch.from_dlpack(x),
            lambda x: pickle.loads(pickle.dumps(x)),
        ]
        rank = os.environ.get("OMPI_COMM_WORLD_RANK")
        torch.manual_seed(0)
        lines = []
        for mode, devices in [("Final", 1), ("All", 2), ("Sum", 1)]:
            model = Model()
            if devices == 1:
                poptorch.removeBlocks(model)
            options = poptorch.Options().replicationFactor(2).deviceIterations(2)
            options.outputMode(poptorch.OutputMode[mode]).Training.gradientAccumulation(3)
            executor = poptorch.trainingModel(model, options, poptorch.optim.SGD(model.parameters(), 0.1))
            kept = [executor(torch.randn(24, 4)) for _ in range(3)]
            for step, use in enumerate(uses):
                hidden, y, loss = executor(torch.randn(24, 4))
                assert (type(y) is torch.Tensor) == (rank is None) and type(loss) is torch.Tensor
                if rank in (None, str(step % 2)):
                    lines.append(f"{mode} {step} {hidden.dtype} {y.shape} {use(y).sum()} {y.sum()} {loss}")
            if rank != "1":
                lines += [str([x.sum().item() for x in outputs]) for outputs in kept]
        sys.stdout.write("".join(line + "\\n" for line in lines))
    """
    assert sorted(script(source, launcher=MPIRUN).splitlines()) == sorted(script(source).splitlines())


def test_one_rank_reads_and_saves_while_the_others_wait_in_a_barrier(script, tmp_path):
    pytest.importorskip("mpi4py")
    source = """
        import sys, tegula
        from mpi4py import MPI
        model = tegula.open_model("tiny")
        executor = tegula.Executor(model, replicas=2, optimizer=tegula.OptimizerOptions("adam"))
        executor.set_data(executor.synthetic_data())
        executor.train(2)
        if MPI.COMM_WORLD.rank == MPI.COMM_WORLD.size - 1:
            executor.save_state(sys.argv[1])
            sys.stdout.write(str([float(model[name].sum()) for name in model]))
        MPI.COMM_WORLD.Barrier()
        executor.train(1)
    """
    assert script(source, tmp_path / "ranks", launcher=MPIRUN) == script(source, tmp_path / "alone")
    assert (tmp_path / "ranks").read_bytes() == (tmp_path / "alone").read_bytes()


def test_a_rank_initialises_only_its_own_part_of_a_meta_model(script):
    source = """
        import sys, torch, tegula.torch as poptorch
        drawn = set()

        class Layer(torch.nn.Linear):
            def reset_parameters(self):
                super().reset_parameters()
                drawn.update([] if self.weight.is_meta else [self.in_features])

        class Model(torch.nn.Sequential):
            def forward(self, x):
                return super().forward(x).square().mean()

        torch.manual_seed(0)
        with torch.device("meta"):
            last = poptorch.BeginBlock(Layer(128, 96), ipu_id=1)
            model = Model(Layer(64, 128), torch.nn.BatchNorm1d(128), last)
        options = poptorch.Options()
        options.Training.gradientAccumulation(2)
        executor = poptorch.trainingModel(model, options, torch.optim.AdamW(model.parameters()))
        losses = [executor(torch.randn(8, 64)).item() for _ in range(3)]
        own, weights = sorted(drawn), model.state_dict().values()
        sys.stdout.write(f"{own} | {losses} {[x.sum().item() for x in weights]}\\n")
    """
    drawn, results = script(source).splitlines()[0].split(" | ")
    assert drawn == "[64, 128]"
    assert sorted(script(source, launcher=MPIRUN).splitlines()) == [f"[128] | {results}", f"[64] | {results}"]


def test_each_rank_gives_its_own_rows(script, tmp_path):
    source = "import sys, own_rows; own_rows.main(sys.argv[1])"
    assert script(source, tmp_path / "saved", launcher=[*MPIRUN[:-1], "4"]) == 4 * "same "


def test_a_tensor_parallel_group_spans_ranks(script, tmp_path):
    source = """
        import sys, tegula.torch as poptorch
        from following_torch import classifier
        model, batch = classifier(0.2)
        options = poptorch.Options().setLayout(tensor_parallel=4)
        executor = poptorch.trainingModel(model, options, poptorch.optim.AdamW(model.parameters()))
        results = [x.sum().item() for x in executor(*batch)]
        executor.save(sys.argv[1])
        executor = poptorch.load(sys.argv[1])
        results += [x.sum().item() for x in executor(*batch)]
        sys.stdout.write(f"{results} {[x.sum().item() for x in executor.state_dict().values()]}\\n")
    """
    assert script(source, tmp_path / "shared", launcher=MPIRUN) == 2 * script(source, tmp_path / "alone")
