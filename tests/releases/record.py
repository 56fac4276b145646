"""Record what a release promises, as fixtures that every later release is tested against.

    python -m tests.releases.record CHECKOUT NAME

Emery must be imported from CHECKOUT. The fixtures go to the folder NAME beside this file.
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
from tests.releases.surface import public_surface
from tests.support.net import Net, floats

WEIGHTS = np.float32([[1, -1], [2, 0], [0, 3]])


def dense_layer():
    net = Net()
    return net.model(net.Relu(net.MatMul(net.input("x", ["n", 3]), WEIGHTS), out="y"))


def _channel_means():
    net = Net()
    image = net.input("image", ["n", 3, "height", "width"])
    return net.model(net.ReduceMean(image, [2, 3], keepdims=0, out="y"))


def _odd_types():
    """Outputs that are maps, and a tensor whose size is an expression."""
    net = Net()
    x = net.input("x", ["n", "m"])
    maps = net.ml_ZipMap(x, classlabels_strings=["a", "b"], out="maps")
    return net.model(maps, net.Slice(x, [0], [9], [1], [2], out="every_other"))


def _quantization_report():
    net = Net()
    proto = net.model(net.MatMul(net.input("x", ["n", 32]), floats(32, 16), name="dense"))
    with tempfile.TemporaryDirectory() as folder:
        return emery.quantize(proto, {"x": floats(32, 32)}, 0.2, Path(folder, "int8.onnx"))


def _pickled_objects():
    stored = dense_layer().SerializeToString()
    model = emery.load(stored, threads=1)
    built = emery.ModelData().add_parameter("w", WEIGHTS).add_node("MatMul", ["x", "w"], ["t"])
    built.add_node("LeakyRelu", "t", "y", alpha=0.0).add_node("Neg", "t", "unused")
    built.optimize(
        emery.VariableProfileTableBuilder().add_input("x", [1, 3]).add_output("y").build(built)
    )
    return {
        "model_from_bytes": model,
        "model_from_proto": emery.load(dense_layer(), backend="reference"),
        "model_with_options": emery.load(
            stored, inputs={"x": "B,3"}, outputs=["y"], assume="B <= 2", seed=1, precision="int8"
        ),
        "model_from_model_data": emery.load(built, inputs={"x": "n,3"}),
        "model_data_from_onnx": emery.ModelData.from_onnx_bytes(stored),
        "model_data_from_code": built,
        "dim": emery.Dim("(height+1)/2*max(n, 3)"),
        "tensor_info": model.inputs,
        "steps": model.steps,
        "profile": model.profile({"x": floats(2, 3)}, 0),
        "quantization_report": _quantization_report(),
        "error": emery.ModelError("the cause"),
        "predictor": Predictor(stored, columns={"x": ["a", "b", "c"]}, batch_size=2),
        "predictor_of_images": Predictor(
            _channel_means(), image=ImageOptions(resize=(2, 2), scale=1.0, bgr=True)
        ),
        "predictor_of_odd_types": Predictor(_odd_types()),
    }


def record(checkout, folder):
    (folder / "manual").mkdir(parents=True)
    for page in (checkout / "README.md", *checkout.glob("docs/*.md")):
        if examples := re.findall(r"^```(?:python|sh|c)\n.*?^```", page.read_text(), re.S | re.M):
            (folder / "manual" / f"{page.stem}.txt").write_text("\n\n".join(examples) + "\n")
    (folder / "pickles").mkdir()
    for name, item in _pickled_objects().items():
        (folder / "pickles" / f"{name}.pickle").write_bytes(pickle.dumps(item))
    (folder / "surface.json").write_text(json.dumps(public_surface(), indent=0) + "\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]), Path(__file__).parent / sys.argv[2])
