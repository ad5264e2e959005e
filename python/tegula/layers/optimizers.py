"""Optimisers for `Model.finish_update`, under thinc's names. The updates are the C library's."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from tegula._library import Arena, Handle, check, ffi, lib, result
from tegula.arrays import Array, shape_fields
from tegula.errors import InvalidError
from tegula.layers.native import locked
from tegula.layers.parts import Parts
from tegula.layers.tree import retained
from tegula.options import OptimizerOptions

Key = tuple[int, str]
Setting = float | Iterable[float]
LARGEST_AVERAGE_DECAY = 0.9999
CLIP_EPSILON = 1e-6  # PyTorch's guard against a norm of 0
KEPT_TREES = 16


class _Group:
    """Parameters that were first updated together. They share an updater, and so one program."""

    def __init__(self, updater: Handle) -> None:
        self.updater = updater
        self.holders: dict[Key, Parts] = {}  # layers to lend the arrays to
        self._trees: dict[tuple[Key, ...], Parts] = {}

    def tree_of(self, keys: tuple[Key, ...]) -> Parts:
        if len(keys) == 1:
            return self.holders[keys[0]]
        if keys not in self._trees:
            if len(self._trees) == KEPT_TREES:
                self._trees.clear()
            children = [retained(self.holders[key]) for key in keys]
            self._trees[keys] = Parts(locked.tg_layer_chain(children, len(children)))
        return self._trees[keys]


class Optimizer:
    """Each setting is an attribute, and may be given as a sequence that `step_schedules` advances.
    `grad_clip` limits the norm of each parameter's gradient by itself. `averages` suits `use_params`."""

    learn_rate: float
    L2: float
    b1: float
    b2: float
    eps: float
    grad_clip: float

    def __init__(
        self,
        learn_rate: Setting,
        *,
        L2: Setting = 0.0,
        beta1: Setting = 0.9,
        beta2: Setting = 0.999,
        eps: Setting = 1e-8,
        grad_clip: Setting = 1.0,
        use_averages: bool = True,
        L2_is_weight_decay: bool = True,
    ) -> None:
        settings = {
            "learn_rate": learn_rate,
            "L2": L2,
            "b1": beta1,
            "b2": beta2,
            "eps": eps,
            "grad_clip": grad_clip,
        }
        self.schedules: dict[str, Iterator[float]] = {}
        for name, value in settings.items():
            if isinstance(value, Iterable):
                self.schedules[name] = iter(value)
                value = next(self.schedules[name])
            setattr(self, name, value)
        self.L2_is_weight_decay = L2_is_weight_decay
        self.averages: dict[Key, Array] | None = {} if use_averages else None
        self.nr_update: Counter[Key] = Counter()
        self._groups: dict[Key, _Group] = {}
        if not (self.grad_clip or 0) >= 0:
            raise InvalidError(f"grad_clip must be 0 or more, not {self.grad_clip}")
        self._new_updater().close()  # which checks the other settings

    def step_schedules(self) -> None:
        for name, values in self.schedules.items():
            setattr(self, name, next(values, getattr(self, name)))

    def _options(self, scale: float) -> OptimizerOptions:
        kind: Any = "sgd" if self.b1 == self.b2 == 0 else "adamw" if self.L2_is_weight_decay else "adam"
        options = OptimizerOptions(kind, scale * self.learn_rate, self.L2)
        options.beta1, options.beta2, options.epsilon = self.b1, self.b2, self.eps
        return options

    def _new_updater(self) -> Handle:
        arena = Arena()
        updater = result("tg_updater *", lib.tg_updater_create, self._options(1)._struct(arena))
        return Handle(updater, locked.tg_updater_destroy)

    def __call__(
        self, key: Key, weights: Array, gradient: Array, *, lr_scale: float = 1.0
    ) -> tuple[Array, Array]:
        """Updates the weights and zeroes the gradient, both in place."""
        self.update_all([(key, weights, gradient)], lr_scale=lr_scale)
        return weights, gradient

    def update_all(self, updates: Sequence[tuple[Key, Array, Array]], *, lr_scale: float = 1.0) -> None:
        """The same for several keys, each with its weights and gradient, in one program."""
        if len({id(weights) for _, weights, _ in updates}) < len(updates):
            for update in updates:  # layers that were given one array must not write it at once
                self.update_all([update], lr_scale=lr_scale)
            return
        arena, newcomers = Arena(), None
        options = self._options(lr_scale)._struct(arena)
        keys_by_group: dict[_Group, list[Key]] = {}
        held = []
        for key, weights, gradient in updates:
            if key not in self._groups:
                self._groups[key] = newcomers = newcomers or _Group(self._new_updater())
                shape = ffi.new("tg_shape *", shape_fields(weights.shape))
                newcomers.holders[key] = Parts(lib.tg_layer_parameter(shape, 0), ["value"])
            group = self._groups[key]
            keys_by_group.setdefault(group, []).append(key)
            holder = group.holders[key]
            held.append(holder.hold("value", weights, gradient))
        for group in keys_by_group:
            check(locked.tg_updater_set_optimizer(group.updater.pointer, options))
        for _, gradient in held if self.grad_clip else ():
            if (norm := math.sqrt(np.vdot(gradient, gradient)) + CLIP_EPSILON) > self.grad_clip:
                gradient *= self.grad_clip / norm
        for group, keys in keys_by_group.items():
            check(locked.tg_layer_finish_update(group.tree_of(tuple(keys)).pointer, group.updater.pointer))
        for (key, weights, gradient), (held_weights, held_gradient) in zip(updates, held, strict=True):
            if held_weights is not weights:  # it was not a dense f32 array
                weights[...] = held_weights
            if held_gradient is not gradient:
                gradient[...] = held_gradient
            self._count_update(key, weights)

    def _count_update(self, key: Key, weights: Array) -> None:
        count = self.nr_update[key] = self.nr_update[key] + 1
        if self.averages is not None:
            if key not in self.averages:
                self.averages[key] = np.zeros_like(weights)
            change = weights - self.averages[key]
            change *= 1 - min((1 + count) / (10 + count), LARGEST_AVERAGE_DECAY)
            self.averages[key] += change


def Adam(learn_rate: Setting = 0.001, **settings: Any) -> Optimizer:
    """Takes the settings of Optimizer."""
    return Optimizer(learn_rate, **settings)


def SGD(learn_rate: Setting, **settings: Any) -> Optimizer:
    return Optimizer(learn_rate, beta1=0.0, beta2=0.0, **settings)
