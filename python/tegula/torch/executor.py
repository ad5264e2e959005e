"""A PyTorch model that runs on Tegula. docs/python.md tells when its weights move."""

import os
from collections.abc import Callable, Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from tegula.errors import InvalidError, UnsupportedError
from tegula.torch import _files
from tegula.torch._anchors import UPDATED, tensor_names
from tegula.torch._arguments import signature
from tegula.torch._compiled import Compiled
from tegula.torch._executor_base import ExecutorBase, in_turn
from tegula.torch._programs import Context, Programs
from tegula.torch._stepper import Stepper
from tegula.torch._tensors import named_tensors
from tegula.torch._watch import Watch
from tegula.torch.options import Options


class PoplarExecutor(ExecutorBase):
    """Made by `trainingModel`, `inferenceModel` or `load`. It compiles a program for each kind of call that
    it meets, all on one state. Attributes that it lacks are the model's."""

    def __getattr__(self, name: str) -> Any:
        if name == "model" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = name[0] == "_" or name in ("model", "options") or hasattr(type(self), name)
        if is_own or not hasattr(self.model, name):
            object.__setattr__(self, name, value)
        else:
            setattr(self.model, name, value)

    def __repr__(self) -> str:
        return f"PoplarExecutor({self.model!r})"

    @in_turn
    def train(self, mode: bool = True) -> "PoplarExecutor":
        """Sets the model's mode, for this executor's next calls too."""
        self.model.train(mode)
        self._see_modes(is_asked=True)
        self._seen = None
        return self

    def eval(self) -> "PoplarExecutor":
        return self.train(False)

    @in_turn
    def compile(self, /, *args: Any, **kwargs: Any) -> None:
        """Compiles for arguments like these, and uploads the weights."""
        self._divides_anew(signature(args, kwargs, self._programs.fields)[1], False)
        self._compile(args, kwargs, self._parts)

    def isCompiled(self) -> bool:
        return self._first is not None

    @in_turn
    def copyWeightsToHostIfNeeded(self) -> bool:
        """Gives whether any were stale."""
        is_needed = any(weight.trainer is self for weight in self._weights.values())
        self._bring_weights_back()
        return is_needed

    @in_turn
    def copyWeightsToDevice(self) -> None:
        """Uploads the host's weights as they are. Its training that the host has not read is lost."""
        executor = self._require("copyWeightsToDevice")
        self._advance_counters()
        for weight in self._weights.values():
            if weight.trainer is self:
                weight.discard_training()
        self._bind()
        for weight in self._weights.values():
            weight.report_writes(compares=True)
        self._has_warned = False
        executor.upload()

    @in_turn
    def copyNamedBuffersToDevice(self) -> None:
        """Uploads those of `Options.updatableNamedBuffers`, even after a write that PyTorch did not count."""
        self._require("copyNamedBuffersToDevice")
        self._bind()
        names = self.options.updatable_named_buffers
        if not names or not self._weights.keys() >= set(names):
            raise InvalidError(f"updatableNamedBuffers must name buffers of the model, not {list(names)}")
        for name in names:
            self._weights[name].report_writes(compares=True)

    @in_turn
    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Any:
        """Loads into the model, and uploads."""
        outcome = self.model.load_state_dict(state_dict, strict)
        if self._compiled is not None:
            self.copyWeightsToDevice()
        return outcome

    @in_turn
    def setOptimizer(self, optimizer: Optimizer) -> None:
        """Trains with this one from the next call. If it has no state yet, it goes on with the last one's."""
        if self._stepper is None:
            raise InvalidError("an inference model has no optimiser; use trainingModel")
        if optimizer is not self._stepper.optimizer:
            stepper = Stepper(optimizer, named_tensors(self.model))
            self._resume()
            stepper.succeed(self._stepper)
            self._stepper, self._seen = stepper, None

    @in_turn
    def detachFromDevice(self) -> None:
        """Downloads everything, and frees the devices until the next call."""
        self._refuse_reentry()
        executor = self._require("detachFromDevice")
        self._bring_weights_back()
        self._programs.finish_profile()
        executor.detach()
        self._seen = None

    @in_turn
    def attachToDevice(self) -> None:
        executor = self._require("attachToDevice")
        self._follow()
        executor.attach()

    @in_turn
    def destroy(self) -> None:
        """Brings back the weights and the optimiser's state, and frees the rest. A call compiles again."""
        self._refuse_reentry()
        if (executor := self._programs.executor) is None:
            self._first = None
            return
        self._bring_weights_back()
        for weight in self._weights.values():
            if weight.trainer is None:
                weight.mark_fresh()
        if self._stepper is not None:
            self._stepper.fetch()
        self._programs.finish_profile()
        self._advance_counters()
        self._programs, self._compiled = Programs(self.model, self.options), None
        self._first, self._watch, self._mirrored = None, Watch(), []
        self._weights, self._context, self._seen = {}, Context(), None
        executor.close()

    @in_turn
    def getTensorNames(self) -> list[str]:
        """What `Options.anchorTensor` can ask for, in the last program."""
        self._require("getTensorNames")
        compiled = cast(Compiled, self._compiled)
        return tensor_names(compiled.program.names, compiled.trained, compiled.program.differentiated)

    @in_turn
    def getAnchoredTensor(self, short_name: str) -> Tensor:
        """What `Options.anchorTensor` asked for, from the last call."""
        compiled, anchors, gradients = self._compiled, self.options.anchors, self.options.anchored_gradients
        if short_name not in anchors and short_name not in gradients:
            raise InvalidError(f"no tensor is anchored as '{short_name}'; see Options.anchorTensor")
        if compiled is None or self._key is None:
            raise InvalidError("getAnchoredTensor gives a tensor of the last call; make one")
        if short_name in anchors and (anchor := compiled.program.anchors.get(anchors[short_name][0])):
            return compiled.output(anchor[0]).to(anchor[1])
        if not compiled.program.heads:
            raise InvalidError(f"'{short_name}' comes of the last call's step; make one that trains")
        if short_name in gradients:
            return compiled.output(gradients[short_name] + ".grad")
        return self._weights[anchors[short_name][0].removeprefix(UPDATED)].tensor.detach().clone()

    @property
    @in_turn
    def rng_state(self) -> list[int]:
        """The seed of the devices' random numbers, and how many steps have drawn from them."""
        steps = self._require("rng_state").steps
        return [cast(int, self.options.random_seed), steps]

    @rng_state.setter
    @in_turn
    def rng_state(self, state: list[int]) -> None:
        seed, steps = state
        self._require("rng_state")
        if seed != self.options.random_seed:  # which is compiled in
            args, kwargs = cast(Compiled, self._compiled).arguments.sample
            self.destroy()
            self.options.random_seed = seed
            self._compile(args, kwargs, self._parts)
        self._advance_counters()
        self._require("rng_state").exchange_steps(steps)
        self._counted_steps = steps

    @property
    @in_turn
    def transfers(self) -> dict[str, int]:
        """How often state has been copied, by kind."""
        return self._require("transfers").transfers

    @in_turn
    def save(
        self, filename: str | os.PathLike[str], export_model: bool = True, save_rng_state: bool = True
    ) -> None:
        """Writes the model and all state, for `load`, or without the model, for `loadExecutable`. The
        executor stays attached."""
        _files.save(self, filename, export_model, save_rng_state)

    def compileAndExport(
        self, filename: str | os.PathLike[str], *args: Any, export_model: bool = True, **kwargs: Any
    ) -> None:
        self.compile(*args, **kwargs)
        self.save(filename, export_model)

    @in_turn
    def loadExecutable(self, filename: str | os.PathLike[str]) -> None:
        """Compiles this model for the saved executor's first call, and takes up its random numbers."""
        _files.load_executable(self, filename)


