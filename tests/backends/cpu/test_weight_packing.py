"""Weights are packed a chunk at a time."""

import numpy as np
import pytest

import emery
from tests.support.net import Net, small_integers
from tests.support.weights import embedding, halves, integers, matmul, quantized_blocks, transposed


@pytest.mark.parametrize(
    "build, shape, dtype",
    [
        (matmul, (3, 37, 70), np.float32),
        (transposed, (70, 256), np.float32),
        (embedding, (70, 37), np.float32),
        (integers, (2, 67, 70), np.int8),
        (halves, (130, 131), np.float16),
        (quantized_blocks, (70, 5, 16), np.uint8),
    ],
)
def test_the_chunks_make_up_the_whole(build, shape, dtype, monkeypatch):
    monkeypatch.setattr("emery.base.tuning.WEIGHT_CHUNK_BYTES", 200)
    net = Net()
    proto = net.model(build(net, small_integers(*shape, dtype=dtype)))
    model = emery.load(proto)
    x = small_integers(*model.inputs[0].shape, dtype=model.inputs[0].dtype)
    np.testing.assert_allclose(model(x), emery.load(proto, backend="reference")(x), 1e-5, 1e-3)
