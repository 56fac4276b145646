"""Draw a graph as DOT text, or as SVG through Graphviz."""

from collections.abc import Iterator
from pathlib import Path

from emery.base.atomic_files import replace_atomically
from emery.base.display import printable
from emery.base.errors import Error, LimitError
from emery.base.extras import requiring_extra
from emery.ir.graph import Graph, Node, Value

MAX_SVG_NODES = 5000
_MAX_NODES_WITH_SPLINES = 400  # Larger graphs get straight edges and a faster layout.
_MAX_LINE_LENGTH, _MAX_LINES = 56, 6
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
_FAST_LAYOUT = "splines=line, nslimit=1, nslimit1=1, mclimit=0.1"
_NODE_STYLE = (
    'shape=box, style="rounded,filled", fillcolor="#e8f0fa", fontname=Helvetica, fontsize=10'
)
_IO_STYLE = 'shape=ellipse, fillcolor="#fdf0dd"'


def check_drawing_path(path: Path) -> None:
    if path.suffix.lower() not in (".svg", ".dot", ".gv"):
        raise Error(f"a drawing is a .svg or .dot file, not {str(path)!r}")


def save_drawing(graph: Graph, path: Path) -> None:
    """Write the graph as SVG or DOT, according to the path's suffix."""
    numbers: dict[Node | Value, int] = {}
    lines = list(_statements(graph, numbers))
    layout = _FAST_LAYOUT if len(numbers) > _MAX_NODES_WITH_SPLINES else ""
    text = "\n".join([f"digraph {{ graph [{layout}]; node [{_NODE_STYLE}];", *lines, "}\n"])
    contents = _render_svg(text, len(numbers)) if path.suffix.lower() == ".svg" else text.encode()
    with replace_atomically(path) as partial:
        partial.write_bytes(contents)


def _render_svg(text: str, count: int) -> bytes:
    if count > MAX_SVG_NODES:
        raise LimitError(
            f"the graph has {count} nodes, and at most {MAX_SVG_NODES} are laid out; "
            "write a .dot file, or draw a part with --output"
        )
    with requiring_extra("draw", "SVG"):
        import pygraphviz
    return pygraphviz.AGraph(string=text).draw(format="svg", prog="dot")


def _statements(graph: Graph, numbers: dict[Node | Value, int]) -> Iterator[str]:
    """Yield DOT statements, numbering the items so that names appear only inside labels."""

    def number(item: Node | Value) -> int:
        return numbers.setdefault(item, len(numbers))

    for value in graph.inputs:
        yield f"{number(value)} [label={_label(value.name, str(value.type))}, {_IO_STYLE}];"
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
        yield f"{end} [label={_label(name)}, {_IO_STYLE}];"
        if not value.is_constant:
            yield f"{number(value.producer or value)} -> {end};"


def _label(*texts: str) -> str:
    """Build a quoted DOT label. A long line keeps its end, which is where names tend to differ."""
    shown = [*texts[: _MAX_LINES - 1], "…"] if len(texts) > _MAX_LINES else texts
    printables = map(printable, shown)
    lines = (
        line if len(line) <= _MAX_LINE_LENGTH else f"…{line[-_MAX_LINE_LENGTH:]}"
        for line in printables
    )
    return '"' + "\\n".join(line.translate(_ESCAPES) for line in lines) + '"'
