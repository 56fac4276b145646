"""An ONNX model to edit, whose large tensors stay where they are until it is loaded or written."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from emery.base.bit_packing import pack_fields
from emery.base.dtypes import U8, bit_width
from emery.base.errors import ModelError
from emery.formats.folders import SavedFolder
from emery.formats.in_memory import InMemoryOnnx
from emery.formats.locating import ModelSource, check_unedited, locate_model
from emery.formats.onnx import read_onnx
from emery.formats.onnx.tensors import TensorReader, element_code, element_type, tensors_in
from emery.formats.onnx.zero_copy import parse_model
from emery.formats.zero_copy import Payloads

ReadArray = Callable[[], np.ndarray]

# Smaller tensors stay in the message, where shape inference can read them.
_MIN_DETACHED_BYTES = 1024
# The operators through which a layer's weights may come.
CONSTANT_OPERATORS = ("Constant", "Identity", "Transpose", "Cast")


class EditableModel:
    """A `ModelProto` that is cheap to copy, because its large tensors are *detached*.

    Such a tensor is external data, whose location is the key of a function that gives its array.
    """

    def __init__(self, proto: onnx.ModelProto, readers: dict[str, ReadArray]) -> None:
        self.proto, self._readers = proto, readers

    @classmethod
    def read(cls, source: ModelSource) -> "EditableModel":
        files = check_unedited(locate_model(source))
        proto, payloads = read_onnx(files).message, Payloads()  # That says why a file is not ONNX.
        if files.contents is not None:
            proto, payloads = parse_model(files.contents)
        model, reader = cls(proto, {}), TensorReader(files)
        for tensor in tensors_in(proto):
            check_names(tensor.name)
            payload = payloads.of(tensor)
            if tensor.data_type == tensor.STRING:
                continue
            if payload is not None or byte_count(tensor) >= _MIN_DETACHED_BYTES:
                original = onnx.TensorProto()
                original.CopyFrom(tensor)
                read = functools.cache(functools.partial(reader.read, original, payload))
                dtype = element_type(tensor.data_type)
                tensor.CopyFrom(model.detached(tensor.name, dtype, original.dims, read))
            elif tensor.data_location == tensor.EXTERNAL:
                tensor.CopyFrom(numpy_helper.from_array(reader.read(tensor), tensor.name))
        return model

    def copy(self, proto: onnx.ModelProto | None = None) -> "EditableModel":
        """Return a copy, or a model of another message that has the same detached tensors."""
        copied = onnx.ModelProto()
        copied.CopyFrom(self.proto if proto is None else proto)
        return EditableModel(copied, self._readers.copy())

    def detached(
        self, name: str, dtype: np.dtype, shape: Sequence[int], read: ReadArray
    ) -> onnx.TensorProto:
        """Make a tensor whose elements `read` gives when they are needed."""
        tensor = onnx.TensorProto(name=name, data_type=element_code(dtype), dims=shape)
        tensor.data_location = tensor.EXTERNAL
        tensor.external_data.add(key="location", value=(key := str(len(self._readers))))
        self._readers[key] = read
        return tensor

    def detached_tensors(self) -> list[onnx.TensorProto]:
        return [tensor for tensor in tensors_in(self.proto) if is_detached(tensor)]

    def array(self, tensor: onnx.TensorProto) -> np.ndarray:
        if is_detached(tensor):
            return self._readers[tensor.external_data[0].value]()
        return TensorReader(SavedFolder({})).read(tensor)

    def raw_data(self, tensor: onnx.TensorProto) -> np.ndarray:
        """Return a tensor's bytes, as its file would hold them."""
        array = self.array(tensor)
        raw, width = array.reshape(-1).view(U8), bit_width(array.dtype)
        return pack_fields(raw, width) if width < 8 else raw

    def as_source(self) -> InMemoryOnnx:
        """Return the model in a form that `emery.load` reads in place."""
        data = {t.external_data[0].value: self.raw_data(t).data for t in self.detached_tensors()}
        return InMemoryOnnx("the model", self.proto.SerializeToString(), data)


