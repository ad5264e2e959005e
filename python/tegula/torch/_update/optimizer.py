"""One step of a traced optimiser: its Python first, and then the devices' part."""

import contextlib
import weakref
from collections.abc import Hashable, Iterator

import torch
from torch.optim import Optimizer

import tegula
from tegula._collector import collector_paused
from tegula._library import lib, logger
from tegula.network_model import NetworkModel
from tegula.options import OptimizerOptions
from tegula.torch._optimizer import clip_norm
from tegula.torch._update.memory import Parameters
from tegula.torch._update.recording import Recording
from tegula.torch._update.representatives import Representatives
from tegula.torch._update.slots import Slots
from tegula.torch._update.tape import Tape

_ATTRIBUTE = "_tegula_traced"
_MANY_NETWORKS = 20


class TracedOptimizer:
    """What Tegula keeps for an optimiser, whose executors all share it."""

    def __init__(self) -> None:
        self.slots = Slots()
        self._networks: dict[Hashable, NetworkModel] = {}  # by their tapes, the most recently used last
        # The same, by the tapes of representatives, which have the same scalars as those of all.
        self._networks_of_few = weakref.WeakValueDictionary[Hashable, NetworkModel]()
        self._built = 0

    @classmethod
    def of(cls, optimizer: Optimizer) -> "TracedOptimizer":
        if _ATTRIBUTE not in vars(optimizer):
            vars(optimizer)[_ATTRIBUTE] = cls()
        return vars(optimizer)[_ATTRIBUTE]

    @staticmethod
    def fetch(optimizer: Optimizer) -> None:
        if _ATTRIBUTE in vars(optimizer):
            vars(optimizer)[_ATTRIBUTE].slots.fetch()

    @staticmethod
    def describe(optimizer: Optimizer, network: NetworkModel | None) -> OptimizerOptions:
        return OptimizerOptions("network", clip_norm=clip_norm(optimizer), update=network)

    def _network(self, tape: Tape, name: str) -> NetworkModel:
        key = tape.key
        # Comparing with the last is quicker than hashing.
        if self._networks and key == (last := next(reversed(self._networks.items())))[0]:
            return last[1]
        if (network := self._networks.pop(key, None)) is None:
            network = tape.to_network(f"the step of {name}")
            self._built += 1
            if self._built == _MANY_NETWORKS:
                logger.warning(
                    "the step of %s has been compiled %d times. Each new branch costs that, and so does each "
                    "new number that is given to anything but element-wise arithmetic; pass a tensor",
                    name,
                    _MANY_NETWORKS,
                )
        self._networks[key] = network
        if len(self._networks) > lib.TG_CACHED_PROGRAMS:
            del self._networks[next(iter(self._networks))]
        return network

    @contextlib.contextmanager
    def step(self, optimizer: Optimizer, parameters: Parameters, executor: tegula.Executor) -> Iterator[None]:
        """Around one step of the executor. If that updates nothing, the optimiser is left as it was."""
        recording = network = key = updates = None
        try:
            with collector_paused():
                if few := Representatives.of(optimizer, parameters, self.slots):
                    recording = Recording(*few.narrowed(), self.slots)
                    key, scalars = self._key_of_few(few, recording), recording.tape.scalars
                    if (network := self._networks_of_few.get(key)) is None:
                        recording.end(is_made=False)
                        recording = few = None
                if recording is None or network is None:
                    recording = Recording(optimizer, parameters, self.slots)
                    with torch._C.DisableTorchFunctionSubclass():
                        network = self._network(recording.tape, type(optimizer).__name__)
                    if key is not None and scalars == recording.tape.scalars:
                        self._networks_of_few[key] = network
                self._select(optimizer, network, executor)
                executor.set_scalars(recording.tape.scalars)
                with torch._C.DisableTorchFunctionSubclass():
                    recording.placement.upload()
            updates = executor.progress["updates"]
            yield
        finally:
            if recording:
                is_made = updates not in (None, executor.progress["updates"])
                recording.end(is_made)
                if few and is_made:
                    few.follow()
            self.slots.keeper = executor if executor.ranks.count > 1 else None

    @staticmethod
    def _key_of_few(few: Representatives, recording: Recording) -> Hashable:
        """None if the other parameters cannot follow them in this step."""
        with torch._C.DisableTorchFunction():
            return (few.key, recording.tape.key) if few.can_be_followed(recording.placement.moved) else None

    def _select(self, optimizer: Optimizer, network: NetworkModel, executor: tegula.Executor) -> None:
        wanted, present = self.describe(optimizer, network), executor.options.optimizer
        if present is None or present.update is not network or present.clip_norm != wanted.clip_norm:
            executor.set_optimizer(wanted)
