"""Recurrent state and key-value caches, held from one call to the next."""

import copy
import itertools
from collections.abc import Container, Mapping
from typing import Any

import numpy as np

from emery.base import dim
from emery.base.errors import (
    DimensionMismatchError,
    VariableNotFoundError,
    list_names,
    unknown_name,
)
from emery.base.locks import fork_safe_lock
from emery.compiler import Driver, Specialization, StateSpec, initial_shape
from emery.ir.types import SequenceOf, TensorType
from emery.runtime.kv_cache import KVCacheBuffers
from emery.runtime.memory import zeros


class State:
    """A model with some of its outputs fed back to it. `Model.state` makes one.

    Caches start empty and other inputs as zeros, unless the file stores a value for them.
    """

    def __init__(self, variants: Driver, carrying: StateSpec) -> None:
        self._driver, self._carrying = variants, carrying
        self._fed_by = {name: output for output, name in carrying.pairs}
        request = variants.state_key(carrying)
        self._outputs, self._usual = request.outputs, variants.specialize(request)
        _ = self._usual.program  # So that the first call is as quick as the others.
        self._turns = fork_safe_lock()
        # One assignment changes both, so an interrupt cannot part them.
        self._held: tuple[dict[str, Any], KVCacheBuffers] = {}, KVCacheBuffers()

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """Takes the inputs, and returns the outputs, that are not carried. Calls take turns.

        A call that fails leaves the state as it was.
        """
        arrays = self._driver.convert_feeds(feeds)
        if not arrays.keys().isdisjoint(self._fed_by):
            raise VariableNotFoundError(
                f"the state holds {list_names(name for name in arrays if name in self._fed_by)}; "
                "leave that out, or start from it with `reset`"
            )
        with self._turns:
            held, caches = self._held
            arrays |= held if len(held) == len(self._fed_by) else self._started(arrays) | held
            variant, sizes = self._driver.for_feeds(arrays, self._outputs, self._carrying)
            program = variant.program
            caches, held = caches.reserve(program, variant.kv_caches, arrays, sizes)
            results = program.run(arrays, sizes)
            if len(held) < len(self._fed_by):
                given = {n: results.pop(self._fed_by[n]) for n in self._fed_by if n not in held}
                held |= self._driver.convert_feeds(given)
            self._held = held, caches
        return results

    def reset(self, initial: Mapping[str, Any] | None = None) -> None:
        """Start again. `initial` gives carried inputs other values to start from."""
        arrays = self._driver.convert_feeds({} if initial is None else initial)
        for name in arrays.keys() - self._fed_by.keys():
            raise unknown_name("carried input", name, self._fed_by)
        with self._turns:
            self._held = copy.deepcopy(arrays), KVCacheBuffers()

    def fork(self) -> "State":
        """A state that goes on from here on its own. It copies the caches when it first runs."""
        twin = copy.copy(self)
        twin._turns, twin._held = fork_safe_lock(), (self._held[0], self._held[1].shared())
        return twin

    def __repr__(self) -> str:
        return f"<emery.State of {list_names(self._fed_by)}>"

    def _started(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        """The first value of each carried input that has none yet."""
        variant, known = self._usual, {**arrays, **self._held[0]}
        sizes = _bare_symbols(variant, known, self._fed_by.keys() - known.keys())
        started: dict[str, Any] = {}
        for name, output in self._fed_by.items():
            type_, result = variant.input_types.get(name), variant.output_types[output]
            if name in known or name in self._driver.overridable or name in self._driver.absent:
                continue
            if isinstance(type_, SequenceOf):
                started[name] = []
            elif type_ is not None:
                if (shape := initial_shape(type_, result, set(sizes))) is None:
                    raise DimensionMismatchError(
                        f"the feeds do not tell the shape of {name!r}, which is {type_}; "
                        "give its first value to `reset`"
                    )
                started[name] = zeros(tuple(dim.evaluate(n, sizes) for n in shape), type_.dtype)
        return started


def _bare_symbols(
    variant: Specialization, arrays: Mapping[str, Any], unstarted: Container[str]
) -> dict[str, int]:
    """Those that are the size of an axis. A feed that is missing or misshapen is refused later."""
    return {
        symbol: actual
        for name, type_ in variant.input_types.items()
        if name not in unstarted and isinstance(type_, TensorType)
        for size, actual in zip(
            type_.shape,
            itertools.chain(np.shape(arrays.get(name, 0)), itertools.repeat(0)),
            strict=False,
        )
        if (symbol := dim.symbol_name(size))
    }