def check_names(*names: str | bytes) -> None:
    """Protobuf gives a name that is not UTF-8 as bytes, and cannot write it to another message."""
    for name in names:
        if isinstance(name, bytes):
            raise ModelError(f"the name {name!r} is not UTF-8 text")


def is_detached(tensor: onnx.TensorProto) -> bool:
    return tensor.data_location == tensor.EXTERNAL and tensor.data_type != tensor.STRING


def byte_count(tensor: onnx.TensorProto) -> int:
    return -(-math.prod(tensor.dims) * bit_width(element_type(tensor.data_type)) // 8)


class GraphAdditions:
    """New nodes and initializers for a model, with names that it does not use yet.

    Initializers go in the main graph, where every subgraph sees them. The caller places the nodes.
    """

    def __init__(self, model: EditableModel) -> None:
        graph = model.proto.graph
        self.nodes: list[onnx.NodeProto] = []
        self._model = model
        self._taken = {*_names_in(graph), *(node.name for node in graph.node)}
        self._counters: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)

    def unique_name(self, stem: str) -> str:
        name = next(n for i in self._counters[stem] if (n := f"{stem}_{i}") not in self._taken)
        self._taken.add(name)
        return name

    def node(self, op_type: str, stem: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node, and return its name, which is also its output's and starts with `stem`.

        Inputs that are arrays become initializers.
        """
        names = [item if isinstance(item, str) else self.tensor(stem, item) for item in inputs]
        result = self.unique_name(f"{stem}_{op_type}")
        self.nodes.append(helper.make_node(op_type, names, [result], result, **attributes))
        return result

    def tensor(self, stem: str, elements: Any) -> str:
        """Add an initializer, and return its name."""
        array = np.asarray(elements)
        if array.nbytes >= _MIN_DETACHED_BYTES:
            return self.deferred_tensor(stem, array.dtype, array.shape, lambda: array)
        name = self.unique_name(stem)
        self._model.proto.graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def deferred_tensor(
        self, stem: str, dtype: np.dtype, shape: Sequence[int], read: ReadArray
    ) -> str:
        """Add an initializer that is computed only when it is needed, and return its name."""
        tensor = self._model.detached(self.unique_name(stem), dtype, shape, read)
        self._model.proto.graph.initializer.append(tensor)
        return tensor.name


def remove_unused_constants(graph: onnx.GraphProto, is_body: bool = False) -> None:
    """Remove the weights that nothing reads any more, and the nodes that prepared them."""
    used = {output.name for output in graph.output}
    for position, node in reversed([*enumerate(graph.node)]):
        if is_standard(node, *CONSTANT_OPERATORS) and used.isdisjoint(node.output):
            del graph.node[position]
            continue
        for body in bodies_of(node):
            remove_unused_constants(body, is_body=True)
            used.update(_names_in(body))
        used.update(node.input)
    if is_body:  # Its inputs are matched by position, so none may go.
        used.update(item.name for item in graph.input)
    unused = {tensor.name for tensor in graph.initializer} - used
    _remove_named(graph.input, unused)
    _remove_named(graph.initializer, unused)


def raise_ir_version(proto: onnx.ModelProto, version: int, original: int) -> None:
    """Before IR version 4 weights had to be inputs too, where later they would be overridable."""
    if original < 4:
        _remove_named(proto.graph.input, {tensor.name for tensor in proto.graph.initializer})
    proto.ir_version = max(proto.ir_version, version)


def _remove_named(items: Any, names: Container[str]) -> None:
    """Remove some of a graph's inputs or initializers."""
    for position, item in reversed([*enumerate(items)]):
        if item.name in names:
            del items[position]


def is_standard(node: onnx.NodeProto, *op_types: str) -> bool:
    return node.op_type in op_types and node.domain in ("", "ai.onnx")


def bodies_of(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [item.g for item in node.attribute if item.HasField("g")]


def _names_in(graph: onnx.GraphProto) -> Iterator[str]:
    """Yield the name of every tensor that a graph or its subgraphs mention."""
    for items in (graph.input, graph.output, graph.initializer):
        yield from (item.name for item in items)
    for node in graph.node:
        yield from (*node.output, *node.input)
        for body in bodies_of(node):
            yield from _names_in(body)
