"""A program's forward and backward passes.

A backward pass is compiled for the outputs that get a gradient, its heads, so that returned logits cost it
nothing, and a weight that only an unused output depends on gets no gradient. The forward pass must know them,
and takes those of the last time. If others come, it is run again."""

import collections
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from tegula import _turns
from tegula.arrays import ArrayList
from tegula.errors import Error, UnsupportedError
from tegula.options import WHOLE_ARRAYS, Head, Options
from tegula.torch._compiled import matmul_precision
from tegula.torch._tensors import numpy_type
from tegula.torch.backend._autograd import are_saved_tensors_hooked, connect
from tegula.torch.backend._dependence import Heads
from tegula.torch.backend._executors import Activations, Runner
from tegula.torch.backend._memory import Layout, Spares
from tegula.torch.backend._program import Input, Program

Gradients = dict[int, Tensor]

_gradient_spares = WeakIdKeyDictionary()  # by weight, since several programs train it
_version = operator.attrgetter("_version")


class Habits:
    """What a partition's programs have in common."""

    def __init__(self, recomputes: bool) -> None:
        self.recomputes = recomputes  # the forward pass, for each backward pass
        self.heads: Heads = ()
        self.spares: dict[str, Spares] = collections.defaultdict(Spares)


def _arrays(layouts: Iterable[tuple[str, Layout]]) -> ArrayList:
    return ArrayList([(name, numpy_type(layout.dtype), layout.stored_shape) for name, layout in layouts])


def _addresses(tensors: Iterable[Tensor]) -> list[int]:
    return list(map(Tensor.data_ptr, tensors))


def _pointed(arrays: ArrayList, tensors: Iterable[Tensor]) -> ArrayList:
    arrays.point_at(map(Tensor.data_ptr, tensors))
    return arrays


def _has_elements(x: Any) -> bool:
    return type(x) in (Tensor, nn.Parameter) and torch._C._has_storage(x)


class _Variant:
    """A program for some heads, or with none for inference."""

    def __init__(self, program: Program, heads: Heads, precision: Any) -> None:
        outputs = [program.outputs[at] for at in heads]
        options = Options(mode="inference", micro_batch=WHOLE_ARRAYS, matmul_precision=precision)
        if heads:
            options.mode, options.entry_point, options.overwrites_gradients = "training", "backward", True
            options.heads = [Head("product", y.name, f"{y.name}.grad") for y in outputs]
            options.gradients = [x.name for x in program.differentiated]
        self.heads, self.runner = heads, Runner(program.model, options)
        self.layouts = {f"{y.name}.grad": replace(y.layout, dtype=torch.float32) for y in outputs}
        self.upstream = _arrays(self.layouts.items())
        self._is_read: dict[int, bool] = {}

    def reads(self, weight: Input, activations: Activations) -> bool:
        """In its backward pass."""
        with _turns.SHARED.lock:
            if weight.index not in self._is_read:
                self._is_read[weight.index] = activations.need(weight.variable)
            return self._is_read[weight.index]


