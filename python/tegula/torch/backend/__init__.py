"""The back end of `torch.compile(model, backend="tegula")`; see docs/torch-compile.md.

A graph from Dynamo is a list of partitions (`_partitions`), each of which runs in PyTorch or as a program.
For each form of its arguments a partition is captured (`_capture`), translated (`_program`), run (`_passes`)
and tied into autograd (`_autograd`)."""

from collections.abc import Sequence
from typing import Any

from torch import fx

from tegula._library import logger
from tegula.errors import InvalidError
from tegula.torch.backend._graph_breaks import admit_recurrent_layers, postpone_logging
from tegula.torch.backend._nodes import Lacking, Nodes, name_of
from tegula.torch.backend._partitions import cut, partitioned

__all__ = ["CompiledGraph"]

_noticed: set[str] = set()


def _give_notice(lacking: Lacking) -> None:
    for node, cause in lacking.causes.items():
        if cause:
            logger.debug("%s runs in PyTorch: %s", name_of(node), cause)
    if names := {name_of(node) for node, cause in lacking.causes.items() if cause} - _noticed:
        _noticed.update(names)
        logger.warning(
            "these operators run in PyTorch, between Tegula's programs: %s", ", ".join(sorted(names))
        )


class CompiledGraph:
    """Takes the place of a graph. It compiles when it is called, for the shapes that it is given."""

    def __init__(
        self, module: fx.GraphModule, _examples: Sequence[Any], options: Any = None, **_hints: Any
    ) -> None:
        """The hints are a `name`, and a `mode`, which only tells Inductor how hard to try."""
        if options:
            raise InvalidError(f"the back end 'tegula' has no options; leave out {', '.join(options)}")
        self._nodes = nodes = Nodes(module)
        self._unnoticed = nodes.known_lacking()
        self._partitions = partitioned(nodes, nodes.calls, self._unnoticed.causes)

    def __call__(self, *arguments: Any) -> Any:
        values = self._nodes.first_values(arguments)
        partitions, index = self._partitions, 0
        while index < len(partitions):
            try:
                partitions[index].run(values)
                index += 1
            except Lacking as lacking:
                parts = cut(partitions[index], lacking)
                partitions = self._partitions = [*partitions[:index], *parts, *partitions[index + 1 :]]
                self._unnoticed.causes |= lacking.causes
        if self._unnoticed.causes:
            _give_notice(self._unnoticed)
            self._unnoticed = Lacking({})
        return self._nodes.results(values)


admit_recurrent_layers(CompiledGraph)
postpone_logging(CompiledGraph)
