"""Choose the tensors on which the error is measured, in a model that selects, as a detector does.

After NMS or TopK, the least change of a score can reorder or resize the results, so their
differences say nothing. Each tensor that depends on a layer is therefore given a *stage*. It is
even where the tensor is a continuous function of the layers before it, becomes odd at a selection,
and even again at the next layer. The error is measured where an even stage ends.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

import numpy as np
from onnx import TensorProto, helper

from emery.formats.onnx.graphs import SourceGraph, SourceNode
from emery.formats.onnx.resolution import canonical_domain
from emery.formats.onnx.source import OnnxSource
from emery.formats.onnx.tensors import element_code
from emery.tools.quantization.editing import EditableModel, GraphAdditions

_SELECTIONS = ("NonMaxSuppression", "TopK", "NonZero", "Compress", "Unique")
# These are discontinuous too, but their results stay in place, and many activations use them.
_STEP_FUNCTIONS = (
    *("Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal", "IsInf", "IsNaN"),
    *("ArgMax", "ArgMin", "Hardmax", "Floor", "Ceil", "Round", "Sign"),
)
_SIZE_READERS = ("Shape", "Size")
_SEQUENCE_MAKERS = ("SplitToSequence", "SequenceConstruct", "SequenceInsert")
_VIEWS = ("Gather", "Slice", "Split", "Reshape", "Squeeze", "Unsqueeze", "Transpose", "Identity")
_FLOAT_CODES = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)


class Cut(NamedTuple):
    """Where a model with selections is measured.

    Attributes:
        groups: the tensors to measure. Those of one group, such as each class's slice of the
            scores, count as one.
        names: the name to report for each group.
        pinned: the results of selections that those tensors depend on. They are taken from the
            float model, so that the later layers of both models work on the same proposals.
    """

    groups: list[list[str]]
    names: tuple[str, ...]
    pinned: list[str]

    @property
    def tensors(self) -> list[str]:
        return [name for group in self.groups for name in group]


def find_cut(source: OnnxSource, layers: Collection[SourceNode]) -> Cut | None:
    """Return where to measure, or None if no selection depends on the layers."""
    nodes = source.schedule(source.outputs)
    dependent = _stages(nodes, layers, ())
    others = [node for node in nodes if node not in layers]
    selections = {node for node in others if _selects(node, dependent.keys(), source)}
    if not selections:
        return None
    ends = [*source.outputs, *(name for node in selections for name in node.consumed_names)]
    after_layers = _ancestors(source, ends, lambda node: node not in layers, _values_read)
    selections |= set(filter(_is_step_function, after_layers))
    stages = _stages(nodes, layers, selections)
    selections = {node for node in selections if not stages.keys().isdisjoint(node.outputs)}

    def is_selected(node: SourceNode) -> bool:
        return any(stages.get(name, 0) % 2 for name in node.outputs)

    # What is only gathered for a later layer, as by RoiAlign, shows in that layer's error.
    ends = [*source.outputs, *(name for node in selections for name in node.outputs)]
    selecting = _ancestors(
        source, ends, lambda n: is_selected(n) or n.op_type in _SEQUENCE_MAKERS, _values_read
    )
    readers: dict[str, set[tuple[str, int]]] = {name: set() for name in source.outputs}
    for node in (node for node in nodes if node in selecting):
        for position, name in enumerate(_values_read(node)):
            readers.setdefault(name, set()).add((node.op_type, position))
    groups: dict[tuple[str, object], list[str]] = {}
    for name, uses in readers.items():
        if name in stages and source.producers[name] not in selecting:
            key = (_viewed(source, name), frozenset(uses)) if uses else (name, None)
            groups.setdefault(key, []).append(name)
    names = (group[0] if len(group) == 1 else whole for (whole, _), group in groups.items())
    cut = Cut([*groups.values()], tuple(dict.fromkeys(names)), [])
    needed = _ancestors(
        source, cut.tensors, lambda n: n not in selections, lambda n: n.consumed_names
    )
    read = {name for node in needed for name in node.consumed_names}
    return cut._replace(pinned=sorted(n for n in read if source.producers.get(n) in selections))


def _values_read(node: SourceNode) -> list[str]:
    return [] if node.op_type in _SIZE_READERS else node.consumed_names


def _stages(
    nodes: Iterable[SourceNode], layers: Collection[SourceNode], selections: Collection[SourceNode]
) -> dict[str, int]:
    stages: dict[str, int] = {}
    for node in nodes:
        stage = max((stages[name] for name in _values_read(node) if name in stages), default=None)
        if node in layers:
            stage = stage + stage % 2 if stage else 0
        if stage is not None:
            stages |= dict.fromkeys(filter(None, node.outputs), stage | (node in selections))
    return stages


def _selects(node: SourceNode, dependent: Collection[str], source: OnnxSource) -> bool:
    """Whether a node, or one in its bodies, is a selection that reads a dependent tensor."""
    if not any(name in dependent for name in _values_read(node)):
        return False
    bodies = [*node.subgraphs.values()]
    if function := source.functions.get(
        (canonical_domain(node.domain), node.op_type, node.overload)
    ):
        bodies.append(function.body)
    for body in bodies:
        inner = {*body.inputs, *(name for name in body.captures if name in dependent)}
        for item in body.schedule(body.outputs):
            if _selects(item, inner, source):
                return True
            if not inner.isdisjoint(_values_read(item)):
                inner.update(item.outputs)
    return node.op_type in _SELECTIONS


def _is_step_function(node: SourceNode) -> bool:
    if node.op_type == "Cast":
        return node.read_attributes().get("to") not in _FLOAT_CODES
    return node.op_type in _STEP_FUNCTIONS


def _ancestors(
    graph: SourceGraph,
    names: Iterable[str],
    passes: Callable[[SourceNode], bool],
    inputs_of: Callable[[SourceNode], list[str]],
) -> set[SourceNode]:
    """Return the nodes that lead to some tensors, by way of nodes that all pass a test."""
    found, pending = set(), list(names)
    while pending:
        node = graph.producers.get(pending.pop())
        if node and node not in found and passes(node):
            found.add(node)
            pending += inputs_of(node)
    return found


def _viewed(graph: SourceGraph, name: str) -> str:
    """Return the tensor that this one is a part or a rearrangement of, or else itself."""
    while (node := graph.producers.get(name)) and node.op_type in _VIEWS:
        name = node.inputs[0]
    return name


def apply_cut(
    model: EditableModel, cut: Cut, pins: Mapping[str, list[np.ndarray]]
) -> EditableModel:
    """Return a model whose outputs are the measured tensors, and that takes `pins` as inputs.

    `pins` has each one's value for every sample, which shows the sizes that never vary.
    """
    result = model.copy()
    graph, added = result.proto.graph, GraphAdditions(result)
    for node in graph.node:
        node.output[:] = [added.unique_name(n) if n in pins else n for n in node.output]
    for name, arrays in pins.items():
        shapes = {x.shape for x in arrays}
        shape = None
        if len(set(map(len, shapes))) == 1:
            axes = zip(*shapes, strict=True)
            shape = [sizes[0] if len({*sizes}) == 1 else None for sizes in axes]
        graph.input.append(
            helper.make_tensor_value_info(name, element_code(arrays[0].dtype), shape)
        )
    graph.ClearField("output")
    for name in cut.tensors:
        graph.output.add(name=name)
    return result
