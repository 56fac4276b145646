"""Attention, QAttention, MultiHeadAttention and DecoderMaskedMultiHeadAttention."""

import numpy as np
import pytest

from tests.ops.microsoft.attention_support import Call, f16, f32, for_each_form, i32, integers
from tests.ops.microsoft.support import quantized, scales
from tests.support.net import assert_close, floats

HEADS, HEAD_SIZE = 2, 4
HIDDEN = HEADS * HEAD_SIZE
OPTIONS = {
    "none": {},
    "scale": {"scale": 0.7},
    "filter": {"mask_filter_value": -3.0},
}


def padding_mask(kind, batch, queries, keys):
    """Return a mask that leaves every query the first key, except for the kinds with starts."""
    ends, flags = integers(1, keys + 2, batch), integers(0, 3, batch, queries, keys)
    flags[..., 0] = 1
    return {
        None: None,
        "ends": ends,
        "starts": np.concatenate([ends, np.minimum(ends, keys) // 2]),
        "offsets": np.concatenate([ends, np.arange(1, 2 * batch + 3, dtype=i32)]),
        "flags": flags[:, 0].copy(),
        "matrix": flags,
        "column": np.zeros((batch, 1), i32),
    }[kind]


def attention_bias(kind, batch, queries, keys):
    shapes = {"full": (batch, HEADS), "by head": (1, HEADS), "by sequence": (batch, 1)}
    return kind and floats(*shapes[kind], queries, keys)


COMMON = {
    "batch": (1, 3),
    "queries": (1, 3),
    "options": OPTIONS,
    "causal": (0, 1),
    "bias": (False, True),
    "added": (None, "full", "by head", "by sequence"),
}
PACKED = COMMON | {
    "op_type": ("Attention", "QAttention"),
    "mask": (None, "ends", "starts", "offsets", "flags", "matrix", "column"),
    "past": (None, 0, 4),
    "value_size": (HEAD_SIZE, 6),
}


def is_valid_packed(op_type, past, value_size, added, bias, mask, causal, **_):
    if op_type == "QAttention" and (added or not bias or value_size != HEAD_SIZE):
        return False
    if past is not None and (added or value_size != HEAD_SIZE):
        return False
    # Left padding can hide all that a causal query sees. Its result is then mostly rounding.
    return not (causal and mask == "starts")


def packed_call(op_type, batch, queries, options, causal, bias, added, mask, past, value_size):
    keys, sizes = queries + (past or 0), [HIDDEN, HIDDEN, HEADS * value_size]
    mask, bias = padding_mask(mask, batch, queries, keys), floats(sum(sizes)) if bias else None
    cache = None if past is None else floats(2, batch, HEADS, past, HEAD_SIZE)
    attributes = {"num_heads": HEADS, "unidirectional": causal, **OPTIONS[options]}
    if value_size != HEAD_SIZE:
        attributes["qkv_hidden_sizes"] = sizes
    if op_type == "Attention":
        inputs = [floats(batch, queries, 10), floats(10, sum(sizes)) / 3, bias, mask, cache]
        inputs.append(attention_bias(added, batch, queries, keys))
    else:
        matrix = quantized(10, sum(sizes), dtype=np.int8, span=120)
        inputs = [quantized(batch, queries, 10), matrix, bias, f32(0.005), scales(sum(sizes))]
        inputs += [mask, np.uint8(120), np.int8(2), cache]
    weights = (1, 2) if op_type == "Attention" else (1, 2, 4, 7)
    return Call(op_type, inputs, attributes, 1 + (value_size == HEAD_SIZE), weights)


@for_each_form(is_valid_packed, **PACKED)
def test_attention(form):
    packed_call(**form).assert_agrees()


MULTI_HEAD = COMMON | {
    "layout": ("self", "more keys", "fewer keys", "split heads"),
    "mask": (None, "ends", "offsets", "flags", "matrix"),
    "past": (None, "empty", "grows", "shared", "shared and empty", "beams"),
    "value_size": (HEAD_SIZE, 6),
    "outputs": (1, 3, 4),
}


def is_valid_multi_head(layout, past, outputs, queries, value_size, mask, added, **_):
    if (past and outputs == 1) or (value_size != HEAD_SIZE and (past or layout == "split heads")):
        return False
    if past == "beams":  # onnxruntime follows beams in no other case, and misplaces their bias.
        fits = mask in (None, "flags") and added in (None, "by head")
        return fits and (layout, queries) == ("self", 1)
    return not past or layout != "split heads"


def multi_head_call(
    batch, queries, options, causal, bias, added, layout, mask, past, value_size, outputs
):
    new = {"self": queries, "fewer keys": 2}.get(layout, 5)
    filled = 3 if past in ("grows", "shared", "beams") else 0
    batch *= 2 if past == "beams" else 1
    inputs = [floats(batch, queries, HIDDEN)]
    for seed, size in enumerate((HEAD_SIZE, value_size), 1):
        shape = (HEADS, new, size) if layout == "split heads" else (new, HEADS * size)
        inputs.append(floats(batch, *shape, seed=seed))
    inputs.append(floats(2 * HIDDEN + HEADS * value_size) if bias else None)
    inputs.append(padding_mask(mask, batch, queries, filled + new))
    inputs.append(attention_bias(added, batch, queries, filled + new))
    if past:
        capacity = filled if past in ("empty", "grows") else 9
        inputs += [floats(batch, HEADS, capacity, HEAD_SIZE, seed=seed) for seed in (3, 4)]
        inputs.append(i32([filled]) if capacity > filled else None)
        inputs.append(integers(0, 2, batch // 2, 2, capacity) if past == "beams" else None)
    attributes = {"num_heads": HEADS, "unidirectional": causal, **OPTIONS[options]}
    return Call("MultiHeadAttention", inputs, attributes, outputs, weights=(3,))


@for_each_form(is_valid_multi_head, **MULTI_HEAD)
def test_multi_head_attention(form):
    call = multi_head_call(**form)
    expected = call.run_onnxruntime()
    call.assert_agrees(expected=expected)
    if form["outputs"] == 4:  # Beside the causal mask's huge scores, no error would show.
        assert_close(call.run()[3].clip(-99), expected[3].clip(-99))


DECODER = {
    "batch": (1, 3),
    "options": OPTIONS,
    "bias": (False, True),
    "added": (None, "full", "by head"),
    "mask": (None, "flags"),
    "past": (None, "shared", "shared and empty", "beams"),
    "outputs": (3, 4),
}


def is_valid_decoder(past, added, **_):
    return past in ("shared", "shared and empty") or added in (None, past and "by head")


def decoder_call(past, outputs, **form):
    layout, outputs = ("self", outputs) if past else ("split heads", 1)
    call = multi_head_call(
        queries=1, causal=0, layout=layout, past=past, value_size=HEAD_SIZE, outputs=outputs, **form
    )
    del call.attributes["unidirectional"]
    given, beams = call.inputs + [None] * 4, i32([2 if past == "beams" else 1])
    inputs = [*given[:3], *given[4:9], beams, given[9], given[3]]
    call = call._replace(op_type="DecoderMaskedMultiHeadAttention", inputs=inputs, weights=(10,))
    return call.changed(past_present_share_buffer=int(bool(past)), output_qk=int(outputs == 4))


@for_each_form(is_valid_decoder, **DECODER)
def test_decoder_masked_multi_head_attention(form):
    decoder_call(**form).assert_agrees()


PLAIN = {"batch": 3, "options": "none", "bias": True, "added": None, "mask": None}
ENCODER = PLAIN | {"queries": 3, "causal": 0, "past": None, "value_size": HEAD_SIZE}
BERT = packed_call("Attention", **ENCODER | {"mask": "ends"})
SELF = multi_head_call(**ENCODER, layout="self", outputs=1)
STEP = multi_head_call(**ENCODER | {"past": "grows", "causal": 1}, layout="self", outputs=3)
BEAMS = decoder_call(**PLAIN | {"mask": "flags"}, past="beams", outputs=4)
QUANTIZED = packed_call("QAttention", **ENCODER | {"mask": "flags", "past": 4, "causal": 1})


@pytest.mark.slow
@pytest.mark.parametrize("call", [BERT, BEAMS, STEP, STEP.cast(f16), QUANTIZED])
def test_compiled(call):
    call.assert_agrees("native")


def test_packed_inputs_give_the_results_of_separate_ones():
    """onnxruntime takes these only on a GPU."""
    query, *others = SELF.inputs[:3]
    parts = [x.reshape(3, 3, HEADS, HEAD_SIZE) for x in (query, *others)]
    for inputs in (
        {0: np.stack(parts, 3), 1: None, 2: None},
        {1: np.stack(parts[1:], 3), 2: None},
        {0: np.concatenate([query, *others], 2), 1: None, 2: None},
    ):
        SELF.changed(inputs).assert_agrees(expected=SELF.run_onnxruntime())


def test_a_past_counts_even_if_the_present_is_unused():
    """onnxruntime then ignores the past."""
    STEP._replace(outputs=1).assert_agrees(expected=STEP.run_onnxruntime()[:1])


def test_cross_attention_ignores_what_converters_give_every_decoder_node():
    call = decoder_call(**PLAIN, past=None, outputs=1)
    unused = {7: i32([2]), 8: i32([3]), 9: np.zeros((1, 3, 9), i32)}
    call.changed(unused, past_present_share_buffer=1).assert_agrees(expected=call.run_onnxruntime())


def test_the_unfilled_part_of_a_shared_buffer_is_never_read():
    stale = {position: BEAMS.inputs[position].copy() for position in (5, 6, 9)}
    stale[5][:, :, 3:], stale[6][:, :, 3:], stale[9][:, :, 3:] = np.nan, np.nan, -7
    assert_close(BEAMS.changed(stale).run()[0], BEAMS.run_onnxruntime()[0])


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (BERT.changed(do_rotary=1), "do_rotary is not supported"),
        (BERT.changed(past_present_share_buffer=1), "past_present_share_buffer is not supported"),
        (BERT.changed(window=3), "no attribute 'window'"),
        (BERT.changed(qkv_hidden_sizes=[12, 12]), "qkv_hidden_sizes has 2 sizes"),
        (BERT.changed({3: np.ones(7, i32)}), "length of a 1-D mask"),
        (BERT.changed({3: np.ones((3, 1, 3, 3), i32)}), "must have 1 to 3 axes"),
        (SELF.changed({3: floats(25)}), "axis 0 of"),
        (SELF.changed({1: None}), "a value, but no key"),
        (STEP.changed({7: None}), "past_key and past_value must be given together"),
        (STEP.changed({9: np.zeros((3, 1, 9), i32)}), "needs past_sequence_length"),
        (BEAMS.changed({7: i32([9])}), "past_sequence_length is 9"),
        (BEAMS.changed({7: i32([-1])}), "past_sequence_length is -1"),
        (BEAMS.changed({6: floats(6, HEADS, 4, HEAD_SIZE)}), "lengths of the two pasts"),
        (BEAMS.changed({2: floats(6, 0, HIDDEN)}), "counts of new values and keys"),
        (BEAMS.changed({8: i32([3])}), "beam_width is 3"),
        (BEAMS.changed({9: np.full((3, 2, 9), 2, i32)}), "names beam 2, but there are 2"),
        (BEAMS.changed({0: floats(6, 2, HIDDEN)}), "counts of its queries"),
        (BEAMS.changed(past_present_share_buffer=0), "needs past_present_share_buffer"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_refusals(call, cause):
    call.assert_refused(cause)
