"""The user's own parameters and buffers, as the library's variables.

The library knows which copy of a variable is newest, and is told here of the host's reads and writes. To see
them, a call gives each tensor a subclass. Its first use fetches it, if it is stale, and gives it its own
class back, so a model that the host has used holds nothing of Tegula's. Other tensors on a stale one's memory
get the subclass too. One that can be written without being used, as by NumPy, is compared with a shadow. One
that can be read so is fetched after each call."""

import contextlib
import contextvars
import copy
import functools
import gc
import itertools
import sys
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from tegula._turns import SHARED
from tegula.errors import InvalidError
from tegula.torch._memory import SMALL, Aliases, exposed
from tegula.torch._variables import TensorVariable
from tegula.torch._watch import Shadow

_WEIGHT = "_tegula_weight"
_WORTH_COLLECTING = 8 << 20  # elements of weights, which with their state are worth a full collection
_aliases = Aliases()
_is_recording = contextvars.ContextVar("is_recording", default=False)

# Asking for these reads no element.
_PROPERTIES = "shape dtype device layout ndim requires_grad grad grad_fn is_leaf is_sparse is_cuda is_meta"
_METHODS = "__len__ dim size numel nelement element_size is_floating_point is_complex requires_grad_"
_HARMLESS = {getattr(Tensor, name).__get__ for name in _PROPERTIES.split()}
_HARMLESS |= {getattr(Tensor, name) for name in _METHODS.split()} | {
    Tensor.grad.__set__,
    Tensor.requires_grad.__set__,
}


class Trainer(Protocol):
    def _bring_weights_back(self) -> None: ...


def refresh(tensors: Iterable[Any], unless_from: Trainer | None = None) -> None:
    """Fetches the trained values of whichever are stale."""
    for tensor in tensors:
        if isinstance(tensor, _Watched) and (weight := vars(tensor).get(_WEIGHT)):
            # It may be asked for by a tracer, which must not see the copying.
            with SHARED.lock, _disable_current_modes(), torch._C.DisableTorchFunction():
                if weight.trainer is not None and weight.trainer is not unless_from:
                    weight.trainer._bring_weights_back()


def _use(tensors: Iterable[Any]) -> None:
    with SHARED.lock:
        for tensor in tensors:
            refresh([tensor])
            if isinstance(tensor, _Watched):
                weight = Weight._of_tensor.get(id(tensor))
                weight.mark_fresh() if weight else _make_plain(tensor)


def _make_plain(tensor: Tensor) -> None:
    if isinstance(tensor, _Watched):
        tensor.__class__ = vars(type(tensor))["plain"]


class _Watched:
    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _HARMLESS:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **(kwargs or {}))
        _use(pytree.tree_leaves((args, kwargs)))
        if function is Tensor.detach and sys._getframe(1).f_code is nn.Parameter.__new__.__code__:
            # It insists on the same class.
            return torch.Tensor._make_subclass(type(args[0]), args[0].detach())
        return function(*args, **(kwargs or {}))

    def __hash__(self) -> int:
        # A trace's graph would otherwise name this file.
        if sys._getframe(1).f_globals.get("__name__") == "torch.jit._trace":
            _use([self])
        return id(self)

    # PyTorch's own look at the class before they read the elements.
    def __reduce_ex__(self, protocol: Any) -> Any:
        _use([self])
        return self.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        _use([self])
        return copy.deepcopy(self, memo)

    def __repr__(self) -> str:
        _use([self])
        return repr(self)


@functools.cache
def _watched_class(plain: type) -> type:
    return type(plain.__name__, (_Watched, plain), {"plain": plain})


