"""A capture keeps one core busy. Meanwhile another has the system supply the pages for the state."""

import contextlib
import weakref
from collections.abc import Collection, Iterator, Mapping

from tegula._library import lib
from tegula.ranks import join
from tegula.torch._compiled import layout_of
from tegula.torch._host import Weight
from tegula.torch.options import Options

_ELEMENT_BYTES = 4
_served = weakref.WeakSet[Weight]()  # the devices may have these already, and executors share them


def _holds_whole_state(options: Options) -> bool:
    """Whether this process will have all of it in memory, in f32."""
    layout, machine = layout_of(options), options.machine
    is_reduced = layout["offload"] or layout.get("fit") or layout.get("weight_precision") not in (None, "f32")
    return not is_reduced and not machine.offline and join(machine.ranks).count == 1


@contextlib.contextmanager
def prefaulting(
    weights: Mapping[str, Weight], trained: Collection[str], slot_count: int, options: Options
) -> Iterator[None]:
    """For the first program of an executor."""
    count = sum(
        weight.tensor.numel() * (1 + slot_count * (name in trained))
        for name, weight in weights.items()
        if weight not in _served and weight.tensor.is_floating_point()
    )
    lib.tg_state_prefault(count * _ELEMENT_BYTES if _holds_whole_state(options) else 0)
    try:
        yield
        _served.update(weights.values())
    finally:
        lib.tg_state_prefault(0)
