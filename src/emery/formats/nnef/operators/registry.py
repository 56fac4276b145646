"""The registry of converters.

A converter's parameters have NNEF's names, and its arguments are coerced to their annotations. It
may also take `invocation`, `build` or `scope` as keyword parameters.
"""

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from emery.base import dim, dtypes
from emery.base.dim import Size
from emery.base.errors import ModelError, UnsupportedOperatorError
from emery.formats.common.movement import stack
from emery.formats.common.operands import static_sizes
from emery.formats.nnef.syntax import Invocation, walk
from emery.ir.attributes import convert_attribute
from emery.ir.builder import GraphBuilder
from emery.ir.operator import Trait
from emery.ir.pattern import producer_skipping
from emery.ops.terms import Term

Function = TypeVar("Function", bound=Callable[..., Any])
Sizes = Sequence[Size]
Terms = Sequence[Term]

CONVERTERS: dict[str, Callable[..., Any]] = {}

_ELEMENT_TYPES = {"scalar": "f32", "integer": "i64", "logical": "bool", "tdim": "i64"}
_signature = functools.cache(inspect.signature)


def converts(*names: str) -> Callable[[Function], Function]:
    """Register the decorated function as the converter of these operations."""

    def register(function: Function) -> Function:
        CONVERTERS.update(dict.fromkeys(names, function))
        return function

    return register


def convert(build: GraphBuilder, invocation: Invocation, scope: object) -> Any:
    """Add an invocation to the IR, and return its result or a list of results."""
    function = CONVERTERS[invocation.operator]
    signature = _signature(function)
    context = {"invocation": invocation, "build": build, "scope": scope}
    accepted = signature.parameters.keys() - context.keys()
    if unknown := invocation.named.keys() - accepted:
        raise UnsupportedOperatorError(f"it has the argument {min(unknown)!r}")
    injected = {name: item for name, item in context.items() if name in signature.parameters}
    bound = signature.bind(*invocation.positional, **invocation.named, **injected)
    bound.apply_defaults()
    for name in bound.arguments.keys() - injected.keys():
        bound.arguments[name] = _coerce(
            build, name, bound.arguments[name], signature.parameters[name].annotation
        )
    return function(*bound.args, **bound.kwargs)


def _coerce(build: GraphBuilder, name: str, argument: Any, annotation: Any) -> Any:
    if annotation in (Term, Term | None):
        return None if argument is None else as_tensor(build, argument)
    if annotation == Terms:
        return [as_tensor(build, item) for item in argument]
    if annotation == Sizes:
        leaves = (part for part in walk(argument) if not isinstance(part, list | tuple))
        elements = (size for leaf in leaves for size in static_sizes(as_tensor(build, leaf)))
        return [
            size if isinstance(size, dim.Symbolic) else operator.index(size) for size in elements
        ]
    return convert_attribute(
        name, argument if annotation is Any else _literal(argument), annotation
    )


def _literal(argument: Any) -> Any:
    """Replace constant tensors by their numbers. tract lets them serve as attributes."""
    if isinstance(argument, list):
        return list(map(_literal, argument))
    if isinstance(argument, Term) and argument.value.array is not None:
        return argument.value.array.tolist()
    return argument


def as_tensor(build: GraphBuilder, argument: Any) -> Term:
    """Convert a literal, a size, or nested lists of these or of tensors, to a tensor."""
    if isinstance(argument, Term):
        return Term(build, argument.value)
    types = {type(part) for part in walk(argument)} - {list, tuple}
    if Term in types:
        return stack(promote(*(as_tensor(build, item) for item in argument)), 0)
    if str in types:
        raise ModelError("it needs a tensor, not text")
    if types - {int, float, bool}:
        symbolic = np.array(argument, dtypes.OBJECT)
        return Term(build, build.sizes(symbolic.ravel().tolist())).reshape(*symbolic.shape)
    dtype = dtypes.F32 if float in types else dtypes.BOOL if types == {bool} else dtypes.I64
    with np.errstate(over="ignore"):
        return Term(build, build.constant(argument, dtype))


def element_type(name: str) -> np.dtype:
    """Return the dtype for one of NNEF's type names or tract's datum types."""
    short = _ELEMENT_TYPES.get(str(name).lower(), str(name).lower())
    if short not in dtypes.PRIMITIVE.names:
        raise UnsupportedOperatorError(f"tensors of type {name!r} are not supported")
    return dtypes.dtype_named(short)


def promote(*terms: Term) -> list[Term]:
    """Cast to a common dtype. Prefer floats, then non-booleans, then non-constants, then width."""
    dominant = max(
        terms,
        key=lambda x: (
            x.value.dtype in dtypes.FLOATS,
            x.value.dtype != dtypes.BOOL,
            x.value.known is None,
            x.value.dtype.itemsize,
        ),
    )
    return [x.cast(dominant.value.dtype) for x in terms]


def is_block_quantized(x: Term) -> bool:
    """Whether `x` is a variable in Q4_0, or a view of one. Such weights have no dtype in tract."""
    node = producer_skipping(x.value, lambda node: Trait.VIEW in node.op.traits)
    return node is not None and node.op.name == "DequantizePacked"


def extend_rank(x: Term, rank: int) -> Term:
    """Append axes of size 1 up to `rank`. NNEF tensors implicitly have any number of them."""
    missing = rank - x.value.rank
    return x.reshape(*x.shape, *[1] * missing) if missing > 0 else x


def align_ranks(*terms: Term) -> list[Term]:
    """Give all but scalars the same rank, since NNEF broadcasts from the first axis."""
    rank = max(x.value.rank for x in terms)
    return [extend_rank(x, rank) if x.value.rank else x for x in terms]
