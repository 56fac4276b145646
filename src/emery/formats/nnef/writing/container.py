"""Write a whole graph, as a folder or an archive."""

import io
import tarfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from emery.base.atomic_files import replace_atomically
from emery.base.errors import Error, UnsupportedOperatorError, list_names
from emery.formats.nnef.tensors import serialize_tensor
from emery.formats.nnef.writing.decomposition import decompose, has_static_shapes
from emery.formats.nnef.writing.nodes import write_node
from emery.formats.nnef.writing.text import GraphText, nnef_type_name
from emery.ir.graph import Graph
from emery.ir.rewrite import rewrite

_TAR_MODES: dict[str, Any] = {".tar": "w", ".tgz": "w:gz", ".tar.gz": "w:gz", ".nnef": None}


def write_nnef(graph: Graph, path: Path) -> tuple[dict[str, str], dict[str, str]]:
    """Write a graph with static input shapes. Return the identifiers of its inputs and outputs."""
    suffix = next((suffix for suffix in _TAR_MODES if path.name.lower().endswith(suffix)), None)
    if suffix is None:
        raise Error(f"{str(path)!r} must end in one of {list_names(_TAR_MODES)}")
    rewrite(graph, [decompose])
    text = GraphText()
    inputs = {value.name: text.new_name(value.name) for value in graph.inputs}
    outputs = {name: text.new_name(name) for name in graph.outputs}
    _write_graph(text, graph, inputs, outputs)
    header = f"graph network({', '.join(inputs.values())}) -> ({', '.join(outputs.values())})"
    document = "\n".join(["version 1.0;", "", header, "{", *text.lines, "}", ""])

    def files() -> Iterator[tuple[str, bytes]]:
        yield "graph.nnef", document.encode()
        yield from (
            (f"{name}.dat", serialize_tensor(array)) for name, array in text.variables.items()
        )

    with replace_atomically(path) as partial:
        _write_files(files(), partial, _TAR_MODES[suffix])
    return inputs, outputs


def _write_graph(
    text: GraphText, graph: Graph, inputs: dict[str, str], outputs: dict[str, str]
) -> None:
    """Write all nodes, or raise one error that lists everything NNEF cannot express."""
    problems: dict[str, dict[str, None]] = {}

    @contextmanager
    def collect_problem(kind: str, name: str) -> Iterator[None]:
        try:
            yield
        except UnsupportedOperatorError as error:
            problems.setdefault(f"{kind} {error}".strip(), {})[name] = None

    for value in graph.inputs:
        text.names[value] = name = inputs[value.name]
        with collect_problem("an input", value.name):
            text.assign(
                name, "external", type_name=nnef_type_name(value.dtype), shape=list(value.shape)
            )
    for node in graph.nodes:
        text.names |= dict.fromkeys(node.outputs, "missing")  # Lets writing go on after a problem.
        if not has_static_shapes(node.operands):
            continue  # The node that made the sizes dynamic is already reported.
        with collect_problem(node.op.name, node.origins[-1] if node.origins else node.output.name):
            text.names[node.output] = write_node(text, node)
    for name, value in graph.outputs.items():
        with collect_problem("an output", name):
            if has_static_shapes([value]):
                text.reshape(text.tensor(value), value.rank, value.shape, outputs[name])
    if not graph.inputs:
        problems["a graph without inputs"] = dict.fromkeys(outputs)
    if problems:
        lines = (f"\n  {kind} in {list_names(names)}" for kind, names in problems.items())
        raise UnsupportedOperatorError(f"standard NNEF cannot express:{''.join(lines)}")


def _write_files(files: Iterable[tuple[str, bytes]], path: Path, tar_mode: Any) -> None:
    if not tar_mode:
        path.mkdir()
        for name, contents in files:
            (path / name).write_bytes(contents)
        return
    with tarfile.open(path, tar_mode) as archive:
        for name, contents in files:
            member = tarfile.TarInfo(name)
            member.size = len(contents)
            archive.addfile(member, io.BytesIO(contents))
