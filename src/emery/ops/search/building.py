"""Add a `SearchLoop` to a graph, with a body that calls the decoder."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from emery.base import dim
from emery.base.dim import Size
from emery.base.dtypes import F32, FLOATS, I32
from emery.base.errors import ModelError
from emery.base.types import PartialTensorType, TensorType
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ir.inference import InferenceContext
from emery.ir.subgraphs import trace_body
from emery.ops.assertions import check_range
from emery.ops.checks import check_rank, check_shape, common_dtype, require_static, shape_with_size
from emery.ops.control_flow import add_with_bodies
from emery.ops.terms import Term


class Call(NamedTuple):
    """The arguments of one call of a decoder. Its KV caches hold `past` positions."""

    build: GraphBuilder
    tokens: Value
    past: Size
    caches: Sequence[Value]
    context: Sequence[Value]


class Decoding(NamedTuple):
    """How a search starts and goes on. The fields are as `ops.search.decoder` describes them.

    `call` returns the logits, the KV caches, and each layer's cross-attention scores if it has any.
    """

    prompts: Value
    first_logits: Value | None
    caches: Sequence[Value]
    context: Sequence[Value]
    call: Callable[[Call], list[Value]]
    takes_sequences: bool = False


class SearchLoopBuilder:
    """Traces the body, which shows the size of the vocabulary, and then adds the node.

    `vocab_size` is positive if only so many of the logits count, and the rest are padding.
    """

    def __init__(
        self,
        build: GraphBuilder,
        context: InferenceContext,
        decoding: Decoding,
        method: str,
        vocab_size: int,
    ) -> None:
        self._build, self._decoding, self._method = build, decoding, method
        self.vocab_size, self._own_symbols = vocab_size, set[str]()
        batch, length = decoding.prompts.shape
        context.require_at_least(batch, 1, "the batch size and its minimum")
        for value in (*decoding.caches, *decoding.context):
            check_rank(value, 1)
            context.require_equal(value.shape[0], batch, f"axis 0 of {value.name!r} and the batch")
        logits = decoding.first_logits
        for cache in decoding.caches:
            check_rank(cache, 4, 4)
            what = "the lengths of a first KV cache and of its tokens"
            context.require_equal(cache.shape[2], length if logits else 0, what)
        self._first_logits = logits and self._scores(build, logits, batch)

    def trace(self, has_attention_scores: bool, heads: Value | None) -> None:
        """Trace the body. `heads` has the layer and number of each head whose scores it returns."""
        decoding, count = self._decoding, len(self._decoding.caches)
        rows, past = self._symbol(1), self._symbol(1 if decoding.first_logits else 0)
        has_one_token = decoding.first_logits or decoding.prompts.shape[1] == 1
        new = 1 if has_one_token and not decoding.takes_sequences else self._symbol(1)
        types = [
            TensorType(I32, (rows, new)),
            TensorType(F32, (past, 0)),
            *(TensorType(F32, (rows, x.shape[1], past, x.shape[3])) for x in decoding.caches),
            *(TensorType(x.dtype, shape_with_size(x, 0, rows)) for x in decoding.context),
        ]

        def body(build: GraphBuilder, parameters: Sequence[Value]) -> list[Value]:
            caches, context = parameters[2 : 2 + count], parameters[2 + count :]
            logits, *results = decoding.call(Call(build, parameters[0], past, caches, context))
            presents, layers = results[:count], results[count:]
            if len(presents) < count:
                raise ModelError(f"its decoder takes {count} KV caches, but returns {len(results)}")
            with build.requirements_for("SearchLoop") as sizes:
                check_rank(presents[0], 4, 4)
                total = presents[0].shape[2] if decoding.takes_sequences else past + new
                sizes.require_at_least(total, 1, "the length of a KV cache and its minimum")
                for cache, present in zip(caches, presents, strict=True):
                    check_shape(sizes, present, *shape_with_size(cache, 2, total))
            results = [self._scores(build, logits, rows), *(build.cast(x, F32) for x in presents)]
            if has_attention_scores:
                results.append(_select_heads(build, layers, heads, rows))
            return results

        self._body = trace_body(self._build, types, body)
        self._own_symbols |= self._body.own_symbols

    def add(
        self, named: dict[str, Value], settings: dict[str, Any], wanted: list[str], dtype: np.dtype
    ) -> dict[str, Value]:
        """Add the node, and return its `wanted` results. The `named` inputs are settings too."""
        decoding, vocab_size = self._decoding, self.vocab_size
        batch, prompt_length = decoding.prompts.shape
        length, beams, returned = (
            _positive_constant(named.get(name))
            for name in ("max_length", "num_beams", "num_return_sequences")
        )
        steps = length and dim.maximum(length - prompt_length, 0)
        heads, frames = (
            size if self._own_symbols.isdisjoint(dim.symbols_of([size])) else None
            for size in self._body.results[-1].shape[1:3]  # Those of any attention scores.
        )
        shapes = {
            "sequences": (batch, returned, length) if self._method == "beams" else (batch, length),
            "sequences_scores": (batch, returned),
            "scores": (steps, batch, beams, vocab_size),
            "cross_qk": (batch, returned, heads, None, frames),
            "no_speech_probs": (batch,),
            "filtered_logits": (batch, vocab_size),
        }
        dtypes = {"sequences": I32, "cross_qk": F32}
        types = [PartialTensorType(dtypes.get(name, dtype), shapes[name]) for name in wanted]
        if self._first_logits:
            named = {**named, "first_logits": self._first_logits}
        caches = [self._build.cast(cache, F32) for cache in decoding.caches]
        results = add_with_bodies(
            self._build,
            "SearchLoop",
            [decoding.prompts, *named.values(), *caches, *decoding.context],
            types,
            body=self._body.graph,
            method=self._method,
            named=list(named),
            caches=len(caches),
            takes_sequences=int(decoding.takes_sequences),
            results=wanted,
            vocab_size=vocab_size,
            **settings,
        )
        return dict(zip(wanted, results, strict=True))

    def _symbol(self, minimum: int) -> Size:
        """A size that each call of the body takes from its arguments."""
        self._own_symbols.add(name := f"_size{next(self._build.graph.serial_numbers)}")
        return dim.symbol(name, (minimum, math.inf))

    def _scores(self, build: GraphBuilder, logits: Value, rows: Size) -> Value:
        """The logits without any padding, and as log-probabilities for a beam search."""
        common_dtype([logits], FLOATS)
        check_rank(logits, 3, 3)
        if self.vocab_size <= 0:
            self.vocab_size = require_static(logits.shape[2], "the size of the vocabulary")
        with build.requirements_for("SearchLoop") as sizes:
            sizes.require_equal(logits.shape[0], rows, "the batch sizes of the logits and tokens")
            sizes.require_at_least(logits.shape[1], 1, "the length of the logits and its minimum")
            sizes.require_at_least(logits.shape[2], self.vocab_size, "the logits and vocab_size")
            sizes.require_at_least(self.vocab_size, 2, "vocab_size and its minimum")
        if logits.shape[2] != self.vocab_size:
            logits = build.slice(logits, 2, 0, self.vocab_size)
        logits = build.cast(logits, F32)
        return build.op("LogSoftmax", logits, axis=2) if self._method == "beams" else logits


def _positive_constant(value: Value | None) -> int | None:
    """An input's number, if it is constant and could be valid."""
    return int(value.scalar) if value and value.scalar and value.scalar > 0 else None


def _select_heads(
    build: GraphBuilder, layers: Sequence[Value], heads: Value | None, rows: Size
) -> Value:
    """Join the layers' attention scores for the last token: [rows][heads][frames]."""
    if not layers:
        raise ModelError("its decoder returns no scores of its cross-attention, for cross_qk")
    with build.requirements_for("SearchLoop") as sizes:
        check_rank(layers[0], 4, 4)
        for layer in layers:
            check_shape(sizes, layer, rows, *layers[0].shape[1:])
    joined = Term(build, build.op("Concat", *layers, axis=1)).op("Gather", build.size(-1), axis=2)
    if heads:
        indices = Term(build, build.size(0))
        for column, what, count in ((0, "layer", len(layers)), (1, "head", layers[0].shape[1])):
            numbers = Term(build, heads).select(column, axis=1).value
            message = f"cross_qk_layer_head has the {what} {{}}, but there are {{}}"
            numbers = check_range(build, numbers, 0, count - 1, message, count)
            indices = indices * build.size(count) + numbers
        joined = joined.op("Gather", indices, axis=1)
    return joined.cast(F32).value
