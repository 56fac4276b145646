"""Decide which weights are packed, and never let a packed copy outlive a change to its source.

Dynamo passes weights as arguments, and one graph serves every instance of a module's class. A
tensor's version counter misses writes through `.data` or NumPy, and an inference tensor has none.
So weights are known by their addresses, and their memory itself is watched.
"""

import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from emery.api.model import Model
from emery.base import tuning
from emery.base.memory_watch import MemoryWatch


class Snapshot:
    """Some weights as they were at one time, and the models that have them packed.

    It does not keep the weights alive, and drops its models when one is freed.

    Attributes:
        ranges: each weight's address and size, by its index among the graph's arguments.
        models: for each conversion, a model and the names of the inputs that remain, by index.
        freed: the indices of the weights that no longer exist.
    """

    def __init__(self, weights: dict[int, torch.Tensor], is_watched: bool) -> None:
        self.ranges = {i: (tensor.data_ptr(), tensor.nbytes) for i, tensor in weights.items()}
        self.models: dict[object, tuple[Model, dict[int, str]]] = {}
        self.freed: set[int] = set()
        self.calls = 0
        self._watch = MemoryWatch(list(self.ranges.values())) if is_watched else None
        models, freed = self.models, self.freed  # The callbacks must not keep `self` alive.

        def reference(index: int) -> weakref.ref:
            def forget(_: object) -> None:
                freed.add(index)
                models.clear()

            return weakref.ref(weights[index].untyped_storage(), forget)

        self._references = list(map(reference, weights))

    def changed(self) -> list[int]:
        """The weights that have changed. There must still be a tensor at each address."""
        if self.freed:
            return list(self.freed)
        positions = self._watch.changed() if self._watch else []
        return [index for i, index in enumerate(self.ranges) if i in positions] if positions else []

    def replaced(self, arguments: Sequence[Any]) -> list[int]:
        """The weights that others have replaced. None, if the call is of another module."""
        moved = [i for i, (address, _) in self.ranges.items() if arguments[i].data_ptr() != address]
        sizes = {index: size for index, (_, size) in self.ranges.items()}
        is_same_module = 2 * sum(sizes[index] for index in moved) < sum(sizes.values())
        return moved if is_same_module else list(self.freed)


class Snapshots:
    """The snapshots of a graph's weights: one for each module that runs it.

    Packing takes far longer than a call. So a weight that keeps changing is fed as an input
    instead, and is tried again at ever longer intervals.
    """

    def __init__(self, weights: Sequence[int], is_watched: bool) -> None:
        self._weights = self._packed = weights
        self._is_watched = is_watched
        self._by_addresses: dict[tuple[int, ...], Snapshot] = {}
        self._early_changes = Counter[int]()
        self._calls_while_fed, self._next_trial = 0, tuning.CALLS_BEFORE_REPACKING

    def current(self, arguments: Sequence[Any]) -> Snapshot:
        """The snapshot that equals a call's weights, which is made if there is none."""
        if len(self._packed) < len(self._weights):
            self._calls_while_fed += 1
            if self._calls_while_fed > self._next_trial:
                self._next_trial *= tuning.REPACKING_BACKOFF
                self._early_changes -= Counter(self._weights)  # Each gets one more chance.
                self._pack_only(self._weights)
        snapshot = self._by_addresses.get(self._addresses(arguments))
        if snapshot is None or (changed := snapshot.changed()):
            if snapshot:
                self._discard(snapshot, changed)
            snapshot = self._take(arguments)
        snapshot.calls += 1
        return snapshot

    def _addresses(self, arguments: Sequence[Any]) -> tuple[int, ...]:
        return tuple([arguments[index].data_ptr() for index in self._packed])

    def _take(self, arguments: Sequence[Any]) -> Snapshot:
        for snapshot in list(self._by_addresses.values()):
            if replaced := snapshot.replaced(arguments):
                self._discard(snapshot, replaced)
        limit = tuning.MAX_EARLY_WEIGHT_CHANGES
        steady = [index for index in self._packed if self._early_changes[index] < limit]
        self._pack_only(steady if len(self._by_addresses) < tuning.MAX_WEIGHT_SNAPSHOTS else [])
        snapshot = Snapshot({index: arguments[index] for index in self._packed}, self._is_watched)
        self._by_addresses[self._addresses(arguments)] = snapshot
        return snapshot

    def _discard(self, snapshot: Snapshot, changed: Sequence[int]) -> None:
        del self._by_addresses[tuple(address for address, _ in snapshot.ranges.values())]
        snapshot.models.clear()
        if snapshot.calls < tuning.CALLS_BEFORE_REPACKING:
            self._early_changes.update(changed)
        else:
            self._early_changes.clear()

    def _pack_only(self, weights: Sequence[int]) -> None:
        if weights != self._packed:
            self._packed = weights
            self._by_addresses.clear()
