"""tract and Khronos's tools, as peers for NNEF."""

import nnef
import tract

from emery.tools.conversion import convert_to_nnef


def _tracts():
    return tract.nnef().with_tract_transformers().with_onnx()


def written_by_tract(onnx_path, path):
    model = tract.onnx().load(str(onnx_path)).into_model()
    write = {".nnef": "dir", ".tar": "tar", ".tgz": "tar_gz"}[path.suffix]
    getattr(_tracts(), f"write_model_to_{write}")(model, str(path))
    return path


def run_in_tract(path, *arrays):
    return [x.to_numpy() for x in _tracts().load(str(path)).into_runnable().run(list(arrays))]


def written_by_emery(source, path, **sizes):
    convert_to_nnef(source, path, {}, None, sizes, None)
    return path


def shapes_by_khronos(folder):
    """Its parser checks the syntax, the types and the files. These are the outputs' shapes."""
    graph = nnef.load_graph(str(folder))
    nnef.infer_shapes(graph)
    return [tuple(graph.tensors[name].shape) for name in graph.outputs]
