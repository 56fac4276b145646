"""Quantize an ONNX model under an error budget."""

import math
import os
from dataclasses import dataclass
from numbers import Real
from pathlib import Path

from emery.base.atomic_files import replace_atomically
from emery.base.errors import Error
from emery.formats.locating import ModelSource
from emery.tools.quantization.samples import Samples

__all__ = ["QuantizationReport", "quantize"]


@dataclass(frozen=True)
class QuantizationReport:
    """The outcome of `quantize`.

    `error` is measured on the held-out samples. `speedup` is over the original model, with both run
    in Emery on this CPU.
    """

    error: float
    speedup: float
    quantized_layers: tuple[str, ...]
    float_layers: tuple[str, ...]
    calibration_samples: int
    held_out_samples: int


def quantize(
    source: ModelSource,
    samples: Samples,
    max_error: float,
    output: str | os.PathLike[str],
    *,
    threads: int | None = None,
) -> QuantizationReport:
    """Write an ONNX model in QDQ form, with as much of it in int8 as `max_error` allows.

    Args:
        source: an ONNX model in f32.
        samples: an array for each input, whose first axis counts the samples; or a list of feeds.
        max_error: the budget for each output's RMS error, relative to the RMS of its values.
        output: the file to write. If the budget cannot be met, `LimitError` is raised instead.
        threads: the thread count for running the samples and measuring the speed-up.
    """
    # It imports all of `onnx`, which takes longer than loading most models.
    from emery.tools.quantization.search import QuantizationSearch

    if not isinstance(max_error, Real) or not 0 < float(max_error) < math.inf:
        raise Error(f"max_error must be a positive number, not {max_error!r}")
    with replace_atomically(Path(output)) as partial:
        search = QuantizationSearch(source, samples, threads)
        best, error = search.find(float(max_error))
        partial.write_bytes(best.contents)
    layers = [(layer.name, site in best.sites) for site in search.sites for layer in site.layers]
    return QuantizationReport(
        error=error,
        speedup=search.measure_speedup(best.model),
        quantized_layers=tuple(name for name, is_quantized in layers if is_quantized),
        float_layers=tuple(name for name, is_quantized in layers if not is_quantized),
        calibration_samples=len(search.calibration),
        held_out_samples=len(search.held_out),
    )
