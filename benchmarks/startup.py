"""Time and peak memory from the first import to the first result, each in a new process."""

import compileall
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import emery
from benchmarks.cases import CASES
from benchmarks.catalog import model_path

_CHILD_SCRIPT = """
import sys, time
started = time.perf_counter()
from benchmarks.cases import CASES
from benchmarks.engines import ENGINES
engine, case, path, threads = sys.argv[1:]
ENGINES[engine](path, CASES[case].feeds(), int(threads))()
seconds = time.perf_counter() - started
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print([seconds, int(peak.split()[1]) * 1024 / 1e6])
"""


class Startup(NamedTuple):
    """The time to a first result, and the process's peak resident memory."""

    seconds: float
    megabytes: float


def measure_startup(case: str, threads: int, rounds: int) -> dict[str, Startup]:
    """Return medians for onnxruntime, and for Emery with an empty and a warm code cache."""
    # An installer writes the bytecode, but not for an editable install.
    compileall.compile_dir(Path(emery.__file__).parent, quiet=1)
    arguments = [case, str(model_path(CASES[case].model)), str(threads)]
    samples: dict[str, list[Startup]] = {"onnxruntime": [], "empty": [], "warm": []}
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as cache:
            for name, measurements in samples.items():
                engine = name if name == "onnxruntime" else "emery"
                output = subprocess.check_output(
                    [sys.executable, "-c", _CHILD_SCRIPT, engine, *arguments],
                    cwd=Path(__file__).parent.parent,
                    env=os.environ | {"EMERY_CACHE_DIR": cache},
                )
                measurements.append(Startup(*json.loads(output)))
    return {
        name: Startup(*map(statistics.median, zip(*measurements, strict=True)))
        for name, measurements in samples.items()
    }
