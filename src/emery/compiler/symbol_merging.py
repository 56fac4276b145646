"""Find the input axes that a graph treats as one, so that its usual plan can rely on it."""

from collections.abc import Collection, Iterator, Mapping

from emery.base import dim
from emery.base.dim import Size
from emery.base.guards import Relation, Requirement
from emery.ir.graph import Graph
from emery.ir.types import TensorType, Type

_FACTORS = (2, 4, 8, 16, 32, 64, 128)


def merge_symbols(
    inputs: Mapping[str, Type], graph: Graph, kept: Collection[str]
) -> dict[str, Type]:
    """`inputs`, with a symbol replaced by the size that it must equal, or broadcasts with."""
    free = {dim.symbol_name(size) for type_ in inputs.values() for size in type_.shape} - {None}
    replaced: dict[str, Size] = {}
    for item in _all_requirements(graph):
        if item.relation is Relation.AT_LEAST or not item.symbols <= free:
            continue
        left, right = (dim.substitute(side, replaced) for side in (item.left, item.right))
        for side, other in ((right, left), (left, right)):
            name = dim.symbol_name(side)
            if name and name not in {*kept, *dim.symbols_of([other])} and _is_likely(item, other):
                replaced = {
                    key: dim.substitute(size, {name: other}) for key, size in replaced.items()
                }
                replaced[name] = other
                break
        else:
            replaced = _with_multiple(replaced, left, right, kept)
    return {
        name: TensorType(type_.dtype, tuple(dim.substitute(size, replaced) for size in type_.shape))
        if isinstance(type_, TensorType)
        else type_
        for name, type_ in inputs.items()
    }


def _with_multiple(
    replaced: dict[str, Size], left: Size, right: Size, kept: Collection[str]
) -> dict[str, Size]:
    """Sizes that were halved and doubled again meet if the input's has a power of 2 in it."""
    names = dim.symbols_of([left, right])
    if (
        left == right
        or len(names) != 1
        or not names.isdisjoint(kept)
        or dim.symbols_of([left]) != dim.symbols_of([right])
    ):
        return replaced
    (name,) = names
    for factor in _FACTORS:
        multiple = {name: dim.symbol(name) // factor * factor}
        if dim.substitute(left, multiple) == dim.substitute(right, multiple):
            return {
                key: dim.substitute(size, multiple) for key, size in replaced.items()
            } | multiple
    return replaced


def _is_likely(item: Requirement, size: Size) -> bool:
    """A sum of symbols, as a cache's length and the new tokens' are."""
    if isinstance(size, int):
        return item.relation is Relation.EQUAL and size > 0
    terms = dim.terms_of(size).items()
    return all(
        factor > 0 and all(atom.kind == "symbol" for atom in atoms) for atoms, factor in terms
    )


def _all_requirements(graph: Graph) -> Iterator[Requirement]:
    yield from graph.requirements
    for node in graph.nodes:
        for body in node.bodies.values():
            # A branch may be meant for sizes of its own.
            yield from (item for item in _all_requirements(body) if len(item.symbols) > 1)
