"""What two models must share to be compared, such as a file and its quantized form."""

from collections.abc import Mapping, Sequence
from typing import Any

from emery.api.dims import TensorInfo
from emery.api.model import Model
from emery.base.dtypes import FLOATS, short_name
from emery.base.errors import (
    DimensionMismatchError,
    DtypeMismatchError,
    VariableNotFoundError,
    list_names,
)
from emery.ir.graph import Graph, Value
from emery.tools.comparison.divergence import named_tensors


def check_interfaces(models: tuple[Model, Model], labels: tuple[str, str]) -> None:
    """Raise unless the inputs and the outputs match, in any order and any precision of floats."""
    first, second = models
    _check_tensors("input", first.inputs, second.inputs, labels)
    _check_tensors("output", first.outputs, second.outputs, labels)


def _check_tensors(
    role: str, first: Sequence[TensorInfo], second: Sequence[TensorInfo], labels: tuple[str, str]
) -> None:
    ours, theirs = ({item.name: item for item in items} for items in (first, second))
    if ours.keys() != theirs.keys():
        extras = ([n for n in a if n not in b] for a, b in ((ours, theirs), (theirs, ours)))
        causes = (
            f"only {label!r} has {list_names(names)}"
            for label, names in zip(labels, extras, strict=True)
            if names
        )
        raise VariableNotFoundError(f"the models' {role}s differ: {'; '.join(causes)}")
    for name, a in ours.items():
        b = theirs[name]
        is_same_type = a.kind == b.kind and _have_like_dtypes(a, b)
        if not is_same_type or not _have_like_shapes(a, b):
            raise (DimensionMismatchError if is_same_type else DtypeMismatchError)(
                f"{role} {name!r} is {_describe(a)} in {labels[0]!r}, "
                f"but {_describe(b)} in {labels[1]!r}"
            )


def _have_like_dtypes(a: TensorInfo | Value, b: TensorInfo | Value) -> bool:
    return a.dtype == b.dtype or (a.dtype in FLOATS and b.dtype in FLOATS)


def _have_like_shapes(a: TensorInfo | Value, b: TensorInfo | Value) -> bool:
    """Whether the shapes could be equal. Each file names its symbols in its own way."""
    if a.shape is None or b.shape is None:
        return True
    return len(a.shape) == len(b.shape) and all(
        m == n for m, n in zip(a.shape, b.shape, strict=True) if type(m) is type(n) is int
    )


def _describe(item: TensorInfo) -> str:
    shape = "" if item.shape is None else f"[{', '.join(map(str, item.shape))}]"
    return f"{short_name(item.dtype)}{shape}" + f" ({item.kind})" * (item.kind != "tensor")


def adapt_feeds(feeds: Mapping[str, Any], model: Model) -> dict[str, Any]:
    """Convert the other model's feeds to the precision of floats that this one takes."""
    floats = {i.name: i.dtype for i in model.inputs if i.kind == "tensor" and i.dtype in FLOATS}
    return {n: x.astype(floats[n], copy=False) if n in floats else x for n, x in feeds.items()}


def shared_tensors(first: Graph, second: Graph) -> set[str]:
    """Return the names in both graphs, except for those that plainly mean different tensors."""
    ours, theirs = named_tensors(first), named_tensors(second)
    nodes = (*first.nodes, *second.nodes)
    quantized = {node.operands[0] for node in nodes if node.op.name == "QuantizeLinear"}

    def correspond(a: Value, b: Value) -> bool:
        # A quantizer may leave a Relu's work to QuantizeLinear, and give its name to its input.
        operators = {value.producer and value.producer.op for value in (a, b)}
        is_renamed = len(operators) > 1 and not quantized.isdisjoint((a, b))
        return _have_like_dtypes(a, b) and _have_like_shapes(a, b) and not is_renamed

    return {name for name in ours.keys() & theirs.keys() if correspond(ours[name], theirs[name])}


def has_low_precision_weights(graph: Graph) -> bool:
    """Whether a graph or a body has a constant matrix or filter of under 32 bits."""
    operands = (value for node in graph.nodes for value in node.operands)
    return any(
        v.is_constant and v.rank > 1 and v.dtype.itemsize < 4 and v.dtype != bool for v in operands
    ) or any(has_low_precision_weights(g) for node in graph.nodes for g in node.bodies.values())