class Passes:
    def __init__(
        self, program: Program, habits: Habits, in_pytorch: Callable[[list[Any]], list[Any]]
    ) -> None:
        """Compiles."""
        self.program, self.habits, self.in_pytorch = program, habits, in_pytorch
        self._inputs = _arrays((x.name, x.layout) for x in program.streamed)
        self._outputs = _arrays((y.name, y.layout) for y in program.outputs)
        self._gradients = _arrays((f"{x.name}.grad", x.layout) for x in program.differentiated)
        self._weights, self._trained = (
            [x.index for x in each] for each in (program.weights, program.trained)
        )
        self._large = [x for x in program.trained if x.layout.is_worth_keeping]
        self._small = [x.index for x in program.trained if not x.layout.is_worth_keeping]
        self.autocast = torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu")
        self.has_gradients, self._precision = torch.is_grad_enabled(), matmul_precision()
        self._trains = bool(program.differentiable) and not torch.is_inference_mode_enabled()
        self._variants: dict[Heads, _Variant] = {}
        self.variant(self.likely_heads())

    def likely_heads(self) -> Heads:
        """At first the losses, if there seem to be any."""
        possible = self.program.differentiable if self._trains else ()
        if len(possible) < 2:
            return possible
        return (
            tuple(at for at in possible if at in self.habits.heads)
            or tuple(at for at in possible if not self.program.outputs[at].layout.shape)
            or possible
        )

    def variant(self, heads: Heads) -> _Variant:
        with _turns.SHARED.lock:
            if heads not in self._variants:
                self._variants[heads] = _Variant(self.program, heads, self._precision)
            return self._variants[heads]

    def can_take(self, arguments: Sequence[Any]) -> bool:
        """A checkpoint repeats its function only up to the last operator that saves a tensor. That includes
        every batch norm, but whether it includes a write to another real buffer only PyTorch can tell."""
        if not self.program.overwritten and not self.program.statistics:
            return True
        written = (arguments[self.program.places[at]] for at in self.program.overwritten)
        changes_buffer = self._trains and any(x.is_floating_point() and not x.requires_grad for x in written)
        is_repeated = changes_buffer and (self.habits.recomputes or are_saved_tensors_hooked())
        return not is_repeated and not self.program.writes_an_alias(arguments)

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        program = self.program
        tensors = program.tensors_among(arguments)
        seed = int(torch.empty((), dtype=torch.int64, device="cpu").random_()) if program.is_random else None
        if not self._trains:
            return program.results(tensors, self.forward(self.variant(()), tensors, seed)[0])
        variant = self.variant(self.likely_heads())
        with torch.enable_grad():
            # Should the pass be run again, it needs what may change as that is now.
            kept, copied = list(tensors), {*program.overwritten, *program.inference_tensors}
            if not self.habits.heads and variant.heads != program.differentiable:  # a mere guess
                copied |= {x.index for x in program.streamed if type(tensors[x.index]) is not nn.Parameter}
            for at in copied:
                kept[at] = kept[at].clone()
            outputs, activations = self.forward(variant, kept, seed)
            others = {at: arguments[at] for at in program.other_places}
            one = _Pass(self, variant, activations, kept, others, seed)
            if self.habits.recomputes and program.statistics:
                one.counters = {
                    at: tensors[at] for at in program.overwritten if not tensors[at].is_floating_point()
                }
            junction = connect(one, program.dependence, kept, outputs)
            results = program.results(tensors, outputs)
            if program.statistics and are_saved_tensors_hooked():
                junction.save_token()
            return results

    def _point_weights(self, tensors: Sequence[Tensor]) -> None:
        self.program.weight_variables.move(_addresses(self.weights_among(tensors)))

    def weights_among(self, tensors: Sequence[Tensor]) -> Iterator[Tensor]:
        return map(tensors.__getitem__, self._weights)

    def _weight_gradients(self, tensors: Sequence[Tensor]) -> Gradients:
        """Memory for them, which the program is pointed to."""
        gradients = dict(
            zip(self._small, map(torch.empty_like, map(tensors.__getitem__, self._small)), strict=True)
        )
        for x in self._large:
            if (spares := _gradient_spares.get(weight := tensors[x.index])) is None:
                spares = _gradient_spares[weight] = Spares()
            gradients[x.index] = spares.take(x.layout)
        self.program.gradient_variables.move(_addresses(map(gradients.__getitem__, self._trained)))
        return gradients

    def forward(
        self, variant: _Variant, tensors: Sequence[Tensor], seed: int | None
    ) -> tuple[list[Tensor], Any]:
        """Gives the outputs, and the activations if there are heads."""
        program, spares = self.program, self.habits.spares
        dense = [x.layout.holding(tensors[x.index]) for x in program.streamed]
        with _turns.SHARED.lock:
            outputs = [spares[y.name].take(y.layout) for y in program.outputs]
            self._point_weights(tensors)
            run = variant.runner.forward if variant.heads else variant.runner.infer
            activations = run(_pointed(self._inputs, dense), _pointed(self._outputs, outputs), seed)
        return [
            y if y.dtype is about.dtype else y.to(about.dtype)
            for y, about in zip(outputs, program.outputs, strict=True)
        ], activations

    def backward(
        self, variant: _Variant, activations: Activations, tensors: Sequence[Tensor], upstream: Gradients
    ) -> Gradients:
        """Gives the gradients that there are, by tensor."""
        program, spares = self.program, self.habits.spares
        dense = [
            layout.empty().zero_() if (given := upstream.get(at)) is None else layout.holding(given)
            for at, layout in zip(variant.heads, variant.layouts.values(), strict=True)
        ]
        with _turns.SHARED.lock:
            of_inputs = {x.index: spares[x.name].take(x.layout) for x in program.differentiated}
            found = self._weight_gradients(tensors)
            self._point_weights(tensors)
            arrays = _pointed(variant.upstream, dense), _pointed(self._gradients, of_inputs.values())
            written = variant.runner.backward(activations, *arrays)
            if not all(have := program.trained_variables.have_gradients()):
                found = {at: found[at] for at in itertools.compress(self._trained, have)}
        for x in program.differentiated:
            if f"{x.name}.grad" in written:
                found[x.index] = of_inputs[x.index]
        return found


def _refusal(changed: Tensor, use: str) -> RuntimeError:
    return RuntimeError(
        f"a tensor of shape {list(changed.shape)} has been modified by an inplace operation since the "
        f"forward pass, and {use}; change it after the backward pass"
    )