def _unwrapped(model: nn.Module | PoplarExecutor) -> nn.Module:
    if isinstance(model, PoplarExecutor):
        return model.model
    if not isinstance(model, nn.Module):
        raise InvalidError(f"the model must be a torch.nn.Module, not a {type(model).__name__}")
    for name, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            raise UnsupportedError(
                f"'{name or 'the model'}' is TorchScript, which cannot be captured; use the Python module"
            )
    return model


def trainingModel(
    model: nn.Module | PoplarExecutor, options: Options | None = None, optimizer: Optimizer | None = None
) -> PoplarExecutor:
    """Each call trains on the loss that `forward` computes. The default optimiser is SGD at 0.01."""
    module = _unwrapped(model)
    return PoplarExecutor(module, options, optimizer or torch.optim.SGD(module.parameters(), lr=0.01))


def inferenceModel(model: nn.Module | PoplarExecutor, options: Options | None = None) -> PoplarExecutor:
    """Each call runs `forward`; `model.eval()` is up to the caller."""
    return PoplarExecutor(_unwrapped(model), options, None)


def load(
    filename: str | os.PathLike[str], edit_opts_fn: Callable[[Options], None] | None = None
) -> PoplarExecutor:
    """An executor that goes on bit for bit from a saved one. The model's code runs only once it is used."""
    return _files.load(PoplarExecutor, filename, edit_opts_fn)
