"""Look up strings where they are in a model's inputs, instead of moving them first."""

from typing import Any, NamedTuple

from emery.ir.graph import Node, Value
from emery.ir.operator import Trait
from emery.ir.pattern import call, match, producer_skipping
from emery.ir.rewrite import Rewriter, Rules
from emery.ops.movement import axis_slices

RULES = Rules()

_MAX_LOOKBACK = 32  # Many lookups may search back along one chain.
_IMPUTED = call("Where", call("Cast", call("Gather", "flags", "ids")), "fill", "x")


class _Column(NamedTuple):
    """The elements `table.flat[start::step]`."""

    table: Value
    start: int = 0
    step: int = 1


def _moved_from(column: _Column) -> _Column | None:
    """The same strings in an operand of the node that made a table, if it only moves them."""
    table, start, step = column
    if not (node := table.producer):
        return None
    x, name = node.operands[0] if node.operands else table, node.op.name
    if Trait.RESHAPE in node.op.traits:
        return _Column(x, start, step)
    if not x.rank or not isinstance(width := x.shape[-1], int) or not width:
        return None
    is_on_last_axis = node.attributes.get("axis") in (-1, x.rank - 1)
    if name == "Gather" and is_on_last_axis and (indices := node.operands[1].array) is not None:
        is_valid = indices.size == step and ((-width <= indices) & (indices < width)).all()
        return _Column(x, int(indices.flat[start]) % width, width) if is_valid else None
    if table.shape[-1:] != (step,):
        return None
    if name == "Slice" and (slices := axis_slices(node.inputs)):
        *others, last = slices
        keeps_rows = table.shape[:-1] == x.shape[:-1] and all(item.step == 1 for item in others)
        if keeps_rows and isinstance(last.start, int):
            return _Column(x, last.start + start * last.step, width)
    for part in node.operands if name == "Concat" and is_on_last_axis else ():
        if not isinstance(width := part.shape[-1], int):
            return None
        if start < width:
            return _Column(part, start, width)
        start -= width
    return None


def _origin(column: _Column) -> _Column:
    for _ in range(_MAX_LOOKBACK):
        if not (earlier := _moved_from(column)):
            break
        column = earlier
    return column


def _before_imputing(
    column: _Column, vocabulary: dict[Any, int]
) -> tuple[_Column, dict[Any, int]] | None:
    """If a column has had some strings replaced by a constant, do that in the vocabulary instead.

    Lookup(Where(Cast(Gather(flags, Lookup(x))), fill, x)) -> Lookup(x)
    """
    found = match(_IMPUTED, column.table)
    if not found or (flags := found["flags"].array) is None or flags.ndim != 1:
        return None
    fill, x = found["fill"].array, found["x"]
    test = producer_skipping(found["ids"], lambda node: Trait.RESHAPE in node.op.traits)
    if fill is None or fill.size != 1 or not test or test.op.name != "LookupColumns":
        return None
    (_, start, step, tested, label), *others = test.attributes["columns"]
    if others or label or _Column(test.operands[0], start, step) != _origin(_Column(x)):
        return None
    if not (found["ids"].shape == x.shape == column.table.shape) or not isinstance(
        fill.item(), str
    ):
        return None
    if len(flags) <= max(tested.values(), default=0) or flags.dtype.hasobject or flags[-1]:
        return None
    replaced = {key for key, index in tested.items() if flags[index]}
    result = {key: index for key, index in vocabulary.items() if key not in replaced}
    if fill.item() in vocabulary:
        result |= dict.fromkeys(sorted(replaced), vocabulary[fill.item()])
    return _origin(column._replace(table=x)), result


@RULES.on("Lookup")
def look_up_in_source(rewriter: Rewriter, node: Node) -> Value | None:
    """Replace a Lookup of strings by a LookupColumns of the tensor that they were taken from."""
    if not node.operands[0].dtype.hasobject:
        return None
    column, vocabulary = _origin(_Column(node.operands[0])), node.attributes["vocabulary"]
    column, vocabulary = _before_imputing(column, vocabulary) or (column, vocabulary)
    label = repr(node) if node.attributes["must_find"] else ""
    columns = [(0, column.start, column.step, vocabulary, label)]
    found = rewriter.op("LookupColumns", column.table, columns=columns)
    return rewriter.reshape(found, node.output.shape)


@RULES.on("Gather")
def take_labels(rewriter: Rewriter, node: Node) -> Value | None:
    """Skip the check of the indices where an ArgMax selects a class's label from strings."""
    labels, indices = node.operands
    best = indices.producer
    if not labels.dtype.hasobject or not best or best.op.name != "ArgMax":
        return None
    if labels.shape != (best.operands[0].shape[best.attributes["axis"]],):
        return None
    return rewriter.op("TakeStrings", labels, indices)
