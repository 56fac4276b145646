"""Take each table's measurements, and print it as Markdown."""

import itertools
import os
import statistics
from unittest import mock

from benchmarks import clients, decoding, efficiency, exported, precision, strain, streaming
from benchmarks.cases import CASES
from benchmarks.engines import PEERS
from benchmarks.overhead import measure_overhead
from benchmarks.speed import TOLERANCE, measure_speed
from benchmarks.startup import measure_startup
from benchmarks.tflite_models import FLOAT_MODELS
from benchmarks.tflite_speed import allowed_error, measure_tflite

_FILE_COLUMNS = ("threads", "emery", *PEERS, *(f"against {name}" for name in ("f32", *PEERS)))
_LENGTHS = (128, 256, 512)


def _row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def _header(*names: str) -> None:
    print()
    _row(*names)
    print("|" + "---|" * len(names))


def report_speed(
    cases: list[str], engines: list[str], threads: int, rounds: int
) -> dict[str, float]:
    """The ratio of each case whose outputs are right."""
    times = (f"{name}, ms" for name in engines)
    _header(f"threads: {threads}", *times, "ratio", "error", "in NumPy")
    speeds = {}
    for name in cases:
        speeds[name] = speed = measure_speed(CASES[name], engines, threads, rounds)
        _row(
            name,
            *(f"{ms:.3g}" for ms in speed.milliseconds.values()),
            f"{speed.ratio:.2f}" if speed.is_right else "WRONG",
            f"{speed.errors['emery']:.1e}",
            f"{efficiency.numpy_share(name, threads):.1%}",
        )
    ratios = {name: speed.ratio for name, speed in speeds.items() if speed.is_right}
    if ratios:
        mean = statistics.geometric_mean(ratios.values())
        median = statistics.median(ratios.values())
        print(f"\nGeometric mean of {len(ratios)}: {mean:.2f}. Median: {median:.2f}.")
    for name, speed in speeds.items():
        if errors := [f"{engine} {error:.1e}" for engine, error in speed.exact_errors.items()]:
            print(f"Errors of {name} from the same model in f64: {', '.join(errors)}.")
    return ratios


def report_tflite(threads: int, rounds: int) -> bool:
    """Whether all outputs are right."""
    _header(f"threads: {threads}", "emery, ms", "LiteRT, ms", "ratio", "error", "XNNPACK's error")
    ratios, all_right = [], True
    for name in FLOAT_MODELS:
        own, peer, error, spread = measure_tflite(name, threads, rounds)
        ratios.append(peer / own)
        all_right &= error <= allowed_error(spread)
        _row(
            name, f"{own:.3g}", f"{peer:.3g}", f"{peer / own:.2f}", f"{error:.1e}", f"{spread:.1e}"
        )
    print(f"\nGeometric mean of {len(ratios)}: {statistics.geometric_mean(ratios):.2f}.")
    return all_right


def _cells(measured: precision.Measured, name: str) -> str:
    return f"{measured.milliseconds[name]:.3g} ms, {measured.errors[name]:.2%}"


def _report_file(name: str, threads: int, measured: precision.Measured) -> None:
    times = measured.milliseconds
    others = (times[other] / times["emery"] for other in ("f32", *PEERS))
    _row(
        name,
        threads,
        *(_cells(measured, n) for n in ("emery", *PEERS)),
        *(f"{r:.2f}" for r in others),
    )


def report_files(thread_counts: list[int], rounds: int) -> None:
    _header("quantized file", *_FILE_COLUMNS)
    for (name, case), threads in itertools.product(
        precision.QUANTIZED_FILES.items(), thread_counts
    ):
        _report_file(name, threads, precision.measure_file(case, threads, rounds))


def report_precisions(threads: int, rounds: int) -> None:
    _header(f"threads: {threads}", "f32", "bf16", "OpenVINO's bf16", "ratio", "int8")
    ratios = []
    for name, case in precision.FLOAT_FILES.items():
        measured = precision.measure_precisions(case, threads, rounds)
        times = measured.milliseconds
        ratios.append(times["openvino"] / times["bf16"])
        halves = (_cells(measured, engine) for engine in ("bf16", "openvino"))
        _row(name, f"{times['f32']:.3g} ms", *halves, f"{ratios[-1]:.2f}", _cells(measured, "int8"))
    print(f"\nGeometric mean of {len(ratios)}: {statistics.geometric_mean(ratios):.2f}.")


def report_quantize(thread_counts: list[int], rounds: int) -> None:
    found = {
        name: precision.measure_quantize(name, thread_counts, rounds) for name in precision.BUDGETS
    }
    _header("emery quantize", *_FILE_COLUMNS)
    for name, (_, measurements) in found.items():
        for threads, measured in zip(thread_counts, measurements, strict=True):
            _report_file(name, threads, measured)
    print()
    for name, (report, _) in found.items():
        print(
            f"{name}: {report.error:.2%} held out, of {precision.BUDGETS[name]:.0%}; "
            f"{len(report.quantized_layers)} layers in int8, {len(report.float_layers)} in float."
        )


def report_peak(cases: list[str], thread_counts: list[int], rounds: int) -> None:
    _header("AVX2 forced", "threads", "GFLOP/s", "peak", "share")
    with mock.patch.dict(os.environ, EMERY_TARGET="avx2"):
        for name, threads in itertools.product(cases, thread_counts):
            rate, peak = efficiency.peak_share(name, threads, rounds)
            _row(name, threads, f"{rate:.0f}", f"{peak:.0f}", f"{rate / peak:.0%}")


