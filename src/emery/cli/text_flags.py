"""The options that `emery generate` and `emery chat` share."""

import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from emery.base.errors import BackendError, Error
from emery.base.extras import check_extra
from emery.cli import options
from emery.cli.terminal import compile_progress
from emery.formats.files import decode_text
from emery.text.engine import Engine
from emery.text.options import GenerationOptions


@dataclass(frozen=True)
class ModelFlags:
    """The options that say which language model to load, and how."""

    source: Annotated[
        str,
        Argument(
            metavar="SOURCE",
            help="A GGUF file, a folder with safetensors or an ONNX decoder, or hf://OWNER/REPO, "
            "which @REVISION and /FILE may follow.",
            show_default=False,
        ),
    ]
    file: Annotated[
        str | None, Option(metavar="PATH", help="The model, if SOURCE holds several.")
    ] = None
    weights: Annotated[
        str | None, Option(metavar="FORMAT", help="Quantize the weights to q8 or q4.")
    ] = None
    context: Annotated[
        int | None, Option(min=1, help="The most tokens in all. By default, the model's limit.")
    ] = None
    threads: options.Threads = None
    precision: options.Precision = "f32"
    backend: options.Backend = "native"

    def load(self) -> Engine:
        check_extra("generate", "generating text", "tokenizers")  # Before any download.
        with compile_progress():
            return Engine(**asdict(self))


@dataclass(frozen=True)
class SamplingFlags:
    """The options that say how tokens are chosen, and where a text ends."""

    temperature: Annotated[float, Option(min=0, help="Sampling temperature; 0 is greedy.")] = 0
    top_k: Annotated[int, Option(min=0, help="Sample from the k likeliest tokens; 0 is all.")] = 0
    top_p: Annotated[
        float,
        Option(min=0, max=1, help="Sample from the likeliest tokens with this total probability."),
    ] = 1
    min_p: Annotated[
        float,
        Option(min=0, max=1, help="Sample from the tokens with this share of the top probability."),
    ] = 0
    repetition_penalty: Annotated[
        float, Option(help="Above 1, makes earlier tokens less likely.")
    ] = 1
    seed: Annotated[int, Option(min=0, help="The seed for sampling.")] = 0
    stop: Annotated[
        list[str] | None, Option(metavar="TEXT", help="End before this text. May be repeated.")
    ] = None
    json_schema: Annotated[
        str | None,
        Option(metavar="SCHEMA", help="Write JSON that fits this schema: a file, or its text."),
    ] = None

    def options(self, max_tokens: int | None) -> GenerationOptions:
        if not math.isfinite(self.temperature + self.top_p):
            raise typer.BadParameter("--temperature and --top-p must be finite")
        given = asdict(self) | {"json_schema": _read_schema(self.json_schema)}
        return GenerationOptions.checked(max_tokens=max_tokens, **given)


def _read_schema(given: str | None) -> str | None:
    if given is None or given.lstrip().startswith("{"):
        return given
    try:
        return decode_text(Path(given).read_bytes())
    except (OSError, UnicodeError) as error:
        raise BackendError(f"cannot read the schema {given!r}: {error}") from None


def check_is_text(name: str, text: str) -> None:
    """Refuse an argument or a line that has bytes which Python could not decode."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise Error(f"{name} is not text in the terminal's encoding") from None
