"""GroupQueryAttention and SparseAttention."""

import numpy as np
import onnxruntime
import pytest

from tests.ops.microsoft.attention_support import (
    Call,
    f32,
    for_each_form,
    i32,
    i64,
    integers,
    rope_caches,
)
from tests.ops.microsoft.support import quantized, scales
from tests.support.net import assert_close, floats, onnxruntime_session

HEADS, HEAD_SIZE = 4, 32
# The counts of queries and of new keys, the past's length, and each sequence's total length.
STEPS = {
    "prompt": (5, 5, 0, [5, 5]),
    "prompt without a past": (4, 4, None, [4]),
    "padded prompt": (5, 5, 0, [2, 5]),
    "prompt into a buffer": (5, 5, 9, [5, 3]),
    "one-token prompt": (1, 1, 0, [1, 1]),
    "decode": (1, 1, 6, [7, 4]),
    "decode into a buffer": (1, 1, 9, [3, 7, 6]),
    "chunk": (3, 3, 4, [7]),
    "shared prompt": (4, 0, 4, [4, 3]),
    "shared decode": (1, 0, 6, [6, 2]),
    "shared chunk": (2, 0, 8, [6]),
    "padded chunks": (3, 3, 12, [7, 2, 5]),
    "windowed prompt": (9, 9, 4, [9, 9]),
    "windowed decode": (1, 1, 5, [2, 5, 6, 12]),
    "windowed chunk": (7, 7, 4, [13]),
    "windowed padded chunks": (3, 3, 4, [11, 2, 5]),
}
OPTIONS = {
    "none": {},
    "softcap": {"scale": 0.3, "softcap": 1.5},
    "window": {"local_window_size": 3},
    "bidirectional": {"causal": 0},
    "smooth": {"smooth_softmax": 1},
}
GROUPED = {
    "step": STEPS,
    "options": OPTIONS,
    "kv_heads": (1, 2, 4),
    "packed": (False, True),
    "rope": (None, "whole", "interleaved part", "by ids"),
    "bias": (None, "full", "broadcast"),
    "sink": (False, True),
    "cache": (None, "8 per tensor", "8 per channel", "4 per tensor", "4 per channel"),
    "scores": (0, 1, 2),
    "dtype": ("f4", "f2"),
}


def is_valid_grouped(step, options, packed, cache, scores, dtype, **_):
    is_special = "windowed" in step or "padded chunks" in step
    return not (
        (is_special and (scores or options == "bidirectional"))
        or (packed and "shared" in step)
        # The rounding of keys to f16 can move them to the next quantized level.
        or (cache and (dtype == "f2" or "without" in step))
    )


