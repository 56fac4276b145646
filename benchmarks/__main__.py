"""python -m benchmarks [CASE ...]: print Emery's speed and start-up as ratios to its peers."""

import argparse
import importlib.metadata
import itertools
import os
import statistics
import sys
from collections.abc import Container
from pathlib import Path
from unittest import mock

from benchmarks import clients, decoding, efficiency, exported, precision, streaming
from benchmarks.cases import CASES
from benchmarks.catalog import MODELS, model_path
from benchmarks.chart import draw_ratios
from benchmarks.engines import ENGINES, PEERS
from benchmarks.overhead import measure_overhead
from benchmarks.speed import TOLERANCE, measure_speed
from benchmarks.startup import measure_startup
from benchmarks.tflite_models import FLOAT_MODELS, WAKE_WORDS, tflite_path
from benchmarks.tflite_speed import allowed_error, measure_tflite
from emery.jit.dot_products import has_bf16
from emery.jit.target import current_target, host_targets

_EXPORT_CASES = ("resnet50", "minilm-128")
_STARTUP_CASES = ("resnet50", "minilm-128", "piper")
_PEAK_CASES = ("resnet50", "bert-128")
_TEXT_CASES = ("minilm-128", "bert-128")
_FILE_COLUMNS = ("threads", "emery", *PEERS, *(f"against {name}" for name in ("f32", *PEERS)))
_LENGTHS = (128, 256, 512)
_TABLES = (
    "speed",
    "peak",
    "growth",
    "startup",
    "call",
    "tflite",
    "files",
    "precision",
    "quantize",
    "streams",
    "decoding",
    "clients",
    "export",
)


def _row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def _header(*names: str) -> None:
    print()
    _row(*names)
    print("|" + "---|" * len(names))


