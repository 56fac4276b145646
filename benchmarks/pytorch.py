"""python -m benchmarks.pytorch: `torch.compile(backend="emery")` beside eager PyTorch and Inductor.

It needs PyTorch and transformers, so it runs in their own environment: `make bench-torch`.
"""

import argparse
import copy
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable

import torch
import torch._inductor.config
import transformers

from benchmarks.timing import median_milliseconds

TOLERANCE = 1e-4
_TABLES = "speed", "startup"
Case = tuple[torch.nn.Module, tuple[torch.Tensor, ...]]


def resnet50() -> Case:
    module = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    return module.eval(), (torch.randn(1, 3, 224, 224),)


def minilm(length: int) -> Case:
    module = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    tokens = torch.randint(1000, 20000, (1, length))
    return module.eval(), (tokens, torch.ones_like(tokens))


CASES: dict[str, Callable[[], Case]] = {
    "resnet50": resnet50,
    "minilm-16": lambda: minilm(16),
    "minilm-128": lambda: minilm(128),
}


def _start(engine: str, case: Case) -> Callable[[], torch.Tensor]:
    """Make an engine's first call, and return a function that makes another."""
    module, inputs = case
    if engine != "eager":
        module = torch.compile(module, backend=engine, dynamic=False)
    # Freezing lets Inductor fold and pack the weights.
    with torch._inductor.config.patch(freezing=engine == "inductor"):
        module(*inputs)
    return lambda: module(*inputs)[0]


def _in_channels_last(case: Case) -> Case:
    """A copy of a case of images in that layout. Any other case stays as it is."""
    if case[1][0].ndim != 4:
        return case
    module, inputs = copy.deepcopy(case)
    layout = torch.channels_last
    return module.to(memory_format=layout), tuple(x.to(memory_format=layout) for x in inputs)


def report_speed(name: str, threads: int, rounds: int) -> bool:
    """Print a case's row, and return whether Emery agrees with eager PyTorch."""
    torch.compiler.reset()
    torch.set_num_threads(threads)
    case = CASES[name]()
    # Images go to Inductor in channels-last, and to eager PyTorch in the faster layout.
    layouts = [case] if (other := _in_channels_last(case)) is case else [case, other]
    with torch.inference_mode():
        runners = {"emery": _start("emery", case), "inductor": _start("inductor", other)}
        runners |= {f"eager {i}": _start("eager", item) for i, item in enumerate(layouts)}
        expected = runners["eager 0"]()
        error = float((runners["emery"]() - expected).abs().max() / expected.abs().max())
        times = median_milliseconds(runners, rounds)
    own, *peers = (
        min(ms for key, ms in times.items() if key.startswith(engine))
        for engine in ("emery", "eager", "inductor")
    )
    cells = [*(f"{ms:.3g}" for ms in (own, *peers)), f"{min(peers) / own:.2f}", f"{error:.1e}"]
    print(f"| {name} | {threads} | {' | '.join(cells)} |", flush=True)
    return error <= TOLERANCE


def time_first_call(name: str, engine: str) -> float:
    case = _in_channels_last(CASES[name]()) if engine == "inductor" else CASES[name]()
    with torch.inference_mode():
        started = time.perf_counter()
        _start(engine, case)
        return time.perf_counter() - started


def report_first_calls(name: str) -> None:
    """Each first call is in a new process: one with empty caches, and then another."""
    cells = []
    for engine in "emery", "inductor":
        command = [sys.executable, "-m", "benchmarks.pytorch", name, "--first-call", engine]
        with tempfile.TemporaryDirectory() as folder:
            names = "EMERY_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR"
            environment = os.environ | dict.fromkeys(names, folder)
            cells += (subprocess.check_output(command, env=environment, text=True) for _ in "12")
    print(f"| {name} | {' | '.join(map(str.strip, cells))} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.pytorch", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=9, help="timing rounds for each engine")
    parser.add_argument("--tables", nargs="+", choices=_TABLES, default=_TABLES)
    parser.add_argument("--first-call", metavar="ENGINE", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(cases := options.cases or list(CASES)) - CASES.keys():
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    warnings.filterwarnings("error", "Emery leaves")  # A fallback would time PyTorch instead.
    torch.manual_seed(0)
    if options.first_call:
        print(f"{time_first_call(cases[0], options.first_call):.1f}")
        return
    checks = []
    if "speed" in options.tables:
        print("| model | threads | emery, ms | eager, ms | Inductor, ms | ratio | error |")
        print("|---" * 7 + "|")
        checks = [report_speed(c, n, options.rounds) for n in options.threads for c in cases]
    if "startup" in options.tables:
        print("\n| first call, s | emery | emery, cached | Inductor | Inductor, cached |")
        print("|---" * 5 + "|")
        for name in cases:
            report_first_calls(name)
    if not all(checks):
        sys.exit(f"an output is wrong by more than {TOLERANCE} of its largest value")


if __name__ == "__main__":
    main()
