"""Tegula: a dataflow scheduling runtime for multi-tile accelerators. For PyTorch, import `tegula.torch`."""

from tegula import _activity as _activity  # it sets the callback
from tegula import _library
from tegula.arrays import Dataset, bfloat16
from tegula.errors import (
    DoesNotFitError,
    Error,
    FileError,
    InvalidError,
    NoMemoryError,
    StoppedError,
    UnsupportedError,
)
from tegula.executor import Executor, Metrics, StepReport, split_batch
from tegula.layers.combinators import add, chain, clone, concatenate, noop, residual, with_debug
from tegula.layers.compiled import TreeModel
from tegula.layers.kinds import Dropout, LayerNorm, Linear, Relu, Softmax
from tegula.layers.model import Model, change_attr_values, set_dropout_rate, wrap_model_recursive
from tegula.layers.ops import Ops, glorot_uniform_init, zero_init
from tegula.layers.optimizers import SGD, Adam, Optimizer
from tegula.layers.shim import Shim
from tegula.layers.storage import deserialize_attr, serialize_attr
from tegula.network import Network
from tegula.network_model import NetworkModel, open_model
from tegula.options import WHOLE_ARRAYS, Head, Machine, OptimizerOptions, Options, ParameterGroup
from tegula.plans import plan, tune
from tegula.profiles import Finding, Profile, finish_profile, start_profile
from tegula.ranks import rank
from tegula.schedules import Action, Cost, Schedule, Timeline, schedule_names
from tegula.state import OptimizerState, Variable

__version__ = _library.decode(_library.lib.tg_version())

__all__ = [
    "SGD",
    "WHOLE_ARRAYS",
    "Action",
    "Adam",
    "Cost",
    "Dataset",
    "DoesNotFitError",
    "Dropout",
    "Error",
    "Executor",
    "FileError",
    "Finding",
    "Head",
    "InvalidError",
    "LayerNorm",
    "Linear",
    "Machine",
    "Metrics",
    "Model",
    "Network",
    "NetworkModel",
    "NoMemoryError",
    "Ops",
    "Optimizer",
    "OptimizerOptions",
    "OptimizerState",
    "Options",
    "ParameterGroup",
    "Profile",
    "Relu",
    "Schedule",
    "Shim",
    "Softmax",
    "StepReport",
    "StoppedError",
    "Timeline",
    "TreeModel",
    "UnsupportedError",
    "Variable",
    "add",
    "bfloat16",
    "chain",
    "change_attr_values",
    "clone",
    "concatenate",
    "deserialize_attr",
    "finish_profile",
    "glorot_uniform_init",
    "noop",
    "open_model",
    "plan",
    "rank",
    "residual",
    "schedule_names",
    "serialize_attr",
    "set_dropout_rate",
    "split_batch",
    "start_profile",
    "tune",
    "with_debug",
    "wrap_model_recursive",
    "zero_init",
]
