"""onnxruntime's operators on texts and tokens."""

import numpy as np
import pytest

import emery
from tests.ops.microsoft.forms import EITHER, FormTable, call, optional
from tests.ops.microsoft.support import assert_refused, node_model, quantized
from tests.support.net import floats

f16, f32, i32, i64 = np.float16, np.float32, np.int32, np.int64
TEXTS = np.array(["an été,, 42", "x", "no more  words\nhere", "", "four", "日本語 abc"], object)
forms = FormTable()


def tokens(*shape, dtype=i64, seed=0):
    """Ids from 0 to 3, so that n-grams repeat."""
    return quantized(*shape, span=3, seed=seed).astype(dtype)


@forms(
    "Tokenizer",
    pattern=[
        "[a-zé]+|[0-9]",
        r"\w+",
        ".",
        "a*|no|ore",
        "mo|ore",
        (" ", ",+"),
        ("",),
        ("or", "é|e"),
        ("o*",),
    ],
    texts=["vector", "matrix", "blank"],
    mark=[0, 1],
    mincharnum=[1, 2],
    is_native=False,
)
def _tokenizer(pattern, texts, **attributes):
    x = {"vector": TEXTS, "matrix": TEXTS.reshape(2, 3), "blank": TEXTS[3:4]}
    attributes["tokenexp" if isinstance(pattern, str) else "separators"] = pattern
    return call(x[texts], pad_value="#", **attributes)


@forms(
    "MurmurHash3",
    dtype=[i64, i32, np.uint32, np.uint64, f32, np.float64, object],
    positive=[0, None],
    seed=[42, None, -1],
)
def _murmur_hash3(dtype, **attributes):
    numbers = (quantized(2, 3, dtype=i64, span=2**62)).astype(dtype)
    return call(TEXTS.reshape(2, 3) if dtype is object else numbers, **attributes)


@forms(
    "BifurcationDetector",
    agreed=[2, 0, 7, None],
    sizes=[(None, None), (2, 5), (1, 1)],
    seed=[0, 1, 2],
    is_native=False,
)
def _bifurcation_detector(agreed, sizes, seed):
    source = tokens(12, seed=seed)
    predicted = np.append(source[5:], 1) ^ (np.arange(8) == agreed)
    operands = source, tokens(3, seed=seed), i64([5]), optional(agreed is not None, predicted)
    return call(*operands, outputs=2, min_ngram_size=sizes[0], max_ngram_size=sizes[1])


@forms("WordConvEmbedding", window=[2, 1, 5], states_sizes=EITHER)
def _word_conv_embedding(window, states_sizes):
    words = i32([[1, 2, 3, 4, 5], [3, 0, 0, 0, 0], [4, 2, 0, 1, 0]])
    sizes = {"embedding_size": 4, "conv_window_size": window, "char_embedding_size": 3}
    operands = floats(4, 1, window, 3) / 3, floats(4), floats(6, 3)
    return call(words, *operands, **(sizes if states_sizes else {}))


# Each of ggml's numbers, with the elements and the bytes of a block.
_BLOCKS = {
    2: (32, 18),
    0: (1, 4),
    1: (1, 2),
    6: (32, 22),
    8: (32, 34),
    13: (256, 176),
    14: (256, 210),
    20: (32, 18),
    23: (256, 136),
    30: (1, 2),
    42: (64, 18),
}


@forms("GatherPacked", packed_type=[*_BLOCKS], index_dtype=[i64, i32], is_native=False)
def _gather_packed(packed_type, index_dtype):
    elements, size = _BLOCKS[packed_type]
    table = quantized(5, 2 * size) & 0xBF  # No float is then large or infinite.
    indices = index_dtype([[4, 1, -1], [5, 0, 2]] if index_dtype is i64 else 3)
    code = 1 if index_dtype is i64 else 10
    return call(table, indices, K=2 * elements, packed_type=packed_type, output_dtype=code)


@forms("EngramGate", dtype=[f32, f16], length=[3, 0], outputs=[2, 1], epsilon=[0.1, None])
def _engram_gate(dtype, length, **rest):
    key, query = floats(2, 2, length, 3, 8)
    key[0, :1] = 0
    norm_scales = floats(3, 3, 8)[: 1 + rest["outputs"]]
    return call(*map(dtype, (key, query, floats(2, length, 8), *norm_scales)), **rest)


NGRAM_CHOICES = {
    "dtype": [i64, i32],
    "max_ngram_size": [4, 2],
    "n_head_per_ngram": [2, 1],
    "past": EITHER,
    "offsets": EITHER,
    "eos": EITHER,
    "reset_on_eos": [1, None],
}


def _hash_inputs(batch, dtype, past, offsets, eos, **attributes):
    """The inputs that both forms have after the ids, and their attributes. Products overflow."""
    kept = attributes["max_ngram_size"] - 1
    heads = np.arange(kept * attributes["n_head_per_ngram"], dtype=dtype)
    inputs = [
        quantized(5, dtype=dtype, span=np.iinfo(dtype).max),
        heads * 2 + 101,
        optional(past, tokens(batch, kept, dtype=dtype, seed=1)),
        optional(offsets, heads * 1000),
        optional(eos, dtype(2)),
    ]
    return inputs, attributes | {"pad_id": 7}