class Weight:
    """A parameter or buffer, which all its executors and optimisers share. One of real numbers is a variable,
    and any other is compiled in until some program changes it."""

    _of_tensor: "weakref.WeakValueDictionary[int, Weight]" = weakref.WeakValueDictionary()

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.trainer: Trainer | None = None  # while the tensor is stale
        self.is_changed = False  # by that trainer
        self.uses = 0  # counts the times that the host or another trainer has taken it
        self.shadow: Shadow | None = None
        self.aliases: list[weakref.ref[Tensor]] = []  # that are stale with it
        self.is_mirrored = False  # whether it must be fetched after each call, since a use would go unseen
        with torch._C.DisableTorchFunctionSubclass():  # a later `numpy()` would look the same
            self.came_lent = torch._C._has_storage(tensor) and not tensor.untyped_storage().resizable()
        self.generation = 0  # counts the edits that no compiled program can follow
        self.stepped: int | None = None  # the version that an optimiser on the host left
        with torch.inference_mode(False):  # whose tensors count no versions
            self.versioned = torch.empty(0) if tensor.is_inference() else tensor
        self.integers: Any = None if tensor.is_floating_point() else self._values().clone()
        self._variable: TensorVariable | None = None
        self._source: Callable[[], Tensor] | None = None  # of the first values, while the tensor lacks any
        self._shape = tensor.shape  # that the variable was made for
        self._reported: int | None = None  # the version that the variable has; None if that is not known

    @classmethod
    def of(cls, tensor: Tensor) -> "Weight":
        return cls._of_tensor.get(id(tensor)) or cls._of_tensor.setdefault(id(tensor), cls(tensor))

    @classmethod
    def all(cls) -> list["Weight"]:
        return list(cls._of_tensor.values())

    @classmethod
    def free_dropped(cls, kept: Collection["Weight"]) -> None:
        """A model and its executors refer to each other, and the collector cannot tell how much they hold, so
        a loop over models would keep many of them."""
        others = sum(weight._shape.numel() for weight in set(cls._of_tensor.values()).difference(kept))
        if others > _WORTH_COLLECTING and gc.isenabled():
            gc.collect()

    def _values(self) -> Tensor:
        with torch._C.DisableTorchFunctionSubclass():
            return self.tensor.detach()

    def _version(self) -> int:
        with torch._C.DisableTorchFunctionSubclass():
            return self.versioned._version

    @property
    def variable(self) -> TensorVariable:
        if self._variable is None:
            self._variable, self._shape = TensorVariable(self._values(), self._source), self.tensor.shape
        return self._variable

    def wait_for(self, source: Callable[[], Tensor]) -> None:
        """For a tensor without values, which gets them when the host first uses it."""
        self._source, vars(self.tensor)[_WEIGHT] = source, self
        self.tensor.__class__ = _watched_class(self.tensor.__class__)

    def make_variable(self) -> None:
        """Programs that have it compiled in are then of no more use."""
        self.integers, self.generation = None, self.generation + 1

    @property
    def is_watched(self) -> bool:
        return isinstance(self.tensor, _Watched)

    @property
    def is_only_stepped(self) -> bool:
        """Whether the last write was a step of an optimiser on the host, and the variable lacks it."""
        return self.stepped == self._version()

    def report_writes(self, compares: bool = False) -> None:
        """A write through `.data` leaves the version as it was, so after a read the elements are compared."""
        if self._source:
            return
        if self.is_changed or (self.is_watched and not compares and self._reported == self._version()):
            return
        values = self._values()
        if self.integers is not None:
            self.generation += not torch.equal(values, self.integers)
            self.integers = values.clone()
        elif self._variable is not None and self._shape != values.shape:
            self._variable, self.generation = None, self.generation + 1
        elif self._variable is not None:
            self._variable.report(values)
        self._reported, self.stepped = self._version(), None

    def discard_training(self) -> None:
        """Goes back to what the host last read, to which its writes are then reported."""
        if self._variable is not None and self.is_changed:
            self._variable.mark_written()
        self.mark_fresh()

    def fetch(self) -> None:
        """Gives the tensor its trained values. It stays stale unless they have all arrived."""
        if self.is_changed:
            values, self.shadow, self._source = self._values(), None, None
            if self.integers is None:
                self.variable.fetch(values)
            else:
                values.copy_(self.integers)
        self.mark_fresh()

    def mark_stale(self, trainer: Trainer, is_changed: bool) -> None:
        """After `watch`."""
        self.uses += trainer is not self.trainer
        self.trainer, self.is_changed = trainer, self.is_changed or is_changed
        vars(self.tensor)[_WEIGHT] = self

    def mark_fresh(self) -> None:
        """The host has it, and may write it unseen."""
        if self._source:
            with _disable_current_modes(), torch._C.DisableTorchFunction():
                self.variable.fetch(self._values())
            self._source = None
        self.uses, self._reported = self.uses + 1, None
        unwatch([weakref.ref(self.tensor), *self.aliases])
        self.trainer, self.is_changed, self.shadow, self.aliases = None, False, None, []
        self.is_mirrored = False

    def notice_aliased_write(self, name: str) -> None:
        if self.shadow is None or self.shadow.holds():
            return
        if self.is_changed:
            raise InvalidError(
                f"'{name}' was edited through NumPy or shared memory, whose values lacked the latest "
                "training. Edit the model's own tensor, or call copyWeightsToHost before the edit. "
                "To go on now, copyWeightsToHost drops the edit, and copyWeightsToDevice drops that training"
            )
        with torch._C.DisableTorchFunctionSubclass():
            self.uses, self._reported, self.shadow = self.uses + 1, None, Shadow(self.tensor)


