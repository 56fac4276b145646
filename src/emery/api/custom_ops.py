"""Operators that users define in Python."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from emery.api.arguments import validate_dtype, validate_name
from emery.api.dims import tensor_info, to_size
from emery.base.errors import DtypeMismatchError, Error, ExecutionError, ModelError
from emery.base.types import TensorType
from emery.formats.onnx.resolution import DOMAIN_PREFIXES, canonical_domain
from emery.ir.graph import Value
from emery.ir.inference import InferenceContext
from emery.ir.operator import Operator
from emery.loading.operators import CustomOperators
from emery.ops import OPERATORS, custom_name


def register_op(
    op_type: str,
    function: Callable[..., Any] | None = None,
    shape_rule: Callable[..., Any] | None = None,
    *,
    domain: str = "",
) -> Any:
    """Define an operator for the models that are loaded from now on.

    Without `function`, this returns a decorator.

    Args:
        op_type: the operator's name in the model's file.
        function: takes read-only arrays by position and attributes by keyword, and returns an
            array or a tuple of them. It must give the same results for the same inputs.
        shape_rule: takes an item with `.dtype` and `.shape` for each input, and any attributes
            that it names. It returns `(dtype, shape)`, or a list of those, with None for a size
            that depends on the data. By default the result has the first input's type.
        domain: the operator's domain in the model's file.
    """
    name = custom_name(validate_name(domain, may_be_empty=True), validate_name(op_type))

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        if not callable(function) or not (shape_rule is None or callable(shape_rule)):
            raise ModelError(f"the function and the shape rule of {op_type!r} must be callable")
        custom = _CustomOperator(function, shape_rule or _like_first_input)
        OPERATORS[name] = Operator(name, custom.evaluate, custom.infer)
        CustomOperators.names.add(name)
        if canonical_domain(domain) in DOMAIN_PREFIXES:
            CustomOperators.overriding.add(name)
        return function

    return register if function is None else register(function)


def _like_first_input(first: Any, *_: Any) -> tuple[np.dtype, tuple]:
    """The default shape rule."""
    return first.dtype, first.shape


@contextmanager
def _wrap_user_errors(error_type: type[Error]) -> Iterator[None]:
    """Re-raise an exception of user code as `error_type`, unless it is already Emery's."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise error_type(f"{type(error).__name__}: {error}") from error


class _CustomOperator:
    """Adapts a user's function and shape rule to the interface of an `Operator`."""

    def __init__(self, function: Callable[..., Any], shape_rule: Callable[..., Any]) -> None:
        self._function, self._shape_rule = function, shape_rule

    def evaluate(self, *arrays: np.ndarray | None, **attributes: Any) -> list[np.ndarray]:
        """Call the function on read-only views of the arrays."""
        views = [None if array is None else np.broadcast_to(array, array.shape) for array in arrays]
        with _wrap_user_errors(ExecutionError):
            results = self._function(*views, **attributes)
            if results is None:
                raise DtypeMismatchError("its function returned None")
            # The function may keep what it returns, so the model gets copies.
            return [np.array(r) for r in (results if isinstance(results, tuple) else [results])]

    def infer(
        self, context: InferenceContext, *inputs: Value | None, **given: Any
    ) -> list[TensorType]:
        """Call the shape rule, with the attributes that it accepts."""
        CustomOperators.uses += 1
        infos = [value and tensor_info(value.name, value.type) for value in inputs]
        attributes = self._with_defaults(infos, given)
        parameters = inspect.signature(self._shape_rule).parameters
        if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters.values()):
            accepted = [name for name in attributes if name in parameters]
            attributes = {name: attributes[name] for name in accepted}
        with _wrap_user_errors(ModelError):
            types = self._shape_rule(*infos, **attributes)
            pairs = types if isinstance(types, list) else [types]
            if not pairs:
                raise ModelError("its shape rule gave no result")
            return [
                TensorType(
                    validate_dtype("its result", dtype),
                    tuple(
                        context.data_dependent_shape(1)[0] if n is None else to_size(n)
                        for n in shape
                    ),
                )
                for dtype, shape in pairs
            ]

    def _with_defaults(self, inputs: list[Any], given: Mapping[str, Any]) -> dict[str, Any]:
        """Check a node against the function's signature, and add the attributes' defaults.

        The signature is the operator's schema.
        """
        try:
            signature = inspect.signature(self._function)
        except ValueError:  # A function written in C may have none.
            return dict(given)
        bound = signature.bind(*inputs, **given)
        unbound = (p for name, p in signature.parameters.items() if name not in bound.arguments)
        return {p.name: p.default for p in unbound if p.default is not p.empty} | dict(given)
