"""Models of every kind of source, and ways to change their files."""

import os
import tarfile

import numpy as np
import onnx

import emery
from tests.formats import saved_models, test_nnef_files
from tests.formats.test_onnx_files import X, linear, save_external
from tests.formats.test_tensorflow_files import AFFINE
from tests.formats.test_tflite_files import accumulating_variable
from tests.support.net import Net, floats


def _onnx_file(folder):
    onnx.save(linear(), folder / "model.onnx")
    return folder / "model.onnx", {"x": X}


def _saved_model(folder):
    (folder / "variables").mkdir()
    for name, contents in saved_models.checkpoint_files(saved_models.VARIABLES).items():
        (folder / name).write_bytes(contents)
    (folder / "saved_model.pbtxt").write_text(saved_models.TEXT, "utf-8")
    return folder, {"höhe": floats(3)}


def _nnef_folder(folder):
    path = test_nnef_files.save(folder / "nnef", test_nnef_files.TRACT_DIALECT)
    return path, {emery.load(path, backend="reference").inputs[0].name: test_nnef_files.X}


def _nnef_archive(folder):
    path, feeds = _nnef_folder(folder)
    with tarfile.open(folder / "model.tgz", "w:gz") as archive:
        archive.add(path, "model")
    return folder / "model.tgz", feeds


def _model_data(_):
    data = emery.ModelData.from_onnx_bytes(linear().SerializeToString())
    data.add_parameter("bias", floats(50)).add_node("Add", ["y", "bias"], ["shifted"])
    return data.add_node("LeakyRelu", "shifted", "z", alpha=0.25), {"x": X}


def _numpy_steps(_):
    """Strings, sizes that depend on the data, a tensor of sizes, and a loop that Python runs."""
    net, body = Net(), Net(label="body")
    x = net.input("x", ["n", 4])
    body.input("step", [], np.int64)
    condition, state = body.input("condition", [], bool), body.input("state", [None])
    halved = body.Unique(body.Floor(body.Mul(state, 0.5)))
    graph = body.graph(condition, body.Det(body.Reshape(halved, [-1, 1, 1])))
    looped = net.Loop(np.int64(2), None, net.Reshape(x, [-1]), body=graph)
    names = net.Gather(np.array(["ä", "b\0", "c", ""], object), net.ArgMax(x, axis=1))
    noise = net.RandomUniformLike(x, seed=3.0)
    return net.model(looped, names, net.NonZero(x), net.Shape(x), noise), {"x": floats(3, 4) * 9}


# Each takes a folder, and returns a source and feeds.
SOURCES = {
    "path": _onnx_file,
    "bytes": lambda _: (linear().SerializeToString(), {"x": X}),
    "proto": lambda _: (linear(), {"x": X}),
    "external data": lambda folder: (save_external(folder), {"x": X}),
    "model data": _model_data,
    "tflite with variables": lambda _: (accumulating_variable().to_bytes(), {"x": floats(2)}),
    "graph def": lambda _: (AFFINE.encode(), {"x": floats(3)}),
    "saved model": _saved_model,
    "nnef": _nnef_folder,
    "nnef archive": _nnef_archive,
    "numpy steps": _numpy_steps,
}


def two_runs(model, feeds):
    """Variables and seeded random operators make the second run differ from the first."""
    return [model.run(feeds), model.run(feeds)]


def overwrite_unnoticeably(path, old, new):
    """Replace bytes in place, and keep the file's size and modification time."""
    before, contents = path.stat(), path.read_bytes()
    assert len(old) == len(new)
    with path.open("r+b") as file:
        file.seek(contents.index(old))
        file.write(new)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def flip_a_bit(contents, position):
    return contents[:position] + bytes([contents[position] ^ 1]) + contents[position + 1 :]
