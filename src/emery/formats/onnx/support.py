"""Which operator a node means, and whether all that a model needs is there."""

from collections.abc import Iterable, Iterator, Mapping

from emery.base.errors import ModelError
from emery.formats.onnx import versions
from emery.formats.onnx.graphs import Functions, SourceFunction, SourceNode
from emery.formats.refusals import all_called, missing_operators
from emery.ops import OPERATORS, custom_name

# How the operator table spells each domain.
PREFIXES = {
    "": "",
    "ai.onnx.ml": "ml:",
    "ai.onnx.preview": "preview:",
    "ai.onnx.preview.training": "training:",
    "com.microsoft": "microsoft:",
}


def plain_domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def meaning_of(node: SourceNode, functions: Functions) -> SourceFunction | str:
    """A user's operator comes first, so that no later addition to Emery can displace it."""
    domain, custom = plain_domain(node.domain), custom_name(node.domain, node.op_type)
    if custom in OPERATORS:
        return custom
    if function := functions.get((domain, node.op_type, node.overload)):
        return function
    is_plain = domain in PREFIXES and node.op_type.isidentifier()
    own = PREFIXES[domain] + node.op_type if is_plain else custom
    return own if not domain or versions.is_supported(own) else custom


def check_supported(
    nodes: Iterable[SourceNode], opsets: Mapping[str, int], functions: Functions
) -> None:
    """List all missing operators at once, in subgraphs and in functions too."""
    missing: dict[str, list[str]] = {}

    def survey(nodes: Iterable[SourceNode]) -> tuple[int, list[SourceFunction]]:
        count, called = 0, []
        for node in _with_nested(nodes):
            count, meaning = count + 1, meaning_of(node, functions)
            if isinstance(meaning, SourceFunction):
                called.append(meaning)
            elif not versions.is_supported(meaning):
                missing.setdefault(repr(meaning), []).append(node.name)
            elif meaning == node.op_type and opsets.get("", 0) < 1 and not functions:
                raise ModelError("the model imports no version of the default operator set")
        return count, called

    all_called(survey(nodes)[1], lambda called: survey(called.body.schedule(called.body.outputs)))
    if missing:
        raise missing_operators(missing)


def _with_nested(nodes: Iterable[SourceNode]) -> Iterator[SourceNode]:
    for node in nodes:
        yield node
        for graph in node.subgraphs.values():
            yield from _with_nested(graph.schedule(graph.outputs))
