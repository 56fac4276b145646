"""Merge the input symbols that a graph treats as equal, for a speculative plan to rely on."""

from collections.abc import Collection, Iterator, Mapping

from emery.base import dim
from emery.base.dim import Size
from emery.base.guards import Relation, Requirement
from emery.base.types import TensorType, Type
from emery.ir.graph import Graph

_POWERS_OF_TWO = (2, 4, 8, 16, 32, 64, 128)


def merge_symbols(
    inputs: Mapping[str, Type], graph: Graph, protected: Collection[str], has_placeholders: bool
) -> dict[str, Type]:
    """Replace each symbol in the input types by the size that it must equal, or broadcasts with.

    Symbols in `protected` are never replaced. `has_placeholders` is for a merged decoder.
    """
    input_sizes = (size for type_ in inputs.values() for size in type_.shape)
    input_symbols = set(map(dim.symbol_name, input_sizes)) - {None}
    replacements: dict[str, Size] = {}
    for requirement in _all_requirements(graph, has_placeholders):
        if requirement.relation is Relation.AT_LEAST or not requirement.symbols <= input_symbols:
            continue
        left, right = (
            dim.substitute(side, replacements) for side in (requirement.left, requirement.right)
        )
        for side, other in ((right, left), (left, right)):
            name = dim.symbol_name(side)
            if (
                name
                and name not in {*protected, *dim.symbols_of([other])}
                and _is_likely_equal(requirement, other)
            ):
                replacements = {
                    key: dim.substitute(size, {name: other}) for key, size in replacements.items()
                }
                replacements[name] = other
                break
        else:  # Neither side is a symbol that can be replaced.
            replacements = _speculate_multiple(replacements, left, right, protected)
    return {
        name: TensorType(
            type_.dtype, tuple(dim.substitute(size, replacements) for size in type_.shape)
        )
        if isinstance(type_, TensorType)
        else type_
        for name, type_ in inputs.items()
    }


def _speculate_multiple(
    replacements: dict[str, Size], left: Size, right: Size, protected: Collection[str]
) -> dict[str, Size]:
    """Speculate that a symbol is a multiple of a power of two, if that makes two sizes equal.

    This is the case where an axis was halved and then doubled again.
    """
    names = dim.symbols_of([left, right])
    if (
        left == right
        or len(names) != 1
        or not names.isdisjoint(protected)
        or dim.symbols_of([left]) != dim.symbols_of([right])
    ):
        return replacements
    (name,) = names
    for factor in _POWERS_OF_TWO:
        multiple = {name: dim.symbol(name) // factor * factor}
        if dim.substitute(left, multiple) == dim.substitute(right, multiple):
            return {
                key: dim.substitute(size, multiple) for key, size in replacements.items()
            } | multiple
    return replacements


def _is_likely_equal(requirement: Requirement, size: Size) -> bool:
    """Whether to speculate that the symbol on one side of a requirement equals the other, `size`.

    A constant must be positive and be required exactly, not by broadcasting. Otherwise the size
    must be a sum of products of symbols with positive factors, such as a KV cache's length plus the
    number of new tokens.
    """
    if isinstance(size, int):
        return requirement.relation is Relation.EQUAL and size > 0
    terms = dim.terms_of(size).items()
    return all(
        factor > 0 and all(atom.kind == "symbol" for atom in atoms) for atoms, factor in terms
    )


def _all_requirements(graph: Graph, has_placeholders: bool) -> Iterator[Requirement]:
    """Yield the requirements of a graph, and those of its bodies that relate several symbols."""
    yield from graph.requirements
    for node in graph.nodes:
        by_body = [list(_all_requirements(body, has_placeholders)) for body in node.bodies.values()]
        # A caller who chooses the branch feeds what that one needs, such as an empty KV cache.
        if has_placeholders and node.op.name == "IfThenElse" and node.operands[0] in graph.inputs:
            first, second = by_body[0], set(by_body[1])
            by_body = [[requirement for requirement in first if requirement in second]]
        # Skip those on a single symbol, since a branch may run only for certain sizes.
        yield from (item for items in by_body for item in items if len(item.symbols) > 1)
