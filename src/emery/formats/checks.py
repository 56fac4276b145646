"""Checks that all front ends share: nesting depth, inlined size and unsupported operators."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeVar

from emery.base.errors import LimitError, UnsupportedOperatorError, list_names
from emery.base.toposort import topological_order

Function = TypeVar("Function", bound=Hashable)

MAX_NESTING = 32
# Functions or subgraphs that each call the next twice expand to exponentially many nodes.
MAX_INLINED_NODES = 2_000_000


def unsupported_operators_error(
    nodes_by_op_type: Mapping[str, Sequence[str]],
) -> UnsupportedOperatorError:
    """Build the error that lists all unsupported operators, with the nodes that use them.

    The keys are printed as they are, so the caller must quote any that come from a file.
    """
    lines = (f"\n  {op_type} in {list_names(names)}" for op_type, names in nodes_by_op_type.items())
    return UnsupportedOperatorError(f"these operators are not supported:{''.join(lines)}")


def check_nesting(depth: int, what: str) -> None:
    if depth > MAX_NESTING:
        raise LimitError(f"{what} are nested over {MAX_NESTING} deep")


def check_inlined_nodes(count: int) -> None:
    """Limit a node count: a predicted one, or a graph's next serial number as it is built."""
    if count > MAX_INLINED_NODES:
        raise LimitError(f"the model's functions expand to over {MAX_INLINED_NODES:,} nodes")


def reachable_functions(
    calls: Sequence[Function], scan: Callable[[Function], tuple[int, Sequence[Function]]]
) -> list[Function]:
    """Return the functions reachable from `calls`, or raise if they would inline too many nodes.

    `scan` returns a function's own node count and the calls that it makes.
    """
    cached_scan, sizes = functools.cache(scan), dict[Function, int]()
    for function in topological_order(dict.fromkeys(calls), lambda item: cached_scan(item)[1]):
        count, callees = cached_scan(function)
        sizes[function] = count + sum(sizes[callee] for callee in callees)
        check_inlined_nodes(sizes[function])
    check_inlined_nodes(sum(sizes[function] for function in calls))
    return list(sizes)
