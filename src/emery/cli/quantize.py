"""`emery quantize`: write an int8 model within an error budget."""

import zipfile
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import emery
from emery.api.load import open_model
from emery.cli import options
from emery.cli.data_flags import DataFlags, describe_row
from emery.cli.terminal import print_line, print_note, show_json, show_table, spinner
from emery.tools.data.arrays import read_numpy
from emery.tools.quantization.samples import Samples

if TYPE_CHECKING:
    from emery.batch._job import Job

_MAX_FAILURES_LISTED = 10


def quantize(
    source: options.ModelName,
    samples: Annotated[
        Path,
        Option(
            metavar="DATA",
            help="What `batch` takes: a table, or a folder of tables, images or recordings. Or a "
            ".npz file with an array for each input, whose first axis counts the samples.",
        ),
    ],
    data_flags: DataFlags,
    max_error: Annotated[
        float, Option(metavar="E", help="The budget: 0.02 is 2% of an output's root mean square.")
    ],
    save: Annotated[Path, Option("--save", "-o", metavar="FILE", help="The ONNX file to write.")],
    max_samples: Annotated[
        int, Option(min=1, metavar="N", help="The most rows or files to take, unless from a .npz.")
    ] = 256,
    threads: options.Threads = None,
    as_json: options.AsJson = False,
) -> None:
    """Write an ONNX model in int8, keeping in float the layers that the error budget requires."""
    feeds: Samples
    if samples.suffix.lower() in (".npz", ".npy") or zipfile.is_zipfile(samples):
        feeds = _read_arrays(str(samples))
    else:
        job = data_flags.job(open_model(source, threads=threads), samples, save, batch_size=1)
        feeds = _sample_rows(job, max_samples)
    with spinner("Calibrating, and trying each layer"):
        report = emery.quantize(source, feeds, max_error, save, threads=threads)
    if as_json:
        show_json(asdict(report))
        return
    if report.float_layers:
        show_table("Kept in float", ["layer"], ([name] for name in report.float_layers))
    count, in_float = len(report.quantized_layers), len(report.float_layers)
    print_line(
        f"Quantized {count} of {count + in_float} layers, on {report.calibration_samples} samples."
    )
    print_line(
        f"The error on {report.held_out_samples} held-out samples is {report.error:.3g}; "
        f"the budget was {max_error:g}."
    )
    print_line(f"It runs {report.speedup:.2f} times as fast as the original.")
    print_line(f"Saved to {save}")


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