def watch(weights: Mapping[str, Weight]) -> None:
    """From now on, the host's use of any of them is noticed."""
    if plain := [name for name, weight in weights.items() if not weight.is_watched]:
        shadowed = exposed({name: weight.tensor for name, weight in weights.items()})
        for name in plain:
            weight = weights[name]
            weight.shadow = Shadow(weight.tensor) if name in shadowed else None
            weight.tensor.__class__ = _watched_class(weight.tensor.__class__)


def watch_aliases(changing: Iterable[Weight]) -> None:
    """After `watch`, for weights that are about to become stale."""
    if not (shared := [weight for weight in changing if weight.shadow and not weight.is_changed]):
        return
    groups = _aliases.of([weight.tensor for weight in shared])
    seen = _aliases.seen_outside(groups)
    for weight, tensors, is_seen in zip(shared, groups, seen, strict=True):
        weight.aliases += _make_stale(tensors, weight)
        weight.is_mirrored = is_seen
    lent = [weight for weight in shared if weight.came_lent and not weight.is_mirrored]
    for weight, is_kept in zip(lent, _aliases.borrowed([weight.tensor for weight in lent]), strict=True):
        weight.is_mirrored = is_kept


def watch_slots(tensors: Collection[Tensor], holder: object) -> tuple[list[weakref.ref[Tensor]], bool]:
    """For an optimiser's state. Any use of these, or of a tensor on their memory, asks `holder.trainer` for
    the newest values, until `unwatch` is given the list. Also tells whether a use may go unseen."""
    refresh(tensors)
    groups = _aliases.of(tensors)
    is_seen = any(_aliases.seen_outside(groups))
    return _make_stale(itertools.chain(*groups), holder), is_seen


def _make_stale(tensors: Iterable[Tensor], holder: object) -> list[weakref.ref[Tensor]]:
    made = []
    for x in tensors:
        if id(x) not in Weight._of_tensor and not isinstance(x, _Watched):
            made.append(weakref.ref(x))
            vars(x)[_WEIGHT], x.__class__ = holder, _watched_class(x.__class__)
    return made


def unwatch(tensors: Iterable[weakref.ref[Tensor]]) -> None:
    for reference in tensors:
        if (tensor := reference()) is not None:
            _make_plain(tensor)
            vars(tensor).pop(_WEIGHT, None)


def shadows(weights: Collection[Weight]) -> list[Shadow]:
    """Those that each call compares. A large one that is being trained waits for its download."""
    return [w.shadow for w in weights if w.shadow and (w.shadow.size <= SMALL or not w.is_changed)]


@contextlib.contextmanager
def unread(weights: Iterable[Weight]) -> Iterator[None]:
    """For a capture, which handles the tensors but reads no element that training changes."""
    classes = [(weight.tensor, type(weight.tensor)) for weight in weights if weight.is_watched]
    try:
        for tensor, _class in classes:
            _make_plain(tensor)
        yield
    finally:
        for tensor, watched in classes:
            tensor.__class__ = watched


@contextlib.contextmanager
def recording_step() -> Iterator[None]:
    """For an optimiser's step that the devices make, and the host only follows."""
    token = _is_recording.set(True)
    try:
        yield
    finally:
        _is_recording.reset(token)


def _weights_of(optimizer: Optimizer) -> Iterator[Weight]:
    """Those that it steps on the host."""
    groups = [] if not Weight._of_tensor or _is_recording.get() else optimizer.param_groups
    parameters = (parameter for group in groups for parameter in group["params"])
    return filter(None, map(Weight._of_tensor.get, map(id, parameters)))


def prepare_step(optimizer: Optimizer, _args: Any, _kwargs: Any) -> None:
    """An inference executor goes on with the values from before the host's step, so they are put aside."""
    for weight in _weights_of(optimizer):
        if weight._variable is not None:
            refresh([weight.tensor])
            weight._variable.keep_copy()


def note_step(optimizer: Optimizer, _args: Any, _kwargs: Any) -> None:
    for weight in _weights_of(optimizer):
        if weight.tensor.grad is not None:
            weight.stepped, weight._reported = weight._version(), None


register_optimizer_step_pre_hook(prepare_step)
register_optimizer_step_post_hook(note_step)
