"""The options that the commands share."""

from dataclasses import dataclass
from typing import Annotated, Any

import typer
from typer import Argument, Option

import emery
from emery.cli.terminal import compile_progress

TARGET_NAMES = (
    "host; for Linux x86-64-avx2, x86-64-avx512, aarch64 or aarch64-dotprod; windows-x86-64-avx2, "
    "windows-x86-64-avx512 or macos-arm64."
)

ModelName = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="An ONNX, TensorFlow, TFLite or NNEF model, a .emery file, or "
        "hf://OWNER/REPO[@REVISION]/FILE.",
        show_default=False,
    ),
]
Facts = Annotated[
    list[str] | None,
    Option(
        "--input", "-i", metavar="NAME=FACT", help="Override an input's type: x=N,3,224,224,f32."
    ),
]
Outputs = Annotated[
    list[str] | None,
    Option("--output", metavar="NAME", help="A tensor to compute instead of the file's outputs."),
]
Sizes = Annotated[
    list[str] | None,
    Option("--size", "-s", metavar="SYMBOL=N", help="A symbol's value, if no feed determines it."),
]
Assume = Annotated[
    list[str] | None,
    Option(metavar="ASSERTION", help="Assume this to simplify, and check it: 'S >= 1'."),
]
Signature = Annotated[
    str | None, Option(metavar="KEY", help="The signature to run, of a SavedModel or TFLite model.")
]
Threads = Annotated[
    int | None, Option("--threads", "-t", help="By default, one per available physical core.")
]
Precision = Annotated[
    str | None,
    Option(
        help="f32, the default, computes as the file says; strict does so without Winograd "
        "convolution; int16, bf16 and int8 are faster."
    ),
]
Backend = Annotated[
    str | None, Option(help="native, the default; onednn; or reference for the NumPy interpreter.")
]
State = Annotated[
    bool, Option("--state", help="Feed `present...` back to `past...` in the next call.")
]
Carry = Annotated[
    list[str] | None,
    Option(
        metavar="OUTPUT=INPUT",
        help="Also feed this output back or, with no INPUT, do not; implies --state.",
    ),
]
Seed = Annotated[int, Option(min=0, help="The seed for random inputs and random operators.")]
Rate = Annotated[
    int | None,
    Option(min=1, max=10**7, metavar="HZ", help="Resample recordings to this sample rate."),
]
Labels = Annotated[
    str | None, Option(metavar="FILE", help="Class names, one on each line or as JSON.")
]
Seconds = Annotated[float, Option(min=0, help="How long to measure.")]
AsJson = Annotated[bool, Option("--json", help="Print the report as JSON.")]


def parse_assignments(items: list[str] | None, form: str) -> dict[str, str]:
    """Parse NAME=VALUE items, splitting at the last `=` since only the name may contain one."""
    pairs = [item.rpartition("=") for item in items or ()]
    for name, _, value in pairs:
        if not name:
            raise typer.BadParameter(f"{value!r} is not of the form {form}")
    return {name: value for name, _, value in pairs}


def parse_carry(items: list[str] | None) -> dict[str, str | None]:
    """Parse the `--carry` flags. `OUTPUT=` excludes an output."""
    return {
        output: name or None for output, name in parse_assignments(items, "OUTPUT=INPUT").items()
    }


def parse_sizes(items: list[str] | None) -> dict[str, int]:
    """Parse the `--size` flags."""
    given = parse_assignments(items, "SYMBOL=N")
    for name, value in given.items():
        if not value.isdecimal():
            raise typer.BadParameter(f"the size of {name} must be a whole number, not {value!r}")
    return {name: int(value) for name, value in given.items()}


@dataclass(frozen=True)
class LoadOptions:
    """The command-line options that say which model to load, and how."""

    source: ModelName
    facts: Facts = None
    outputs: Outputs = None
    assume: Assume = None
    signature: Signature = None
    threads: Threads = None
    precision: Precision = None
    backend: Backend = None

    @property
    def keywords(self) -> dict[str, Any]:
        """The keyword arguments for `emery.load`."""
        return {
            "inputs": parse_assignments(self.facts, "NAME=FACT"),
            "outputs": self.outputs or None,
            "threads": self.threads,
            "precision": self.precision,
            "backend": self.backend,
            "assume": self.assume or (),
            "signature": self.signature,
        }

    def load(self, seed: int | None = None) -> emery.Model:
        with compile_progress():
            return emery.load(self.source, seed=seed, **self.keywords)
