"""MatMulNBits, MatMulFpQ4, MatMulBnb4 and GatherBlockQuantized, compared with onnxruntime."""

import ml_dtypes
import numpy as np
import pytest

import emery
from emery.base.bit_packing import pack_fields
from tests.ops.microsoft.support import (
    assert_agrees,
    assert_refused,
    form_id,
    node_model,
    pairwise,
    quantized,
    run_onnxruntime,
    scales,
)
from tests.support.net import assert_close, assert_native, floats

WEIGHTS = range(1, 6)
TOLERANCES = {"float32": 1e-5, "float16": 3e-3}


def n_bits(bits=4, k=72, block_size=32, zero_points=None, shape=(3,), dtype="float32", **changes):
    """The inputs and attributes of a MatMulNBits with five columns, and its weights as floats."""
    blocks = -(-k // block_size)
    codes, steps = (
        quantized(5, blocks, block_size, span=2**bits - 1),
        floats(5, blocks).astype(dtype),
    )
    points, given = np.full((5, blocks), 2.0 ** (bits - 1)), None
    if zero_points == "packed":
        points = quantized(5, blocks, span=2**bits - 1)
        given = pack_fields(points, bits)
    elif zero_points == "floats":
        points = given = (points + floats(5, blocks, seed=1)).astype(dtype)
    inputs = {"a": floats(*shape, k).astype(dtype), "b": pack_fields(codes, bits), "scales": steps}
    inputs |= {"points": given, "g_idx": None, "bias": None} | changes
    groups = np.arange(k) // block_size if inputs["g_idx"] is None else inputs["g_idx"][:k]
    weights = (codes.reshape(5, -1)[:, :k] - points[:, groups].astype(float)) * steps[:, groups]
    return [*inputs.values()], {"K": k, "N": 5, "bits": bits, "block_size": block_size}, weights.T


@pytest.mark.parametrize(
    "form",
    pairwise(
        lambda bits, zero_points, **_: (bits, zero_points) != (8, "floats"),
        bits=[2, 4, 8],
        k=[16, 72, 256],
        block_size=[16, 128],
        zero_points=[None, "packed", "floats"],
        shape=[(), (2, 3), (0,)],
        dtype=TOLERANCES,
        is_flat=[False, True],
        has_bias=[False, True],
        constant=[(), (1,), WEIGHTS],
    ),
    ids=form_id,
)
def test_matmul_n_bits(form):
    form = dict(form)
    is_flat, has_bias, constant = map(form.pop, ("is_flat", "has_bias", "constant"))
    inputs, attributes, _ = n_bits(
        **form, bias=floats(5).astype(form["dtype"]) if has_bias else None
    )
    inputs[2:4] = [x.ravel() if is_flat and x is not None else x for x in inputs[2:4]]
    proto, feeds = node_model("MatMulNBits", inputs, constant, **attributes)
    assert_agrees(proto, feeds, tolerance=TOLERANCES[form["dtype"]])


@pytest.mark.parametrize("zero_points", [None, "packed", "floats"])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("length", [72, 96])
def test_g_idx_gives_each_row_its_block(length, bits, zero_points):
    """onnxruntime is right only for 4 bits without packed zero points."""
    g_idx = quantized(length, span=2).astype(np.int32)
    inputs, attributes, weights = n_bits(bits, zero_points=zero_points, g_idx=g_idx)
    proto, feeds = node_model("MatMulNBits", inputs, WEIGHTS, **attributes)
    expected = (inputs[0] @ weights).astype(np.float32)
    assert_close(emery.load(proto, backend="reference")(inputs[0]), expected)
    if bits == 4 and zero_points != "packed":
        assert_agrees(proto, feeds)


@pytest.mark.parametrize("axis", [0, 2])
def test_empty_weights_leave_only_the_bias(axis):
    inputs, attributes, _ = n_bits(bias=floats(5))
    inputs[1] = inputs[1].take([], axis)
    assert_agrees(*node_model("MatMulNBits", inputs, WEIGHTS, **attributes))


@pytest.mark.parametrize(
    ("inputs", "attributes", "cause"),
    [
        ({}, {"weight_prepacked": 1}, "weight_prepacked"),
        ({}, {"bits": 9}, "9 bits"),
        ({}, {"block_size": 8}, "block_size is 8"),
        ({}, {"K": 70}, "last axis of 'x0' and K"),
        ({}, {"N": 6}, "element counts"),
        ({"scales": scales(14)}, {}, "element counts"),
        ({"points": quantized(5, 3)}, {}, "element counts"),
        ({"points": np.ones((5, 3), np.int32)}, {}, "is i32"),
        ({"bias": floats(1)}, {}, "axis 0"),
    ],
)
def test_bad_matmul_n_bits(inputs, attributes, cause):
    arrays, own, _ = n_bits(**inputs)
    assert_refused(*node_model("MatMulNBits", arrays, WEIGHTS, **own | attributes), cause)


@pytest.mark.parametrize("index", [-1, 3])
def test_a_g_idx_outside_the_blocks_is_an_error(index):
    inputs, attributes, _ = n_bits()
    inputs[4] = np.full(72, index, np.int32)
    assert_refused(*node_model("MatMulNBits", inputs, WEIGHTS, **attributes), "index 3")


@pytest.mark.parametrize("kind", [0, 1])
def test_matmul_fp_q4(kind):
    k, n, block_size = 150, 7, 32
    blocks = -(-k // block_size)
    parts = [floats(n, blocks, 1).view(np.uint8), quantized(n, blocks, kind, span=15)]
    blob = np.concatenate([*parts, quantized(n, blocks, block_size // 2)], -1).ravel()
    inputs = [floats(2, 3, k), blob, np.int64([k, n])]
    proto, feeds = node_model("MatMulFpQ4", inputs, WEIGHTS, blk_quant_type=kind)
    inputs[1] = blob[1:]
    assert_refused(*node_model("MatMulFpQ4", inputs, WEIGHTS, blk_quant_type=kind), "bytes")
    if run_onnxruntime(proto, feeds) is None:
        pytest.skip("onnxruntime's kernel needs AVX-512")
    assert_agrees(proto, feeds)


@pytest.mark.parametrize(
    "form",
    pairwise(
        quant_type=[0, 1], k=[16, 33], dtype=TOLERANCES, surplus=[0, 2], constant=[(), WEIGHTS]
    ),
    ids=form_id,
)
def test_matmul_bnb4(form):
    quant_type, k, dtype, surplus, constant = form.values()
    weights = [
        quantized((5 * k + 1) // 2 + surplus),
        scales(-(-5 * k // 32) + surplus).astype(dtype),
    ]
    attributes = {"K": k, "N": 5, "block_size": 32, "quant_type": quant_type, "training_mode": 1}
    inputs = [floats(2, 3, k).astype(dtype), *weights]
    assert_agrees(
        *node_model("MatMulBnb4", inputs, constant, **attributes), tolerance=TOLERANCES[dtype]
    )


def test_matmul_bnb4_without_a_transpose():
    """onnxruntime ignores `transB`, so its result for an identity gives the weights."""
    weights, attributes = [quantized(40), scales(3)], {"K": 16, "N": 5, "block_size": 32}
    attributes["quant_type"], identity = 1, np.eye(16, dtype=np.float32)
    (matrix,) = run_onnxruntime(*node_model("MatMulBnb4", [identity, *weights], **attributes))
    proto, _ = node_model("MatMulBnb4", [floats(3, 5), *weights], WEIGHTS, transB=0, **attributes)
    assert_close(emery.load(proto, backend="reference")(floats(3, 5)), floats(3, 5) @ matrix.T)


def gather(kind, axes=(0, 2), has_zero_points=False, shape=(2, 3), dtype="float32"):
    """A GatherBlockQuantized of 20×3×40 weights. `kind` is their dtype, or their bits in a u8."""
    is_packed, sizes = isinstance(kind, int), [20, 3, 40]
    is_float, length = not is_packed and "float" in kind, sizes[axes[0]]

    def codes(*shape):
        if is_packed:
            return pack_fields(quantized(*shape, span=2**kind - 1), kind)
        return quantized(*shape, dtype="i1", span=7).astype(getattr(ml_dtypes, kind))

    data = codes(*sizes)
    block_size = 0 if kind == "float4_e2m1fn" else 16
    sizes[axes[1]] = -(-sizes[axes[1]] // 16) if block_size else 1
    points = codes(*sizes) if has_zero_points and not is_float else None
    if is_float:  # One scale then serves all positions of another axis.
        sizes[axes[1] - 1] = 1
    indices = np.random.default_rng(0).integers(-length - 2, length + 2, shape)
    return node_model(
        "GatherBlockQuantized",
        [data, indices, scales(*sizes).astype(dtype), points],
        (0, 2, 3),
        opset=24,
        bits=kind if is_packed else 4,
        block_size=block_size,
        gather_axis=axes[0],
        quantize_axis=axes[1],
    )


@pytest.mark.parametrize(
    "form",
    pairwise(
        lambda kind, axes, **_: not isinstance(kind, int) or axes == (0, 2),
        kind=[2, 4, 8, "int4", "uint4", "float8_e4m3fn", "float4_e2m1fn"],
        axes=[(0, 2), (-1, 0), (2, -1)],
        has_zero_points=[False, True],
        shape=[(), (4, 9)],
        dtype=TOLERANCES,
    ),
    ids=form_id,
)
def test_gather_block_quantized(form):
    """Some of the indices are outside the table, and give zeros."""
    assert_agrees(*gather(**form), tolerance=TOLERANCES[form["dtype"]])


@pytest.mark.parametrize("kind", [4, "int4"])
def test_a_quantized_embedding_is_native(kind):
    proto, feeds = gather(kind, has_zero_points=True, shape=(4, 9))
    model = emery.load(proto)
    assert_native(model)
    assert_close([*model.run(feeds).values()], run_onnxruntime(proto, feeds))


def test_packed_weights_cannot_be_gathered_along_their_last_axis():
    assert_refused(*gather(4, axes=(2, 2)), "gather_axis")
