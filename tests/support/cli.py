"""The model and feed files that the command-line tests run on."""

import numpy as np
import onnx

from tests.support.net import Net, small_integers

WEIGHTS, X, SHIFT = small_integers(4, 3), small_integers(2, 4), small_integers(3)
EXPECTED = X @ WEIGHTS + SHIFT


def write_files():
    net = Net()
    hidden = net.MatMul(net.input("x", ["batch", 4]), WEIGHTS, name="layer", out="hidden")
    onnx.save(net.model(net.Add(hidden, net.input("shift", [3]), out="file")), "model.onnx")
    np.save("x.npy", X)
    np.save("shift.npy", SHIFT)
    np.savez("both.npz", x=X, shift=SHIFT)


def save_identity(shape, dtype=np.float32, path="identity.onnx"):
    net = Net()
    onnx.save(net.model(net.Identity(net.input("x", shape, dtype), out="y")), path)
