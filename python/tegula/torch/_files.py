"""The file of a saved executor: a checkpoint, with the model's pickle attached. See docs/formats.md."""

import contextlib
import copyreg
import functools
import io
import os
import pickle
import types
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tegula._collector import collector_paused
from tegula._library import Handle, encode, ffi, lib, logger, result
from tegula.arrays import view
from tegula.errors import InvalidError, NoMemoryError, UnsupportedError
from tegula.torch import _first_version, _optimizer
from tegula.torch._unpickle import EMPTY_TABLES, Builder, Refusal, parse
from tegula.torch.blocks import Stage
from tegula.torch.options import GROUPS, Options

_VERSION = 3
_EARLIER_VERSION = 2  # the first is an archive of torch.save
_WITHOUT_MODEL = "options", "progress", "has_stream", "first_arguments", "first_parts"
_TYPES = {str(dtype): dtype for dtype in (torch.float32, torch.float16, torch.bfloat16)}
_STORAGES = torch.TypedStorage, torch.UntypedStorage
_NAMED = type, types.FunctionType
_HUGE_PAGE, _MADV_HUGEPAGE = 2 << 20, 14  # not every build of Python has mmap.MADV_HUGEPAGE
_HOOK_TABLES = [name for name, table in vars(nn.Module()).items() if type(table) is OrderedDict]


class FirstCall(NamedTuple):
    arguments: Callable[[], tuple[Any, dict[str, Any]]]  # with no elements in the tensors
    modes: dict[nn.Module, bool]
    trained: frozenset[str]
    parts: int = 1  # into which ranks had divided its rows


def _is_unused(table: Any) -> bool:
    """A hook's handle refers weakly to tables that may be empty."""
    return type(table) is OrderedDict and not table and not weakref.getweakrefcount(table)


class _Pickler(pickle.Pickler):
    """Gives each storage a key: what the checkpoint has it as, or else its attachment's name. A persistent id
    would cost a call for every string and number, so the key is an argument of the storage's class."""

    def __init__(self, file: io.BytesIO, keys: dict[int, Any], stand_ins: dict[int, Any]) -> None:
        """`keys` go by storage, and by the id of a tensor that is all of one. `stand_ins` go by id."""
        super().__init__(file, protocol=5)
        self._keys, self._stand_ins = keys, stand_ins
        self._tables: dict[tuple[str, ...], tuple[str, ...]] = {}  # so that equal ones are pickled once
        self.storages: dict[Any, Tensor] = {}
        self.kinds: set[object] = set()  # the types that it has met, and the ids of what it has named

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        self.kinds.add(id(value) if isinstance(value, _NAMED) else kind)
        is_plain = kind is nn.Parameter and not vars(value) and not value.is_inference()
        if is_plain and (key := self._keys.get(id(value))):
            self.storages[key] = value
            return nn.Parameter, (key, value.requires_grad)
        if isinstance(value, nn.Module) and kind not in copyreg.dispatch_table:
            return self._reduce_module(value)
        if isinstance(value, _STORAGES):
            return self._reduce_storage(value)
        if id(value) in self._stand_ins:
            return self._stand_ins[id(value)].__reduce_ex__(5)
        return NotImplemented

    def _reduce_module(self, module: nn.Module) -> Any:
        """Its dozen tables of hooks, nearly always empty, would be most of the pickle."""
        reduced: Any = module.__reduce_ex__(5)
        if type(reduced) is not tuple or len(reduced) < 3 or type(state := reduced[2]) is not dict:
            return reduced
        empty = tuple([name for name in _HOOK_TABLES if _is_unused(state.get(name))])
        state = {EMPTY_TABLES: self._tables.setdefault(empty, empty)} | state
        for name in empty:
            del state[name]
        return *reduced[:2], state, *reduced[3:]

    def _reduce_storage(self, value: Any) -> Any:
        storage = getattr(value, "_untyped_storage", value)
        key = self._keys.setdefault(storage._cdata, f"torch/storage/{len(self.storages)}")
        if key not in self.storages:
            self.storages[key] = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        kind = type(storage) if value is storage else getattr(torch, value._pickle_storage_type())
        return torch.TypedStorage, (kind, key)


def _unpicklable(value: Any, path: str) -> str:
    """The path of the innermost attribute that cannot be pickled."""
    for name, part in (vars(value) | value._modules if isinstance(value, nn.Module) else value).items():
        try:
            _Pickler(io.BytesIO(), {}, {}).dump(None if name == "_modules" else part)
        except Exception:
            return _unpicklable(part, f"{path}{name}.") if isinstance(part, nn.Module) else f"{path}{name}"
    return path.rstrip(".")


