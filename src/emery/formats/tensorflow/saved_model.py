"""Read one SignatureDef of a SavedModel."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from emery.base.errors import ModelError, UnsupportedOperatorError, error_context
from emery.formats.files import MappedFiles
from emery.formats.folders import Folder
from emery.formats.source import Declaration, choose_signature
from emery.formats.tensorflow.checkpoint import Checkpoint
from emery.formats.tensorflow.graphs import FunctionDefinition, Port
from emery.formats.tensorflow.reader import ParsedGraphDef
from emery.formats.tensorflow.schema import SavedModel, parse
from emery.formats.tensorflow.source import Endpoints, Interface, TensorflowSource, variable_at
from emery.formats.tensorflow.tensors import axes_of, element_type, require_supported

_SERVING_TAGS = ["serve"]
_INTERNAL_SIGNATURE_PREFIX = "__saved_model_"  # These signatures only initialize the model.


def read_saved_model(
    contents: memoryview, folder: Folder, files: MappedFiles, signature: str | None
) -> TensorflowSource:
    """Parse the MetaGraphDef that is tagged "serve", or else the first."""
    message, payloads = parse(SavedModel, contents, "SavedModel")
    graphs = message.meta_graphs
    meta = min(graphs, key=lambda graph: graph.meta_info_def.tags != _SERVING_TAGS, default=None)
    keys = (
        sorted(key for key in meta.signature_def if not key.startswith(_INTERNAL_SIGNATURE_PREFIX))
        if meta
        else []
    )
    if not meta or not keys:
        raise ModelError(
            "the SavedModel has no signature; give one to `tf.saved_model.save`, "
            "or use Keras's `model.export`"
        )
    signature_def = meta.signature_def[choose_signature(signature, keys)]
    file = ParsedGraphDef(meta.graph_def, payloads, len(contents))
    interface = Interface(_endpoints(signature_def.inputs), {}, _endpoints(signature_def.outputs))
    inputs, _, outputs = ([port for port, _ in endpoints.values()] for endpoints in interface)
    writers = FunctionDefinition(file.nodes, inputs, outputs).reachable_nodes()
    saved = _saved_variables(file, meta.saver_def.restore_op_name, Checkpoint(folder))
    return TensorflowSource(file, interface, files, saved, writers)


def _endpoints(tensors: Mapping[str, Any]) -> Endpoints:
    endpoints = {}
    for name, tensor in sorted(tensors.items()):
        with error_context(f"the signature's {name!r}"):
            if not tensor.name:
                raise UnsupportedOperatorError("it is sparse or ragged")
            declared = Declaration(
                require_supported(element_type(tensor.dtype)), axes_of(tensor.tensor_shape)
            )
        endpoints[name] = Port.parse(tensor.name), declared
    return endpoints


def _saved_variables(
    file: ParsedGraphDef, restore_op: str, checkpoint: Checkpoint
) -> dict[str, Callable[[], np.ndarray]]:
    """Return a reader for each variable, finding its checkpoint key from the restore op."""
    effects = [Port.parse(restore_op).node] if restore_op else []
    nodes = FunctionDefinition(file.nodes, [], [], effects).reachable_nodes()
    found = (
        (variable_at(file, target), key) for target, key in file.writes.writes_of(file.nodes, nodes)
    )
    return {name: partial(checkpoint.read, key) for name, key in found if name and key is not None}
