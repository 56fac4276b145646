"""Fourier transforms, random operators and the less common elementwise functions."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx

from tests.support.net import Net, floats

Case = tuple[onnx.ModelProto, dict[str, np.ndarray]]


def one_node(
    op_type: str, x: np.ndarray, *constants: Any, is_symbolic: bool = False, **attributes: Any
) -> Case:
    net = Net()
    shape = [*(f"n{axis}" for axis in range(x.ndim - 1)), x.shape[-1]] if is_symbolic else x.shape
    y = getattr(net, op_type)(net.input("x", shape, x.dtype), *constants, **attributes)
    return net.model(y), {"x": x}


def dft(shape: tuple[int, ...], **options: Any) -> Case:
    return one_node("DFT", floats(*shape), None, 1, **options)


def stft(samples: int, length: int, step: int) -> Case:
    window = np.hanning(length).astype(np.float32)
    return one_node("STFT", floats(1, samples, 1), step, window, length)


def on_fractions(
    op_type: str, dtype: str, count: int, *constants: Any, offset: float = 0, **attributes: Any
) -> Case:
    x = np.random.default_rng(0).uniform(0.01, 0.99, count) + offset
    return one_node(op_type, x.astype(dtype), *constants, **attributes)


def multinomial(rows: int, classes: int, samples: int) -> Case:
    return one_node("Multinomial", floats(rows, classes), sample_size=samples)


CASES: dict[str, Callable[[], Case]] = {
    "STFT, frames of 400 in 1,600 samples": partial(stft, 1600, 400, 160),
    "STFT, frames of 400 in 160,000 samples": partial(stft, 160_000, 400, 160),
    "STFT, frames of 1024 in 160,000 samples": partial(stft, 160_000, 1024, 256),
    "DFT, 1×64 real": partial(dft, (1, 64, 1), onesided=1),
    "DFT, 1×1024 complex": partial(dft, (1, 1024, 2)),
    "DFT, 1×1024 complex, of symbolic length": partial(dft, (1, 1024, 2), is_symbolic=True),
    "DFT, 256×512 inverse": partial(dft, (256, 512, 2), inverse=1),
    "DFT, 1×97 complex": partial(dft, (1, 97, 2)),
    "DFT, 64×1009 complex": partial(dft, (64, 1009, 2)),
    "DFT, columns of 256×256": partial(dft, (1, 256, 256, 2)),
    "DFT, 1×262144 real": partial(dft, (1, 2**18, 1), onesided=1),
    "DFT, 1×65536 complex, of symbolic length": partial(dft, (1, 2**16, 2), is_symbolic=True),
    "Multinomial, 1 of 1×100": partial(multinomial, 1, 100, 1),
    "Multinomial, 1 of 8×32000": partial(multinomial, 8, 32_000, 1),
    "Multinomial, 1000 of 64×100": partial(multinomial, 64, 100, 1000),
}
for count in (1000, 250_000):
    CASES |= {
        f"{name}, {count:,} {'f32' if dtype == 'f4' else 'f64'}": partial(
            on_fractions, name, dtype, count, *constants, **options
        )
        for name, dtype, constants, options in [
            ("RandomNormalLike", "f4", [], {}),
            ("RandomUniformLike", "f4", [], {}),
            ("Bernoulli", "f4", [], {}),
            ("Dropout", "f4", [0.1, np.array(True)], {}),
            *((name, "f4", [], {}) for name in ("Tan", "Acos", "Atan", "Sinh")),
            ("Asinh", "f4", [], {}),
            ("Acosh", "f4", [], {"offset": 1}),
            ("Atanh", "f4", [], {}),
            ("Mod", "f4", [0.3], {"fmod": 1}),
            ("Exp", "f8", [], {}),
            ("Log", "f8", [], {}),
            ("Tanh", "f8", [], {}),
            ("Sigmoid", "f8", [], {}),
            ("Sin", "f8", [], {}),
            ("Pow", "f8", [np.float64(0.3)], {}),
        ]
    }
