"""An exported model's size, and its example program's time against onnxruntime's first result."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.cases import CASES
from benchmarks.catalog import model_path
from emery.api.load import open_model

# onnxruntime's time excludes starting Python and the imports.
_PEER_SCRIPT = """
import sys, time
import onnxruntime
from benchmarks.cases import CASES
from benchmarks.engines import ENGINES
feeds, started = CASES[sys.argv[1]].feeds(), time.perf_counter()
ENGINES["onnxruntime"](sys.argv[2], feeds, 0)()
print(time.perf_counter() - started)
"""


class ExportMeasurement(NamedTuple):
    """An export's file sizes, and the median time to a first result for it and onnxruntime."""

    library_bytes: int
    weight_bytes: int
    seconds: float
    peer_seconds: float


def measure_export(case: str, rounds: int) -> ExportMeasurement:
    """Export a case, and time its example program from process start to exit."""
    path, feeds = model_path(CASES[case].model), CASES[case].feeds()
    model = open_model(path)
    sizes = {
        f"--size={size}={actual}"
        for item in model.inputs
        for size, actual in zip(item.shape, feeds[item.name].shape, strict=True)
        if not isinstance(size, int)
    }
    with tempfile.TemporaryDirectory() as folder:
        export = [sys.executable, "-m", "emery", "export", path, "--name=net", "-o.", *sizes]
        for command in (export, ["cc", "net_example.c", "net.o", "-lm", "-pthread"]):
            subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        files = [f"input{number}" for number in range(len(model.inputs))]
        for file, item in zip(files, model.inputs, strict=True):
            feeds[item.name].tofile(Path(folder, file))
        emery_times, peer_times = [], []
        for _ in range(rounds):
            started = time.perf_counter()
            subprocess.check_output(["./a.out", "net.weights", *files], cwd=folder)
            emery_times.append(time.perf_counter() - started)
            command = [sys.executable, "-c", _PEER_SCRIPT, case, path]
            peer_times.append(
                float(subprocess.check_output(command, cwd=Path(__file__).parents[1]))
            )
        file_sizes = (Path(folder, name).stat().st_size for name in ("libnet.so", "net.weights"))
        return ExportMeasurement(*file_sizes, *map(statistics.median, (emery_times, peer_times)))
