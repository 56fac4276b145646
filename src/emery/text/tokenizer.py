"""A `tokenizer.json`, run by the library tokenizers, whose interface changed in its release 1.0."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from emery.base.errors import BackendError, ModelError


class Tokenizer:
    """Turns one text into tokens, with no padding or truncation, and tokens back into text."""

    def __init__(self, description: str, label: str) -> None:
        """Take the text of a `tokenizer.json`, and its name for errors."""
        try:
            import tokenizers
        except ImportError:
            raise BackendError(
                "generating text needs the extra `generate`: pip install 'tokenizers>=0.22'"
            ) from None
        self._library: Any = tokenizers
        self._is_compiled = hasattr(tokenizers, "CompiledTokenizer")
        try:
            parsed: Any = tokenizers.Tokenizer.from_str(description)
            if self._is_compiled:
                parsed.padding = parsed.truncation = None
                parsed = parsed.compile()
            else:
                parsed.no_padding()
                parsed.no_truncation()
        except Exception as error:  # The library has no exception class of its own.
            raise ModelError(f"{label} is not a tokenizer: {error}") from None
        self._tokenizer = parsed

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text).ids

    def decoder(self, prompt: Sequence[int]) -> Callable[[int], str | None]:
        """Make a function from each token after `prompt` to the text that it completes."""
        if self._is_compiled:
            return self._tokenizer.decode_stream(list(prompt), skip_special_tokens=True).step
        stream = self._library.decoders.DecodeStream(list(prompt), skip_special_tokens=True)
        return partial(stream.step, self._tokenizer)
