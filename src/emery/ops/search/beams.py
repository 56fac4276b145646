"""Beam search, with the results of onnxruntime's."""

from collections.abc import Container
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from emery.base import tuning
from emery.base.dtypes import F32, I32
from emery.base.memory import check_memory_fits
from emery.ops.search.decoder import Decoder, append_column
from emery.ops.search.logits import check_not_nan, process_logits
from emery.ops.search.settings import Settings
from emery.runtime.memory import zeros

_SPARE_BEAM_SCORE = -1e9  # All beams start equal, so only the first may supply candidates.


class _Hypothesis(NamedTuple):
    """A finished sequence, without its end token."""

    score: float
    tokens: ndarray
    ancestors: ndarray


class _Beams:
    """The unfinished sequences of all prompts, and each prompt's best finished ones."""

    def __init__(self, decoder: Decoder, prompts: ndarray, settings: Settings) -> None:
        self._decoder, self._settings, self._width = decoder, settings, settings.num_beams
        self.sequences = np.repeat(prompts, self._width, axis=0)
        self.scores = np.full(len(self.sequences), _SPARE_BEAM_SCORE, F32)
        self.scores[:: self._width] = 0
        self.hypotheses: list[list[_Hypothesis]] = [[] for _ in prompts]
        self.unfinished = list(range(len(prompts)))

    def advance(self, scores: ndarray) -> None:
        """Keep each prompt's best continuations, given the scores of all."""
        settings, width = self._settings, self._width
        # Each beam has one end token, so twice as many candidates as beams are enough.
        ranked = [_top(row, 2 * width) for row in scores.reshape(len(self.hypotheses), -1)]
        # The rows of a finished prompt pad the first row.
        chosen = [(0, settings.pad_token_id, 0.0)] * len(scores)
        for item in self.unfinished:
            kept = []
            for rank, (index, total) in enumerate(ranked[item]):
                beam, token = divmod(index, settings.vocab_size)
                if token != settings.eos_token_id:
                    kept.append((item * width + beam, token, total))
                elif rank < width:
                    self._finish(item * width + beam, total)
            chosen[item * width : (item + 1) * width] = kept[:width]
        totals = [total for candidates in ranked for _, total in candidates]
        self.unfinished = [item for item in self.unfinished if self._can_improve(item, totals)]
        rows, tokens, next_scores = zip(*chosen, strict=True)
        sources, self.scores = np.array(rows), np.array(next_scores, F32)
        self.sequences = append_column(self.sequences[sources], tokens)
        if width > 1:
            self._decoder.reorder(sources)

    def best(self) -> list[list[_Hypothesis]]:
        """End the search, and return the sequences of each prompt, the best first."""
        for item in self.unfinished:
            for row in range(item * self._width, (item + 1) * self._width):
                self._finish(row, self.scores[row])
        return [best[: self._settings.num_return_sequences] for best in self.hypotheses]

    def _finish(self, row: int, total: float) -> None:
        best, ancestors = self.hypotheses[row // self._width], self._decoder.ancestors
        best.append(_Hypothesis(self._normalized(total), self.sequences[row], ancestors[row]))
        best.sort(key=lambda hypothesis: -hypothesis.score)
        del best[self._width :]

    def _can_improve(self, item: int, totals: list[float]) -> bool:
        if len(best := self.hypotheses[item]) < self._width:
            return True
        # onnxruntime steps through the candidates by half of each prompt's number, so it reads
        # those of earlier prompts. Stopping at another time would change the results.
        highest = max(totals[item * self._width : (item + 2) * self._width])
        return self._settings.early_stopping != 1 and best[-1].score < self._normalized(highest)

    def _normalized(self, total: float) -> float:
        return total / F32.type(self.sequences.shape[1]) ** self._settings.length_penalty


def search_beams(
    decoder: Decoder, prompts: ndarray, settings: Settings, wanted: Container[str]
) -> dict[str, ndarray]:
    """Return the results of a beam search by name. The decoder gives log-probabilities."""
    (batch, length), width, vocab_size = prompts.shape, settings.num_beams, settings.vocab_size
    steps, results = settings.max_length - length, {}
    check_memory_fits(batch * width * (2 * vocab_size + settings.max_length) * F32.itemsize)
    if "scores" in wanted:
        results["scores"] = zeros((steps, batch, width, vocab_size), F32)
    scores = decoder.next_logits(prompts)
    if "no_speech_probs" in wanted:
        settings.check_range("no_speech_token_id", 0, vocab_size - 1)
        results["no_speech_probs"] = np.exp(scores[:, settings.no_speech_token_id])
    decoder.repeat_rows(width)
    beams = _Beams(decoder, prompts, settings)
    for step in range(steps):
        scores = decoder.next_logits(beams.sequences) if step else np.repeat(scores, width, axis=0)
        process_logits(scores, beams.sequences, step, settings)
        scores += beams.scores[:, None]
        if "scores" in wanted:
            results["scores"][step] = scores.reshape(batch, width, vocab_size)
        beams.advance(scores)
        if not beams.unfinished:
            break
    best = beams.best()
    shape = batch, settings.num_return_sequences
    sequences = np.full((*shape, settings.max_length), settings.pad_token_id, I32)
    for item, rank in np.ndindex(shape):
        sequences[item, rank, : len(best[item][rank].tokens)] = best[item][rank].tokens
    if "cross_qk" in wanted:
        results["cross_qk"] = _cross_attention_scores(decoder, best)
    final_scores = np.array([[hypothesis.score for hypothesis in each] for each in best])
    return results | {"sequences": sequences, "sequences_scores": final_scores}


def _top(scores: ndarray, count: int) -> list[tuple[int, float]]:
    """The `count` highest scores with their indices, in order. Of equal ones, the first wins.

    Only what reaches a threshold is sorted, and that is found from the maxima of groups.
    """
    groups = min(max(count, tuning.BEAM_CANDIDATE_GROUPS), len(scores))
    whole = len(scores) // groups * groups
    maxima = np.concatenate([scores[:whole].reshape(-1, groups).max(axis=0), scores[whole:]])
    maxima.sort()
    check_not_nan(maxima[-1])
    (indices,) = (scores >= maxima[-count]).nonzero()
    indices = indices[(-scores[indices]).argsort(kind="stable")[:count]]
    return list(zip(indices.tolist(), scores[indices].tolist(), strict=True))


def _cross_attention_scores(decoder: Decoder, best: list[list[_Hypothesis]]) -> ndarray:
    """Collect each sequence's attention scores: [prompts][sequences][heads][calls][frames]."""
    calls = decoder.attention_scores
    heads, frames = calls[0].shape[1:] if calls else decoder.body.empty_scan_output(-1).shape[2:]
    result = zeros((len(best), len(best[0]), heads, len(calls), frames), F32)
    for item, rank in np.ndindex(result.shape[:2]):
        for call, row in enumerate(best[item][rank].ancestors[1:]):
            result[item, rank, :, call] = calls[call][row]
    return result
