"""`emery quantize`: write an int8 model within an error budget."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

import emery
from emery.cli import options
from emery.cli.terminal import print_line, show_json, show_table, spinner
from emery.tools.data.arrays import read_numpy


def quantize(
    source: options.ModelName,
    samples: Annotated[
        str,
        Option(
            metavar="FILE.npz", help="An array for each input; its first axis counts the samples."
        ),
    ],
    max_error: Annotated[
        float, Option(metavar="E", help="The budget: 0.02 is 2% of an output's root mean square.")
    ],
    save: Annotated[Path, Option("--save", "-o", metavar="FILE", help="The ONNX file to write.")],
    threads: options.Threads = None,
    as_json: options.AsJson = False,
) -> None:
    """Write an ONNX model in int8, keeping in float the layers that the error budget requires."""
    stacks = read_numpy(samples)
    if not isinstance(stacks, dict):
        raise emery.Error(f"{samples!r} must be a .npz file, with an array for each input's name")
    with spinner("Calibrating, and trying each layer"):
        report = emery.quantize(source, stacks, max_error, save, threads=threads)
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
