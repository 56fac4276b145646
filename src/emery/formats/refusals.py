"""The limits and the errors that all front ends share."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeVar

from emery.base.errors import LimitError, UnsupportedOperatorError, list_names
from emery.base.toposort import topological_order

Function = TypeVar("Function", bound=Hashable)

MAX_NESTING = 32
# Functions and subgraphs that call each other twice over can stand for any number of nodes.
MAX_INLINED_NODES = 2_000_000


def missing_operators(nodes_by_kind: Mapping[str, Sequence[str]]) -> UnsupportedOperatorError:
    """The kinds are shown as they are, so the caller quotes any that a file spelled."""
    lines = (f"\n  {kind} in {list_names(names)}" for kind, names in nodes_by_kind.items())
    return UnsupportedOperatorError(f"these operators are not supported:{''.join(lines)}")


def check_nesting(depth: int, what: str) -> None:
    if depth > MAX_NESTING:
        raise LimitError(f"{what} are nested over {MAX_NESTING} deep")


def check_inlined(count: int) -> None:
    if count > MAX_INLINED_NODES:
        raise LimitError(f"the model's functions stand for over {MAX_INLINED_NODES:,} nodes")


def all_called(
    calls: Sequence[Function], survey: Callable[[Function], tuple[int, Sequence[Function]]]
) -> list[Function]:
    """Those that `calls` lead to, unless they stand for too many nodes.

    `survey` gives a function's own count of nodes, and the calls that it makes.
    """
    surveyed, sizes = functools.cache(survey), dict[Function, int]()
    for function in topological_order(dict.fromkeys(calls), lambda item: surveyed(item)[1]):
        count, callees = surveyed(function)
        sizes[function] = count + sum(sizes[callee] for callee in callees)
        check_inlined(sizes[function])
    check_inlined(sum(sizes[function] for function in calls))
    return list(sizes)
