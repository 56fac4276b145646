"""Resolve ONNX nodes to operators or functions, and check that all of them are supported."""

from collections.abc import Iterable, Iterator, Mapping

from emery.base.errors import ModelError
from emery.formats.checks import reachable_functions, unsupported_operators_error
from emery.formats.onnx import adapters
from emery.formats.onnx.graphs import Functions, SourceFunction, SourceNode
from emery.ops import OPERATORS, custom_name

# The prefix that each domain's operators have in the operator registry.
DOMAIN_PREFIXES = {
    "": "",
    "ai.onnx.ml": "ml:",
    "ai.onnx.preview": "preview:",
    "ai.onnx.preview.training": "training:",
    "com.microsoft": "microsoft:",
}


def canonical_domain(domain: str) -> str:
    """Return "" for the default domain, which has two names."""
    return "" if domain == "ai.onnx" else domain


def resolve_operator(node: SourceNode, functions: Functions) -> SourceFunction | str:
    """Return the function that a node calls, or the name of its operator in the registry.

    A user's custom operator takes precedence, so that no later addition to Emery can displace it.
    """
    domain, custom = canonical_domain(node.domain), custom_name(node.domain, node.op_type)
    if custom in OPERATORS:
        return custom
    if function := functions.get((domain, node.op_type, node.overload)):
        return function
    may_be_builtin = domain in DOMAIN_PREFIXES and node.op_type.isidentifier()
    builtin = DOMAIN_PREFIXES[domain] + node.op_type if may_be_builtin else custom
    return builtin if not domain or adapters.is_supported(builtin) else custom


def check_supported(
    nodes: Iterable[SourceNode], opsets: Mapping[str, int], functions: Functions
) -> None:
    """Raise one error that lists all unsupported operators, in subgraphs and functions too."""
    missing: dict[str, list[str]] = {}
    resolved: dict[tuple[str, str, str], tuple[SourceFunction | str, bool]] = {}

    def scan(nodes: Iterable[SourceNode]) -> tuple[int, list[SourceFunction]]:
        count, called = 0, []
        for node in _walk_nodes(nodes):
            count += 1
            if (key := (node.domain, node.op_type, node.overload)) not in resolved:
                target = resolve_operator(node, functions)
                resolved[key] = target, isinstance(target, str) and adapters.is_supported(target)
            target, is_supported = resolved[key]
            if isinstance(target, SourceFunction):
                called.append(target)
            elif not is_supported:
                missing.setdefault(repr(target), []).append(node.name)
            elif target == node.op_type and opsets.get("", 0) < 1 and not functions:
                raise ModelError("the model imports no version of the default operator set")
        return count, called

    _, calls = scan(nodes)
    reachable_functions(calls, lambda called: scan(called.body.schedule(called.body.outputs)))
    if missing:
        raise unsupported_operators_error(missing)


def _walk_nodes(nodes: Iterable[SourceNode]) -> Iterator[SourceNode]:
    """Yield `nodes` and, recursively, the live nodes of their subgraphs."""
    for node in nodes:
        yield node
        for graph in node.subgraphs.values():
            yield from _walk_nodes(graph.schedule(graph.outputs))
