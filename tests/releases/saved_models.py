"""Saved models of each format version, which every later release must open.

    python -m tests.releases.saved_models

writes those of today's version, unless they exist. They are never edited.
"""

import tempfile
from pathlib import Path

import numpy as np
import onnx

import emery
from emery.executable.container import VERSION
from tests.loading.support import SOURCES
from tests.releases import FOLDER
from tests.releases.record import WEIGHTS, dense_layer

SAVED_FOLDER = FOLDER / "saved"


def models_to_save(folder):
    """One model for each part of the format, by the name of its fixture."""
    proto = dense_layer()
    onnx.save(proto, folder / "m.onnx", save_as_external_data=True, size_threshold=0, location="w")
    built = emery.ModelData().add_parameter("w", WEIGHTS).add_node("MatMul", ["x", "w"], ["t"])
    built.add_node("Clip", ["t", "zero"], "clipped").add_parameter("zero", np.float32(0))
    built.add_node("Transpose", "clipped", "y", perm=(0, 1)).add_node("Neg", "t", "unused")
    table = emery.VariableProfileTableBuilder().add_input("x", [1, 3]).add_output("y").build(built)
    return {
        "external_data": emery.load(
            folder / "m.onnx", inputs={"x": "B,3"}, outputs=["y"], assume=["B <= 2"], seed=1
        ),
        "model_data": emery.load(built.optimize(table), inputs={"x": "n,3"}),
        "tensorflow_folder": emery.load(SOURCES["saved model"](folder)[0]),
    }


if __name__ == "__main__":
    SAVED_FOLDER.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        for name, model in models_to_save(Path(scratch)).items():
            if not (path := SAVED_FOLDER / f"{name}.v{VERSION}.emery").exists():
                model.save(path)
