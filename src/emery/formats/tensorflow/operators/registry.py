"""The table of converters. Each takes its inputs by position and its attributes by keyword.

A converter may also ask for `node` or `build`.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from emery.base.errors import UnsupportedOperatorError
from emery.formats.tensorflow.graphs import Node
from emery.formats.tensorflow.items import Item
from emery.formats.tensorflow.tensors import ForeignType, supported
from emery.ir.attributes import checked_attribute
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ops.terms import Term

Function = TypeVar("Function", bound=Callable[..., Any])

CONVERTERS: dict[str, Callable[..., Any]] = {}
OUTPUT_NAMES: dict[str, list[str]] = {}  # For operators that have several.

# These repeat what the inputs tell, or leave the result as it is.
_WITHOUT_MEANING = (
    *("N", "shape", "element_shape", "num_elements", "identical_element_shapes", "sorted"),
    *("use_cudnn_on_gpu", "a_is_sparse", "b_is_sparse", "grad_a", "grad_b", "grad_x", "grad_y"),
    *("validate_indices", "incompatible_shape_error", "clear_after_read"),
    *("message", "tensor_array_name"),
)
_signature = functools.cache(inspect.signature)


def converts(*kinds: str, outputs: str = "") -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        CONVERTERS.update(dict.fromkeys(kinds, function))
        OUTPUT_NAMES.update(dict.fromkeys(kinds, outputs.split()))
        return function

    return register


def convert(build: GraphBuilder, node: Node, operands: Sequence[Item]) -> list[Item]:
    function = CONVERTERS[node.kind]
    signature, given = _signature(function), {**node.attributes, "node": node, "build": build}
    attributes = {}
    for name, parameter in signature.parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY and name in given:
            value = supported(given[name]) if isinstance(given[name], ForeignType) else given[name]
            attributes[name] = checked_attribute(name, value, parameter.annotation)
    for name, value in node.attributes.items():
        # TensorFlow adds attributes over time, and leaves them off or empty by default.
        is_type = isinstance(value, np.dtype | ForeignType)
        if name not in attributes and not is_type and value and name not in _WITHOUT_MEANING:
            raise UnsupportedOperatorError(f"its attribute {name!r} is {value!r:.80}")
    inputs = [Term(build, item) if isinstance(item, Value) else item for item in operands]
    _check_inputs(signature, signature.bind(*inputs, **attributes))
    made = function(*inputs, **attributes)
    results = made if isinstance(made, list) else [made]
    return [item.value if isinstance(item, Term) else item for item in results]


def _check_inputs(signature: inspect.Signature, bound: inspect.BoundArguments) -> None:
    for name, given in bound.arguments.items():
        parameter = signature.parameters[name]
        if parameter.kind is parameter.KEYWORD_ONLY:
            continue
        for item in given if parameter.kind is parameter.VAR_POSITIONAL else [given]:
            if not isinstance(item, parameter.annotation):
                kind = "tensor" if isinstance(item, Term) else type(item).__name__
                raise UnsupportedOperatorError(f"its input {name!r} cannot be a {kind}")
