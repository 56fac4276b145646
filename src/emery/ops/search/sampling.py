"""Greedy search and nucleus sampling, which keep one sequence for each prompt."""

from collections.abc import Callable

import numpy as np
from numpy import ndarray

from emery.base.dtypes import F64, I32
from emery.base.memory import check_memory_fits
from emery.ops.search.decoder import Decoder, append_column
from emery.ops.search.logits import BANNED, check_not_nan, process_logits
from emery.ops.search.settings import Settings

Draw = Callable[[tuple[int]], ndarray]  # Gives uniform numbers in [0, 1) of a shape.


class MinimalStandard:
    """Park and Miller's generator, from which onnxruntime on Linux draws for a given seed."""

    _MULTIPLIER, _MODULUS = 16807, 2**31 - 1

    def __init__(self, seed: int) -> None:
        self._state = seed % self._MODULUS or 1

    def fractions(self, shape: tuple[int]) -> ndarray:
        span = self._MODULUS - 1
        return np.array([(self._next() + self._next() * span) / span**2 for _ in range(*shape)])

    def _next(self) -> int:
        self._state = self._state * self._MULTIPLIER % self._MODULUS
        return self._state - 1


def extend_sequences(
    decoder: Decoder, prompts: ndarray, settings: Settings, draw: Draw | None
) -> dict[str, ndarray]:
    """Append the most likely tokens, or with `draw` random ones. Return the results by name."""
    batch, prompt_length = prompts.shape
    check_memory_fits(batch * settings.max_length * I32.itemsize)
    sequences, has_ended = prompts, np.zeros(batch, bool)
    for step in range(settings.max_length - prompt_length):
        scores = decoder.next_logits(sequences)
        process_logits(scores, sequences, step, settings)
        tokens = scores.argmax(axis=1)
        check_not_nan(scores[np.arange(batch), tokens])
        if draw:
            np.maximum(scores, BANNED, out=scores)  # Some token must be drawn, even if banned.
            _keep_nucleus(scores, settings)
            totals = np.exp(scores - scores.max(axis=1, keepdims=True), dtype=F64).cumsum(axis=1)
            check_not_nan(totals[:, -1])
            tokens = (totals[:, :-1] <= (draw((batch,)) * totals[:, -1])[:, None]).sum(axis=1)
        has_ended |= tokens == settings.eos_token_id
        tokens[has_ended] = settings.pad_token_id  # It replaces the end token too.
        sequences = append_column(sequences, tokens)
        if has_ended.all():
            break
    padded = np.full((batch, settings.max_length), settings.pad_token_id, I32)
    padded[:, : sequences.shape[1]] = sequences
    return {"sequences": padded, "filtered_logits": scores}


def _keep_nucleus(scores: ndarray, settings: Settings) -> None:
    """Filter out all but the fewest tokens whose probabilities add up to `top_p`."""
    ascending = np.argsort(scores, axis=1)
    ordered = np.take_along_axis(scores, ascending, axis=1)
    probabilities = np.exp(ordered - ordered[:, -1:])
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    if settings.custom:  # It adds from the other end, and has no minimum.
        counts = (probabilities[:, :0:-1].cumsum(axis=1) > settings.top_p).sum(axis=1)
    else:
        optional = probabilities[:, : -max(settings.min_tokens_to_keep, 1)]
        counts = (optional.cumsum(axis=1) <= 1 - settings.top_p).sum(axis=1)
    for row, tokens, count in zip(scores, ascending, counts, strict=True):
        row[tokens[:count]] = settings.filter_value
