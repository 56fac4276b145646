"""Constrain generated text to JSON that fits a schema, with the library llguidance."""

import json
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from emery.base.dtypes import U8
from emery.base.errors import BackendError, ExecutionError, LimitError
from emery.base.extras import requiring_extra
from emery.text.options import Schema
from emery.text.schema_trial import check_can_compile

_MAX_SCHEMA_CHARACTERS = 2**18
# A model that may write any whitespace can go on writing it until it runs out of tokens.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class SchemaCompiler:
    """Makes a `SchemaMatcher` for each request. It indexes the vocabulary once, which is slow."""

    def __init__(self, description: str, vocabulary_size: int, end_tokens: Collection[int]) -> None:
        """Take the text of a `tokenizer.json`, and the number of logits."""
        with requiring_extra("generate", "json_schema"):
            import llguidance
        self._matcher_type: Any = llguidance.LLMatcher
        self._end_tokens = sorted(token for token in end_tokens if 0 <= token < vocabulary_size)
        try:
            self._tokenizer = llguidance.LLTokenizer(
                description,
                eos_token=self._end_tokens[0] if self._end_tokens else None,
                slices=llguidance.LLTokenizer.json_slices(),
            )
        except ValueError as error:
            raise BackendError(f"json_schema cannot be used with this tokenizer: {error}") from None

    def compile(self, schema: Schema) -> "SchemaMatcher":
        if len(text := _as_text(schema)) > _MAX_SCHEMA_CHARACTERS:
            raise LimitError(
                f"json_schema has {len(text)} characters; the limit is {_MAX_SCHEMA_CHARACTERS}"
            )
        grammar = self._matcher_type.grammar_from_json_schema(text, defaults=_LAYOUT)
        check_can_compile(grammar)
        matcher = self._matcher_type(self._tokenizer, grammar, log_level=0)
        if matcher.is_error():
            raise BackendError(f"json_schema cannot be used: {_cause(matcher.get_error())}")
        return SchemaMatcher(matcher, self._end_tokens)


class SchemaMatcher:
    """Follows one text through a schema's grammar."""

    def __init__(self, matcher: Any, end_tokens: list[int]) -> None:
        self._matcher, self._end_tokens = matcher, end_tokens

    def mask(self, logits: np.ndarray) -> None:
        """Rule out the tokens that cannot come next."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), U8)
        self._check()
        # Logits past the tokenizer's last token are padding, and get zeros.
        allowed = np.unpackbits(bits, count=len(logits), bitorder="little").view(bool)
        allowed[self._end_tokens] = self._matcher.is_accepting()
        if not allowed.any():
            raise ExecutionError("json_schema asks for a text that no token can continue")
        np.putmask(logits, ~allowed, -np.inf)

    def advance(self, token: int) -> bool:
        """Take the next token, and return whether nothing more can follow."""
        self._matcher.consume_token(token)
        self._check()
        return self._matcher.is_stopped()

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = _cause(self._matcher.get_error())
            raise ExecutionError(f"json_schema cannot be followed any further: {cause}")


def _as_text(schema: Any) -> str:
    try:
        parsed = json.loads(schema.removeprefix("\ufeff")) if isinstance(schema, str) else schema
        if isinstance(parsed, Mapping):
            return json.dumps(dict(parsed), allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise BackendError(f"json_schema is not JSON: {error}") from None
    raise BackendError(f"json_schema must be a JSON object, as a dict or text, not {schema!r:.80}")


def _cause(message: str) -> str:
    """The library's message, on one line and without the dump of its own state."""
    return " ".join(message.partition("<state>")[0].split())[:500]