@forms("NGramHashMapping", **NGRAM_CHOICES, length=[9, 1, 0], segments=EITHER)
def _ngram_hash_mapping(length, segments, **form):
    inputs, attributes = _hash_inputs(2, **form)
    segment_ids = optional(segments, tokens(2, length, dtype=i32, seed=2) // 3)
    ids = tokens(2, length, dtype=form["dtype"])
    return call(ids, *inputs, segment_ids, outputs=2, **attributes)


@forms(
    "VarlenNGramHashMapping", **NGRAM_CHOICES, segments=[2, 1, 0], capacity=[3, None], is_slow=True
)
def _varlen_ngram_hash_mapping(segments, capacity, **form):
    inputs, attributes = _hash_inputs(4, **form)
    return call(
        tokens(14, dtype=form["dtype"]),
        *inputs[:2],
        i32([0, 6, 7, 9, 14]),
        *inputs[2:],
        optional(segments, tokens(14, dtype=i32, seed=2) // 3),
        optional(segments == 2, tokens(4, form["max_ngram_size"] - 1, dtype=i32, seed=3) // 3),
        optional(capacity, i32([2, 5, -1, 9])),
        outputs=4 if segments else 2,
        state_update_capacity=capacity,
        **attributes,
    )


@forms(
    "AttnLSTM",
    direction=["bidirectional", "forward", "reverse"],
    bias=EITHER,
    lengths=EITHER,
    memory_lengths=EITHER,
    states=EITHER,
    projects=EITHER,
    variant=["plain", "peepholes", "activations"],
    is_slow=True,
)
def _attention_lstm(direction, bias, lengths, memory_lengths, states, projects, variant):
    count = 2 if direction == "bidirectional" else 1
    activations = {
        "activations": ["HardSigmoid", "Tanh", "Tanh"] * count,
        "activation_alpha": [0.3, 0.2][:count],
        "activation_beta": [0.4, 0.5][:count],
        "clip": 2.0,
        "input_forget": 1,
    }
    return call(
        floats(4, 2, 3),
        floats(count, 20, 3 + (2 if projects else 6)),
        floats(count, 20, 5),
        optional(bias, floats(count, 40)),
        optional(lengths, i32([2, 4])),
        *(optional(states, x) for x in floats(2, count, 2, 5)),
        optional(variant == "peepholes", floats(count, 15)),
        *(floats(count, 5, 7), floats(count, 6, 7), floats(count, 7), floats(2, 3, 6)),
        optional(memory_lengths, i32([3, 2])),
        optional(projects, floats(count, 11, 2)),
        outputs=3,
        direction=direction,
        hidden_size=5,
        **(activations if variant == "activations" else {}),
    )


@forms.parametrize
def test_forms_agree_with_onnxruntime(operator):
    operator.check_all()


@pytest.mark.slow
@forms.parametrize
def test_compiled_forms_agree_with_onnxruntime(operator):
    operator.check_compiled()


def test_an_empty_word_is_embedded_as_zeros():
    """onnxruntime leaves its row unwritten."""
    operands = np.ones((2, 1, 1, 1), f32), f32([0, 1]), f32([[9], [0.5]])
    rows = emery.functional.microsoft_word_conv_embedding(i32([[0, 1], [1, 0]]), *operands)
    np.testing.assert_allclose(rows, np.tanh([[0, 0], [0.5, 1.5]]), rtol=1e-6)


def test_packed_rows_are_bf16_by_default():
    table = f32([[1, 2], [3, 257]]).view(np.uint8)
    rows = emery.functional.microsoft_gather_packed(table, [1], K=2, packed_type=0)
    assert (rows.dtype.name, rows.astype(f32).tolist()) == ("bfloat16", [[3, 256]])


BIGRAMS = {"max_ngram_size": 2, "n_head_per_ngram": 1, "pad_id": 0}
HASHED = [tokens(4), i64([3, 5]), i64([11])]
CHARACTERS = {"tokenexp": ".", "mark": 0, "pad_value": "#"}


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "cause"),
    [
        ("Tokenizer", [TEXTS], CHARACTERS | {"mincharnum": 2}, "mincharnum is 2"),
        ("GatherPacked", [quantized(2, 66), i64(0)], {"K": 256, "packed_type": 16}, "type is 16"),
        ("GatherPacked", [quantized(2, 18), i64(0)], {"K": 30, "packed_type": 2}, "K is 30"),
        ("BifurcationDetector", [*tokens(2, 3), i64(-1), tokens(5)], {}, "match is at -1"),
        ("BifurcationDetector", [*tokens(2, 3), i64(1), tokens(5)], {}, "needs 3 predictions"),
        ("NGramHashMapping", [tokens(1, 4), i64([3, 5]), i64([-2])], BIGRAMS, "has the size -2"),
        ("NGramHashMapping", [tokens(1, 4), i64([3]), i64([7])], BIGRAMS, "count of multipliers"),
        ("VarlenNGramHashMapping", [*HASHED, i32([1, 4])], BIGRAMS, "start at 1"),
        ("VarlenNGramHashMapping", [*HASHED, i32([0, 3])], BIGRAMS, "end at 3"),
        ("VarlenNGramHashMapping", [*HASHED, i32([0, 4, 4])], BIGRAMS, "has the length 0"),
        ("AttnLSTM", [floats(1, 1, 1), *floats(2, 1, 4, 1)], {}, "needs a memory"),
    ],
)
def test_refusals(op_type, inputs, attributes, cause):
    assert_refused(*node_model(op_type, inputs, **attributes), cause)
