"""A graph as DOT text, or laid out by Graphviz as SVG."""

from collections.abc import Iterator
from pathlib import Path

from emery.base.atomic_files import replacing
from emery.base.display import printable
from emery.base.errors import BackendError, Error, LimitError
from emery.ir.graph import Graph, Node, Value

MOST_LAID_OUT = 5000
_MOST_WITH_CURVES = 400  # Beyond this many nodes, Graphviz is told to hurry.
_LINE_LENGTH, _MOST_LINES = 56, 6
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
_END_STYLE = 'shape=ellipse, fillcolor="#fdf0dd"'


def check_drawing_path(path: Path) -> None:
    if path.suffix.lower() not in (".svg", ".dot", ".gv"):
        raise Error(f"a drawing is a .svg or .dot file, not {str(path)!r}")


def save_drawing(graph: Graph, path: Path) -> None:
    numbers: dict[Node | Value, int] = {}
    lines = list(_statements(graph, numbers))
    hurry = "splines=line, nslimit=1, nslimit1=1, mclimit=0.1" * (len(numbers) > _MOST_WITH_CURVES)
    style = (
        'shape=box, style="rounded,filled", fillcolor="#e8f0fa", fontname=Helvetica, fontsize=10'
    )
    text = "\n".join([f"digraph {{ graph [{hurry}]; node [{style}];", *lines, "}\n"])
    contents = _laid_out(text, len(numbers)) if path.suffix.lower() == ".svg" else text.encode()
    with replacing(path) as partial:
        partial.write_bytes(contents)


def _laid_out(text: str, count: int) -> bytes:
    if count > MOST_LAID_OUT:
        raise LimitError(
            f"the graph has {count} nodes, and at most {MOST_LAID_OUT} are laid out; "
            "write a .dot file, or draw a part with --output"
        )
    try:
        import pygraphviz
    except ImportError:
        raise BackendError("SVG needs the extra `draw`: pip install 'pygraphviz>=2'") from None
    return pygraphviz.AGraph(string=text).draw(format="svg", prog="dot")


def _statements(graph: Graph, numbers: dict[Node | Value, int]) -> Iterator[str]:
    """Items are known by number, so names appear only inside labels."""

    def number(item: Node | Value) -> int:
        return numbers.setdefault(item, len(numbers))

    for value in graph.inputs:
        yield f"{number(value)} [label={_label(value.name, str(value.type))}, {_END_STYLE}];"
    for node in graph.nodes:
        types = ", ".join(str(value.type) for value in node.outputs)
        yield f"{number(node)} [label={_label(node.op.name, types, *node.origins)}];"
        for value in dict.fromkeys(node.operands):
            if not value.is_constant:
                yield f"{number(value.producer or value)} -> {number(node)};"
        for name, body in node.bodies.items():
            first = len(numbers)
            yield f"subgraph cluster{first} {{ label={_label(name)};"
            yield from _statements(body, numbers)
            yield "}"
            yield f"{number(node)} -> {first} [style=dashed];"
    for name, value in graph.outputs.items():
        end = number(Value(name, value.dtype, value.shape))
        yield f"{end} [label={_label(name)}, {_END_STYLE}];"
        if not value.is_constant:
            yield f"{number(value.producer or value)} -> {end};"


def _label(*texts: str) -> str:
    """Long names are told apart by their ends."""
    shown = [*texts[: _MOST_LINES - 1], "…"] if len(texts) > _MOST_LINES else texts
    whole = map(printable, shown)
    lines = (line if len(line) <= _LINE_LENGTH else f"…{line[-_LINE_LENGTH:]}" for line in whole)
    return '"' + "\\n".join(line.translate(_ESCAPES) for line in lines) + '"'