def _checkpoint_keys(executor: Any, masters: dict[str, Tensor]) -> dict[int, Any]:
    """By storage and by id, the tensors that the checkpoint has: their names there, and their layouts."""
    keys: dict[int, Any] = {}

    def add(tensor: Tensor, name: str, slot: str | None = None) -> None:
        storage, strides = tensor.untyped_storage(), tensor.stride()
        if tensor.nbytes == storage.nbytes() and 0 not in strides and storage._cdata not in keys:
            keys[storage._cdata] = keys[id(tensor)] = name, slot, str(tensor.dtype), strides

    compiled, selected = executor._compiled, executor._programs.executor.options.optimizer_state
    for name, weight in executor._weights.items():
        tensor, variable = weight.tensor, compiled.variables.get(name)
        if variable is None or variable is not weight._variable:  # the last program lacks it
            continue
        if tensor.dtype in _TYPES.values() and variable.holds(tensor.detach()):
            add(tensor, name)
        if name in masters:
            add(masters[name], name)
    for values, name, slot in executor._stepper.slots(compiled, selected) if executor._stepper else ():
        if str(values.dtype) in _TYPES:
            add(values, name, slot)
    return keys


def _fields(options: Options) -> dict[str, Any]:
    """The options as plain data, so that the file names none of their classes."""
    strategy = options.execution_strategy
    return {name: value for name, value in vars(options).items() if name[0].islower()} | {
        "machine": {
            name: x
            for name, x in vars(options.machine).items()
            if name not in ("ranks", "offline", "deals_replicas_first")
        },
        **{name: vars(getattr(options, name)) for name in GROUPS},
        "execution_strategy": (
            strategy.automatic,
            [(stage.blocks, stage.ipu_id) for stage in strategy.stages],
        ),
    }


def _options(fields: dict[str, Any]) -> Options:
    options = Options()
    for name in "machine", *GROUPS:
        vars(getattr(options, name)).update(fields.pop(name, {}))
    strategy = options.execution_strategy
    strategy.automatic, stages = fields.pop("execution_strategy")
    strategy.stages = [Stage(*blocks).ipu(device) for blocks, device in stages]
    vars(options).update(fields)
    return options


def _file(filename: str | os.PathLike[str]) -> str | os.PathLike[str]:
    return Path(filename, "model.poptorch") if Path(filename).is_dir() else filename


@collector_paused()
def save(executor: Any, filename: str | os.PathLike[str], has_model: bool, has_stream: bool) -> None:
    """The stream is that of random numbers."""
    filename = _file(filename)
    native, first = executor._require("save"), executor._first
    if executor._has_changed():
        executor._follow()
    executor._bring_weights_back()
    masters = {
        name: master
        for name, weight in executor._weights.items()
        if weight.tensor.dtype in (torch.float16, torch.bfloat16)
        and not torch.equal(master := torch.from_numpy(weight.variable.read()), weight.tensor.cpu())
    }
    modules = dict(executor.model.named_modules())
    stand_ins, steps = {}, {}
    if executor._stepper and has_model:
        selected = executor._programs.executor.options.optimizer_state
        rest, steps = executor._stepper.unstored_state(executor._compiled, selected)
        stand_ins = {} if rest is None else {id(executor._optimizer.state): rest}
    contents = {
        "model": executor.model,
        "optimizer": executor._optimizer,
        "optimizer_attributes": _optimizer.own_attributes(executor._optimizer) if executor._optimizer else {},
        "optimizer_steps": steps,
        "options": _fields(executor.options),
        "masters": masters,
        "progress": native.progress if has_stream else native.progress | {"steps": 0},
        "has_stream": has_stream,
        "modes": {name: executor._modes[module] for name, module in modules.items()},
        "has_seen_own_mode": executor._has_seen_own_mode,
        "micro_batch": executor._programs.largest_micro_batch,
        "first_arguments": first.arguments(),
        "first_modes": {name: first.modes.get(module, module.training) for name, module in modules.items()},
        "first_trained": sorted(first.trained),
        "first_parts": first.parts,
    }
    if not has_model:
        contents = {name: contents[name] for name in _WITHOUT_MODEL}
    file = io.BytesIO()
    pickler = _Pickler(file, _checkpoint_keys(executor, masters), stand_ins)
    try:
        pickler.dump(contents)
    except (pickle.PicklingError, AttributeError, TypeError, RuntimeError) as error:
        raise InvalidError(
            f"'{_unpicklable(contents, '')}' cannot be pickled ({error}); define classes and functions at a "
            "module's top level, or leave it out in the module's __getstate__"
        ) from error
    attachments = {key: x.numpy(force=True) for key, x in pickler.storages.items() if isinstance(key, str)}
    attachments["torch/version"] = np.array(_VERSION, np.int32)
    attachments["torch/pickle"] = np.frombuffer(file.getbuffer(), np.uint8)
    Path(filename).parent.mkdir(parents=True, exist_ok=True)
    native.save_state(filename, attachments)
    if pickler.kinds == executor._loadable_kinds:  # trying takes longer than all the rest
        return
    try:
        with Builder(pickler.storages.__getitem__).building(parse(file.getvalue())):
            pass
        executor._loadable_kinds = pickler.kinds
    except Exception as error:
        logger.warning("%s is written, but load will refuse it as things stand: %s", filename, error)