class _Pass:
    """One forward pass, until autograd has done with it. It keeps the tensors itself, since autograd would
    refuse a change of any of them, and free them all with the first output."""

    def __init__(
        self,
        passes: Passes,
        variant: _Variant,
        activations: Activations,
        tensors: Sequence[Tensor],
        others: dict[int, Any],
        seed: int | None,
    ) -> None:
        self._passes, self._program, self._others, self._seed = passes, passes.program, others, seed
        self._variant, self._activations, self._tensors = variant, activations, tensors
        self._versions = list(map(_version, tensors))
        self._unspent = set(self._program.differentiable)
        self.counters: dict[int, Tensor] = {}  # of a checkpoint's batch norms
        if passes.habits.recomputes:
            activations.close()

    def spend(self, heads: set[int]) -> None:
        self._unspent -= self._program.dependence.spent_by(heads)
        if not self._unspent:
            self._tensors = ()

    def backward(self, upstream: Gradients, is_retained: bool) -> Gradients:
        heads = tuple(sorted(upstream))
        if not self._unspent.issuperset(heads):
            raise RuntimeError(
                "trying to backward through the graph a second time; give the first call retain_graph=True"
            )
        try:
            if torch.is_grad_enabled():
                return self._in_pytorch(heads, upstream, "a double backward pass (create_graph=True)")
            if not all(map(_has_elements, upstream.values())):
                return self._in_pytorch(heads, upstream, "a batched or sparse gradient")
            self._check_layouts()
            self._passes.habits.heads = heads
            if self._is_to_repeat(heads):
                self._check_repeatable(heads)
                try:
                    self._variant = self._passes.variant(heads)
                except Error as error:
                    self._passes.habits.heads = ()
                    return self._in_pytorch(heads, upstream, f"this gradient ({error})")
                self._repeat()
            else:
                self._check_weights(heads)
            return self._passes.backward(self._variant, self._activations, self._tensors, upstream)
        finally:
            if self._passes.habits.recomputes or not is_retained:
                self._activations.close()

    def _changed(self, heads: Heads) -> list[int]:
        """Of the tensors that the heads are computed from."""
        if list(map(_version, self._tensors)) == self._versions:
            return []
        tensors, inputs = self._tensors, self._program.dependence.inputs_of(heads)
        changed = [at for at in inputs if tensors[at]._version != self._versions[at]]
        return [at for at in changed if at not in self._program.statistics]

    def _is_to_repeat(self, heads: Heads) -> bool:
        """If it cannot be, zeros may stand in for the gradients of the heads that have none."""
        if not self._activations.is_open or not set(heads) <= set(self._variant.heads):
            return True
        return heads != self._variant.heads and not self._changed(heads)

    def _check_layouts(self) -> None:
        """The weights are read where they lie."""
        if self._program.weight_guard(*self._passes.weights_among(self._tensors)):
            return
        for x in self._program.weights:
            weight, layout = self._tensors[x.index], x.layout
            if (weight.shape, weight.stride(), weight.dtype) != (layout.shape, layout.strides, layout.dtype):
                raise _refusal(weight, "has another shape, order or type")

    def _check_weights(self, heads: Heads) -> None:
        changed = set(self._changed(heads))
        for x in self._program.weights if changed else ():
            if x.index in changed and self._variant.reads(x, self._activations):
                raise _refusal(self._tensors[x.index], "the backward pass reads it")

    def _check_repeatable(self, heads: Heads) -> None:
        resized = [x.index for x in self._program.inputs if self._tensors[x.index].shape != x.layout.shape]
        for at in *self._changed(heads), *resized:
            raise _refusal(self._tensors[at], "Tegula must run that pass again")

    def _for_second_run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """It must not advance the statistics again, unless it is a checkpoint's, which does in PyTorch."""
        if self._passes.habits.recomputes:
            return [self.counters.get(at, x) for at, x in enumerate(tensors)]
        return [x.clone() if at in self._program.statistics else x for at, x in enumerate(tensors)]

    def _repeat(self) -> None:
        self._activations.close()
        outputs, self._activations = self._passes.forward(
            self._variant, self._for_second_run(self._tensors), self._seed
        )
        for about, output in zip(self._program.outputs, outputs, strict=True):
            if about.overwrites in self.counters:
                self.counters[about.overwrites].copy_(output)

    def _in_pytorch(self, heads: Heads, upstream: Gradients, what: str) -> Gradients:
        """Runs both passes there, which can be differentiated again."""
        self._check_repeatable(heads)
        passes, program, saved = self._passes, self._program, self._tensors
        if program.is_random:
            raise UnsupportedError(
                f"Tegula leaves {what} to PyTorch, which cannot draw the graph's random numbers again; "
                "switch dropout off for this call, or make it under torch.compiler.set_stance('force_eager')"
            )
        is_double = torch.is_grad_enabled()
        with torch.enable_grad():
            # Aliases, since one argument may have been computed from another.
            wanted = {at: x.view_as(x) for at, x in enumerate(saved) if x.requires_grad}
            tensors = self._for_second_run([wanted.get(at, x) for at, x in enumerate(saved)])
            for at in program.overwritten:
                tensors[at] = self.counters[at] if at in self.counters else tensors[at].clone()
            by_place = self._others | dict(zip(program.places, tensors, strict=True))
            with torch.autocast("cpu", *passes.autocast), torch.set_grad_enabled(passes.has_gradients):
                results = passes.in_pytorch([by_place[at] for at in sorted(by_place)])
            outputs = program.outputs_among(tensors, results, heads)
        given: Any = [upstream[at] for at in heads]
        found = torch.autograd.grad(
            outputs, list(wanted.values()), given, create_graph=is_double, allow_unused=True
        )
        return {at: x for at, x in zip(wanted, found, strict=True) if x is not None}
