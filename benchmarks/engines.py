"""One interface to all engines: (path, feeds, threads) gives a function that runs the model.

The engines are imported inside the functions, so that the start-up times include the imports.
"""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.cases import Feeds

Runner = Callable[[], list[np.ndarray]]

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def _emery(
    path: Path | bytes, feeds: Feeds, threads: int, backend: str = "native", precision: str = "f32"
) -> Runner:
    import emery

    model = emery.load(path, threads=threads, backend=backend, precision=precision)
    return lambda: list(model.run(feeds).values())


def _onnxruntime(path: Path | bytes, feeds: Feeds, threads: int) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda: session.run(None, feeds)


def _openvino(path: Path, feeds: Feeds, threads: int, precision: str = "f32") -> Runner:
    import openvino

    core = openvino.Core()
    network = core.read_model(path)
    network.reshape({name: list(array.shape) for name, array in feeds.items()})
    config = {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": precision,  # It would pick bf16 where the CPU has it.
        "PERFORMANCE_HINT": "LATENCY",
    }
    request = core.compile_model(network, "CPU", config).create_infer_request()
    return lambda: list(request.infer(feeds, share_inputs=True).values())


PEERS = ("onnxruntime", "openvino")
ENGINES: dict[str, Callable[..., Runner]] = {
    "emery": _emery,
    "onnxruntime": _onnxruntime,
    "openvino": _openvino,
    "emery on oneDNN": partial(_emery, backend="onednn"),
}
