"""`State`, which holds recurrent state and KV caches from one call to the next."""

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
    unknown_name_error,
)
from emery.base.locks import fork_safe_lock
from emery.base.types import SequenceOf, TensorType
from emery.executable.model import Signature
from emery.runtime.driver import Driver
from emery.runtime.kv_cache import KVCacheBuffers
from emery.runtime.memory import zeros
from emery.runtime.state import BRANCH_FLAG, Pairs, check_carried_pairs, initial_shape, state_key


class State:
    """Runs a model with some of its outputs fed back as inputs. `Model.state` makes one.

    KV caches start empty and other carried inputs as zeros, unless they have an initializer.
    """

    def __init__(self, driver: Driver, pairs: Pairs, last_only: tuple[str, ...] = ()) -> None:
        self._driver, self._key = driver, state_key(driver.interface, pairs, last_only)
        self._output_of = {name: output for output, name in pairs}
        self._is_merged_decoder = (
            BRANCH_FLAG in driver.interface.required and BRANCH_FLAG not in self._output_of
        )
        self._specialization = driver.specialize(self._key)
        check_carried_pairs(driver.interface, self._specialization.signature, pairs)
        self._specialization.compile()  # So that the first call is as fast as the others.
        self._lock = fork_safe_lock()
        # The carried inputs' values and the KV cache buffers. One assignment replaces both, so an
        # interrupt cannot leave them inconsistent.
        self._held: tuple[dict[str, Any], KVCacheBuffers] = {}, KVCacheBuffers()

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """Run the model once. The feeds and results leave out the carried inputs and outputs.

        Calls are serialized by a lock. A call that fails leaves the state as it was.
        """
        arrays = self._driver.convert_feeds(feeds)
        if not arrays.keys().isdisjoint(self._output_of):
            carried = (name for name in arrays if name in self._output_of)
            raise VariableNotFoundError(
                f"the state holds {list_names(carried)}; "
                "leave that out, or start from it with `reset`"
            )
        with self._lock:
            held, caches = self._held
            if self._is_merged_decoder and BRANCH_FLAG not in arrays:
                arrays |= self._branch_flag(held)
            if len(held) < len(self._output_of):
                arrays |= self._initial_values(arrays)
            arrays |= held
            specialization, sizes = self._driver.dispatch(arrays, self._key)
            # The next values begin with the KV caches, which the program fills in place.
            caches, next_held = caches.reserve(specialization, arrays, sizes)
            results = specialization.program.run(arrays, sizes)
            if len(next_held) < len(self._output_of):
                produced = {
                    name: results.pop(output)
                    for name, output in self._output_of.items()
                    if name not in next_held
                }
                if self._is_merged_decoder:
                    placeholders = (n for n, x in produced.items() if n in held and not np.size(x))
                    produced |= {name: held[name] for name in placeholders}
                next_held |= self._driver.convert_feeds(produced)
            self._held = next_held, caches
        return results

    def reset(self, initial: Mapping[str, Any] | None = None) -> None:
        """Return to the initial state. `initial` gives carried inputs other initial values."""
        arrays = self._driver.convert_feeds({} if initial is None else initial)
        if unknown := arrays.keys() - self._output_of.keys():
            raise unknown_name_error("carried input", min(unknown), self._output_of)
        with self._lock:
            self._held = copy.deepcopy(arrays), KVCacheBuffers()

    def fork(self) -> "State":
        """Make an independent copy of this state. It copies the KV caches when it first runs."""
        clone = copy.copy(self)
        clone._lock = fork_safe_lock()
        clone._held = self._held[0], self._held[1].for_fork()
        return clone

    def __repr__(self) -> str:
        return f"<emery.State of {list_names(self._output_of)}>"

    def _branch_flag(self, held: Mapping[str, Any]) -> dict[str, Any]:
        """The feed that tells a merged decoder whether there is a past."""
        rank = len(self._driver.interface.input_types[BRANCH_FLAG].shape)
        # Other carried inputs have values before there is a past.
        pasts = [name for name in self._output_of if "past" in name] or self._output_of
        has_past = any(np.size(held[name]) for name in pasts if name in held)
        return self._driver.convert_feeds({BRANCH_FLAG: np.full((1,) * rank, has_past)})

    def _initial_values(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        """The initial value of each carried input that has no value or default yet."""
        signature, known = self._specialization.signature, {**arrays, **self._held[0]}
        sizes = _bind_bare_symbols(signature, known, self._output_of.keys() - known.keys())
        initial: dict[str, Any] = {}
        for name, output in self._output_of.items():
            type_ = signature.input_types.get(name)  # None if no output depends on it.
            output_type = signature.output_types[output]
            if (
                name in known
                or name in self._driver.overridable
                or name in self._driver.absent_optionals
            ):
                continue
            if isinstance(type_, SequenceOf):
                initial[name] = []
            elif type_ is not None:
                if (shape := initial_shape(type_, output_type, set(sizes))) is None:
                    raise DimensionMismatchError(
                        f"the feeds do not determine the shape of {name!r}, which is {type_}; "
                        "give its initial value to `reset`"
                    )
                initial[name] = zeros(tuple(dim.evaluate(n, sizes) for n in shape), type_.dtype)
        return initial


def _bind_bare_symbols(
    signature: Signature, arrays: Mapping[str, Any], uninitialized: Container[str]
) -> dict[str, int]:
    """The values of the symbols that are by themselves the size of an input's axis.

    A feed that is missing, or has too few axes, gives 0 here and is rejected later.
    """
    return {
        symbol: actual
        for name, type_ in signature.input_types.items()
        if name not in uninitialized and isinstance(type_, TensorType)
        for size, actual in zip(
            type_.shape,
            itertools.chain(np.shape(arrays.get(name, 0)), itertools.repeat(0)),
            strict=False,
        )
        if (symbol := dim.symbol_name(size))
    }
