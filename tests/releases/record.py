"""Record what a release promises, as fixtures that every later release is tested against.

    python -m tests.releases.record NAME

Run it in the release's checkout. The fixtures go to a new folder NAME beside this file, where the
tests find them, and are never edited. Each pickled object needs a check in pickle_checks.py.
"""

import json
import pickle
import re
import sys
import tempfile
from pathlib import Path

import numpy as np

import emery
from emery.batch import ImageOptions, Predictor
from tests.manual.examples import read_manual
from tests.releases import FOLDER
from tests.releases.surface import public_surface
from tests.support.net import Net, floats
from tests.support.process import ROOT

WEIGHTS = np.float32([[1, -1], [2, 0], [0, 3]])


def dense_layer():
    net = Net()
    return net.model(net.Relu(net.MatMul(net.input("x", ["n", 3]), WEIGHTS), out="y"))


def _channel_means():
    net = Net()
    image = net.input("image", ["n", 3, "height", "width"])
    return net.model(net.ReduceMean(image, [2, 3], keepdims=0, out="y"))


def _odd_types():
    """A model whose outputs are a sequence of maps, and a tensor whose size is an expression."""
    net = Net()
    x = net.input("x", ["n", "m"])
    maps = net.ml_ZipMap(x, classlabels_strings=["a", "b"], out="maps")
    return net.model(maps, net.Slice(x, [0], [9], [1], [2], out="every_other"))


def _quantization_report():
    net = Net()
    proto = net.model(net.MatMul(net.input("x", ["n", 32]), floats(32, 16), name="dense"))
    with tempfile.TemporaryDirectory() as folder:
        return emery.quantize(proto, {"x": floats(32, 32)}, 0.2, Path(folder, "int8.onnx"))


def objects_to_pickle():
    """One object of each kind that users can pickle, by the name of its fixture."""
    serialized = dense_layer().SerializeToString()
    model = emery.load(serialized, threads=1)
    built = emery.ModelData().add_parameter("w", WEIGHTS).add_node("MatMul", ["x", "w"], ["t"])
    built.add_node("LeakyRelu", "t", "y", alpha=0.0).add_node("Neg", "t", "unused")
    built.optimize(
        emery.VariableProfileTableBuilder().add_input("x", [1, 3]).add_output("y").build(built)
    )
    return {
        "model_from_bytes": model,
        "model_from_proto": emery.load(dense_layer(), backend="reference"),
        "model_with_options": emery.load(
            serialized,
            inputs={"x": "B,3"},
            outputs=["y"],
            assume="B <= 2",
            seed=1,
            precision="int8",
        ),
        "model_from_model_data": emery.load(built, inputs={"x": "n,3"}),
        "model_data_from_onnx": emery.ModelData.from_onnx_bytes(serialized),
        "model_data_from_code": built,
        "dim": emery.Dim("(height+1)/2*max(n, 3)"),
        "tensor_info": model.inputs,
        "steps": model.steps,
        "profile": model.profile({"x": floats(2, 3)}, 0),
        "quantization_report": _quantization_report(),
        "error": emery.ModelError("the cause"),
        "predictor": Predictor(serialized, columns={"x": ["a", "b", "c"]}, batch_size=2),
        "predictor_of_images": Predictor(
            _channel_means(), image=ImageOptions(resize=(2, 2), scale=1.0, bgr=True)
        ),
        "predictor_of_odd_types": Predictor(_odd_types()),
    }


def record(folder):
    """Write the manual's code blocks, the pickles and the public surface to a new folder."""
    (folder / "manual").mkdir(parents=True)
    for page, text in read_manual(ROOT).items():
        if examples := re.findall(r"^```(?:python|sh|c)\n.*?^```", text, re.S | re.M):
            (folder / "manual" / f"{page}.txt").write_text("\n\n".join(examples) + "\n")
    (folder / "pickles").mkdir()
    for name, item in objects_to_pickle().items():
        (folder / "pickles" / f"{name}.pickle").write_bytes(pickle.dumps(item))
    (folder / "surface.json").write_text(json.dumps(public_surface(), indent=0) + "\n")


if __name__ == "__main__":
    if not Path(emery.__file__).resolve().is_relative_to(ROOT.resolve() / "src"):
        sys.exit(f"emery must be imported from this checkout, not from {emery.__file__}")
    record(FOLDER / sys.argv[1])
