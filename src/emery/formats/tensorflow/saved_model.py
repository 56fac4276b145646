"""One signature of a SavedModel."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from emery.base.errors import ModelError, UnsupportedOperatorError, error_context
from emery.formats.files import MappedFiles
from emery.formats.folders import Folder
from emery.formats.source import Declaration, chosen_signature
from emery.formats.tensorflow.checkpoint import Checkpoint
from emery.formats.tensorflow.graphs import Definition, Port
from emery.formats.tensorflow.reader import GraphFile
from emery.formats.tensorflow.schema import SavedModel, parse
from emery.formats.tensorflow.source import Ends, Interface, TensorflowSource, variable_at
from emery.formats.tensorflow.tensors import axes_of, element_type, supported

_SERVING_TAGS = ["serve"]
_OWN_SIGNATURES = "__saved_model_"  # These only set the model up.


def read_saved_model(
    contents: memoryview, folder: Folder, files: MappedFiles, signature: str | None
) -> TensorflowSource:
    graphs = parse(SavedModel, contents, "SavedModel").meta_graphs
    meta = min(graphs, key=lambda graph: graph.meta_info_def.tags != _SERVING_TAGS, default=None)
    keys = (
        sorted(key for key in meta.signature_def if not key.startswith(_OWN_SIGNATURES))
        if meta
        else []
    )
    if not meta or not keys:
        raise ModelError(
            "the SavedModel has no signature; give one to `tf.saved_model.save`, "
            "or use Keras's `model.export`"
        )
    chosen = meta.signature_def[chosen_signature(signature, keys)]
    file = GraphFile(meta.graph_def, len(contents))
    interface = Interface(_ends(chosen.inputs), {}, _ends(chosen.outputs))
    inputs, _, outputs = ([port for port, _ in ends.values()] for ends in interface)
    writers = Definition(file.nodes, inputs, outputs).reach()
    saved = _saved_variables(file, meta.saver_def.restore_op_name, Checkpoint(folder))
    return TensorflowSource(file, interface, files, saved, writers)


def _ends(tensors: Mapping[str, Any]) -> Ends:
    ends = {}
    for name, tensor in sorted(tensors.items()):
        with error_context(f"the signature's {name!r}"):
            if not tensor.name:
                raise UnsupportedOperatorError("it is sparse or ragged")
            declared = Declaration(
                supported(element_type(tensor.dtype)), axes_of(tensor.tensor_shape)
            )
        ends[name] = Port.parse(tensor.name), declared
    return ends


def _saved_variables(
    file: GraphFile, restore: str, checkpoint: Checkpoint
) -> dict[str, Callable[[], np.ndarray]]:
    """The nodes that would restore the model say which entry of the checkpoint is whose."""
    nodes = Definition(file.nodes, [], [], [Port.parse(restore).node] if restore else []).reach()
    found = ((variable_at(file, target), key) for target, key in file.writes.by(file.nodes, nodes))
    return {name: partial(checkpoint.read, key) for name, key in found if name and key is not None}
