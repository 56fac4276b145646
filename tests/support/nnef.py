"""Write, run and check NNEF models with tract and Khronos's tools, as references."""

import nnef
import tract

from emery.tools.conversion import convert_to_nnef


def _tract_nnef():
    return tract.nnef().with_tract_transformers().with_onnx()


def written_by_tract(onnx_path, path, *transforms):
    model = tract.onnx().load(str(onnx_path)).into_model()
    for transform in transforms:
        model.transform(transform)
    write = {".nnef": "dir", ".tar": "tar", ".tgz": "tar_gz"}[path.suffix]
    getattr(_tract_nnef(), f"write_model_to_{write}")(model, str(path))
    return path


def load_in_tract(path):
    return _tract_nnef().load(str(path))


def run_in_tract(path, *arrays):
    return [x.to_numpy() for x in load_in_tract(path).into_runnable().run(list(arrays))]


def written_by_emery(source, path, **sizes):
    convert_to_nnef(source, path, {}, None, sizes, None)
    return path


def shapes_by_khronos(folder):
    """Return the output shapes, after Khronos's parser checks the syntax, types and files."""
    graph = nnef.load_graph(str(folder))
    nnef.infer_shapes(graph)
    return [tuple(graph.tensors[name].shape) for name in graph.outputs]
