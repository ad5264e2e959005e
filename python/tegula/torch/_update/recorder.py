"""Follows PyTorch's functions during a step. One that touches nothing of the devices' runs as it is."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tegula.errors import Error
from tegula.torch._host import refresh
from tegula.torch._tensors import leaves_of
from tegula.torch._update.arithmetic import Scalar, unrolled, with_scalars
from tegula.torch._update.calls import KEPT_CALLS, NO_AXES, Call, Form, Result, call_of, frozen
from tegula.torch._update.memory import VIEW, Memory, held_form, refusal
from tegula.torch._update.tape import Buffer, View

_VIEWING_PROPERTIES = {"data", "T", "mT", "H", "mH", "real"}
# These read no element. Random numbers are the host's, so that every replica has the same.
_BY_SHAPE = {"size", "dim", "ndimension", "numel", "nelement", "__len__", "is_complex", "is_floating_point"}
_BY_SHAPE |= {"requires_grad_", "new", "new_tensor", "rand_like", "randn_like", "randint_like"}
_DRAWS = {"normal_", "uniform_", "bernoulli_", "exponential_", "random_"}
_FILLS = {"zeros": 0.0, "empty": 0.0, "ones": 1.0, "full": None}
_FILLS = {form.format(kind): fill for kind, fill in _FILLS.items() for form in ("{}_like", "new_{}")}
_READS = {"__bool__", "is_nonzero", "__float__", "__int__", "__index__", "__repr__", "__format__", "tolist"}
_READS |= {"numpy", "__array__", "data_ptr", "untyped_storage", "equal", "allclose", "__deepcopy__"}
_OF_FORM = {
    "shape",
    "ndim",
    "dtype",
    "device",
    "is_sparse",
    "size",
    "dim",
    "numel",
    "is_complex",
    "is_floating_point",
}
_PLAIN = {float, int, bool, str, type(None), torch.dtype, torch.memory_format}
_GET_GRADIENT = Tensor.grad.__get__

# By a function and its arguments' forms: the call, and its operands' places among them unless it takes all.
_short_cuts: dict[Hashable, tuple[Call, list[int] | None]] = {}


def _is_same(argument: Any, operand: Any) -> bool:
    return argument is operand or (
        type(operand) is float and type(argument) in _PLAIN and argument == operand
    )


class Recorder(TorchFunctionMode):
    def __init__(self, memory: Memory) -> None:
        super().__init__()
        self._memory = memory

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """A step makes thousands of calls, nearly all of which have been seen, so those take a short cut."""
        if function == _GET_GRADIENT:
            return self._memory.gradient(args[0])
        if self._memory.sparse and function == Tensor.is_sparse.__get__:
            return any(args[0] is self._memory.gradients.get(key) for key in self._memory.sparse)
        flat = (*args, *kwargs.values()) if kwargs else args
        if flat and id(flat[0]) in self._memory.counters and all([type(x) in _PLAIN for x in flat[1:]]):
            return function(*args, **(kwargs or {}))
        key, known = self._key(function, flat, kwargs)
        if (short_cut := _short_cuts.get(key)) is None:
            return self._follow(function, args, kwargs or {})
        call, places = short_cut
        if places is not None:
            flat, known = [flat[i] for i in places], [known[i] for i in places]
        return self._enter(call, flat, known)

    def _key(self, function: Any, flat: Sequence[Any], keywords: Any) -> tuple[Hashable, list[View | None]]:
        """None unless every tensor has its view already. The reals are left out, to be fed."""
        key, known = [function, *(keywords or ())], []
        for x in flat:
            view = self._memory.views.get(id(x)) or getattr(x, VIEW, None)
            known.append(
                view := self._memory.view(x) if view is None and id(x) in self._memory.homes else view
            )
            if view is not None:
                key.append(view.form)
            elif (kind := type(x)) in _PLAIN:
                key.append(kind if kind is float else (kind, x))
            else:
                return None, known
        return tuple(key), known

    def _learn(
        self, function: Any, args: Sequence[Any], keywords: Any, call: Call, operands: list[Any]
    ) -> None:
        flat = (*args, *keywords.values())
        key, known = self._key(function, flat, keywords)
        # An exponent is not fed at every value.
        if key is None or ("pow" in call.name and float in map(type, flat)):
            return
        for fed in (float,), (float, int):
            places = [i for i, x in enumerate(flat) if known[i] or type(x) in fed]
            if len(places) == len(operands) and all(map(_is_same, (flat[i] for i in places), operands)):
                if len(_short_cuts) == KEPT_CALLS:
                    _short_cuts.clear()
                _short_cuts[key] = call, None if len(places) == len(flat) else places

    def _remember(self, function: Any, args: Sequence[Any], name: str, value: Any) -> Any:
        """For what follows from its argument's form."""
        if name in _OF_FORM and len(args) == 1:
            self._learn(function, args, {}, Call(name, None, [value], [], []), list(args))
        return value

    def _follow(self, function: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        name = getattr(function, "__name__", "")
        if name.startswith("_foreach_"):
            results = [self._follow(*member) for member in unrolled(name, args, keywords)]
            return args[0] if name.endswith("_") else results
        with torch._C.DisableTorchFunctionSubclass():
            if name in _BY_SHAPE:
                return self._remember(function, [*args, *keywords], name, function(*args, **keywords))
            if name in ("__get__", "__set__"):
                attribute = getattr(function.__self__, "__name__", "")
                if name == "__set__":
                    return self._set(attribute, function, *args)
                if attribute not in _VIEWING_PROPERTIES:
                    return self._remember(function, args, attribute, self._get(attribute, function, args[0]))
            tensors = [x for x in leaves_of([*args, *keywords.values()]) if isinstance(x, Tensor)]
            if any([self._memory.view(x) for x in tensors]):
                return self._record(name, function, args, keywords)
            writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
            if (target := tensors[0] if writes and tensors else keywords.get("out")) is not None:
                self._memory.note_host_write(target)
            # A weight that no step changes is read as it is, or all the trained ones would be fetched.
            refresh(x for x in tensors if not self._memory.is_fixed_weight(x))
            return function(*args, **keywords)

    def _get(self, attribute: str, function: Any, x: Tensor) -> Any:
        if attribute == "dtype" and (view := self._memory.view(x)):
            return view.form.dtype
        return function(x)

    def _set(self, attribute: str, function: Any, x: Tensor, value: Any) -> None:
        if attribute == "grad":
            self._memory.gradients[id(x)] = value
        elif attribute == "data" and (self._memory.view(x) or self._memory.view(value)):
            self._rebind(x, value)
        else:
            if attribute == "data" and not x.is_set_to(value):
                self._memory.refuse_change(x)
                refresh([x])
            function(x, value)

    def _rebind(self, x: Tensor, value: Tensor) -> None:
        """`x.data = value` is a copy. Then x's earlier views have the old elements, and value's are x's."""
        self._memory.refuse_change(x)
        new = self._memory.view(value)
        self._memory.adopt(x, new and new.buffer.owner)
        old = self._memory.view(x)
        if old == new:
            return
        if (
            not (old and new)
            or VIEW not in value.__dict__
            or {old.form, old.buffer.form} != {new.buffer.form, new.form}
        ):
            raise refusal("it gives a tensor's data the memory of another, or another form; use copy_")
        earlier = [view for view in old.buffer.living_stand_ins() if view is not x]
        if earlier:
            self._memory.redirect(earlier, self._follow(Tensor.clone, [x], {}).__dict__[VIEW].buffer)
        self._follow(Tensor.copy_, [x, value], {})
        self._memory.redirect(new.buffer.living_stand_ins(), old.buffer)

    def _record(self, name: str, function: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        if name in _READS:
            raise refusal(
                "it needs the value of a tensor that only the devices have; use torch.where and tensors' "
                "own arithmetic, or train with torch.compile"
            )
        if name == "item":
            return self._follow(Tensor.clone, [self._follow(Tensor.reshape, [args[0], ()], {})], {})
        if name in _DRAWS and not any(isinstance(x, Tensor) for x in (*args[1:], *keywords.values())):
            drawn = function(torch.empty(args[0].shape, dtype=args[0].dtype), *args[1:], **keywords)
            return self._follow(Tensor.copy_, [args[0], drawn], {})
        if name in _FILLS:
            return self._filled(name, function, list(args), dict(keywords))
        call, operands, known = self._trace(*with_scalars(name, function, args, keywords))
        self._learn(function, args, keywords, call, operands)
        return self._enter(call, operands, known)

    def _trace(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        keywords: dict[str, Any],
        translates: bool = True,
    ) -> tuple[Call, list[Any], list[View | None]]:
        """Also gives the operands, which are tensors and numbers, and the views that they have."""
        operands: list[Any] = []
        known: list[View | None] = []

        def form_for(x: Any) -> Form | None:
            if type(x) is Scalar:
                operands.append(x.value)
                known.append(None)
                return NO_AXES
            if not isinstance(x, Tensor):
                return None
            operands.append(x)
            known.append(view := self._memory.view(x))
            return view.form if view else held_form(x)

        try:
            return (
                call_of(function, frozen((args, [*keywords.items()]), form_for), translates),
                operands,
                known,
            )
        except Error as error:
            raise refusal(str(error)) from None
        except Exception as error:
            raise refusal(str(error).strip().partition("\n")[0]) from error

    def _filled(self, name: str, function: Any, args: list[Any], keywords: dict[str, Any]) -> Tensor:
        """State that starts so costs no program of its own, since its slot can be filled beforehand."""
        if (fill := _FILLS[name]) is None:
            given = keywords.pop("fill_value") if "fill_value" in keywords else args.pop()
            keywords["fill_value"] = 0
            if isinstance(given, Tensor) and self._memory.view(given):
                return self._follow(Tensor.fill_, [self._filled(name, function, args, keywords), given], {})
            fill = float(given)
        call, _operands, known = self._trace(function, args, keywords, translates=False)
        form, like = call.results[0].form, known[0]
        if form.count <= 1:
            return torch.full(form.shape, fill, dtype=form.dtype)
        self._memory.buffers.append(buffer := Buffer(form, like and like.buffer.owner, fill=fill))
        return self._memory.stand_in(View(buffer, form))

    def _enter(self, call: Call, operands: Sequence[Any], known: Sequence[View | None]) -> Any:
        """Puts the call on the tape, and gives what it returns. `known` has the operands' views."""
        new = []
        if call.graph:
            owner, count = None, -1
            for view in known:
                if view is not None and view.form.count > count:
                    owner, count = view.buffer.owner, view.form.count
            views = [
                view or self._memory.from_host(operands[i], call, i, owner) for i, view in enumerate(known)
            ]
            for index in call.written:
                views[index].buffer.is_written = True
            for form in call.new:
                new.append(Buffer(form, owner))
            self._memory.buffers += new
            self._memory.tape.add(call, views, new)
        if call.kind is None:
            return self._returned(call.results[0], operands, known, new)
        return call.kind([self._returned(x, operands, known, new) for x in call.results])

    def _returned(
        self, result: Any, operands: Sequence[Any], known: Sequence[View | None], new: list[Buffer]
    ) -> Any:
        if type(result) is not Result:
            return result
        if result.operand is None:
            buffer = new.pop(0)
            return self._memory.stand_in(View(buffer, buffer.form))
        x, view = operands[result.operand], known[result.operand]
        if result.form is None:
            return x
        if view is None:
            with torch._C.DisableTorchFunctionSubclass():
                return x.as_strided(
                    result.form.shape, result.form.strides, x.storage_offset() + result.offset
                )
        return self._memory.stand_in(View(view.buffer, result.form, view.offset + result.offset))
