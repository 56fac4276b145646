"""Engram, a transformer's table of n-gram embeddings: the hashes that index it, and its gate."""

from typing import NamedTuple

import numpy as np

from emery.base.dim import Size
from emery.base.dtypes import I32, I64, integer_range
from emery.base.errors import ModelError
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ops.assertions import check_range
from emery.ops.checks import (
    INDEX_DTYPES,
    check_length,
    check_positive,
    check_rank,
    check_shape,
    common_dtype,
)
from emery.ops.microsoft.packed_sequences import PackedSequences, check_capture, keep_steps
from emery.ops.normalization import to_stash_type
from emery.ops.registry import composite
from emery.ops.terms import Term, arange

_MIN_SIMILARITY = 1e-6  # The gate's square root has this floor.


@composite("microsoft:EngramGate")
def engram_gate(
    build: GraphBuilder,
    key: Value,
    query: Value,
    value: Value,
    key_norm_scale: Value,
    query_norm_scale: Value,
    conv_norm_scale: Value | None = None,
    *,
    epsilon: float = 1e-5,
) -> list[Value]:
    check_rank(key, 4, 4)
    batch, length, branches, hidden = key.shape
    with build.requirements_for("microsoft:EngramGate") as context:
        check_shape(context, query, *key.shape)
        check_shape(context, value, batch, length, hidden)
        for scale in (key_norm_scale, query_norm_scale, conv_norm_scale):
            check_shape(context, scale, branches, hidden)

    def normalize(x: Value, scale: Value) -> Term:
        return Term(build, x).op("RMSNormalization", to_stash_type(build, scale), epsilon=epsilon)

    products = normalize(key, key_norm_scale) * normalize(query, query_norm_scale)
    root = Term(build, build.size(hidden)).cast(products.value.dtype).op("Sqrt")
    similarity = products.op("ReduceSum", [-1]) / root
    magnitude = similarity.op("Abs").op("Max", _MIN_SIMILARITY).op("Sqrt")
    gate = (similarity.op("Sign") * magnitude).op("Sigmoid")
    gated = gate * to_stash_type(build, value).op("Unsqueeze", [2])
    normalized = [normalize(gated.value, conv_norm_scale)] if conv_norm_scale else []
    return [result.cast(key.dtype).value for result in (gated, *normalized)]


class _Hashing(NamedTuple):
    """The inputs and attributes that say how an n-gram is hashed."""

    multipliers: Value
    vocab_sizes: Value
    head_offsets: Value | None
    eos_token_id: Value | None
    max_ngram_size: int
    n_head_per_ngram: int
    pad_id: int
    reset_on_eos: int

    def check(self, build: GraphBuilder, name: str, ids: Value, past_ids: Value | None) -> None:
        dtype = common_dtype([ids, past_ids, *self[:4]], INDEX_DTYPES)
        check_positive(n_head_per_ngram=self.n_head_per_ngram)
        if check_length(self.max_ngram_size, "an n-gram") < 2:
            raise ModelError(f"max_ngram_size is {self.max_ngram_size}, but must be at least 2")
        low, high = integer_range(dtype)
        if not low <= self.pad_id <= high:
            raise ModelError(f"pad_id is {self.pad_id}, which the ids' dtype cannot hold")
        check_rank(self.multipliers, 1, 1)
        with build.requirements_for(name) as context:
            what = "the count of multipliers and max_ngram_size"
            context.require_at_least(self.multipliers.size, self.max_ngram_size, what)
            for per_head in (self.vocab_sizes, self.head_offsets):
                check_shape(context, per_head, (self.max_ngram_size - 1) * self.n_head_per_ngram)

    def filler(self, build: GraphBuilder) -> Term:
        """The id that stands for tokens before the start of a sequence."""
        given = self.eos_token_id or build.constant(self.pad_id, self.multipliers.dtype)
        return Term(build, given).reshape()

    def past(self, build: GraphBuilder, name: str, past_ids: Value | None, batch: Size) -> Term:
        """The ids before the first token of each sequence."""
        shape = [batch, self.max_ngram_size - 1]
        with build.requirements_for(name) as context:
            check_shape(context, past_ids, *shape)
        return Term(build, past_ids) if past_ids else self.filler(build).op("Expand", shape)

    def hash(self, ngrams: Term, segments: Term | None) -> Value:
        """Hash n-grams, whose last axis has the ids from oldest to newest, for each head.

        `segments` has the same shape. The ids that precede a change of segment are not used.
        """
        build, size, heads = ngrams.build, self.max_ngram_size, self.n_head_per_ngram
        filler, multipliers = self.filler(build), Term(build, self.multipliers)

        def earlier(x: Term, shift: int) -> Term:
            return x.slice(-1, size - 1 - shift, size - shift)

        mixes = [earlier(ngrams, 0) * multipliers.select(0)]
        is_cut = Term(build, build.constant(False))
        for shift in range(1, size):
            ids = earlier(ngrams, shift)
            if self.reset_on_eos and self.eos_token_id:
                is_cut |= ids.equals(filler)
            if segments:
                is_cut |= earlier(segments, shift).equals(earlier(segments, 0)).op("Not")
            mixes.append(mixes[-1] ^ is_cut.where(filler, ids) * multipliers.select(shift))
        message = "a vocabulary has the size {}, but must have a positive one"
        check_range(build, self.vocab_sizes, 1, np.iinfo(I64).max, message)
        by_order = mixes[1].op("Concat", *mixes[2:], axis=-1).op("Unsqueeze", [-1])
        hashes = by_order.op("Mod", build.reshape(self.vocab_sizes, [size - 1, heads]))
        by_head = hashes.reshape(*ngrams.shape[:-1], (size - 1) * heads)
        return by_head.add_optional(self.head_offsets).value


