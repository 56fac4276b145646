"""`emery generate`."""

import math
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from typer import Argument, Option

from emery.api.load import open_model
from emery.cli import options
from emery.cli.decoder_folder import DecoderFolder
from emery.cli.terminal import compile_progress, show_json, write_prose
from emery.text.decoder import Decoder
from emery.text.sampling import Sampler


def generate(
    folder: Annotated[
        Path,
        Argument(metavar="FOLDER", help="A decoder that optimum exported.", show_default=False),
    ],
    prompt: Annotated[str, Option(metavar="TEXT", help="The text to go on from.")],
    max_tokens: Annotated[int, Option("--max-tokens", "-n", min=1, help="The most to add.")] = 128,
    temperature: Annotated[float, Option(min=0, help="0 always takes the likeliest token.")] = 0,
    top_k: Annotated[int, Option(min=0, help="Draw among so many tokens; 0 is all.")] = 0,
    top_p: Annotated[
        float, Option(min=0, max=1, help="Draw among the likeliest that add up to this.")
    ] = 1,
    seed: Annotated[int, Option(min=0, help="For the draws.")] = 0,
    file: Annotated[
        Path | None, Option(help="The model, if it is not model.onnx in FOLDER.")
    ] = None,
    threads: options.Threads = None,
    precision: options.Precision = "f32",
    backend: options.Backend = "native",
    as_json: options.AsJson = False,
) -> None:
    """Continue a text with a language model."""
    if not math.isfinite(temperature + top_p):
        raise typer.BadParameter("--temperature and --top-p must be finite")
    exported = DecoderFolder(folder, file)
    tokens = exported.encode(prompt)
    with compile_progress():
        decoder = Decoder(
            open_model(exported.model, threads=threads, precision=precision, backend=backend)
        )
    sampler = Sampler(temperature, top_k, top_p, np.random.default_rng(seed))
    room = exported.context + 1 - len(tokens) if exported.context else max_tokens
    stop = "limit" if max_tokens <= room else "end of the context"
    pieces = exported.tokenizer.decode_stream(tokens, skip_special_tokens=True)
    made: list[int] = []
    text, times = "", [time.perf_counter()]
    write_prose("" if as_json else prompt)
    for token in _continuation(decoder, sampler, tokens, min(max_tokens, room)):
        times.append(time.perf_counter())
        made.append(token)
        if token in exported.end_tokens:
            stop = "end token"
            break
        text += (piece := pieces.step(token) or "")
        write_prose("" if as_json else piece)
    reading = len(tokens) / (times[1] - times[0])
    writing = (len(made) - 1) / (times[-1] - times[1]) if len(made) > 1 else None
    if as_json:
        rates = {"prompt_tokens_per_second": reading, "tokens_per_second": writing}
        show_json({"text": text, "prompt_tokens": tokens, "tokens": made, "stop": stop, **rates})
        return
    write_prose("\n")
    pace = f" at {writing:.1f} tokens/s" if writing else ""
    print(
        f"Read {len(tokens)} tokens at {reading:.0f} tokens/s, and made {len(made)}{pace}; "
        f"stopped at the {stop}.",
        file=sys.stderr,
    )


def _continuation(
    decoder: Decoder, sampler: Sampler, tokens: list[int], most: int
) -> Iterator[int]:
    for _ in range(most):
        tokens = [sampler(decoder.read(tokens))]
        yield from tokens
