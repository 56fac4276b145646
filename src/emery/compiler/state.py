"""Which outputs of a stateful model feed which inputs, and the initial shapes of those inputs."""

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
    unknown_name_error,
)
from emery.base.types import Boxed, Type
from emery.formats.source import Source


class StateSpec(NamedTuple):
    """What a state carries from one call to the next.

    Attributes:
        pairs: each carried output, with the input that it feeds in the next call.
        last_only: the outputs, such as logits, that are computed only for their last position.
    """

    pairs: tuple[tuple[str, str], ...]
    last_only: tuple[str, ...] = ()


def carried_pairs(
    source: Source, declared: Mapping[str, Type], carry: Mapping[str, str] | None
) -> tuple[tuple[str, str], ...]:
    """The (output, input) pairs in `carry`, and those of KV caches, which are found by name."""
    carry = {} if carry is None else carry
    if not isinstance(carry, Mapping) or not all(
        isinstance(name, str) for pair in carry.items() for name in pair
    ):
        raise VariableNotFoundError(f"carry must map outputs' names to inputs', not {carry!r:.80}")
    aliases = source.aliases
    pairs = {aliases.get(output, output): aliases.get(name, name) for output, name in carry.items()}
    output_of: dict[str, str] = {}
    for output, name in pairs.items():
        if name not in declared:
            raise unknown_name_error("input", name, declared)
        if output_of.setdefault(name, output) != output:
            raise ModelError(
                f"both {output_of[name]!r} and {output!r} would feed the input {name!r}"
            )
    # Pair each `present...` output that has no input yet with its `past...` input.
    for output in source.outputs:
        for name in (output.replace("present", past, 1) for past in ("past_key_values", "past")):
            if name != output and name in declared and name not in output_of:
                output_of[pairs.setdefault(output, name)] = output
    if not pairs:
        raise VariableNotFoundError(
            "say which outputs feed which inputs, as in carry={'output': 'input'}; the outputs "
            f"are {list_names(source.outputs)}, and the inputs {list_names(declared)}"
        )
    return tuple(pairs.items())


def check_carried_pair(output: str, output_type: Type, name: str, input_type: Type) -> None:
    """Raise unless the output's dtype, rank and constant sizes match those of the input."""
    if isinstance(output_type, Boxed) or isinstance(input_type, Boxed):
        return
    problem = (
        f"the output {output!r} is {output_type}, so it cannot feed {name!r}, which is {input_type}"
    )
    if output_type.dtype != input_type.dtype:
        raise DtypeMismatchError(problem)
    pairs = zip(output_type.shape, input_type.shape, strict=False)
    if len(output_type.shape) != len(input_type.shape) or any(
        a != b for a, b in pairs if isinstance(a, int) and isinstance(b, int)
    ):
        raise DimensionMismatchError(problem)


def initial_shape(input_type: Type, output_type: Type, known_symbols: set[str]) -> Shape | None:
    """The shape of a carried input before the first call, or None if it cannot be determined.

    An axis that grows starts at 0. Any other takes the input's size or else the output's, if
    `known_symbols` determine it. Failing that, it starts at 0 only if the two sizes differ.
    """

    def initial_size(size: Size, next_size: Size | None) -> Size | None:
        grows = next_size is not None and next_size != size and dim.always_at_most(size, next_size)
        if grows and not isinstance(size, int):
            return 0
        for candidate in (size, next_size):
            if candidate is not None and dim.symbols_of([candidate]) <= known_symbols:
                return candidate
        return None if next_size == size else 0

    output_shape = (
        [None] * len(input_type.shape) if isinstance(output_type, Boxed) else output_type.shape
    )
    shape = list(map(initial_size, input_type.shape, output_shape))
    return None if isinstance(input_type, Boxed) or None in shape else tuple(n or 0 for n in shape)
