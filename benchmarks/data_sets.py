"""`emery batch` against the short scripts that users would write, each a whole new process."""

import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas
from PIL import Image

from benchmarks.catalog import model_path
from benchmarks.pipeline_inputs import measurements
from benchmarks.samples import photograph_paths

ROWS, PHOTOS = 10**6, 96
_PHOTO_SIZE = 4032, 3024

# Both engines' programs start so. A child's `ru_maxrss` would include this process's memory.
_PRINT_PEAK = """
import atexit, sys
peak = lambda: next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
atexit.register(lambda: print(peak().split()[1]))
"""
_EMERY = "from emery.cli.main import main; main()"
_SESSION = """
import numpy as np, onnxruntime, pandas
model, data, output, threads = sys.argv[1:]
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = int(threads)
session = onnxruntime.InferenceSession(model, options)
"""
_TABLE_SCRIPT = """
table = pandas.read_csv(data) if data.endswith(".csv") else pandas.read_parquet(data)
labels, scores = session.run(None, {"rows": table.filter(regex="^f").to_numpy(np.float32)})
pandas.DataFrame({"id": table["id"], "label": labels, "score": scores[:, 1]}).to_parquet(output)
"""
_PHOTO_SCRIPT = """
from pathlib import Path
from PIL import Image
mean, std, rows = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225]), []
for path in sorted(Path(data).iterdir()):
    photo = Image.open(path).convert("RGB").resize((224, 224), Image.Resampling.BILINEAR)
    pixels = (np.asarray(photo, np.float32) / 255 - mean) / std
    (logits,) = session.run(None, {"pixel_values": pixels.transpose(2, 0, 1)[None]})
    rows.append({"file": path.name, "class": logits.argmax(), "score": logits.max()})
pandas.DataFrame(rows).to_parquet(output)
"""
_PHOTO_FLAGS = "--mean 0.485,0.456,0.406 --std 0.229,0.224,0.225 --top 1"


class Run(NamedTuple):
    """The time of a process, and its peak resident memory."""

    seconds: float
    megabytes: float


class Comparison(NamedTuple):
    """The medians of each program, and the fraction of rows on whose class they agree."""

    name: str
    emery: Run
    peer: Run
    agreement: float


def compare_batches(threads: int, rounds: int) -> Iterator[Comparison]:
    """Time each data set. Those of a quarter of the rows show how memory grows."""
    with tempfile.TemporaryDirectory() as scratch:
        for suffix in ("parquet", "csv"):
            for rows in (ROWS // 4, ROWS):
                _write_table(data := Path(scratch, f"rows.{suffix}"), rows)
                name = f"xgboost, {rows:,} rows of {'CSV' if suffix == 'csv' else 'Parquet'}"
                case = "xgboost", data, "--column rows=f*", _TABLE_SCRIPT, "label"
                yield Comparison(name, *_compare(*case, threads, rounds))
        _write_photos(data := Path(scratch, "photos"))
        case = "resnet50", data, _PHOTO_FLAGS, _PHOTO_SCRIPT, "class"
        yield Comparison(f"resnet50, {PHOTOS} JPEGs of 12 MP", *_compare(*case, threads, rounds))


def _compare(
    model: str, data: Path, flags: str, script: str, column: str, threads: int, rounds: int
) -> tuple[Run, Run, float]:
    outputs, path = (
        [data.with_name(f"{name}.parquet") for name in ("own", "peer")],
        model_path(model),
    )
    programs = [
        [_EMERY, "batch", path, data, "-o", outputs[0], "--threads", threads, *flags.split()],
        [_SESSION + script, path, data, outputs[1], threads],
    ]
    runs = [[_run(*program) for program in programs] for _ in range(rounds + 1)]
    own, peer = (
        Run(*map(statistics.median, zip(*each, strict=True)))
        for each in zip(*runs[1:], strict=True)  # The first round fills the caches.
    )
    found, expected = (pandas.read_parquet(output)[column] for output in outputs)
    return own, peer, float((found == expected).mean())


def _run(source: str, *arguments: object) -> Run:
    started = time.perf_counter()
    command = [sys.executable, "-c", _PRINT_PEAK + source, *map(str, arguments)]
    kibibytes = int(subprocess.check_output(command).split()[-1])
    return Run(time.perf_counter() - started, kibibytes * 1024 / 1e6)


def _write_table(path: Path, count: int) -> None:
    table = pandas.DataFrame(measurements(count)["rows"]).add_prefix("f")
    table.insert(0, "id", range(count))
    (table.to_csv if path.suffix == ".csv" else table.to_parquet)(path, index=False)


def _write_photos(folder: Path) -> None:
    """Enlarge real photographs, and add a sensor's noise so that the files are a camera's size."""
    folder.mkdir()
    random, originals = np.random.default_rng(0), photograph_paths()
    for number in range(PHOTOS):
        path = folder / f"{number:03}.jpg"
        if number >= len(originals):
            shutil.copyfile(folder / f"{number % len(originals):03}.jpg", path)
            continue
        with Image.open(originals[number]) as original:
            pixels = np.asarray(original.convert("RGB").resize(_PHOTO_SIZE), np.int16)
        noisy = pixels + random.integers(-8, 9, (*pixels.shape[:2], 1), np.int16)
        Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).save(path, quality=90)