def _report_speed(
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
        print(
            f"\nGeometric mean of {len(ratios)}: {statistics.geometric_mean(ratios.values()):.2f}."
        )
    for name, speed in speeds.items():
        if errors := [f"{engine} {error:.1e}" for engine, error in speed.exact_errors.items()]:
            print(f"Errors of {name} from the same model in f64: {', '.join(errors)}.")
    return ratios


def _report_tflite(threads: int, rounds: int) -> bool:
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


def _report_files(thread_counts: list[int], rounds: int) -> None:
    _header("quantised file", *_FILE_COLUMNS)
    for (name, case), threads in itertools.product(
        precision.QUANTISED_FILES.items(), thread_counts
    ):
        _report_file(name, threads, precision.measure_file(case, threads, rounds))


def _report_precisions(threads: int, rounds: int) -> None:
    _header(f"threads: {threads}", "f32", "bf16", "OpenVINO's bf16", "ratio", "int8")
    ratios = []
    for name, case in precision.FLOAT_FILES.items():
        measured = precision.measure_precisions(case, threads, rounds)
        times = measured.milliseconds
        ratios.append(times["openvino"] / times["bf16"])
        halves = (_cells(measured, engine) for engine in ("bf16", "openvino"))
        _row(name, f"{times['f32']:.3g} ms", *halves, f"{ratios[-1]:.2f}", _cells(measured, "int8"))
    print(f"\nGeometric mean of {len(ratios)}: {statistics.geometric_mean(ratios):.2f}.")


def _report_quantize(thread_counts: list[int], rounds: int) -> None:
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


def _report_peak(cases: list[str], thread_counts: list[int], rounds: int) -> None:
    _header("AVX2 forced", "threads", "GFLOP/s", "peak", "share")
    with mock.patch.dict(os.environ, EMERY_TARGET="avx2"):
        for name, threads in itertools.product(cases, thread_counts):
            rate, peak = efficiency.peak_share(name, threads, rounds)
            _row(name, threads, f"{rate:.0f}", f"{peak:.0f}", f"{rate / peak:.0%}")


def _report_growth(cases: list[str], thread_counts: list[int], rounds: int) -> None:
    columns = list(itertools.product(("emery", "onnxruntime"), thread_counts))
    _header("ten times the input", *(f"{engine}, threads: {n}" for engine, n in columns))
    for name in cases:
        growths = (efficiency.time_growth(engine, name, n, rounds) for engine, n in columns)
        _row(f"{name}, {efficiency.TEN_TIMES[name][0]}", *(f"{growth:.1f}×" for growth in growths))


def _report_arena(cases: list[str], threads: int) -> None:
    _header("working memory", *(f"{length} tokens" for length in _LENGTHS))
    for name in cases:
        sizes = efficiency.arena_megabytes(name, threads, _LENGTHS)
        _row(CASES[name].model, *(f"{megabytes:.1f} MB" for megabytes in sizes))


def _report_startup(cases: list[str], threads: int, rounds: int) -> None:
    _header("start-up", "onnxruntime", "emery, empty cache", "emery, warm cache")
    for name in cases:
        peer, *own = measure_startup(name, threads, rounds).values()
        times = (f"{s.seconds:.2f} s ({s.seconds / peer.seconds:.1f}×)" for s in own)
        _row(f"{name}, time", f"{peer.seconds:.2f} s", *times)
        peaks = (f"{s.megabytes:.0f} MB ({s.megabytes / peer.megabytes:.1f}×)" for s in own)
        _row(f"{name}, peak memory", f"{peer.megabytes:.0f} MB", *peaks)


def _report_overhead(rounds: int) -> None:
    _header("one call of Menoh's MLP", "µs", "share of onnxruntime's")
    times = measure_overhead(rounds)
    for name, microseconds in times.items():
        _row(name, f"{microseconds:.2f}", f"{microseconds / next(iter(times.values())):.2f}")


def _report_streams(thread_counts: list[int], rounds: int) -> bool:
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


def _report_decoding(thread_counts: list[int], rounds: int) -> None:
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


def _report_clients(rounds: int) -> None:
    parts = ("first result, s", "each later one, ms")
    _header("library", *(cell for part in parts for cell in (part, "onnxruntime", "ratio")))
    for name in clients.CLIENTS:
        (first, later), (peer_first, peer_later) = clients.measure_client(name, rounds // 3 + 1)
        _row(
            *(name, f"{first:.2f}", f"{peer_first:.2f}", f"{peer_first / first:.2f}"),
            *(f"{1e3 * later:.0f}", f"{1e3 * peer_later:.0f}", f"{peer_later / later:.2f}"),
        )


def _report_export(cases: list[str], rounds: int) -> None:
    _header("exported", "library", "weights", "start to result", "onnxruntime", "share")
    for name in cases:
        library, weights, own, peer = exported.measure_export(name, rounds)
        sizes = f"{library / 1e3:.0f} kB", f"{weights / 1e6:.0f} MB"
        _row(name, *sizes, f"{1e3 * own:.0f} ms", f"{1e3 * peer:.0f} ms", f"{own / peer:.2f}")


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=9, help="blocks timed for each engine")
    parser.add_argument("--tables", nargs="+", choices=_TABLES, default=_TABLES)
    parser.add_argument("--onednn", action="store_true", help="also time the backend `onednn`")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the speed ratios there")
    parser.add_argument("--fetch", action="store_true", help="only fetch or export every model")
    options = parser.parse_args()
    if unknown := set(options.cases) - CASES.keys():
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    return options


def main() -> None:
    options = _parse_options()
    cases, counts, rounds = options.cases or list(CASES), options.threads, options.rounds
    if options.fetch:
        print(*map(model_path, MODELS), *map(tflite_path, FLOAT_MODELS | WAKE_WORDS), sep="\n")
        return
    target = current_target()
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("emery", *PEERS))
    print(f"{versions}; {target.name} on {target.cpu}")

    def chosen(table: str, among: Container[str]) -> list[str]:
        return [name for name in cases if name in among and table in options.tables]

    engines = list(ENGINES) if options.onednn else ["emery", *PEERS]
    timed = chosen("speed", CASES)
    ratios = {n: _report_speed(timed, engines, n, rounds) for n in counts if timed}
    if options.chart and ratios:
        draw_ratios(ratios, options.chart)
    if (names := chosen("peak", _PEAK_CASES)) and "avx2" in host_targets():
        _report_peak(names, counts, rounds)
    if names := chosen("growth", efficiency.TEN_TIMES):
        _report_growth(names, counts, rounds)
    if names := chosen("growth", _TEXT_CASES):
        _report_arena(names, max(counts))
    if names := chosen("startup", _STARTUP_CASES):
        _report_startup(names, max(counts), rounds)
    if names := chosen("export", _EXPORT_CASES):
        _report_export(names, rounds)
    if "call" in options.tables and not options.cases:
        _report_overhead(rounds)
    if "files" in options.tables and not options.cases:
        _report_files(counts, rounds)
    if "precision" in options.tables and not options.cases and has_bf16(target):
        for threads in counts:
            _report_precisions(threads, rounds)
    if "quantize" in options.tables and not options.cases:
        _report_quantize(counts, rounds)
    verdicts = [len(by_case) == len(timed) for by_case in ratios.values()]
    if "tflite" in options.tables and not options.cases:
        verdicts += [_report_tflite(threads, rounds) for threads in counts]
    if "streams" in options.tables and not options.cases:
        verdicts.append(_report_streams(counts, rounds))
    if "decoding" in options.tables and not options.cases:
        _report_decoding(counts, rounds)
    if "clients" in options.tables and not options.cases:
        _report_clients(rounds)
    if not all(verdicts):
        sys.exit(f"an output is wrong by more than {TOLERANCE} of its largest value")


main()
