"""The settings of a search, under the names that onnxruntime's operators give them."""

import math
from typing import NamedTuple

from numpy import ndarray

from emery.base.errors import ExecutionError

TIMESTAMP_RULES = 1  # The `logits_processor` that applies Whisper's rules for timestamps.


class Settings(NamedTuple):
    """A node's attributes and inputs. A token of -1 is one that the model does not have."""

    vocab_size: int
    eos_token_id: int
    pad_token_id: int
    max_length: int
    decoder_start_token_id: int = -1

    # The processing of logits.
    min_length: int = 0
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    vocab_mask: ndarray | None = None
    prefix_vocab_mask: ndarray | None = None
    temperature: float = 1.0
    presence_mask: ndarray | None = None
    presence_penalty: float = 0.0

    # Beam search.
    num_beams: int = 1
    num_return_sequences: int = 1
    length_penalty: float = 1.0
    early_stopping: int = 0

    # Sampling.
    top_p: float = 0.0
    min_tokens_to_keep: int = 0
    filter_value: float = -1e20
    custom: int = 0
    seed: int | None = None

    # Whisper.
    logits_processor: int = 0
    extra_decoding_ids: ndarray | None = None
    translate_token_id: int = -1
    transcribe_token_id: int = -1
    start_of_lm_token_id: int = -1
    no_speech_token_id: int = -1
    no_timestamps_token_id: int = -1
    beginning_timestamp_token_id: int = -1

    def check(self, prompt: ndarray) -> None:
        """Raise an error that names the first setting or token that is out of its range."""
        length, last_token = prompt.shape[1], self.vocab_size - 1
        if self.max_length <= length:
            raise ExecutionError(
                f"max_length is {self.max_length}, but must exceed the prompt's length, {length}"
            )
        self.check_range("num_beams", 1)
        self.check_range("num_return_sequences", 1, self.num_beams)
        self.check_range("top_p", 0, 1)
        self.check_range("logits_processor", 0, TIMESTAMP_RULES)
        for name in ("eos_token_id", "pad_token_id"):
            self.check_range(name, 0, last_token)
        for name in ("no_repeat_ngram_size", "temperature", "min_tokens_to_keep"):
            self.check_range(name, 0)
        if self.seed is not None:
            self.check_range("seed", 0)
        if not 0 < self.repetition_penalty < math.inf:
            raise ExecutionError(
                f"repetition_penalty is {self.repetition_penalty}, but must be positive and finite"
            )
        if not math.isfinite(self.length_penalty):
            raise ExecutionError(f"length_penalty is {self.length_penalty}, but must be finite")
        if self.logits_processor == TIMESTAMP_RULES:
            self.check_range("beginning_timestamp_token_id", 1, last_token)
        check_tokens("the prompt", prompt, self.vocab_size)
        if self.extra_decoding_ids is not None:
            check_tokens("extra_decoding_ids", self.extra_decoding_ids.clip(0), self.vocab_size)

    def check_range(self, name: str, lowest: int, highest: float = math.inf) -> None:
        if not lowest <= (value := getattr(self, name)) <= highest:
            wanted = f"at least {lowest}" if highest == math.inf else f"from {lowest} to {highest}"
            raise ExecutionError(f"{name} is {value}, but must be {wanted}")


def check_tokens(what: str, tokens: ndarray, vocab_size: int) -> None:
    if len(outside := tokens[(tokens < 0) | (tokens >= vocab_size)]):
        raise ExecutionError(
            f"{what} has the token {outside[0]}, which is outside the vocabulary of {vocab_size}"
        )