def grouped_call(step, options, kv_heads, packed, rope, bias, sink, cache, scores, dtype):
    queries, keys, past, totals = STEPS[step]
    batch, total = len(totals), max(totals)
    attributes = {"num_heads": HEADS, "kv_num_heads": kv_heads, **OPTIONS[options]}
    parts = [floats(batch, queries, HEADS * HEAD_SIZE)]
    parts += [floats(batch, keys, kv_heads * HEAD_SIZE, seed=seed) for seed in (1, 2)]
    inputs = dict(enumerate([np.concatenate(parts, 2)] if packed else parts))
    inputs |= {5: i32(totals) - 1, 6: i32(total)}
    for position in (3, 4) if past is not None else ():
        inputs[position] = floats(batch, kv_heads, past, HEAD_SIZE, seed=position)
    if rope:
        is_part = rope == "interleaved part"
        inputs[7], inputs[8] = rope_caches(30, HEAD_SIZE // (4 if is_part else 2))
        inputs[9] = integers(0, 20, batch, queries, dtype=i64) if rope == "by ids" else None
        attributes |= {"do_rotary": 1, "rotary_interleaved": int(is_part)}
    if bias:
        inputs[10] = floats(*((batch, HEADS) if bias == "full" else (1, 1)), queries, total)
    if sink:
        inputs[11] = floats(HEADS)
    if cache:
        bits, kind = int(cache[0]), cache[2:].upper().replace(" ", "_")
        attributes |= {"kv_cache_bit_width": bits, "k_quant_type": kind, "v_quant_type": kind}
        shape, stored = (batch, kv_heads, past, HEAD_SIZE * bits // 8), "i1" if bits == 8 else "u1"
        scale = scales(1, kv_heads, 1, HEAD_SIZE) if "channel" in cache else scales(1)
        for side in (0, 1):
            inputs[3 + side] = quantized(*shape, dtype=stored, seed=side)
            inputs[12 + side] = scale * f32((1 + side) * (1 if bits == 8 else 12))
    counts, valid_rows = [min(queries, length) for length in totals], []
    if "padded chunks" in step:
        inputs[16] = counts = i32([3, 2, 0])
    if "windowed" in step:
        attributes |= {"sliding_window_cache": 1, "local_window_size": 3}
        # Whenever it is full, a cache keeps only the window, which has the next position too.
        kept = [n if n <= past else 3 + (n - past - 1) % (past - 2) for n in totals]
        valid_rows = [kept, kept]
    call = Call("GroupQueryAttention", [], attributes, 3 + bool(scores), (7, 8, 11, 12, 13))
    call = call._replace(valid_rows=(counts, *valid_rows))
    return call.changed(inputs, qk_output=scores).cast(np.dtype(dtype), keep=(12, 13))


@for_each_form(is_valid_grouped, **GROUPED)
def test_group_query_attention(form):
    grouped_call(**form).assert_agrees()


PLAIN = {"options": "none", "kv_heads": 2, "packed": False, "rope": "whole", "bias": None}
PLAIN |= {"sink": False, "cache": None, "scores": 0, "dtype": "f4"}
DECODE = grouped_call("decode", **PLAIN)
CHUNKS = grouped_call("padded chunks", **PLAIN)
QUANTIZED = grouped_call("decode", **PLAIN | {"cache": "4 per channel"})
WINDOWED = grouped_call("windowed decode", **PLAIN | {"bias": "full"})
EVERYTHING = {"packed": True, "rope": "by ids", "bias": "full", "sink": True, "scores": 1}


@pytest.mark.parametrize(
    "call",
    [
        pytest.param(DECODE, id="decode"),
        *(
            pytest.param(call, id=name, marks=pytest.mark.slow)
            for name, call in {
                "f16": grouped_call("padded prompt", **PLAIN | EVERYTHING | {"dtype": "f2"}),
                "shared": grouped_call("shared decode", **PLAIN),
                "quantized": QUANTIZED,
                "windowed": WINDOWED,
            }.items()
        ),
    ],
)
def test_compiled(call):
    call.assert_agrees("native")


def test_stale_rows_and_padding_are_never_read():
    stale = {position: CHUNKS.inputs[position].copy() for position in range(1, 5)}
    for sequence, (start, count) in enumerate([(4, 3), (0, 2), (5, 0)]):
        for position, x in stale.items():
            x[sequence, ..., count if position < 3 else start :, :] = np.nan
    CHUNKS.changed(stale).assert_agrees(expected=CHUNKS.run_onnxruntime())


@pytest.mark.parametrize("hidden", [np.finfo(f32).min, -np.inf])
def test_left_padding_in_a_bias_gives_no_nans_and_uncovers_no_later_keys(hidden):
    bias = np.where(np.arange(5) < 2, f32(hidden), np.zeros((1, 1, 5, 5), f32))
    call = grouped_call("prompt", **PLAIN | {"kv_heads": HEADS}).changed({10: bias})
    result = call.run()[0]
    assert_close(result[:, 0], call.inputs[2][:, 0])
    assert_close(result[:, 2:], call.run_onnxruntime()[0][:, 2:])


def test_queries_and_keys_are_normalized_before_they_are_rotated():
    """onnxruntime normalizes them only on a GPU."""
    weights, normalized = [floats(HEAD_SIZE, seed=seed) for seed in (1, 2)], {}
    for position, epsilon in enumerate((0.5, 2.0)):
        x = DECODE.inputs[position].reshape(2, -1, HEAD_SIZE)
        x = x / np.sqrt(np.square(x).mean(2, keepdims=True) + epsilon) * weights[position]
        normalized[position] = x.reshape(2, 1, -1)
    fused = DECODE.changed(
        {14: weights[0], 15: weights[1]}, qk_norm_epsilon=0.5, k_norm_epsilon=2.0
    )
    fused.assert_agrees(expected=DECODE.changed(normalized).run_onnxruntime())


SPARSE = {
    "step": ("prompt", "padded prompt", "decode"),
    "layouts": (1, 2),
    "kv_heads": (1, 2),
    "packed": (False, True),
    "rope": (None, 0, 1),
    "scale": (0.0, 0.3),
    "dtype": ("f4", "f2"),
}


def sparse_call(step, layouts, kv_heads, packed, rope, scale, dtype):
    queries, totals = {"prompt": (50, [50]), "padded prompt": (40, [40, 21])}.get(
        step, (1, [60, 35])
    )
    parts = [
        floats(len(totals), queries, heads * HEAD_SIZE, seed=seed)
        for seed, heads in enumerate((HEADS, kv_heads, kv_heads))
    ]
    inputs = [np.concatenate(parts, 2), None, None] if packed else parts
    inputs += [floats(len(totals), kv_heads, 64, HEAD_SIZE, seed=seed) for seed in (3, 4)]
    inputs.append(i32([[0, 1, 3, 5, 7], [0, 1, 2, 4, 8]][:layouts]))
    inputs.append(i32([[0, 0, 1, 1, 2, 0, 3, -1], [0, 1, 0, 2, 0, 1, 2, 3]][:layouts]))
    inputs += [i32(max(totals)), i32(totals)]
    attributes = {"num_heads": HEADS, "kv_num_heads": kv_heads, "sparse_block_size": 16}
    call = Call("SparseAttention", inputs, attributes, 3, (5, 6, 9, 10), valid_rows=(totals,))
    if rope is not None:
        cos, sin = rope_caches(64, HEAD_SIZE // 2)
        call = call.changed({9: cos, 10: sin}, do_rotary=1, rotary_interleaved=rope)
    return call.changed(scale=scale).cast(np.dtype(dtype))


def run_with_shared_buffers(call):
    """onnxruntime runs SparseAttention only if each present is bound to its past's memory."""
    proto, feeds = call.model()
    session = onnxruntime_session(proto)
    binding, names = session.io_binding(), [item.name for item in session.get_outputs()]
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x.copy()) for name, x in feeds.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output(names[0])
    binding.bind_ortvalue_output(names[1], values["x3"])
    binding.bind_ortvalue_output(names[2], values["x4"])
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()


def run_each_sequence(call):
    """Within a batch, onnxruntime misreads the scores of any sequence shorter than the longest."""
    results, is_prompt = [], call.inputs[0].shape[1] > 1
    for i, length in enumerate(call.inputs[8]):
        alone = {n: call.inputs[n][i : i + 1] for n in range(5) if call.inputs[n] is not None}
        total = call.inputs[7] if is_prompt else length  # Padding cannot affect earlier queries.
        results.append(run_with_shared_buffers(call.changed(alone | {7: total, 8: i32([total])})))
    return [np.concatenate(parts) for parts in zip(*results, strict=True)]


@for_each_form(**SPARSE)
def test_sparse_attention(form):
    call = sparse_call(**form)
    call.assert_agrees(expected=run_each_sequence(call))


BLOCKS = sparse_call("decode", 2, 2, True, 0, 0.0, "f4")


@pytest.mark.slow
def test_compiled_sparse_attention():
    BLOCKS.assert_agrees("native", run_each_sequence(BLOCKS))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (DECODE.changed({5: i32([7, 3])}), "has 8 positions, but must have from 1 to total_"),
        (DECODE.changed({5: i32([6, -1])}), "has 0 positions"),
        (DECODE.changed({5: i32([8, 3]), 6: i32(9)}), "8 earlier positions, but the past holds"),
        (DECODE.changed({2: None}), "key and value must be given together"),
        (DECODE.changed({1: floats(2, 2, 64), 2: floats(2, 2, 64)}), "new keys and of queries"),
        (DECODE.changed({7: None}), "do_rotary needs cos_cache"),
        (DECODE.changed({9: i64([[3], [-1]])}), "position -1 is outside"),
        (DECODE.changed({10: floats(1, 1, 1, 6)}), "columns of attention_bias"),
        (DECODE.changed(kv_num_heads=3), "must be a multiple of kv_num_heads"),
        (DECODE.changed(local_window_size=0), "local_window_size must be"),
        (DECODE.changed(local_window_size=2, causal=0), "local_window_size must be"),
        (DECODE.changed(sliding_window_cache=1), "needs local_window_size"),
        (CHUNKS.changed({16: i32([3, 3, 0])}), "query_seqlens exceeds"),
        (CHUNKS.changed({16: i32([4, 2, 0])}), "query_seqlens has 4"),
        (QUANTIZED.changed({13: None}), "needs v_scale"),
        (QUANTIZED.changed(kv_cache_bit_width=8), "call for i8"),
        (QUANTIZED.changed(k_quant_type="NONE"), "call for f32"),
        (WINDOWED.changed(local_window_size=6), "past's length and local_window_size"),
        (WINDOWED.changed(qk_output=1), "qk_output is not supported"),
        (WINDOWED.changed(dict.fromkeys((1, 2), floats(4, 0, 64))), "with sliding_window_cache"),
        (BLOCKS.changed({6: BLOCKS.inputs[6] + 1}), "block_col_indices has 4"),
        (BLOCKS.changed({5: BLOCKS.inputs[5] + 1}), "block_row_indices has 9"),
        (BLOCKS.changed(sparse_block_size=8), "lengths of the mask and the sequence"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_refusals(call, cause):
    call.assert_refused(cause)
