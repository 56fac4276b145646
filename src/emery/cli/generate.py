"""`emery generate`: continue a text with a language model."""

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
from emery.cli.terminal import compile_progress, show_json, stream_text
from emery.text.decoder import Decoder
from emery.text.sampling import Sampler


def generate(
    folder: Annotated[
        Path,
        Argument(metavar="FOLDER", help="A decoder that optimum exported.", show_default=False),
    ],
    prompt: Annotated[str, Option(metavar="TEXT", help="The text to continue.")],
    max_tokens: Annotated[
        int, Option("--max-tokens", "-n", min=1, help="Maximum new tokens.")
    ] = 128,
    temperature: Annotated[float, Option(min=0, help="Sampling temperature; 0 is greedy.")] = 0,
    top_k: Annotated[int, Option(min=0, help="Sample from the k likeliest tokens; 0 is all.")] = 0,
    top_p: Annotated[
        float,
        Option(min=0, max=1, help="Sample from the likeliest tokens with this total probability."),
    ] = 1,
    seed: Annotated[int, Option(min=0, help="The seed for sampling.")] = 0,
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
            open_model(exported.model_path, threads=threads, precision=precision, backend=backend)
        )
    sampler = Sampler(temperature, top_k, top_p, np.random.default_rng(seed))
    # The last token is never fed back, so it needs no position in the context.
    remaining = exported.context + 1 - len(tokens) if exported.context else max_tokens
    stop = "limit" if max_tokens <= remaining else "end of the context"
    decode = exported.tokenizer.decoder(tokens)
    generated: list[int] = []
    text, times = "", [time.perf_counter()]
    stream_text("" if as_json else prompt)
    for token in _generate_tokens(decoder, sampler, tokens, min(max_tokens, remaining)):
        times.append(time.perf_counter())
        generated.append(token)
        if token in exported.end_tokens:
            stop = "end token"
            break
        text += (piece := decode(token) or "")
        stream_text("" if as_json else piece)
    prefill_rate = len(tokens) / (times[1] - times[0])
    decode_rate = (len(generated) - 1) / (times[-1] - times[1]) if len(generated) > 1 else None
    if as_json:
        rates = {"prompt_tokens_per_second": prefill_rate, "tokens_per_second": decode_rate}
        show_json(
            {"text": text, "prompt_tokens": tokens, "tokens": generated, "stop": stop, **rates}
        )
        return
    stream_text("\n")
    rate_text = f" at {decode_rate:.1f} tokens/s" if decode_rate else ""
    print(
        f"Prefilled {len(tokens)} tokens at {prefill_rate:.0f} tokens/s, "
        f"and generated {len(generated)}{rate_text}; stopped at the {stop}.",
        file=sys.stderr,
    )


def _generate_tokens(
    decoder: Decoder, sampler: Sampler, tokens: list[int], count: int
) -> Iterator[int]:
    """Prefill with the prompt's tokens, then sample and yield `count` more."""
    for _ in range(count):
        tokens = [sampler(decoder.advance(tokens))]
        yield from tokens
