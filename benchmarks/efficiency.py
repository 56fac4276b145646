"""Emery's efficiency: time spent in NumPy, fraction of peak FLOP/s, and scaling with size."""

import statistics
from functools import partial
from typing import NamedTuple

import emery
from benchmarks.cases import ALL_CASES, Feeds, images, text_image, tokens
from benchmarks.catalog import model_path
from benchmarks.engines import ENGINES
from benchmarks.timing import median_milliseconds
from emery.base.target import current_target
from emery.profiling.peak import measure_peak
from emery.tools.inspection import arena_bytes

# For each case, a description and feeds with ten times its input.
TENFOLD_INPUTS = {
    "resnet50": ("batch 10", partial(images, 10)),
    "mobilenetv2": ("batch 10", partial(images, 10)),
    "minilm-128": ("batch 10", partial(tokens, 128, 10)),
    "bert-128": ("batch 10", partial(tokens, 128, 10)),
    "ocr-det": ("800×1920", partial(text_image, 800, 1920)),
}
_PROFILE_SECONDS = 1.0


class Throughput(NamedTuple):
    """Achieved and peak GFLOP/s. The model's FLOPs are counted without Winograd's savings."""

    gigaflops: float
    peak_gigaflops: float


def _load_case(case: str, threads: int) -> tuple[emery.Model, Feeds]:
    return emery.load(model_path(ALL_CASES[case].model), threads=threads), ALL_CASES[case].feeds()


def numpy_fraction(case: str, threads: int) -> float:
    """Return the fraction of a run's time that is spent in NumPy steps."""
    model, feeds = _load_case(case, threads)
    return model.profile(feeds, _PROFILE_SECONDS).numpy_share


def measure_throughput(case: str, threads: int, rounds: int) -> Throughput:
    """Measure on the target that EMERY_TARGET names. The peak is remeasured in each round."""
    model, feeds = _load_case(case, threads)
    flops = sum(step.flops for step in model.profile(feeds, 0).steps)
    runner = {case: lambda: list(model.run(feeds).values())}
    measure_peak_afresh = measure_peak.__wrapped__  # Bypass its cache.
    rates, peaks = [], []
    for _ in range(rounds):
        rates.append(flops / median_milliseconds(runner, 1)[case] / 1e6)
        peaks.append(measure_peak_afresh(current_target(), threads).flops_per_second / 1e9)
    return Throughput(statistics.median(rates), statistics.median(peaks))


def time_growth(engine: str, case: str, threads: int, rounds: int) -> float:
    """Return the time for ten times the input, divided by the case's usual time."""
    path = model_path(ALL_CASES[case].model)
    feeds_by_size = {"1": ALL_CASES[case].feeds, "10": TENFOLD_INPUTS[case][1]}
    runners = {
        size: ENGINES[engine](path, feeds(), threads) for size, feeds in feeds_by_size.items()
    }
    times = median_milliseconds(runners, rounds)
    return times["10"] / times["1"]


def arena_megabytes(case: str, threads: int, lengths: tuple[int, ...]) -> list[float]:
    """Return a text model's arena size for one sequence of each length."""
    model, _ = _load_case(case, threads)
    batch, length = map(str, model.inputs[0].shape)
    return [(arena_bytes(model, {batch: 1, length: n}) or 0) / 1e6 for n in lengths]
