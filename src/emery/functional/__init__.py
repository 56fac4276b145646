"""Every operator as a function on arrays: `neg(x)`, `conv(x, w, strides=(2, 2))`.

Names are ONNX's in snake case. Underscores are optional, so `matmul` and `mat_mul` are the same.
Operators of other domains have a prefix, as in `ml_scaler` and `microsoft_gelu`.
"""

import functools as _functools
import keyword as _keyword
import re as _re
import typing as _typing

from emery.functional._eager import as_function as _as_function
from emery.ir.operator import Operator as _Operator
from emery.ir.operator import Trait as _Trait
from emery.ops import OPERATORS as _OPERATORS
from emery.ops.registry import is_custom as _is_custom

# Parts of operator names whose capitals do not start a word.
_IRREGULAR_SPELLINGS = {"MatMul": "Matmul", "NaN": "Nan", "GLU": "glu"}


def _function_name(op: _Operator) -> str:
    """The operator's name in snake case, with `_` appended to a Python keyword."""
    name = op.name.rpartition(".")[2].replace(":", "_")
    for spelling, regular in _IRREGULAR_SPELLINGS.items():
        name = name.replace(spelling, regular)
    name = _re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z]{2})(?=[A-Z][a-z])", "_", name).lower()
    return f"{name}_" if _keyword.iskeyword(name) else name


def _operators() -> list[_Operator]:
    """The operators that have a function: those that take and return only arrays.

    Identity is one too, although it also accepts boxed values.
    """
    excluded = _Trait.INTERNAL | _Trait.CONTROL | _Trait.BOXES
    return [op for op in _OPERATORS.values() if not op.traits & excluded or op.name == "Identity"]


@_functools.cache
def _function(op: _Operator) -> _typing.Callable[..., _typing.Any]:
    return _as_function(op, _function_name(op))


def __getattr__(name: str) -> _typing.Any:
    if name == "__all__":  # Computed on demand, since it loads every family of operators.
        return __dir__()
    # Users' operators take precedence, and of those the one registered last.
    operators = [] if name.startswith("_") else _operators()[::-1]
    for op in sorted(operators, key=lambda op: not _is_custom(op.name)):
        if _function_name(op).replace("_", "") == name.replace("_", ""):
            return _function(op)
    raise AttributeError(f"emery.functional has no operator {name!r}")


def __dir__() -> list[str]:
    return sorted(set(map(_function_name, _operators())))
