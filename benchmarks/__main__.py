"""python -m benchmarks [CASE ...]: print Emery's speed and start-up as ratios to its peers."""

import argparse
import importlib.metadata
import sys
from collections.abc import Container
from pathlib import Path

from benchmarks import efficiency, tables
from benchmarks.cases import CASES
from benchmarks.catalog import MODELS, model_path
from benchmarks.chart import draw_ratios
from benchmarks.engines import ENGINES, PEERS
from benchmarks.speed import TOLERANCE
from benchmarks.tflite_models import FLOAT_MODELS, WAKE_WORDS, tflite_path
from emery.codegen.dot_products import has_bf16
from emery.codegen.target import current_target, host_targets

_EXPORT_CASES = ("resnet50", "minilm-128")
_STARTUP_CASES = ("resnet50", "minilm-128", "piper")
_PEAK_CASES = ("resnet50", "bert-128")
_TEXT_CASES = ("minilm-128", "bert-128")
_BUSY_CASES = ("resnet50", "mobilenetv2", "minilm-16", "minilm-128", "silero")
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
    "busy",
    "chains",
)


def parse_options(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=9, help="blocks timed for each engine")
    parser.add_argument("--tables", nargs="+", choices=_TABLES, default=_TABLES)
    parser.add_argument("--onednn", action="store_true", help="also time the backend `onednn`")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the speed ratios there")
    parser.add_argument("--fetch", action="store_true", help="only fetch or export every model")
    options = parser.parse_args(arguments)
    if unknown := set(options.cases) - CASES.keys():
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    return options


def main() -> None:
    options = parse_options(sys.argv[1:])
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
    ratios = {n: tables.report_speed(timed, engines, n, rounds) for n in counts if timed}
    if options.chart and ratios:
        draw_ratios(ratios, options.chart)
    if (names := chosen("peak", _PEAK_CASES)) and "avx2" in host_targets():
        tables.report_peak(names, counts, rounds)
    if names := chosen("growth", efficiency.TEN_TIMES):
        tables.report_growth(names, counts, rounds)
    if names := chosen("growth", _TEXT_CASES):
        tables.report_arena(names, max(counts))
    if names := chosen("startup", _STARTUP_CASES):
        tables.report_startup(names, max(counts), rounds)
    if names := chosen("export", _EXPORT_CASES):
        tables.report_export(names, rounds)
    if names := chosen("busy", _BUSY_CASES):
        tables.report_busy_core(names, rounds)
    if "chains" in options.tables and not options.cases:
        tables.report_chains(rounds)
    if "call" in options.tables and not options.cases:
        tables.report_overhead(rounds)
    if "files" in options.tables and not options.cases:
        tables.report_files(counts, rounds)
    if "precision" in options.tables and not options.cases and has_bf16(target):
        for threads in counts:
            tables.report_precisions(threads, rounds)
    if "quantize" in options.tables and not options.cases:
        tables.report_quantize(counts, rounds)
    verdicts = [len(by_case) == len(timed) for by_case in ratios.values()]
    if "tflite" in options.tables and not options.cases:
        verdicts += [tables.report_tflite(threads, rounds) for threads in counts]
    if "streams" in options.tables and not options.cases:
        verdicts.append(tables.report_streams(counts, rounds))
    if "decoding" in options.tables and not options.cases:
        tables.report_decoding(counts, rounds)
    if "clients" in options.tables and not options.cases:
        tables.report_clients(rounds)
    if not all(verdicts):
        sys.exit(f"an output is wrong by more than {TOLERANCE} of its largest value")


if __name__ == "__main__":
    main()
