"""Networks of many kinds, from both of PyTorch's exporters. `make test-models` runs these."""

from pathlib import Path

import numpy as np
import pytest

import emery
from benchmarks.catalog import run_export_script
from tests.support.net import assert_close, onnxruntime_session

pytestmark = pytest.mark.real_models

NAMES = ["detr", "whisper", "wav2vec2", "t5", "tagger", "vit", "swin", "segformer", "unet"]


@pytest.mark.parametrize("exporter", ["script", "dynamo"])
@pytest.mark.parametrize("name", NAMES)
def test_matches_onnxruntime_at_two_sizes(name, exporter):
    script = Path(__file__).with_name("export_architectures.py")
    folder = run_export_script(script, name, f"architecture-{name}")
    model = emery.load(folder / f"{exporter}.onnx")
    session = onnxruntime_session(folder / f"{exporter}.onnx")
    for file in ("feeds0.npz", "feeds1.npz"):
        feeds = dict(np.load(folder / file))
        assert_close(list(model.run(feeds).values()), session.run(None, feeds), 1e-4)
