"""The internal operator that runs a search."""

from collections.abc import Sequence
from typing import Any

from numpy import ndarray

from emery.ir.operator import Trait
from emery.ops.random import generator_for_seed
from emery.ops.registry import operator
from emery.ops.search.beams import search_beams
from emery.ops.search.decoder import Decoder
from emery.ops.search.sampling import MinimalStandard, extend_sequences
from emery.ops.search.settings import Settings


@operator(
    "SearchLoop",
    lambda *_, types, **__: list(types),
    Trait.CONTROL | Trait.INTERNAL | Trait.RANDOM,
)
def _search_loop(
    prompts: ndarray,
    *inputs: Any,
    method: str,
    body: Any,
    named: Sequence[str],
    caches: int,
    captures: int,
    takes_sequences: int,
    results: Sequence[str],
    types: Any,
    appended: Sequence[int] = (),
    seed: Any = None,
    **attributes: Any,
) -> list[ndarray]:
    """Extend the prompts by the `method` "beams", "greedy" or "sampling", and return `results`.

    `inputs` are the `named` ones, which are settings or the first logits, and then the KV caches,
    the context and the captures that `Decoder` describes. The other `attributes` are settings.
    """
    given, rest = dict(zip(named, inputs, strict=False)), inputs[len(named) :]
    first_logits, end = given.pop("first_logits", None), len(rest) - captures
    settings = Settings(**attributes, **{k: x if x.ndim else x.item() for k, x in given.items()})
    settings.check(prompts)
    arguments = rest[:caches], rest[caches:end], rest[end:]
    decoder = Decoder(body, *arguments, appended, first_logits, bool(takes_sequences))
    if method == "beams":
        found = search_beams(decoder, prompts, settings, results)
    else:
        own = settings.seed
        generator = generator_for_seed(seed) if own is None else MinimalStandard(own)
        draw = generator.fractions if method == "sampling" else None
        found = extend_sequences(decoder, prompts, settings, draw)
    return [found[name] for name in results]
