"""`emery demo`: run the digit classifier that ships with Emery."""

import time
from importlib import resources

import numpy as np

import emery
from emery.base.dtypes import F32
from emery.cli import options
from emery.cli.bench import time_runs
from emery.cli.inspect import plan_report, show_plan
from emery.cli.terminal import compile_progress, print_line, show_json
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
        pixels, labels = held_out["pixels"].astype(F32), held_out["labels"]
    started = time.perf_counter()
    with compile_progress():
        network = (_DATA / "digits.onnx").read_bytes()
        model = emery.load(network, threads=threads, precision=precision, backend=backend)
    load_ms = 1e3 * (time.perf_counter() - started)
    predictions = model(pixels).argmax(axis=1)
    correct = int((predictions == labels).sum())
    plan = plan_report(model, {"batch": 1})
    one_ms, all_ms = (
        time_runs(model, {"pixels": batch}, _SECONDS_TIMED)["median_ms"]
        for batch in (pixels[:1], pixels)
    )
    engine = inspection.engine_info(model)
    if as_json:
        scores = {"samples": len(labels), "correct": correct, "accuracy": correct / len(labels)}
        times = {"load_ms": load_ms, "one_sample_ms": one_ms, "all_samples_ms": all_ms}
        show_json({**scores, "plan": plan, **times, **engine, "data": _CREDIT})
        return
    _show_digits(pixels[:_DIGITS_SHOWN, 0], predictions)
    show_plan(plan, with_nodes=False)
    print_line(
        f"Accuracy  {correct / len(labels):.1%}: {correct} of {len(labels)} held-out digits", "bold"
    )
    print_line(f"Load      {load_ms:.0f} ms for {engine['target']}, threads: {engine['threads']}")
    print_line(f"Run       {one_ms:.3f} ms for one digit, {all_ms:.2f} ms for all {len(labels)}")
    print_line(f"Data      {_CREDIT}", "dim")


def _show_digits(images: np.ndarray, predictions: np.ndarray) -> None:
    """Print the images as ASCII art, with each prediction beneath."""
    shades = _SHADES[np.rint(images / images.max() * (len(_SHADES) - 1)).astype(int)]
    for row in shades.swapaxes(0, 1):
        print_line("  " + "   ".join(map("".join, row)))
    print_line(
        "  "
        + "   ".join(f"reads {prediction}".center(8) for prediction in predictions[: len(images)]),
        "bold",
    )
    print_line()
