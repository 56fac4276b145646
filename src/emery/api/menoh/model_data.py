"""A graph and its parameters, read from ONNX or built in code."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from types import NoneType
from typing import Any, Self

from numpy.typing import ArrayLike

from emery.api.arguments import checked_array, checked_name
from emery.api.menoh.profile_table import VariableProfileTable
from emery.base.errors import ModelError
from emery.formats.onnx import OnnxSource, SourceNode
from emery.formats.opening import ModelSource, open_onnx, pickle_source
from emery.formats.source import Declaration

# Nodes added to an empty graph have these opsets' meanings. They never change.
_OPSETS = {"": 21, "ai.onnx.ml": 5, "com.microsoft": 1}


class ModelData:
    """Models that were built from it keep the graph as it was then."""

    def __init__(self) -> None:
        self._start_from(OnnxSource(opsets=_OPSETS))
        self._origin: Callable[[], Any] = NoneType
        self._edits: list[tuple[str, tuple, dict[str, Any]]] = []  # What a pickle does again.

    @classmethod
    def from_onnx(cls, path: str | os.PathLike[str]) -> Self:
        if not isinstance(path, str | os.PathLike):
            raise ModelError(f"a path is needed, not {type(path).__name__}")
        return cls()._read(path)

    @classmethod
    def from_onnx_bytes(cls, data: bytes | bytearray | memoryview) -> Self:
        if not isinstance(data, bytes | bytearray | memoryview):
            raise ModelError(f"bytes are needed, not {type(data).__name__}")
        return cls()._read(bytes(data))

    def add_parameter(self, name: str, array: ArrayLike) -> Self:
        """Store a copy of `array`."""
        self._check_new([checked_name(name)])
        stored = checked_array(name, array).copy()
        self._defined.add(name)
        self._parameters[name] = lambda: stored
        self._edits.append(("add_parameter", (name, stored), {}))
        return self

    def add_node(
        self, op_type: str, inputs: Iterable[str], outputs: Iterable[str], **attributes: Any
    ) -> Self:
        """Add an ONNX operator, or `domain.Name` of a registered one. "" omits an input.

        Nodes may come in any order. A name that nothing defines is an input of the graph.
        """
        domain, _, op_type = checked_name(op_type).rpartition(".")
        reads, writes = (
            tuple(checked_name(name, may_be_empty=True) for name in _as_names(names))
            for names in (inputs, outputs)
        )
        results = [name for name in writes if name]
        if not results:
            raise ModelError(f"a {op_type!r} node needs an output")
        self._check_new(results)
        self._defined.update(results)
        kept = copy.deepcopy(attributes)
        self._nodes.append(SourceNode(op_type, domain, results[0], reads, writes, kept.copy))
        self._edits.append(("add_node", (f"{domain}.{op_type}".lstrip("."), reads, writes), kept))
        return self

    def optimize(self, table: VariableProfileTable) -> Self:
        """Drop the nodes and parameters that the table's outputs do not need."""
        return self._keep(list(table._inputs), list(table._outputs))

    def __getstate__(self) -> tuple[Any, list]:
        return self._origin(), self._edits

    def __setstate__(self, state: tuple[Any, list]) -> None:
        origin, edits = state
        ModelData.__init__(self)
        if origin is not None:
            self._read(origin)
        for method, arguments, attributes in edits:
            getattr(self, method)(*arguments, **attributes)

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(
            (name, item.copy() if isinstance(item, list | dict | set) else item)
            for name, item in vars(self).items()
        )
        return twin

    def _read(self, source: ModelSource) -> Self:
        self._origin = pickle_source(source, opened := open_onnx(source))
        return self._start_from(opened)

    def _keep(self, inputs: list[str], outputs: list[str]) -> Self:
        source = self._snapshot()
        nodes = source.schedule(outputs)
        kept = {name for node in nodes for name in node.reads}.union(outputs, inputs)

        def pruned(items: dict[str, Any]) -> dict[str, Any]:
            return {name: item for name, item in items.items() if name in kept}

        smaller = replace(
            source,
            nodes=nodes,
            stored=pruned(source.stored),
            inputs=pruned(source.inputs),
            optional_inputs=pruned(source.optional_inputs),
            outputs=outputs,
        )
        self._edits.append(("_keep", (inputs, outputs), {}))
        return self._start_from(smaller)

    def _start_from(self, source: OnnxSource) -> Self:
        self._base = source
        self._nodes: list[SourceNode] = []
        self._parameters: dict[str, Any] = {}
        self._defined: set[str] = set()
        return self

    def _check_new(self, names: list[str]) -> None:
        for position, name in enumerate(names):
            if name in self._defined or self._base.defines(name) or name in names[:position]:
                raise ModelError(f"the name {name!r} is defined twice")

    def _snapshot(self) -> OnnxSource:
        base = self._base
        read = dict.fromkeys(name for node in self._nodes for name in node.inputs if name)
        free = (name for name in read if name not in self._defined and not base.defines(name))
        unread = [
            name for node in self._nodes for name in node.outputs if name and name not in read
        ]
        return replace(
            base,
            nodes=base.nodes + self._nodes,
            stored=base.stored | self._parameters,
            inputs=base.inputs | dict.fromkeys(free, Declaration(None, None)),
            outputs=base.outputs + unread,
        )


def _as_names(names: Any) -> Iterable[Any]:
    return names if isinstance(names, Iterable) and not isinstance(names, str) else [names]


ModelData.__module__ = "emery"  # Pickles name it, so they must use the name that is promised.


def snapshot_of(model_data: Any) -> OnnxSource:
    if not isinstance(model_data, ModelData):
        raise ModelError(f"a ModelData is needed, not {type(model_data).__name__}")
    return model_data._snapshot()
