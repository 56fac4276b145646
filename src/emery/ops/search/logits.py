"""The logits processors, which penalize or ban candidates for the next token."""

import numpy as np
from numpy import ndarray

from emery.base.dtypes import F32
from emery.base.errors import ExecutionError
from emery.ops.search.settings import TIMESTAMP_RULES, Settings

BANNED = np.finfo(F32).min
_MAX_FIRST_TIMESTAMP = 50  # Whisper's first timestamp is within a second, in steps of 20 ms.


def process_logits(scores: ndarray, sequences: ndarray, step: int, settings: Settings) -> None:
    """Change the scores of each sequence's next token in place. `step` tokens were generated."""
    by_prompt = scores.reshape(-1, settings.num_beams, settings.vocab_size)
    if (forced := settings.extra_decoding_ids) is not None and step < forced.shape[1]:
        for item in np.flatnonzero((forced[:, : step + 1] >= 0).all(axis=1)):
            by_prompt[item] = BANNED
            by_prompt[item, :, forced[item, step]] = 0
    if (penalty := settings.repetition_penalty) != 1:
        rows = np.arange(len(scores))[:, None]
        seen = scores[rows, sequences]
        scores[rows, sequences] = np.where(seen < 0, seen * penalty, seen / penalty)
    if settings.no_repeat_ngram_size:
        scores[repeating_tokens(sequences, settings.no_repeat_ngram_size)] = BANNED
    if settings.vocab_mask is not None:
        np.copyto(scores, BANNED, where=settings.vocab_mask == 0)
    if settings.prefix_vocab_mask is not None and step == 0:
        np.copyto(by_prompt, BANNED, where=settings.prefix_vocab_mask[:, None] == 0)
    if sequences.shape[1] < settings.min_length:
        scores[:, settings.eos_token_id] = BANNED
    if settings.temperature not in (0, 1):
        scores /= settings.temperature
    if settings.presence_mask is not None:
        scores -= settings.presence_mask.astype(F32) * settings.presence_penalty
    if settings.logits_processor == TIMESTAMP_RULES:
        for row, sequence in zip(scores, sequences, strict=True):
            _apply_timestamp_rules(row, sequence, settings)


def repeating_tokens(sequences: ndarray, ngram_size: int) -> tuple[ndarray, ndarray]:
    """Return the rows and tokens that, appended, would complete an n-gram that the row has."""
    count = max(sequences.shape[1] - ngram_size + 1, 0)
    repeats = np.ones((len(sequences), count), bool)
    for offset in range(ngram_size - 1 if count else 0):
        repeats &= sequences[:, offset : offset + count] == sequences[:, count + offset, None]
    rows, starts = np.nonzero(repeats)
    return rows, sequences[:, ngram_size - 1 :][rows, starts]


def check_not_nan(best_scores: ndarray) -> None:
    if np.isnan(best_scores).any():
        raise ExecutionError("the scores of the next token have a NaN")


def _apply_timestamp_rules(scores: ndarray, sequence: ndarray, settings: Settings) -> None:
    """Make Whisper's timestamps come in pairs, except for the first, and never decrease."""
    first = settings.beginning_timestamp_token_id
    others, timestamps = scores[:first], scores[first:]
    is_timestamp = sequence >= first
    has_begun = is_timestamp[:-1].any()
    special = [settings.no_timestamps_token_id, settings.start_of_lm_token_id]
    if has_begun:
        special += settings.translate_token_id, settings.transcribe_token_id
        special.append(settings.decoder_start_token_id)
    else:
        timestamps[_MAX_FIRST_TIMESTAMP + 1 :] = BANNED
    scores[[token for token in special if 0 <= token < len(scores)]] = BANNED
    if is_timestamp[-1] and has_begun and not is_timestamp[-2]:
        # A segment has ended, and the next may start at the same time.
        scores[: settings.eos_token_id] = scores[first : sequence[-1]] = BANNED
    elif is_timestamp[-1]:
        timestamps[:] = BANNED
    elif has_begun:
        scores[first : sequence[is_timestamp][-1] + 1] = BANNED
    # A timestamp follows if all of them together are more likely than any other token.
    best = timestamps.max()
    if best > BANNED and best + np.log(np.exp(timestamps - best).sum()) > others.max():
        others[:] = BANNED
