"""The registry of converters.

A converter takes the op's inputs by position and its attributes by keyword. It may also take `node`
or `build` as keyword parameters.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from emery.base.errors import UnsupportedOperatorError
from emery.formats.tensorflow.graphs import TfNode
from emery.formats.tensorflow.tensors import UnsupportedDtype, require_supported
from emery.formats.tensorflow.values import TfValue
from emery.ir.attributes import convert_attribute
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ops.terms import Term

Function = TypeVar("Function", bound=Callable[..., Any])

CONVERTERS: dict[str, Callable[..., Any]] = {}
OUTPUT_NAMES: dict[str, list[str]] = {}  # The output names of ops that have several.

# These attributes are implied by the inputs, or do not affect the result.
_IGNORED_ATTRIBUTES = (
    *("N", "shape", "element_shape", "num_elements", "identical_element_shapes", "sorted"),
    *("use_cudnn_on_gpu", "a_is_sparse", "b_is_sparse", "grad_a", "grad_b", "grad_x", "grad_y"),
    *("validate_indices", "incompatible_shape_error", "clear_after_read"),
    *("message", "tensor_array_name"),
)
_signature = functools.cache(inspect.signature)


def converts(*op_types: str, outputs: str = "") -> Callable[[Function], Function]:
    """Register the decorated function as the converter of these ops.

    `outputs` has the names of their outputs, separated by spaces, if they have several.
    """

    def register(function: Function) -> Function:
        CONVERTERS.update(dict.fromkeys(op_types, function))
        OUTPUT_NAMES.update(dict.fromkeys(op_types, outputs.split()))
        return function

    return register


def convert(build: GraphBuilder, node: TfNode, operands: Sequence[TfValue]) -> list[TfValue]:
    """Add a node to the IR. An unknown attribute is an error unless it is false or empty."""
    function = CONVERTERS[node.op_type]
    signature = _signature(function)
    available = {**node.attributes, "node": node, "build": build}
    attributes = {}
    for name, parameter in signature.parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY and name in available:
            value = (
                require_supported(available[name])
                if isinstance(available[name], UnsupportedDtype)
                else available[name]
            )
            attributes[name] = convert_attribute(name, value, parameter.annotation)
    for name, value in node.attributes.items():
        # TensorFlow adds attributes over time, and leaves them off or empty by default.
        is_type = isinstance(value, np.dtype | UnsupportedDtype)
        if name not in attributes and not is_type and value and name not in _IGNORED_ATTRIBUTES:
            raise UnsupportedOperatorError(f"its attribute {name!r} is {value!r:.80}")
    inputs = [Term(build, item) if isinstance(item, Value) else item for item in operands]
    _check_inputs(signature, signature.bind(*inputs, **attributes))
    returned = function(*inputs, **attributes)
    results = returned if isinstance(returned, list) else [returned]
    return [item.value if isinstance(item, Term) else item for item in results]


def _check_inputs(signature: inspect.Signature, bound: inspect.BoundArguments) -> None:
    """Check that each input is the kind of value that the converter's annotation names."""
    for name, argument in bound.arguments.items():
        parameter = signature.parameters[name]
        if parameter.kind is parameter.KEYWORD_ONLY:
            continue
        for item in argument if parameter.kind is parameter.VAR_POSITIONAL else [argument]:
            if not isinstance(item, parameter.annotation):
                kind = "tensor" if isinstance(item, Term) else type(item).__name__
                raise UnsupportedOperatorError(f"its input {name!r} cannot be a {kind}")
