"""The states of the kernels' counter-based generators: each is a key and a counter."""

import itertools
import os
import weakref
from typing import Any

import numpy as np
import xxhash

from emery.base.dtypes import U64
from emery.base.locks import after_fork

# A node's own seed, or the user's seed and the node's number.
Seed = int | tuple[int, int]

_unseeded = weakref.WeakValueDictionary[int, np.ndarray]()  # By id, as arrays have no hash.


class SeedSource:
    """Gives the random nodes of a program their seeds, from the user's, if there is one."""

    def __init__(self, seed: int | None) -> None:
        self._seed, self._numbers = seed, itertools.count()

    def seed_for(self, own: Any) -> Any:
        """The next node's seed: its own, or else the user's and the node's number, or None."""
        if own is None and self._seed is not None:
            return int(self._seed), next(self._numbers)
        return own


def key_for(seed: Seed | None) -> int:
    """The key for a seed, or for None one from the system's entropy."""
    return xxhash.xxh64_intdigest(os.urandom(8) if seed is None else repr(seed).encode())


def random_state(seed: Seed | None) -> np.ndarray:
    state = np.array([key_for(seed), 0], U64)
    if seed is None:
        _unseeded[id(state)] = state
    return state


def _renew_keys() -> None:
    for state in _unseeded.values():
        state[0] = key_for(None)


after_fork(_renew_keys)  # Otherwise parent and child would draw the same numbers.
