"""An operation of a oneDNN graph."""

import operator
from collections.abc import Iterable
from ctypes import byref, c_float, c_int64, c_size_t, c_uint8
from typing import Any, Self

from emery.base.errors import ModelError, suggest_names
from emery.onednn._enums import ATTRIBUTES, OpKind
from emery.onednn._library import Handle, call, check_available
from emery.onednn._logical_tensor import LogicalTensor, validate_id, validate_tensors

# The library divides by these without checking for zero.
_POSITIVE_ATTRIBUTES = ("strides", "dilations", "kernel", "groups")


def _int64(value: Any) -> int:
    if not -(2**63) <= operator.index(value) < 2**63:
        raise TypeError
    return value


def _boolean(value: Any) -> bool:
    if value not in (True, False):
        raise TypeError
    return bool(value)


# For each type of attribute: its C type, and the function that validates one value.
_ELEMENT_TYPES: dict[str, tuple[Any, Any]] = {
    "f32": (c_float, c_float),
    "s64": (c_int64, _int64),
    "bool": (c_uint8, _boolean),
}


class Op(Handle):
    """An operation: its id, kind, input and output logical tensors, and attributes.

    Attributes have the names in oneDNN's manual, such as `strides` or `transpose_b`.
    """

    def __init__(
        self,
        id: int,
        kind: OpKind | str,
        inputs: Iterable[LogicalTensor] = (),
        outputs: Iterable[LogicalTensor] = (),
        *,
        name: str = "",
        **attributes: Any,
    ) -> None:
        number = validate_id(id)
        self.id, self.kind, self.name = number.value, OpKind(kind), name
        check_available(self.kind)
        self._input_ids: list[int] = []
        self._output_ids: list[int] = []
        self._create("graph_op", "graph_op_create", number, self.kind.code, _c_string(name))
        for tensor in inputs:
            self.add_input(tensor)
        for tensor in outputs:
            self.add_output(tensor)
        for attribute, value in attributes.items():
            self.set_attr(attribute, value)

    def add_input(self, tensor: LogicalTensor) -> Self:
        """Append an input."""
        call("graph_op_add_input", self._handle, byref(validate_tensors([tensor])[0]._struct))
        self._input_ids.append(tensor.id)
        return self

    def add_output(self, tensor: LogicalTensor) -> Self:
        """Append an output."""
        call("graph_op_add_output", self._handle, byref(validate_tensors([tensor])[0]._struct))
        self._output_ids.append(tensor.id)
        return self

    def set_attr(self, name: str, value: Any) -> Self:
        """Set an attribute, by its name in oneDNN's manual."""
        if name not in ATTRIBUTES:
            hint = suggest_names(name, ATTRIBUTES) or "see oneDNN's manual"
            raise ModelError(f"{self}: oneDNN has no attribute {name!r}; {hint}")
        check_available(name)
        code, kind, is_list = ATTRIBUTES[name]
        if kind == "str":
            data: Any = _c_string(value)
        else:
            element, convert = _ELEMENT_TYPES[kind]
            try:
                items = [convert(item) for item in (value if is_list else [value])]
            except (TypeError, ValueError):
                expected = f"a list of {kind}" if is_list else kind
                raise ModelError(f"{self}: {name} must be {expected}, not {value!r}") from None
            if name in _POSITIVE_ATTRIBUTES and min(items, default=1) < 1:
                raise ModelError(f"{self}: {name} must be positive, not {value!r}")
            data = (element * len(items))(*items)
        call(f"graph_op_set_attr_{kind}", self._handle, code, data, c_size_t(len(data)))
        return self

    def __repr__(self) -> str:
        return f"Op({self.id}, {self.kind}{f', {self.name!r}' if self.name else ''})"


def _c_string(text: Any) -> bytes:
    if not isinstance(text, str) or "\0" in text:
        raise ModelError(f"{text!r} must be text without a NUL")
    return text.encode(errors="backslashreplace")
