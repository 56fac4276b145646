"""Quantize an ONNX model: to int8 under an error budget, or only its weights."""

import math
import os
import warnings
from collections.abc import Container, Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING

from emery.base.atomic_files import replace_atomically
from emery.base.errors import Error, check_choice
from emery.formats.locating import ModelSource
from emery.tools.quantization.samples import Samples

if TYPE_CHECKING:
    from emery.tools.quantization.editing import EditableModel
    from emery.tools.quantization.sites import Site

__all__ = ["QuantizationReport", "quantize"]

NO_GAIN = "int8 does not make this model faster on this CPU, so it was written in float"
_WEIGHT_BITS = {"q4": 4, "q8": 8}


@dataclass(frozen=True)
class QuantizationReport:
    """The outcome of `quantize`.

    Attributes:
        error: on the held-out samples, for the worst of `measured_tensors`. None without samples.
        speedup: over the original model, with both run in Emery on this CPU. None without samples.
        quantized_layers, float_layers: the names of their nodes.
        slow_layers: those of `float_layers` that int8 does not make faster.
        sensitive_layers: the others, which stay in float to limit the error.
        measured_tensors: the outputs or, in a model with NMS, TopK or their like, the last float
            tensors before those.
    """

    error: float | None
    speedup: float | None
    quantized_layers: tuple[str, ...]
    float_layers: tuple[str, ...]
    calibration_samples: int
    held_out_samples: int
    slow_layers: tuple[str, ...] = ()
    sensitive_layers: tuple[str, ...] = ()
    measured_tensors: tuple[str, ...] = ()


def quantize(
    source: ModelSource,
    samples: Samples | None = None,
    max_error: float | None = None,
    output: str | os.PathLike[str] | None = None,
    *,
    threads: int | None = None,
    weights: str | None = None,
) -> QuantizationReport:
    """Write an ONNX model in QDQ form, in int8 wherever that is faster and `max_error` allows.

    Args:
        source: an ONNX model in f32. With `weights`, it may also be in f16 or bf16.
        samples: an array for each input, whose first axis counts the samples; or a list of feeds.
        max_error: the budget for each output's RMS error, relative to the RMS of its values.
        output: the file to write. If the budget cannot be met, `LimitError` is raised instead.
        threads: the thread count for running the samples and measuring the speed.
        weights: `"q4"` or `"q8"` quantizes only the weights of Gemms and MatMuls, in blocks, and
            writes MatMulNBits. Then `samples` and `max_error` are optional.
    """
    # It imports all of `onnx`, which takes longer than loading most models.
    from emery.tools.quantization.writing import write_model

    if weights is not None:
        check_choice("format of weights", weights, _WEIGHT_BITS)
    elif samples is None or max_error is None:
        raise Error("int8 needs samples and max_error; only weights='q4' or 'q8' needs neither")
    if max_error is not None:
        if not isinstance(max_error, Real) or not 0 < float(max_error) < math.inf:
            raise Error(f"max_error must be a positive number, not {max_error!r}")
        if samples is None:
            raise Error("max_error needs samples to measure the error on")
    if not isinstance(output, str | os.PathLike):
        raise Error(f"output must be the path of the file to write, not {output!r}")
    with replace_atomically(Path(output)) as partial:
        bits, budget = _WEIGHT_BITS.get(weights or ""), float(max_error or math.inf)
        model, report = _quantized(source, samples, budget, bits, threads)
        write_model(model, partial, Path(output))
    if not report.quantized_layers:
        warnings.warn(NO_GAIN, stacklevel=2)
    return report


def _quantized(
    source: ModelSource,
    samples: Samples | None,
    budget: float,
    bits: int | None,
    threads: int | None,
) -> tuple["EditableModel", QuantizationReport]:
    from emery.tools.quantization.calibration import calibrate
    from emery.tools.quantization.editing import EditableModel
    from emery.tools.quantization.evaluation import Evaluation
    from emery.tools.quantization.nbits import BlockScheme
    from emery.tools.quantization.qdq import QdqScheme, prepare_for_qdq
    from emery.tools.quantization.search import QuantizationSearch
    from emery.tools.quantization.sites import activation_sites

    original = EditableModel.read(source)
    scheme: BlockScheme | QdqScheme
    if bits:
        scheme = BlockScheme(original, bits, is_reused=samples is not None)
        sites = scheme.sites
        if samples is None:
            return scheme.apply(sites), QuantizationReport(
                None, None, _names(sites, sites), (), 0, 0
            )
        evaluation = Evaluation(source, original, False, sites, samples, threads)
    else:
        assert samples is not None
        model, is_upgraded = prepare_for_qdq(original)
        sites = activation_sites(model)
        evaluation = Evaluation(source, model, is_upgraded, sites, samples, threads)
        scheme = QdqScheme(model, calibrate(evaluation.float_model, sites, evaluation.calibration))
    search = QuantizationSearch(scheme, evaluation)
    choice = search.find(budget)
    in_float = set(sites).difference(choice.sites)
    return scheme.apply(choice.sites) if choice.sites else original, QuantizationReport(
        error=choice.error,
        speedup=choice.speedup,
        quantized_layers=_names(sites, choice.sites),
        float_layers=_names(sites, in_float),
        calibration_samples=len(evaluation.calibration),
        held_out_samples=len(evaluation.held_out),
        slow_layers=_names(sites, search.slow),
        sensitive_layers=_names(sites, in_float - search.slow),
        measured_tensors=evaluation.measured,
    )


def _names(sites: Sequence["Site"], chosen: Container["Site"]) -> tuple[str, ...]:
    return tuple(layer.name for site in sites if site in chosen for layer in site.layers)
