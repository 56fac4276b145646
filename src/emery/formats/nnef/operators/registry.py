"""The table of converters. Their parameters have NNEF's names, and their types say what they take.

A converter may also ask by keyword for `call`, `build` or `scope`.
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
from emery.formats.common.movement import stacked
from emery.formats.common.operands import sizes
from emery.formats.nnef.syntax import Call, parts_of
from emery.ir.attributes import checked_attribute
from emery.ir.builder import GraphBuilder
from emery.ops.terms import Term

Function = TypeVar("Function", bound=Callable[..., Any])
Sizes = Sequence[Size]
Terms = Sequence[Term]

CONVERTERS: dict[str, Callable[..., Any]] = {}

_ELEMENT_TYPES = {"scalar": "f32", "integer": "i64", "logical": "bool", "tdim": "i64"}
_signature = functools.cache(inspect.signature)


def converts(*kinds: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        CONVERTERS.update(dict.fromkeys(kinds, function))
        return function

    return register


def convert(build: GraphBuilder, call: Call, scope: object) -> Any:
    function = CONVERTERS[call.operator]
    signature, context = _signature(function), {"call": call, "build": build, "scope": scope}
    for name in (call.named.keys() - signature.parameters.keys()) | (
        call.named.keys() & context.keys()
    ):
        raise UnsupportedOperatorError(f"it has the argument {name!r}")
    asked = {name: item for name, item in context.items() if name in signature.parameters}
    bound = signature.bind(*call.positional, **call.named, **asked)
    bound.apply_defaults()
    for name in bound.arguments.keys() - asked.keys():
        bound.arguments[name] = _as_wanted(
            build, name, bound.arguments[name], signature.parameters[name].annotation
        )
    return function(*bound.args, **bound.kwargs)


def _as_wanted(build: GraphBuilder, name: str, given: Any, wanted: Any) -> Any:
    if wanted in (Term, Term | None):
        return None if given is None else as_tensor(build, given)
    if wanted == Terms:
        return [as_tensor(build, item) for item in given]
    if wanted == Sizes:
        listed = sizes(as_tensor(build, given)) if given else []
        return [size if isinstance(size, dim.Symbolic) else operator.index(size) for size in listed]
    return checked_attribute(name, given, wanted)


def as_tensor(build: GraphBuilder, given: Any) -> Term:
    if isinstance(given, Term):
        return Term(build, given.value)
    kinds = {type(part) for part in parts_of(given)} - {list, tuple}
    if Term in kinds:
        return stacked(alike(*(as_tensor(build, item) for item in given)), 0)
    if str in kinds:
        raise ModelError("it needs a tensor, not text")
    if kinds - {int, float, bool}:
        symbolic = np.array(given, object)
        return Term(build, build.sizes(symbolic.ravel().tolist())).reshape(*symbolic.shape)
    dtype = dtypes.F32 if float in kinds else dtypes.BOOL if kinds == {bool} else dtypes.I64
    with np.errstate(over="ignore"):
        return Term(build, build.constant(given, dtype))


def element_type(name: str) -> np.dtype:
    short = _ELEMENT_TYPES.get(str(name).lower(), str(name).lower())
    if short not in dtypes.PRIMITIVE.names:
        raise UnsupportedOperatorError(f"tensors of type {name!r} are not supported")
    return dtypes.dtype_named(short)


def alike(*terms: Term) -> list[Term]:
    """In one dtype. Floats win, and among equals, what is not a constant."""
    best = max(
        terms,
        key=lambda x: (
            x.value.dtype in dtypes.FLOATS,
            x.value.dtype != dtypes.BOOL,
            x.value.known is None,
            x.value.dtype.itemsize,
        ),
    )
    return [x.cast(best.value.dtype) for x in terms]


def of_rank(x: Term, rank: int) -> Term:
    """Every NNEF tensor has endless further axes of size 1, at its end."""
    missing = rank - x.value.rank
    return x.reshape(*x.shape, *[1] * missing) if missing > 0 else x


def aligned(*terms: Term) -> list[Term]:
    rank = max(x.value.rank for x in terms)
    return [of_rank(x, rank) if x.value.rank else x for x in terms]
