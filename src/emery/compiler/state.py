"""Which outputs of a stateful model feed which inputs, and what shapes those start with."""

from collections.abc import Mapping
from typing import NamedTuple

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
from emery.formats.source import Source
from emery.ir.types import Boxed, Type


class StateSpec(NamedTuple):
    """What a state carries: `pairs` of an output and the input that it feeds in the next call.

    The outputs in `last_only` are computed for their last position alone, as logits are.
    """

    pairs: tuple[tuple[str, str], ...]
    last_only: tuple[str, ...] = ()


def carried_pairs(
    source: Source, declared: Mapping[str, Type], carry: Mapping[str, str] | None
) -> tuple[tuple[str, str], ...]:
    """Outputs, each with the input that it feeds."""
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


def check_carried_pair(output: str, result: Type, name: str, wanted: Type) -> None:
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


def initial_shape(type_: Type, result: Type, told: set[str]) -> Shape | None:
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
