"""The cells of `tegula.torch`, of the back end and of eager PyTorch, on the built-in models' twins."""

from collections.abc import Callable
from pathlib import Path

import torch
import torch._dynamo  # an optimiser imports it, which would be counted in every cell
from interface_cell import PROFILED_STEPS, TABLE_COLUMNS, Case, Work, cache_file, durably, serve_cells
from models import GPT, cross_entropy
from torch import Tensor, nn

import tegula.torch as poptorch

LOADER_BATCH = 56


class Model(nn.Module):
    def __init__(self, case: Case) -> None:
        super().__init__()
        sizes = case.dimensions
        if case.model.startswith("gpt"):
            self.body: nn.Module = GPT(**sizes)
            return
        widths = [sizes["image"] ** 2, *[sizes["width"]] * sizes["layers"]]
        hidden = [layer for width in widths[:-1] for layer in (nn.Linear(width, widths[-1]), nn.ReLU())]
        self.body = nn.Sequential(*hidden, nn.Linear(widths[-1], 10))

    def forward(self, x: Tensor, labels: Tensor | None = None) -> Tensor:
        return self.body(x) if labels is None else cross_entropy(self.body(x), labels)


def batch_of(case: Case) -> tuple[Tensor, Tensor]:
    if case.model.startswith("gpt"):
        x, labels = torch.randint(256, (2, case.size, case.dimensions["context"]))
        return x, labels
    return torch.randn(case.size, case.dimensions["image"] ** 2), torch.randint(10, (case.size,))


def rows_of(case: Case) -> torch.utils.data.TensorDataset:
    return torch.utils.data.TensorDataset(torch.randn(case.size, TABLE_COLUMNS), torch.arange(case.size))


class Loop:
    """A model that a PyTorch loop trains."""

    def __init__(self, case: Case, compiles: bool = False) -> None:
        torch.set_flush_denormal(True)
        self.model, self.batch = Model(case), batch_of(case)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), fused=True)
        if compiles:
            self.model.compile(backend="tegula")

    def step(self) -> None:
        self.optimizer.zero_grad()
        self.model(*self.batch).backward()
        self.optimizer.step()

    def forward(self, inputs: int) -> Work:
        self.model.eval()
        return Work(torch.no_grad()(lambda: self.model(*self.batch[:inputs])))

    def save(self, path: str) -> None:
        state = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
        durably(lambda partial: torch.save(state, partial), path)


class PyTorch:
    @staticmethod
    def train(case: Case) -> Work:
        return Work(Loop(case).step)

    @staticmethod
    def infer(case: Case) -> Work:
        return Loop(case).forward(1)

    @staticmethod
    def evaluate(case: Case) -> Work:
        return Loop(case).forward(2)

    @staticmethod
    def checkpoint(case: Case) -> Work:
        loop = Loop(case)
        return Work(lambda: loop.save(f"{case.path}.pt"), loop.step)

    @staticmethod
    def resume(case: Case) -> Work:
        loop = Loop(case)
        loop.step()
        loop.save(f"{case.path}.pt")

        def run() -> None:
            state = torch.load(f"{case.path}.pt")
            loop.model.load_state_dict(state["model"])
            loop.optimizer.load_state_dict(state["optimizer"])

        return Work(run, once=True)

    @staticmethod
    def profile(case: Case) -> Work:
        loop = Loop(case)
        Path(case.path).mkdir(exist_ok=True)

        def run() -> None:
            with torch.profiler.profile() as profile:
                for _ in range(PROFILED_STEPS):
                    loop.step()
            profile.export_chrome_trace(f"{case.path}/pytorch.json")

        return Work(run, loop.step, once=True)

    @staticmethod
    def batches(case: Case) -> Work:
        loader = torch.utils.data.DataLoader(rows_of(case), LOADER_BATCH, shuffle=True, drop_last=True)
        return Work(lambda: list(loader))


class Backend:
    @staticmethod
    def train(case: Case) -> Work:
        return Work(Loop(case, compiles=True).step)

    @staticmethod
    def infer(case: Case) -> Work:
        return Loop(case, compiles=True).forward(1)

    @staticmethod
    def evaluate(case: Case) -> Work:
        return Loop(case, compiles=True).forward(2)

    @staticmethod
    def compile(case: Case) -> Work:
        return Work(Loop(case, compiles=True).step, once=True)


def trainer(
    case: Case, options: poptorch.Options | None = None
) -> tuple[poptorch.PoplarExecutor, Callable[[], object]]:
    model, batch = Model(case), batch_of(case)
    executor = poptorch.trainingModel(model, options, torch.optim.AdamW(model.parameters()))
    return executor, lambda: executor(*batch)


class TegulaTorch:
    @staticmethod
    def train(case: Case) -> Work:
        return Work(trainer(case)[1])

    @staticmethod
    def infer(case: Case) -> Work:
        executor, batch = poptorch.inferenceModel(Model(case).eval()), batch_of(case)
        return Work(lambda: executor(batch[0]))

    @staticmethod
    def evaluate(case: Case) -> Work:
        executor, batch = poptorch.inferenceModel(Model(case).eval()), batch_of(case)
        return Work(lambda: executor(*batch))

    @staticmethod
    def compile(case: Case) -> Work:
        return Work(trainer(case)[1], once=True)

    @staticmethod
    def move(case: Case) -> Work:
        executor, step = trainer(case)
        return Work(lambda: (executor.copyWeightsToHost(), executor.copyWeightsToDevice()), step)

    @staticmethod
    def checkpoint(case: Case) -> Work:
        executor, step = trainer(case)
        return Work(lambda: executor.save(case.path), step)

    @staticmethod
    def resume(case: Case) -> Work:
        executor, step = trainer(case)
        step()
        executor.save(case.path)
        executor.destroy()
        return Work(lambda: poptorch.load(case.path), lambda: cache_file(case.path), once=True)

    @staticmethod
    def profile(case: Case) -> Work:
        executor, step = trainer(case, poptorch.Options().enableProfiling(case.path))

        def run() -> None:
            for _ in range(PROFILED_STEPS):
                step()
            executor.destroy()

        return Work(run, lambda: [step() for _ in range(3)], once=True)

    @staticmethod
    def batches(case: Case) -> Work:
        loader = poptorch.DataLoader(poptorch.Options(), rows_of(case), LOADER_BATCH, shuffle=True)
        return Work(lambda: list(loader))


if __name__ == "__main__":
    serve_cells({"tegula.torch": TegulaTorch, "back end": Backend, "PyTorch": PyTorch})
