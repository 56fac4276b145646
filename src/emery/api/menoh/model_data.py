"""A graph and its parameters (initializers), read from ONNX or built in code."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, Self

from numpy.typing import ArrayLike

from emery.api.arguments import validate_array, validate_name
from emery.api.menoh.profile_table import VariableProfileTable
from emery.base.errors import ModelError
from emery.formats.locating import ModelSource, check_unedited, locate_model
from emery.formats.model_files import ModelFiles
from emery.formats.onnx import OnnxSource, SourceNode, read_onnx
from emery.formats.saved_models import SavedIndex
from emery.formats.source import Declaration
from emery.loading.origin import Origin

# The opsets of a graph that starts empty. They must never change.
_OPSETS = {"": 21, "ai.onnx.ml": 5, "com.microsoft": 1}


class ModelData:
    """A graph and its parameters, which can be read from ONNX, built in code, or both.

    `ModelData()` is an empty graph. Changes do not affect models already built from it.
    """

    def __init__(self) -> None:
        self._start_from(OnnxSource(opsets=_OPSETS))
        self._files: ModelFiles | None = None
        # The calls that unpickling replays: a method's name, its arguments and its keywords.
        # Pickles and saved models hold these names, `_keep` included, so they cannot change.
        self._edits: list[tuple[str, tuple, dict[str, Any]]] = []

    @classmethod
    def from_onnx(cls, path: str | os.PathLike[str]) -> Self:
        """Read an ONNX file."""
        if not isinstance(path, str | os.PathLike):
            raise ModelError(f"a path is needed, not {type(path).__name__}")
        return cls()._read(path)

    @classmethod
    def from_onnx_bytes(cls, data: bytes | bytearray | memoryview) -> Self:
        """Read the bytes of an ONNX file."""
        if not isinstance(data, bytes | bytearray | memoryview):
            raise ModelError(f"bytes are needed, not {type(data).__name__}")
        return cls()._read(bytes(data))

    def add_parameter(self, name: str, array: ArrayLike) -> Self:
        """Add a copy of `array` to the graph as a constant."""
        self._check_new([validate_name(name)])
        copied = validate_array(name, array).copy()
        self._defined.add(name)
        self._parameters[name] = lambda: copied
        self._edits.append(("add_parameter", (name, copied), {}))
        return self

    def add_node(
        self, op_type: str, inputs: Iterable[str], outputs: Iterable[str], **attributes: Any
    ) -> Self:
        """Add a node of an ONNX operator, or of a registered one given as `domain.Name`.

        An empty name omits an optional input. Nodes may be added in any order. A name that nothing
        defines is an input of the graph.
        """
        domain, _, op_type = validate_name(op_type).rpartition(".")
        input_names, output_names = (
            tuple(validate_name(name, may_be_empty=True) for name in _as_names(names))
            for names in (inputs, outputs)
        )
        results = [name for name in output_names if name]
        if not results:
            raise ModelError(f"a {op_type!r} node needs an output")
        self._check_new(results)
        self._defined.update(results)
        copied = copy.deepcopy(attributes)
        self._nodes.append(
            SourceNode(op_type, domain, results[0], input_names, output_names, copied.copy)
        )
        self._edits.append(
            ("add_node", (f"{domain}.{op_type}".lstrip("."), input_names, output_names), copied)
        )
        return self

    def optimize(self, table: VariableProfileTable) -> Self:
        """Drop the nodes and parameters that the table's outputs do not need."""
        return self._keep(list(table._inputs), list(table._outputs))

    def __getstate__(self) -> tuple[Any, list]:
        return self._files and self._files.pickled_source(), self._edits

    def __setstate__(self, state: tuple[Any, list]) -> None:
        source, edits = state
        ModelData.__init__(self)
        if source is not None:
            self._read(source)
        self._replay(edits)

    def __copy__(self) -> Self:
        clone = object.__new__(type(self))
        vars(clone).update(
            (name, item.copy() if isinstance(item, list | dict | set) else item)
            for name, item in vars(self).items()
        )
        return clone

    def _read(self, source: ModelSource) -> Self:
        return self._read_files(check_unedited(locate_model(source)))

    def _read_files(self, files: ModelFiles) -> Self:
        self._files = files
        return self._start_from(read_onnx(files))

    def _replay(self, edits: list[Any]) -> Self:
        methods: dict[str, Callable[..., Self]] = {
            method.__name__: method for method in (self.add_parameter, self.add_node, self._keep)
        }
        for name, arguments, attributes in edits:
            methods[name](*arguments, **attributes)
        return self

    def _keep(self, inputs: list[str], outputs: list[str]) -> Self:
        """Prune the graph to what `outputs` need. Pickles call this method by name."""
        source = self._snapshot()
        nodes = source.schedule(outputs)
        needed = {name for node in nodes for name in node.consumed_names}.union(outputs, inputs)

        def prune(items: dict[str, Any]) -> dict[str, Any]:
            return {name: item for name, item in items.items() if name in needed}

        pruned = replace(
            source,
            nodes=nodes,
            initializers=prune(source.initializers),
            inputs=prune(source.inputs),
            optional_inputs=prune(source.optional_inputs),
            outputs=outputs,
        )
        self._edits.append(("_keep", (inputs, outputs), {}))
        return self._start_from(pruned)

    def _start_from(self, source: OnnxSource) -> Self:
        """Make `source` the base graph, with nothing added to it."""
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
        """The graph as it is now.

        An added node's input that nothing defines becomes an input of the graph, and its output
        that no added node consumes becomes an output.
        """
        base = self._base
        consumed = dict.fromkeys(name for node in self._nodes for name in node.inputs if name)
        undefined = (
            name for name in consumed if name not in self._defined and not base.defines(name)
        )
        unconsumed = [
            name for node in self._nodes for name in node.outputs if name and name not in consumed
        ]
        return replace(
            base,
            nodes=base.nodes + self._nodes,
            initializers=base.initializers | self._parameters,
            inputs=base.inputs | dict.fromkeys(undefined, Declaration(None, None)),
            outputs=base.outputs + unconsumed,
        )


def _as_names(names: Any) -> Iterable[Any]:
    return names if isinstance(names, Iterable) and not isinstance(names, str) else [names]


ModelData.__module__ = "emery"  # Pickles must refer to it by its public name.


def snapshot_of(model_data: Any) -> OnnxSource:
    """Validate a user's `ModelData`, and return its graph as it is now."""
    if not isinstance(model_data, ModelData):
        raise ModelError(f"a ModelData is needed, not {type(model_data).__name__}")
    return model_data._snapshot()


def origin_of(model_data: ModelData) -> Origin:
    """The origin of a model, for a `ModelData` that will not be changed any more."""
    return Origin(model_data._files, model_data._edits, model_data._snapshot)


def replay_saved_edits(files: ModelFiles, saved: SavedIndex) -> ModelData:
    """Rebuild the `ModelData` that a model was saved from."""
    model_data = ModelData() if files.contents is None else ModelData()._read_files(files)
    try:
        return model_data._replay(saved.source.edits)
    except (TypeError, ValueError, KeyError):
        raise saved.container.damage_error() from None
