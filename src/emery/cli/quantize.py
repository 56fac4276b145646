"""`emery quantize`: write an int8 model within an error budget, or one with weights in blocks."""

import math
import warnings
import zipfile
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Option

import emery
from emery.api.load import open_model
from emery.base.errors import list_names
from emery.cli import options
from emery.cli.data_flags import DataFlags, describe_row
from emery.cli.terminal import print_line, print_note, show_json, show_table, spinner
from emery.tools.data.arrays import read_numpy
from emery.tools.quantization import NO_GAIN
from emery.tools.quantization.samples import Samples

if TYPE_CHECKING:
    from emery.batch._job import Job

_MAX_FAILURES_LISTED = 10


def quantize(
    source: Annotated[
        str, Argument(metavar="MODEL", help="An ONNX model, or hf://OWNER/REPO[@REVISION]/FILE.")
    ],
    data_flags: DataFlags,
    save: Annotated[Path, Option("--save", "-o", metavar="FILE", help="The ONNX file to write.")],
    samples: Annotated[
        Path | None,
        Option(
            metavar="DATA",
            help="What `batch` takes: a table, or a folder of tables, images or recordings. Or a "
            ".npz file with an array for each input, whose first axis counts the samples.",
        ),
    ] = None,
    max_error: Annotated[
        float | None,
        Option(metavar="E", help="The budget: 0.02 is 2% of an output's root mean square."),
    ] = None,
    weights: Annotated[
        str | None,
        Option(
            metavar="q4|q8",
            help="Quantize only the weights, to MatMulNBits. Samples and a budget are optional.",
        ),
    ] = None,
    max_samples: Annotated[
        int, Option(min=1, metavar="N", help="The most rows or files to take, unless from a .npz.")
    ] = 256,
    threads: options.Threads = None,
    as_json: options.AsJson = False,
) -> None:
    """Quantize an ONNX model to int8 within an error budget, or only its weights to 4 or 8 bits."""
    if weights is None and (samples is None or max_error is None):
        raise BadParameter("give both --samples and --max-error, or --weights")
    if samples is None and max_error is not None:
        raise BadParameter("--max-error needs --samples")
    feeds: Samples | None = None
    if samples and (samples.suffix.lower() in (".npz", ".npy") or zipfile.is_zipfile(samples)):
        feeds = _read_arrays(str(samples))
    elif samples:
        job = data_flags.job(open_model(source, threads=threads), samples, save, batch_size=1)
        feeds = _sample_rows(job, max_samples)
    activity = "Quantizing the weights" if weights else "Calibrating, and trying each layer"
    with spinner(activity), warnings.catch_warnings():
        warnings.filterwarnings("ignore", NO_GAIN)
        report = emery.quantize(source, feeds, max_error, save, threads=threads, weights=weights)
    if not report.quantized_layers:
        (print_note if as_json else print_line)(f"Nothing was quantized: {NO_GAIN}.")
    if as_json:
        # Without a budget the error can be infinite, which JSON cannot hold.
        show_json(asdict(report) | ({"error": None} if report.error == math.inf else {}))
        return
    if report.quantized_layers:
        _show(report, max_error)
    print_line(f"Saved to {save}")


def _show(report: emery.QuantizationReport, max_error: float | None) -> None:
    reasons = {"speed": report.slow_layers, "error": report.sensitive_layers}
    if report.float_layers:
        rows = ((name, reason) for reason, names in reasons.items() for name in names)
        show_table("Kept in float", ["layer", "for its"], rows)
    count, in_float = len(report.quantized_layers), len(report.float_layers)
    kept = " and ".join(f"{len(names)} for {reason}" for reason, names in reasons.items() if names)
    print_line(
        f"Quantized {count} of {count + in_float} layers"
        + (f", on {report.calibration_samples} samples" if max_error else "")
        + (f", and kept {kept}." if kept else ".")
    )
    if report.error is None:
        return
    print_line(
        f"The error on {report.held_out_samples} held-out samples is {report.error:.3g}"
        + (f"; the budget was {max_error:g}." if max_error else ".")
    )
    print_line(f"It was measured on {list_names(report.measured_tensors)}.")
    print_line(f"It runs {report.speedup:.2f} times as fast as the original.")


def _read_arrays(path: str) -> Samples:
    if not isinstance(stacks := read_numpy(path), dict):
        raise emery.Error(f"{path!r} must be a .npz file, with an array for each input's name")
    return stacks


def _sample_rows(job: "Job", count: int) -> Samples:
    from emery.batch._samples import take_samples

    feeds, failures = take_samples(job, count)
    for note in job.notes:
        print_note(note)
    for identity, error in failures[:_MAX_FAILURES_LISTED]:
        print_note(f"{describe_row(identity)}: {error}")
    if failures:
        print_note(f"Left out {len(failures)} samples that could not be used.")
    return feeds
