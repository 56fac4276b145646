"""`emery demo`."""

import time
from importlib import resources

import numpy as np

import emery
from emery.cli import options
from emery.cli.bench import time_runs
from emery.cli.inspect import plan_report, show_plan
from emery.cli.terminal import compile_progress, say, show_json
from emery.tools import inspection

_DATA = resources.files("emery.cli") / "demo_data"
_SHADES = np.array(list(" .:+#"))
_DIGITS_SHOWN = 7
_SECONDS_TIMED = 0.2
_CREDIT = "Optical Recognition of Handwritten Digits, by E. Alpaydin and C. Kaynak (UCI)"


def demo(
    threads: options.Threads = None,
    precision: options.Precision = "f32",
    backend: options.Backend = "native",
    as_json: options.AsJson = False,
) -> None:
    """Classify handwritten digits with a small network that ships with Emery."""
    with (_DATA / "held_out.npz").open("rb") as file, np.load(file) as held_out:
        pixels, labels = held_out["pixels"].astype(np.float32), held_out["labels"]
    started = time.perf_counter()
    with compile_progress():
        network = (_DATA / "digits.onnx").read_bytes()
        model = emery.load(network, threads=threads, precision=precision, backend=backend)
    load_ms = 1e3 * (time.perf_counter() - started)
    guesses = model(pixels).argmax(axis=1)
    correct, plan = int((guesses == labels).sum()), plan_report(model, {"batch": 1})
    one_ms, all_ms = (
        time_runs(model, {"pixels": batch}, _SECONDS_TIMED)["median_ms"]
        for batch in (pixels[:1], pixels)
    )
    engine = inspection.engine(model)
    if as_json:
        scores = {"samples": len(labels), "correct": correct, "accuracy": correct / len(labels)}
        times = {"load_ms": load_ms, "one_sample_ms": one_ms, "all_samples_ms": all_ms}
        show_json({**scores, "plan": plan, **times, **engine, "data": _CREDIT})
        return
    _show_digits(pixels[:_DIGITS_SHOWN, 0], guesses)
    show_plan(plan, with_nodes=False)
    say(
        f"Accuracy  {correct / len(labels):.1%}: {correct} of {len(labels)} held-out digits", "bold"
    )
    say(f"Load      {load_ms:.0f} ms for {engine['target']}, threads: {engine['threads']}")
    say(f"Run       {one_ms:.3f} ms for one digit, {all_ms:.2f} ms for all {len(labels)}")
    say(f"Data      {_CREDIT}", "dim")


def _show_digits(images: np.ndarray, guesses: np.ndarray) -> None:
    shades = _SHADES[np.rint(images / images.max() * (len(_SHADES) - 1)).astype(int)]
    for row in shades.swapaxes(0, 1):
        say("  " + "   ".join(map("".join, row)))
    say("  " + "   ".join(f"reads {guess}".center(8) for guess in guesses[: len(images)]), "bold")
    say()
