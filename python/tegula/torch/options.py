"""PopTorch's options. Every setter gives the object that it was called on, so that calls chain."""

import copy
import dataclasses
import os
from collections.abc import Iterable
from typing import Any

import torch

from tegula.errors import InvalidError, UnsupportedError
from tegula.options import Machine, Settings
from tegula.ranks import join
from tegula.torch._hints import hint
from tegula.torch._option_files import read_options
from tegula.torch._option_groups import TensorLocationSettings as TensorLocationSettings
from tegula.torch._option_groups import (
    _DistributedOptions,
    _JitOptions,
    _PopartOptions,
    _PrecisionOptions,
    _TensorLocationOptions,
    _TrainingOptions,
    count,
)
from tegula.torch.blocks import PipelinedExecution
from tegula.torch.enums import ConnectionType
from tegula.torch.enums import OutputMode as OutputMode
from tegula.torch.enums import ReductionType as ReductionType
from tegula.torch.errors import ConfigFileError as ConfigFileError

GRADIENT = "Gradient___"
GROUPS = "Training", "Precision", "Distributed", "TensorLocations"  # those that hold settings


class Options(Settings):
    """An executor takes a copy when it is made, so later changes do not reach it."""

    device_iterations: int = 1
    replication_factor: int = 1
    output_mode: OutputMode = OutputMode.Default
    output_return_period: int = 1
    random_seed: int | None = None
    profile_dir: str | os.PathLike[str] | None = None
    shows_progress: bool = True
    synthetic_data: str | None = None  # "zeros", "normal" or "uniform"
    broadcast_buffers: bool = True
    updatable_named_buffers: tuple[str, ...] = ()
    execution_strategy: PipelinedExecution
    anchors: dict[str, tuple[str, OutputMode | None, int]]  # by short name: the long one, a mode, a period
    anchored_gradients: dict[str, str]  # those of them that are gradients, and of what
    machine: Machine
    compiler: dict[str, Any]  # fields of tegula.Options
    Training: _TrainingOptions
    Precision: _PrecisionOptions
    Distributed: _DistributedOptions
    Jit: _JitOptions
    TensorLocations: _TensorLocationOptions
    _loaders: int = 0  # that have been made since it was seeded

    def __init__(self) -> None:
        self.execution_strategy = PipelinedExecution()
        self.anchors, self.anchored_gradients = {}, {}
        self.machine = Machine()
        self.compiler = {}
        self.Training = _TrainingOptions()
        self.Precision = _PrecisionOptions()
        self.Distributed = _DistributedOptions()
        self.Jit = _JitOptions()
        self.TensorLocations = _TensorLocationOptions()

    @property
    def _Popart(self) -> _PopartOptions:
        return _PopartOptions(self)

    def _groups(self) -> list[Any]:
        return [self, *(getattr(self, name) for name in GROUPS)]

    def clone(self) -> "Options":
        return copy.deepcopy(self, {id(self.machine.ranks): self.machine.ranks})

    def _tables(self) -> list[dict[str, Any]]:
        return [*(vars(x) for x in self._groups()), vars(self.machine), self.compiler, self.anchors]

    def _difference(self, other: "Options") -> str | None:
        """The name of a setting that `other` has otherwise."""

        def settings(options: Options) -> dict[str, Any]:
            strategy = options.execution_strategy
            stages = strategy.automatic, [(stage.blocks, stage.ipu_id) for stage in strategy.stages]
            named = {name: getattr(x, name) for x in options._groups() for name in type(x).__annotations__}
            return {name: x for name, x in named.items() if name[0].islower()} | {
                "execution_strategy": stages
            }

        ours, theirs = settings(self), settings(other)
        return next((name for name in ours if ours[name] != theirs[name]), None)

    def exists(self, option: str) -> bool:
        """Whether a setting, such as "random_seed", has a value."""
        return option in Options.__annotations__ and getattr(self, option) is not None

    def loadFromFile(self, filepath: str | os.PathLike[str]) -> "Options":
        """Each line is a call of a setter, such as `Training.gradientAccumulation(4)`."""
        read_options(self, filepath)
        return self

    def deviceIterations(self, device_iterations: int) -> "Options":
        self.device_iterations = count("deviceIterations", device_iterations)
        return self

    def replicationFactor(self, replication_factor: int) -> "Options":
        self.replication_factor = count("replicationFactor", replication_factor)
        return self

    def rowShare(self) -> tuple[int, int]:
        """Tegula's own: the `rank` and `num_replicas` for a DistributedSampler. Under MPI, ranks that have
        the same replicas have the same share."""
        if self.Distributed.numProcesses > 1:
            return self.Distributed.processId, self.Distributed.numProcesses
        replicas = self.replication_factor
        return join(self.machine.ranks).share(replicas) if replicas > 1 else (0, 1)

    def outputMode(self, output_mode: OutputMode, output_return_period: int | None = None) -> "Options":
        self.output_mode = OutputMode(output_mode)
        if output_mode == OutputMode.EveryN:
            self.output_return_period = count("OutputMode.EveryN's period", output_return_period or 0)
        return self

    def defaultOutputMode(self) -> bool:
        return self.output_mode == OutputMode.Default

    def enableSyntheticData(self, enabled: bool) -> "Options":
        """The devices get normal random numbers for the arguments' reals, and zeros for the rest."""
        self.synthetic_data = "normal" if enabled else None
        return self

    def broadcastBuffers(self, broadcast_buffers: bool = True) -> "Options":
        """With False, buffers that forward changes follow the first replica, and are not averaged."""
        self.broadcast_buffers = broadcast_buffers
        return self

    def updatableNamedBuffers(self, buffers: Iterable[str]) -> "Options":
        """Names what `copyNamedBuffersToDevice` uploads."""
        self.updatable_named_buffers = tuple(buffers)
        return self

    def connectionType(self, connection_type: ConnectionType) -> "Options":
        """`Never` only compiles. The devices are always there, so the other two are alike."""
        self.machine.offline = ConnectionType(connection_type) == ConnectionType.Never
        return self

    def inputReplicaGrouping(self, input_group_size: int, input_group_type: Any) -> "Options":
        if input_group_size != 1:
            raise UnsupportedError("each replica takes its own rows; repeat them for the replicas of a group")
        return self

    def randomSeed(self, random_seed: int) -> "Options":
        """Seeds the devices and, as in PopTorch, PyTorch too."""
        self.random_seed, self._loaders = random_seed, 0
        torch.manual_seed(random_seed)
        return self

    def setExecutionStrategy(self, strategy: PipelinedExecution) -> "Options":
        if not isinstance(strategy, PipelinedExecution):
            raise InvalidError(
                "the strategy must be a PipelinedExecution, a ShardedExecution or a phased one"
            )
        self.execution_strategy = strategy
        return self

    def anchorTensor(
        self,
        short_name: str,
        long_name: str,
        output_mode: OutputMode | None = None,
        output_return_period: int = 1,
    ) -> "Options":
        """Asks for one of the tensors that `getTensorNames` lists; see `getAnchoredTensor`."""
        mode = None if output_mode is None else OutputMode(output_mode)
        self.anchors[short_name] = long_name, mode, output_return_period
        self.anchored_gradients.pop(short_name, None)
        if long_name.startswith(GRADIENT):
            self.anchored_gradients[short_name] = long_name.removeprefix(GRADIENT)
        return self

    def useIpuModel(self, use_model: bool) -> "Options":
        """Compiles for the tiles of a Mk2 IPU, and not for the host's. The host's are faster."""
        self.machine.target = "ipu-mk2" if use_model else None
        return self

    def useOfflineIpuTarget(self, ipu_version: int = 2) -> "Options":
        """Only compiles. The executor can be saved, and `load` gives one that runs."""
        if ipu_version not in (1, 2, 21):
            raise InvalidError(f"there is no IPU of version {ipu_version}; use 1 or 2")
        self.machine.target = "ipu-mk1" if ipu_version == 1 else "ipu-mk2"
        self.machine.offline = True
        return self

    def setTarget(self, target: str | os.PathLike[str] | None = None, **machine: Any) -> "Options":
        """Tegula's own: "host", a preset's name or a JSON file, and other fields of `tegula.Machine`."""
        self.machine = dataclasses.replace(self.machine, target=target or self.machine.target, **machine)
        return self

    def setSchedule(
        self,
        schedule: str | os.PathLike[str] | None = None,
        *,
        devices: int | None = None,
        chunks: int | None = None,
        split: list[str] | None = None,
        recompute: bool | None = None,
        recompute_layers: str | None = None,
    ) -> "Options":
        """Tegula's own: a schedule's name or CSV file. A model with no blocks is cut for `devices`, at the
        modules in `split` or else by cost."""
        given = {
            "schedule": schedule,
            "devices": devices,
            "chunks": chunks,
            "split": split,
            "recompute": recompute,
            "recompute_layers": recompute_layers,
        }
        self.compiler |= {name: value for name, value in given.items() if value is not None}
        return self

    def setLayout(
        self,
        *,
        tensor_parallel: int | None = None,
        shard: str | None = None,
        offload: str | list[str] | None = None,
        offload_dir: str | os.PathLike[str] | None = None,
        recompute: bool | None = None,
        fit: bool | None = None,
        weight_precision: str | None = None,
    ) -> "Options":
        """Tegula's own: the fields of `tegula.Options` for a model that is larger than a device."""
        given = {
            "tensor_parallel": tensor_parallel,
            "shard": shard,
            "offload": offload,
            "offload_dir": offload_dir,
            "recompute": recompute,
            "fit": fit,
            "weight_precision": weight_precision,
        }
        self.compiler |= {name: value for name, value in given.items() if value is not None}
        return self

    def enableProfiling(self, profile_dir: str | os.PathLike[str] | None = ".") -> "Options":
        """Writes a trace and a report of the first steps in this folder, or none."""
        self.profile_dir = profile_dir
        return self

    def showCompilationProgressBar(self, *_arguments: Any, **_keywords: Any) -> "Options":
        """`show`, true by default: whether long compiling shows its progress on a terminal."""
        self.shows_progress = all((*_arguments, *_keywords.values()))
        return self

    def setCommunicator(self, communicator: Any) -> "Options":
        """Tegula's own: an mpi4py communicator to share the devices, or None for this process alone."""
        self.machine.ranks = communicator
        return self

    def setPrecision(self, precision: str) -> "Options":
        """Tegula's own: keeps an f32 model's activations in "bf16" or "f16"."""
        self.compiler["precision"] = precision
        return self

    appendToLocationExcludes = hint("appendToLocationExcludes")
    autoRoundNumIPUs = hint("autoRoundNumIPUs")
    disableModuleNamescope = hint("disableModuleNamescope")
    enableExecutableCaching = hint("enableExecutableCaching")
    enableStableNorm = hint("enableStableNorm")
    logCycleCount = hint("logCycleCount")
    logDir = hint("logDir")
    maxRepeatLogs = hint("maxRepeatLogs")
    modelName = hint("modelName")
    relaxOptimizerAttributesChecks = hint("relaxOptimizerAttributesChecks")
    setAvailableMemoryProportion = hint("setAvailableMemoryProportion")
    sourceLocationExcludes = hint("sourceLocationExcludes")
    syncPattern = hint("syncPattern")
    useIpuId = hint("useIpuId")