def _ask_for_huge_pages(tensor: Tensor) -> None:
    """As NumPy does. Faults on small ones take longer than filling it."""
    if (size := tensor.nbytes) >= _HUGE_PAGE:
        head = -tensor.data_ptr() % _HUGE_PAGE
        start = ffi.cast("void *", tensor.data_ptr() + head)
        lib.madvise(start, (size - head) // _HUGE_PAGE * _HUGE_PAGE, _MADV_HUGEPAGE)


def _storage(checkpoint: Handle, key: Any) -> Any:
    """None for a slot that the weight lacks. With no strides it is row-major."""
    if isinstance(key, str):
        return torch.tensor(view(lib.tg_checkpoint_attachment(checkpoint.pointer, encode(key))[0]))
    name, slot, dtype, strides = key
    found = (
        lib.tg_checkpoint_slot(checkpoint.pointer, encode(name), encode(slot))
        if slot
        else lib.tg_checkpoint_weight(checkpoint.pointer, encode(name))
    )
    if slot and not found:
        return None
    values = torch.from_numpy(view(found[0]))
    made = torch.empty_strided(values.shape, strides or values.stride(), dtype=_TYPES[dtype], device="cpu")
    _ask_for_huge_pages(made)
    return made.copy_(values)


def _read(filename: str | os.PathLike[str]) -> tuple[dict[str, Any], Callable[[Any], Tensor]]:
    checkpoint = Handle(
        result("tg_checkpoint *", lib.tg_checkpoint_open, encode(filename)), lib.tg_checkpoint_close
    )
    version = lib.tg_checkpoint_attachment(checkpoint.pointer, b"torch/version")
    if not version:
        raise InvalidError("it was not written by an executor's save method")
    if (number := int(view(version))) not in (_EARLIER_VERSION, _VERSION):
        raise UnsupportedError(
            f"{filename} has version {number}, not {_VERSION}; use the Tegula that wrote it"
        )
    storage = functools.partial(_storage, checkpoint)
    return parse(storage("torch/pickle").numpy().tobytes()), storage


def _restore(make_executor: Any, saved: dict[str, Any], storage: Callable[[Any], Tensor]) -> Any:
    if saved["optimizer"] is not None:
        vars(saved["optimizer"]).update(saved.get("optimizer_attributes", {}))
    executor = make_executor(saved["model"], _options(saved["options"]), saved["optimizer"])
    executor._bind()
    if steps := saved.get("optimizer_steps"):
        names = {executor._weights[name].tensor: name for name in steps}
        _optimizer.restore_state(
            saved["optimizer"],
            {tensor: steps[name] for tensor, name in names.items()},
            lambda tensor, slot: storage((names[tensor], slot, str(torch.float32), None)),
        )
    for name, master in saved["masters"].items():
        executor._weights[name].variable.write(master.numpy())
    modules = dict(executor.model.named_modules())
    executor._modes, first_modes = (
        {m: saved[key][n] for n, m in modules.items()} for key in ("modes", "first_modes")
    )
    executor._has_seen_own_mode = saved["has_seen_own_mode"]
    executor._programs.largest_micro_batch = saved["micro_batch"]
    executor._counted_steps = saved["progress"]["steps"]
    executor._progress = {name: saved["progress"][name] for name in ("loss_scale", "steps_at_scale")}
    executor._first = FirstCall(
        lambda: saved["first_arguments"],
        first_modes,
        frozenset(saved["first_trained"]),
        saved.get("first_parts", 1),
    )
    return executor


@contextlib.contextmanager
def _opened(filename: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    with Path(filename).open("rb") as file:
        try:
            yield file
        except Refusal as error:
            raise InvalidError(f"{filename}: {error}") from error
        except UnsupportedError:
            raise
        except MemoryError as error:
            raise NoMemoryError(f"{filename} is damaged, or needs more memory than there is") from error
        except Exception as error:
            raise InvalidError(
                f"{filename} is not a whole file of a tegula.torch executor: {error}"
            ) from error


def load_executable(executor: Any, filename: str | os.PathLike[str]) -> None:
    with _opened(filename := _file(filename)):
        saved, storage = _read(filename)
        saved = {name: saved.get(name, True) for name in _WITHOUT_MODEL}
        with Builder(storage).building(saved):
            seed, steps = saved["options"]["random_seed"], saved["progress"]["steps"]
    executor.destroy()
    if saved["has_stream"]:
        executor.options.random_seed, executor._counted_steps = seed, steps
    args, kwargs = saved["first_arguments"]
    executor._compile(args, kwargs, int(saved["first_parts"]))


@collector_paused()
def load(make_executor: Any, filename: str | os.PathLike[str], edit: Callable[[Options], None] | None) -> Any:
    with _opened(filename := _file(filename)) as file:
        is_first_version = file.read(4) == b"PK\3\4"
        saved, storage = _first_version.read(file) if is_first_version else _read(filename)
        if "has_stream" in saved and "model" not in saved:
            raise UnsupportedError(
                f"{filename} was saved with export_model=False; wrap the model, and call loadExecutable"
            )
        with Builder(storage).building(saved):
            if is_first_version:
                _first_version.upgrade(saved)
            executor = _restore(make_executor, saved, storage)
    if is_first_version:
        executor._first = executor._first._replace(arguments=lambda: _first_version.arguments(saved))
    if edit:
        edit(executor.options)
    return executor