@composite("microsoft:NGramHashMapping")
def ngram_hash_mapping(
    build: GraphBuilder,
    input_ids: Value,
    multipliers: Value,
    vocab_sizes: Value,
    past_ids: Value | None = None,
    head_offsets: Value | None = None,
    eos_token_id: Value | None = None,
    segment_ids: Value | None = None,
    *,
    max_ngram_size: int,
    n_head_per_ngram: int,
    pad_id: int,
    reset_on_eos: int = 0,
) -> list[Value]:
    name, kept = "microsoft:NGramHashMapping", max_ngram_size - 1
    hashing = _Hashing(
        multipliers, vocab_sizes, head_offsets, eos_token_id,
        max_ngram_size, n_head_per_ngram, pad_id, reset_on_eos,
    )  # fmt: skip
    hashing.check(build, name, input_ids, past_ids)
    check_rank(input_ids, 2, 2)
    batch, length = input_ids.shape
    with build.requirements_for(name) as context:
        check_shape(context, segment_ids, batch, length)
    history = hashing.past(build, name, past_ids, batch).op("Concat", input_ids, axis=1)
    positions = arange(build, length).op("Unsqueeze", [1]) + arange(build, max_ngram_size)
    segments = None
    if segment_ids:  # The past is in the first token's segment.
        segments = Term(build, segment_ids).op("Gather", (positions - kept).op("Max", 0), axis=1)
    hashes = hashing.hash(history.op("Gather", positions, axis=1), segments)
    return [hashes, history.slice(1, length, length + kept).value]


@composite("microsoft:VarlenNGramHashMapping")
def varlen_ngram_hash_mapping(
    build: GraphBuilder,
    input_ids: Value,
    multipliers: Value,
    vocab_sizes: Value,
    cumulative_sequence_length: Value,
    past_ids: Value | None = None,
    head_offsets: Value | None = None,
    eos_token_id: Value | None = None,
    segment_ids: Value | None = None,
    past_segment_ids: Value | None = None,
    capture_count: Value | None = None,
    *,
    max_ngram_size: int,
    n_head_per_ngram: int,
    pad_id: int,
    reset_on_eos: int = 0,
    state_update_capacity: int = 0,
) -> list[Value]:
    name, kept = "microsoft:VarlenNGramHashMapping", max_ngram_size - 1
    hashing = _Hashing(
        multipliers, vocab_sizes, head_offsets, eos_token_id,
        max_ngram_size, n_head_per_ngram, pad_id, reset_on_eos,
    )  # fmt: skip
    hashing.check(build, name, input_ids, past_ids)
    check_capture(capture_count, state_update_capacity)
    if past_segment_ids and not segment_ids:
        raise ModelError("past_segment_ids needs segment_ids")
    check_rank(input_ids, 1, 1)
    packed = PackedSequences.of(Term(build, cumulative_sequence_length), input_ids.size)
    message = "a sequence has the length {}, but must have a positive one"
    lengths = Term(build, check_range(build, packed.lengths.value, 1, input_ids.size, message))
    batch, last_tokens = lengths.value.size, packed.starts + lengths - 1
    with build.requirements_for(name) as context:
        check_shape(context, segment_ids, input_ids.size)
        check_shape(context, past_segment_ids, batch, kept)
    positions = _ngram_positions(packed, kept)

    def gather_ngrams(past: Term, new: Value) -> Term:
        return past.reshape(batch * kept).op("Concat", new, axis=0).op("Gather", positions)

    ngrams = gather_ngrams(hashing.past(build, name, past_ids, batch), input_ids)
    # Without segment ids, all tokens are in one segment. A past is in that of the first token.
    ids = Term(build, segment_ids or build.full(0, I32, input_ids.shape))
    firsts = ids.op("Gather", packed.starts).reshape(batch, 1).op("Expand", [batch, kept])
    segments = gather_ngrams(Term(build, past_segment_ids or firsts.value), ids.value)
    states, segment_states = (x.slice(1, 1, max_ngram_size) for x in (ngrams, segments))
    updates = packed.first_steps(states - pad_id, state_update_capacity)  # Unused slots are zero.
    if capture_count:
        updates = keep_steps(updates, Term(build, capture_count))
    return [
        hashing.hash(ngrams, segments if segment_ids else None),
        states.op("Gather", last_tokens).value,
        segment_states.op("Gather", last_tokens).value,
        (updates + pad_id).value,
    ]


def _ngram_positions(packed: PackedSequences, kept: int) -> Term:
    """Return where each token's n-gram is, in the pasts of all sequences followed by all tokens."""
    build, batch = packed.starts.build, packed.starts.value.size
    owners, steps = (x.op("Unsqueeze", [1]) for x in (packed.owners, packed.steps))
    from_start = steps + arange(build, kept + 1) - kept
    starts = packed.starts.op("Gather", owners) + build.size(batch * kept)
    return (from_start < 0).where((owners + 1) * kept, starts) + from_start
