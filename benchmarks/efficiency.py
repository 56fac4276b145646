"""Emery against the machine and against itself: NumPy's share, the peak, and growth with size."""

import statistics
from functools import partial
from typing import NamedTuple

import emery
from benchmarks.cases import CASES, Feeds, images, page, tokens
from benchmarks.catalog import model_path
from benchmarks.engines import ENGINES
from benchmarks.speed import median_milliseconds
from emery.codegen.target import current_target
from emery.profiling.peak import measure_peak
from emery.tools.inspection import arena_bytes

TEN_TIMES = {
    "resnet50": ("batch 10", partial(images, 10)),
    "mobilenetv2": ("batch 10", partial(images, 10)),
    "minilm-128": ("batch 10", partial(tokens, 128, 10)),
    "bert-128": ("batch 10", partial(tokens, 128, 10)),
    "ocr-det": ("800×1920", partial(page, 800, 1920)),
}
_PROFILE_SECONDS = 1.0


class PeakShare(NamedTuple):
    """Arithmetic is counted as the file states it, whatever Winograd's convolution saves."""

    gigaflops: float
    peak_gigaflops: float


def _loaded(case: str, threads: int) -> tuple[emery.Model, Feeds]:
    return emery.load(model_path(CASES[case].model), threads=threads), CASES[case].feeds()


def numpy_share(case: str, threads: int) -> float:
    model, feeds = _loaded(case, threads)
    steps = model.profile(feeds, _PROFILE_SECONDS).steps
    in_numpy = sum(step.seconds for step in steps if step.executor == "numpy")
    return in_numpy / sum(step.seconds for step in steps)


def peak_share(case: str, threads: int, rounds: int) -> PeakShare:
    """On the target that the environment names. The peak is measured afresh in each round."""
    model, feeds = _loaded(case, threads)
    flops = sum(step.flops for step in model.profile(feeds, 0).steps)
    runner = {case: lambda: list(model.run(feeds).values())}
    rates, peaks = [], []
    for _ in range(rounds):
        rates.append(flops / median_milliseconds(runner, 1)[case] / 1e6)
        peaks.append(measure_peak.__wrapped__(current_target(), threads).flops_per_second / 1e9)
    return PeakShare(statistics.median(rates), statistics.median(peaks))


def time_growth(engine: str, case: str, threads: int, rounds: int) -> float:
    """The time for ten times the input, over the case's own."""
    path, sized = model_path(CASES[case].model), {"1": CASES[case].feeds, "10": TEN_TIMES[case][1]}
    runners = {size: ENGINES[engine](path, feeds(), threads) for size, feeds in sized.items()}
    times = median_milliseconds(runners, rounds)
    return times["10"] / times["1"]


def arena_megabytes(case: str, threads: int, lengths: tuple[int, ...]) -> list[float]:
    """What a text model's plan reserves for one sequence of each length."""
    model, _ = _loaded(case, threads)
    batch, length = map(str, model.inputs[0].shape)
    return [(arena_bytes(model, {batch: 1, length: n}) or 0) / 1e6 for n in lengths]
