"""python -m benchmarks [CASE ...]: print Emery's speed and start-up as ratios to its peers."""

import argparse
import importlib.metadata
import statistics
import sys

import emery
from benchmarks.cases import CASES
from benchmarks.catalog import MODELS, model_path
from benchmarks.engines import ENGINES, PEERS
from benchmarks.overhead import measure_overhead
from benchmarks.speed import TOLERANCE, measure_speed
from benchmarks.startup import measure_startup
from emery.jit.target import current_target

_STARTUP_CASES = ("resnet50", "minilm-128")


def _row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def _header(*names: str) -> None:
    print()
    _row(*names)
    print("|" + "---|" * len(names))


def _available_engines() -> list[str]:
    try:
        print(f"oneDNN {'.'.join(map(str, emery.onednn.version()))}")
    except emery.BackendError as error:
        print(f"Its column is left out, since {error}")
        return ["emery", *PEERS]
    return list(ENGINES)


def _report_speed(cases: list[str], engines: list[str], threads: int, rounds: int) -> bool:
    _header(f"threads: {threads}", *(f"{name}, ms" for name in engines), "ratio", "error")
    ratios, refused, all_right = [], [], True
    for name in cases:
        try:
            speed = measure_speed(CASES[name], engines, threads, rounds)
        except emery.UnsupportedOperatorError:
            refused.append(name)
            continue
        is_right = speed.error <= TOLERANCE
        all_right &= is_right
        ratios += [speed.ratio] if is_right else []
        times = (f"{ms:.3g}" for ms in speed.milliseconds.values())
        _row(name, *times, f"{speed.ratio:.2f}" if is_right else "WRONG", f"{speed.error:.0e}")
    if ratios:
        print(f"\nGeometric mean of these {len(ratios)}: {statistics.geometric_mean(ratios):.2f}.")
    if refused:
        print(f"Not measured, for operators that Emery lacks: {', '.join(refused)}.")
    return all_right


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


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=9, help="blocks timed for each engine")
    parser.add_argument("--fetch", action="store_true", help="only fetch or export every model")
    options = parser.parse_args()
    if unknown := set(options.cases) - CASES.keys():
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    cases = options.cases or list(CASES)
    # Everything is fetched first, so that nothing else runs while the clock does.
    paths = [
        model_path(name) for name in (MODELS if options.fetch else (CASES[c].model for c in cases))
    ]
    if options.fetch:
        print(*paths, sep="\n")
        return
    target = current_target()
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("emery", *PEERS))
    print(f"{versions}; {target.name} on {target.cpu}")
    engines = _available_engines()
    verdicts = [
        _report_speed(cases, engines, threads, options.rounds) for threads in options.threads
    ]
    if startup_cases := [name for name in _STARTUP_CASES if name in cases]:
        _report_startup(startup_cases, max(options.threads), options.rounds)
    if not options.cases:
        _report_overhead(options.rounds)
    if not all(verdicts):
        sys.exit(f"an output differs from onnxruntime's by more than {TOLERANCE}")


main()
