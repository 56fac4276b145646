"""A `tokenizer.json`, run by the library tokenizers, whose interface changed in its release 1.0."""

import json
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

from emery.base import host
from emery.base.errors import Error, ModelError
from emery.base.extras import requiring_extra

_MAX_UTF8_BYTES = 4
_ID_DIGITS = 7


class Tokenizer:
    """Turns one text into tokens, with no padding or truncation, and tokens back into text."""

    def __init__(self, description: str | Callable[[], str], label: str) -> None:
        """Take the text of a `tokenizer.json`, or a function that gives it, and a name for errors.

        With a function, the text, which has megabytes, is not kept in memory.
        """
        self._description, self._label = description, label
        self._tokenizer: Any = self._compile(self.description)
        host.trim_heap()  # The library has freed more memory than it keeps.

    @property
    def description(self) -> str:
        """The text of the `tokenizer.json`."""
        return self._description() if callable(self._description) else self._description

    def preload(self) -> None:
        """Do now whatever loading has been put off."""

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Tokenize a text, in which a special token's spelling stands for that token."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise Error(
                f"the text is not valid Unicode: it has the lone surrogate {text[error.start]!a}"
            ) from None
        tokenizer = self._tokenizer_for(text)
        try:
            return tokenizer.encode(text, add_special_tokens=add_special_tokens).ids
        except Exception as error:
            raise ModelError(f"{self._label} cannot encode the text: {error}") from None

    def encode_continuation(self, text: str) -> list[int]:
        """Tokenize a text that follows another, so without the space that a first one may get."""
        lead, tokens = self.encode("\n", False), self.encode("\n" + text, False)
        return tokens[len(lead) :] if tokens[: len(lead)] == lead else self.encode(text, False)

    def decode(self, tokens: Sequence[int]) -> str:
        """The text of tokens, without the special ones and those past the vocabulary."""
        try:
            return self._tokenizer.decode(tokens, skip_special_tokens=True)
        except Exception as error:
            raise ModelError(f"{self._label} cannot decode the tokens: {error}") from None

    def decoder(self, prompt: Sequence[int]) -> "TextStream":
        """Make a function from each token after `prompt` to the text that it completes."""
        return TextStream(self.decode, prompt)

    def token_id(self, spelling: str) -> int | None:
        try:
            return self._tokenizer.token_to_id(spelling)
        except UnicodeError:  # No token has a lone surrogate.
            return None

    def spelling(self, token: int) -> str | None:
        return self._tokenizer.id_to_token(token)

    def added_tokens(self) -> dict[int, Any]:
        """The library's `AddedToken`s by id: those that are found in a text before it is split."""
        if hasattr(self._tokenizer, "added_tokens"):
            return self._tokenizer.added_tokens
        return self._tokenizer.get_added_tokens_decoder()

    def _tokenizer_for(self, text: str) -> Any:
        return self._tokenizer

    def _compile(self, description: str) -> Any:
        with requiring_extra("generate", "a tokenizer"):
            import tokenizers
        try:
            parsed: Any = tokenizers.Tokenizer.from_str(_with_small_ids(description))
            if hasattr(tokenizers, "CompiledTokenizer"):
                parsed.padding = parsed.truncation = None
                return parsed.compile()
            parsed.no_padding()
            parsed.no_truncation()
        except Exception as error:  # The library has no exception class of its own.
            raise ModelError(f"{self._label} is not a tokenizer: {error}") from None
        return parsed


def _with_small_ids(description: str) -> str:
    """The library makes tables as long as the largest id, and aborts if memory runs out."""
    if re.search(rf'"\s*:\s*\d{{{_ID_DIGITS + 1}}}', description):  # Parsing takes longer.
        parsed = json.loads(description)
        ids = [token["id"] for token in parsed.get("added_tokens") or ()]
        if isinstance(vocabulary := parsed["model"].get("vocab"), dict):
            ids += vocabulary.values()
        if (largest := max(ids, default=0)) >= 10**_ID_DIGITS:
            raise ValueError(
                f"it has the token id {largest!s:.80}; the limit is {10**_ID_DIGITS:,}"
            )
    return description


class TextStream:
    """Decodes tokens one at a time, and holds back a character until it is complete.

    The library's `DecodeStream` fails on bytes that are not UTF-8, which a model can generate, and
    repeats a prompt that ends in U+FFFD.
    """

    def __init__(self, decode: Callable[[Sequence[int]], str], prompt: Sequence[int]) -> None:
        self._decode = decode
        # A token's text depends on what precedes it: the first of all loses its leading space.
        self._context = _sufficient_tail(decode, prompt)
        self._held: list[int] = []

    def __call__(self, token: int) -> str | None:
        self._held.append(token)
        return self._release(is_last=False) or None

    def flush(self) -> str:
        """Return what is still held back, with U+FFFD for an unfinished character."""
        return self._release(is_last=True)

    def _release(self, is_last: bool) -> str:
        text = self._decode(self._context + self._held)
        if text.endswith("\ufffd") and not is_last:
            return ""
        before = self._decode(self._context)
        shared, is_whole = len(before), text.startswith(before)
        if not is_whole:
            # While a character is unfinished, SentencePiece garbles all the byte tokens before it.
            starts = (self._context[: -count or None] for count in range(_MAX_UTF8_BYTES))
            shared = max(self._shared_length(tokens, text) for tokens in starts)
        if piece := text[shared:]:
            # The context starts at a character's first byte, which may have been in the prompt.
            self._context = self._held if is_whole else self._context + self._held
            self._held = []
        return piece

    def _shared_length(self, tokens: Sequence[int], text: str) -> int:
        return len(os.path.commonprefix([self._decode(tokens), text]))  # noqa: RUF071


def _sufficient_tail(decode: Callable[[Sequence[int]], str], tokens: Sequence[int]) -> list[int]:
    """Enough of the last tokens to have some text, which begins with a whole character."""
    count = _MAX_UTF8_BYTES
    while count < len(tokens) and decode(tokens[-count:])[:1] in ("", "\ufffd"):
        count *= 2
    return list(tokens[-count:])