def report_growth(cases: list[str], thread_counts: list[int], rounds: int) -> None:
    columns = list(itertools.product(("emery", "onnxruntime"), thread_counts))
    _header("ten times the input", *(f"{engine}, threads: {n}" for engine, n in columns))
    for name in cases:
        growths = (efficiency.time_growth(engine, name, n, rounds) for engine, n in columns)
        _row(f"{name}, {efficiency.TEN_TIMES[name][0]}", *(f"{growth:.1f}×" for growth in growths))


def report_arena(cases: list[str], threads: int) -> None:
    _header("working memory", *(f"{length} tokens" for length in _LENGTHS))
    for name in cases:
        sizes = efficiency.arena_megabytes(name, threads, _LENGTHS)
        _row(CASES[name].model, *(f"{megabytes:.1f} MB" for megabytes in sizes))


def report_startup(cases: list[str], threads: int, rounds: int) -> None:
    _header("start-up", "onnxruntime", "emery, empty cache", "emery, warm cache")
    for name in cases:
        peer, *own = measure_startup(name, threads, rounds).values()
        times = (f"{s.seconds:.2f} s ({s.seconds / peer.seconds:.1f}×)" for s in own)
        _row(f"{name}, time", f"{peer.seconds:.2f} s", *times)
        peaks = (f"{s.megabytes:.0f} MB ({s.megabytes / peer.megabytes:.1f}×)" for s in own)
        _row(f"{name}, peak memory", f"{peer.megabytes:.0f} MB", *peaks)


def report_overhead(rounds: int) -> None:
    _header("one call of Menoh's MLP", "µs", "share of onnxruntime's")
    times = measure_overhead(rounds)
    for name, microseconds in times.items():
        _row(name, f"{microseconds:.2f}", f"{microseconds / next(iter(times.values())):.2f}")


def report_streams(thread_counts: list[int], rounds: int) -> bool:
    """Whether all outputs are right."""
    _header(
        "a push of 10 ms", "threads", "emery, ms", "tract, ms", "ratio", "error", "tract's error"
    )
    all_right = True
    for name, threads in itertools.product(streaming.STACKS, thread_counts):
        times, errors = streaming.measure_pushes(name, threads, rounds)
        all_right &= errors["emery"] <= TOLERANCE
        cells = [f"{ms:.3g}" for ms in times.values()] + [f"{times['tract'] / times['emery']:.2f}"]
        _row(name, threads, *cells, *(f"{error:.1e}" for error in errors.values()))
    return all_right


def report_decoding(thread_counts: list[int], rounds: int) -> None:
    engines = ("emery", "onnxruntime", "ratio")
    columns = (f"{name}, {part}" for part in ("prompt", "tokens/s") for name in engines)
    _header("decoder", "threads", *columns, "same tokens", "GB/s", "share of bandwidth")
    for name, threads in itertools.product(decoding.MODELS, thread_counts):
        reading, writing, same, size = decoding.measure_decoding(name, threads, rounds // 3 + 1)
        rate, peak = size / writing[0], decoding.reading_rate(threads, rounds)
        _row(
            *(name, threads, *(f"{s:.2f} s" for s in reading), f"{reading[1] / reading[0]:.2f}"),
            *(*(f"{1 / s:.1f}" for s in writing), f"{writing[1] / writing[0]:.2f}"),
            f"{same} of {decoding.DECODED_TOKENS}",
            *(f"{rate / 1e9:.1f} of {peak / 1e9:.1f}", f"{rate / peak:.0%}"),
        )


def report_clients(rounds: int) -> None:
    parts = ("first result, s", "each later one, ms")
    _header("library", *(cell for part in parts for cell in (part, "onnxruntime", "ratio")))
    for name in clients.CLIENTS:
        (first, later), (peer_first, peer_later) = clients.measure_client(name, rounds // 3 + 1)
        _row(
            *(name, f"{first:.2f}", f"{peer_first:.2f}", f"{peer_first / first:.2f}"),
            *(f"{1e3 * later:.0f}", f"{1e3 * peer_later:.0f}", f"{peer_later / later:.2f}"),
        )


def report_export(cases: list[str], rounds: int) -> None:
    _header("exported", "library", "weights", "start to result", "onnxruntime", "share")
    for name in cases:
        library, weights, own, peer = exported.measure_export(name, rounds)
        sizes = f"{library / 1e3:.0f} kB", f"{weights / 1e6:.0f} MB"
        _row(name, *sizes, f"{1e3 * own:.0f} ms", f"{1e3 * peer:.0f} ms", f"{own / peer:.2f}")


def report_busy_core(cases: list[str], rounds: int) -> None:
    engines = ("emery", *PEERS)
    _header("two threads' time over one's", *engines)
    for name in cases:
        ratios = (strain.slowdown_beside_a_busy_process(e, name, rounds // 3 + 1) for e in engines)
        _row(name, *(f"{ratio:.2f}" for ratio in ratios))


def report_chains(rounds: int) -> None:
    _header("loading a chain", *(f"{n:,} nodes" for n in strain.CHAIN_LENGTHS), "growth")
    for kind in strain.CHAINS:
        short, long = (
            strain.seconds_to_load_chain(kind, n, rounds // 3 or 1) for n in strain.CHAIN_LENGTHS
        )
        _row(kind, f"{short:.2f} s", f"{long:.1f} s", f"{long / short:.1f}×")
