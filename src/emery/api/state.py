"""Recurrent state and key-value caches, held from one call to the next."""

import copy
import itertools
from collections.abc import Container, Mapping
from typing import Any

import numpy as np

from emery.api.variant import Carrying, Variant
from emery.api.variants import Request, Variants
from emery.base import dim
from emery.base.dim import Shape, Size
from emery.base.errors import (
    DimensionMismatchError,
    DtypeMismatchError,
    ModelError,
    VariableNotFoundError,
    list_names,
    unknown_name,
)
from emery.base.locks import turns_lock
from emery.ir.types import Boxed, SequenceOf, TensorType, Type
from emery.runtime.caches import Caches
from emery.runtime.memory import zeros


def carried_pairs(
    variants: Variants, carry: Mapping[str, str] | None
) -> tuple[tuple[str, str], ...]:
    """Outputs, each with the input that it feeds."""
    source, declared = variants.source, variants.types.shared
    carry = {} if carry is None else carry
    if not isinstance(carry, Mapping) or not all(
        isinstance(name, str) for pair in carry.items() for name in pair
    ):
        raise VariableNotFoundError(f"carry must map outputs' names to inputs', not {carry!r:.80}")
    pairs = {source.aliases.get(a, a): source.aliases.get(b, b) for a, b in carry.items()}
    fed_by: dict[str, str] = {}
    for output, name in pairs.items():
        if name not in declared:
            raise unknown_name("input", name, declared)
        if fed_by.setdefault(name, output) != output:
            raise ModelError(f"both {fed_by[name]!r} and {output!r} would feed the input {name!r}")
    for output in source.outputs:
        for name in (output.replace("present", past, 1) for past in ("past_key_values", "past")):
            if name != output and name in declared and name not in fed_by:
                fed_by[pairs.setdefault(output, name)] = output
    if not pairs:
        raise VariableNotFoundError(
            "say which outputs feed which inputs, as in carry={'output': 'input'}; the outputs "
            f"are {list_names(source.outputs)}, and the inputs {list_names(declared)}"
        )
    return tuple(pairs.items())


def carrying_request(variants: Variants, carrying: Carrying) -> Request:
    """For the calls in which every carried input is fed. Pairs that do not match are refused."""
    fed_by = {name: output for output, name in carrying.pairs}
    outputs = tuple(dict.fromkeys([*variants.usual.outputs, *fed_by.values()]))
    request = Request(outputs, variants.optional.intersection(fed_by), carrying)
    results = variants.get(request).output_types
    for name, output in fed_by.items():
        _check_pair(output, results[output], name, variants.types.shared[name])
    return request


class State:
    """A model with some of its outputs fed back to it. `Model.state` makes one.

    Caches start empty and other inputs as zeros, unless the file stores a value for them.
    """

    def __init__(self, variants: Variants, carrying: Carrying) -> None:
        self._variants, self._carrying = variants, carrying
        self._fed_by = {name: output for output, name in carrying.pairs}
        request = carrying_request(variants, carrying)
        self._outputs, self._usual = request.outputs, variants.get(request)
        _ = self._usual.program  # So that the first call is as quick as the others.
        self._turns = turns_lock()
        # One assignment changes both, so an interrupt cannot part them.
        self._held: tuple[dict[str, Any], Caches] = {}, Caches()

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """Takes the inputs, and returns the outputs, that are not carried. Calls take turns.

        A call that fails leaves the state as it was.
        """
        arrays = self._variants.plain_feeds(feeds)
        if not arrays.keys().isdisjoint(self._fed_by):
            raise VariableNotFoundError(
                f"the state holds {list_names(name for name in arrays if name in self._fed_by)}; "
                "leave that out, or start from it with `reset`"
            )
        with self._turns:
            held, caches = self._held
            arrays |= held if len(held) == len(self._fed_by) else self._started(arrays) | held
            variant, sizes = self._variants.for_feeds(arrays, self._outputs, self._carrying)
            program = variant.program
            caches, held = caches.with_room(program, variant.caches, arrays, sizes)
            results = program.run(arrays, sizes)
            if len(held) < len(self._fed_by):
                given = {n: results.pop(self._fed_by[n]) for n in self._fed_by if n not in held}
                held |= self._variants.plain_feeds(given)
            self._held = held, caches
        return results

    def reset(self, initial: Mapping[str, Any] | None = None) -> None:
        """Start again. `initial` gives carried inputs other values to start from."""
        arrays = self._variants.plain_feeds({} if initial is None else initial)
        for name in arrays.keys() - self._fed_by.keys():
            raise unknown_name("carried input", name, self._fed_by)
        with self._turns:
            self._held = copy.deepcopy(arrays), Caches()

    def fork(self) -> "State":
        """A state that goes on from here on its own. It copies the caches when it first runs."""
        twin = copy.copy(self)
        twin._turns, twin._held = turns_lock(), (self._held[0], self._held[1].shared())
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
            if name in known or name in self._variants.optional or name in self._variants.absent:
                continue
            if isinstance(type_, SequenceOf):
                started[name] = []
            elif type_ is not None:
                if (shape := first_shape(type_, result, set(sizes))) is None:
                    raise DimensionMismatchError(
                        f"the feeds do not tell the shape of {name!r}, which is {type_}; "
                        "give its first value to `reset`"
                    )
                started[name] = zeros(tuple(dim.evaluate(n, sizes) for n in shape), type_.dtype)
        return started


def _check_pair(output: str, result: Type, name: str, wanted: Type) -> None:
    if isinstance(result, Boxed) or isinstance(wanted, Boxed):
        return
    problem = f"the output {output!r} is {result}, so it cannot feed {name!r}, which is {wanted}"
    if result.dtype != wanted.dtype:
        raise DtypeMismatchError(problem)
    pairs = zip(result.shape, wanted.shape, strict=False)
    if len(result.shape) != len(wanted.shape) or any(
        a != b for a, b in pairs if isinstance(a, int) and isinstance(b, int)
    ):
        raise DimensionMismatchError(problem)


def _bare_symbols(
    variant: Variant, arrays: Mapping[str, Any], unstarted: Container[str]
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


def first_shape(type_: Type, result: Type, told: set[str]) -> Shape | None:
    """That of a carried input before any call, if the symbols `told` by the feeds give it."""

    def first(size: Size, following: Size | None) -> Size | None:
        grows = following is not None and following != size and dim.always_at_most(size, following)
        if grows and not isinstance(size, int):
            return 0
        for candidate in (size, following):
            if candidate is not None and dim.symbols_of([candidate]) <= told:
                return candidate
        return None if following == size else 0

    following = [None] * len(type_.shape) if isinstance(result, Boxed) else result.shape
    shape = list(map(first, type_.shape, following))
    return None if isinstance(type_, Boxed) or None in shape else tuple(n or 0 for n in shape)
