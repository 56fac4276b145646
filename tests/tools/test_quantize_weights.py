"""`emery quantize --weights`."""

import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import emery
from emery.base import tuning
from emery.base.bit_packing import unpack_fields
from emery.tools.quantization import writing
from emery.tools.quantization.blocks import quantize_blocks
from tests.support.net import Net, assert_native, floats, onnxruntime_session, wide_range_floats
from tests.support.quantized import relative_error
from tests.support.timing import invent_times

# A little over the rounding error of normally distributed weights, and of int8 activations.
MAX_ERRORS = {"q4": 0.1, "q8": 0.012}


def dequantize(blocks, bits, k):
    codes = unpack_fields(blocks.codes, bits, 32).astype(float)
    points = unpack_fields(blocks.zero_points, bits, codes.shape[1])
    weights = (codes - points[..., None]) * blocks.scales[..., None].astype(float)
    return weights.reshape(len(codes), -1)[:, :k]


def check(proto, feeds, path, weights="q4"):
    """Quantize, and compare with the original and with onnxruntime. Return the new graph."""
    report = emery.quantize(proto, output=path, weights=weights)
    assert (report.error, report.speedup, report.float_layers) == (None, None, ())
    model = emery.load(path)
    assert_native(model)
    expected, theirs = emery.load(proto).run(feeds), onnxruntime_session(path).run(None, feeds)
    for (name, result), their in zip(model.run(feeds).items(), theirs, strict=True):
        assert result.dtype == their.dtype == expected[name].dtype
        assert relative_error(result, expected[name]) < MAX_ERRORS[weights]
        # Each engine rounds the activations to int8 in its own way, or not at all.
        assert relative_error(result, their) < 0.01
    return onnx.load(path).graph


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_blocks_are_closer_than_rounding_to_nearest(bits, dtype, monkeypatch):
    weights = floats(40, 96)
    weights[0], weights[1], weights[2], weights[3, 5] = 0, 0.3, -np.abs(weights[2]), 40
    blocks = quantize_blocks(weights, bits, np.dtype(dtype))
    x, top = weights[1:].reshape(-1, 32), 2**bits - 1
    low = x.min(1, keepdims=True, initial=0)
    scale = ((x.max(1, keepdims=True, initial=0) - low) / top).astype(dtype).astype(float)
    point = np.rint(-low / scale)
    nearest = (np.clip(np.rint(x / scale) + point, 0, top) - point) * scale
    result = dequantize(blocks, bits, 96)
    assert not result[0].any()
    assert np.square(result - weights).sum() < 0.95 * np.square(nearest - x).sum()
    monkeypatch.setattr(tuning, "WEIGHT_CHUNK_BYTES", 256)
    for layout in (weights, np.asfortranarray(weights)):
        in_chunks = quantize_blocks(layout, bits, np.dtype(dtype))
        np.testing.assert_allclose(dequantize(in_chunks, bits, 96), result, 1e-3)


def test_blocks_of_any_magnitude():
    weights = floats(60, 32) * wide_range_floats(60, 1, exponents=(-30, 37))
    result = dequantize(quantize_blocks(weights, 8, np.dtype(np.float32)), 8, 32)
    assert (np.abs(result - weights).max(1) < 0.01 * np.abs(weights).max(1)).all()


@pytest.mark.parametrize("weights", ["q4", "q8"])
@pytest.mark.parametrize(("k", "dtype"), [(64, np.float32), (70, np.float32), (96, np.float16)])
def test_matmul_and_gemm(weights, k, dtype, tmp_path):
    def constant(*shape):
        return floats(*shape).astype(dtype)

    net = Net()
    x = net.input("x", ["n", k], dtype)
    proto = net.model(
        net.MatMul(net.Unsqueeze(x, [0]), constant(k, 33), name="plain"),
        net.Gemm(x, constant(40, k), constant(1, 40), transB=1, alpha=0.5, beta=2.0, name="gemm"),
    )
    graph = check(proto, {"x": constant(5, k)}, tmp_path / "q.onnx", weights)
    plain, gemm = (node for node in graph.node if node.op_type == "MatMulNBits")
    assert (plain.name, gemm.name, plain.domain) == ("plain", "gemm", "com.microsoft")
    bits, blocks = int(weights[1]), -(-k // 32)
    arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    assert [(arrays[name].dtype, arrays[name].shape) for name in plain.input[1:]] == [
        (np.uint8, (33, blocks, 4 * bits)),
        (dtype, (33, blocks)),
        (np.uint8, (33, -(-blocks * bits // 8))),
    ]
    assert max(array.size for array in arrays.values() if array.dtype == dtype) <= 40 * blocks


def test_bf16_which_onnxruntime_has_no_kernel_for(tmp_path):
    net, bf16 = Net(), onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16)
    proto = net.model(net.MatMul(net.input("x", ["n", 64], bf16), floats(64, 32).astype(bf16)))
    emery.quantize(proto, output=tmp_path / "q.onnx", weights="q4")
    x = floats(5, 64).astype(bf16)
    result, expected = (emery.load(m)(x).astype(np.float32) for m in (tmp_path / "q.onnx", proto))
    assert 0.01 < relative_error(result, expected) < MAX_ERRORS["q4"]


def test_shared_and_tied_weights(tmp_path):
    net = Net()
    table, square = net.constant(floats(50, 32), "table"), net.constant(floats(32, 32), "square")
    x = net.Gather(table, net.input("ids", ["n"], np.int64))
    halves = net.Cast(floats(32, 16).astype(np.float16), to=onnx.TensorProto.FLOAT)
    proto = net.model(
        *(net.MatMul(x, net.Transpose(table)), net.Gemm(x, net.Identity(table), transB=1)),
        *(net.MatMul(x, square), net.Gemm(x, square, transB=1), net.MatMul(x, halves)),
    )
    graph = check(proto, {"ids": np.arange(9)}, tmp_path / "q.onnx")
    assert [node.op_type for node in graph.node] == ["Gather", *["MatMulNBits"] * 5]
    assert len(graph.initializer) == 1 + 4 * 3  # The table stays for the Gather.


@pytest.mark.parametrize("condition", [True, False])
def test_the_branches_of_a_merged_decoder_share_their_weights(condition, tmp_path):
    net, branches = Net(), {}
    x, shared = net.input("x", ["n", 32]), net.constant(floats(32, 48))
    for seed, name in enumerate(("then_branch", "else_branch")):
        body = Net(label=name)
        own = body.Gemm(x, floats(32, 48, seed=seed + 1), floats(48))
        kept = body.Constant(value=numpy_helper.from_array(floats(9, 48, seed=seed)))
        branches[name] = body.graph(body.Sum(own, body.MatMul(x, shared), kept))
    proto = net.model(net.If(net.input("condition", [], bool), **branches))
    feeds = {"x": floats(9, 32), "condition": np.array(condition)}
    graph = check(proto, feeds, tmp_path / "q.onnx")
    assert len(graph.initializer) == 3 * 3
    assert [[t.dims for t in item.g.initializer] for item in graph.node[0].attribute] == [
        [[48]]
    ] * 2


def test_other_layers_are_left_alone(tmp_path):
    net, body = Net(), Net(label="body")
    x, shadowed = net.input("x", [32, 32]), net.constant(floats(32, 32), "w")
    body.input("i", [], np.int64)
    results = body.input("more", [], bool), body.MatMul(x, body.input(shadowed, [32, 32]))
    proto = net.model(
        net.Loop(2, None, x, body=body.graph(*results)),
        net.Gemm(x, shadowed, transA=1),
        net.MatMul(x, floats(2, 32, 32)),
        net.MatMul(x, floats(32, 2)),
        net.MatMul(x, floats(32, 32) * np.inf),
    )
    with pytest.raises(emery.UnsupportedOperatorError, match="no Gemm or MatMul"):
        emery.quantize(proto, output=tmp_path / "q.onnx", weights="q4")


def test_a_damaged_file(tmp_path):
    net = Net()
    proto = net.model(net.MatMul(net.input("x", ["n", 32]), floats(32, 32), name="layer", out="y"))
    damaged = proto.SerializeToString().replace(b"layer", b"l\xffyer")
    with pytest.raises(emery.ModelError, match="not UTF-8"):
        emery.quantize(damaged, output=tmp_path / "q.onnx", weights="q4")
    proto.graph.initializer[0].dims[:] = 32, 2
    with pytest.raises(emery.ModelError, match="holds 4096 bytes, but its shape needs 256"):
        emery.quantize(proto, output=tmp_path / "q.onnx", weights="q4")


def test_external_data_is_read_and_a_large_model_gets_its_own(tmp_path, monkeypatch):
    net = Net()
    rows = net.Gather(floats(50, 64), net.input("ids", ["n"], np.int64))
    nibbles = floats(64, 64).astype(onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.INT4))
    shifts = net.ReduceMean(net.DequantizeLinear(nibbles, 0.5), [0])
    proto = net.model(net.MatMul(net.Add(rows, shifts), floats(64, 40)))
    onnx.save(proto, source := tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    (folder := tmp_path / "out").mkdir()
    emery.quantize(source, output=folder / "one.onnx", weights="q4")
    monkeypatch.setattr(writing, "MAX_MESSAGE_BYTES", 1000)
    emery.quantize(source, output=folder / "two.onnx", weights="q4")
    assert {path.name for path in folder.iterdir()} == {"one.onnx", "two.onnx", "two.onnx.data"}
    feeds = {"ids": np.arange(7)}
    one, two = (onnxruntime_session(folder / f"{n}.onnx").run(None, feeds) for n in ("one", "two"))
    np.testing.assert_array_equal(one, two)
    assert relative_error(one[0], emery.load(source)(feeds["ids"])) < MAX_ERRORS["q4"]


def test_one_matrix_at_a_time_is_in_memory(tmp_path):
    net = Net()
    x = net.input("x", ["n", 256])
    for seed in range(64):
        x = net.MatMul(x, floats(256, 256, seed=seed))
    onnx.save(net.model(x), tmp_path / "m.onnx")
    tracemalloc.start()
    try:
        emery.quantize(tmp_path / "m.onnx", output=tmp_path / "q.onnx", weights="q8")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < (tmp_path / "q.onnx").stat().st_size / 2


def test_the_command_measures_the_error_and_honors_a_budget(emery, monkeypatch):
    invent_times(monkeypatch)
    net = Net()
    x = net.input("x", ["n", 32])
    minor = net.MatMul(x, floats(32, 32) / 100, name="minor")
    onnx.save(net.model(net.Add(minor, net.MatMul(x, floats(32, 32), name="major"))), "m.onnx")
    np.savez("samples.npz", x=floats(16, 32))
    line = "quantize m.onnx --weights q4 -o q.onnx"
    assert emery(line) == "Quantized 2 of 2 layers.\nSaved to q.onnx\n"
    unmeasured = Path("q.onnx").read_bytes()
    report = emery(f"{line} --samples samples.npz --json")
    assert 0.05 < report["error"] < MAX_ERRORS["q4"]
    assert Path("q.onnx").read_bytes() == unmeasured
    report = emery(f"{line} --samples samples.npz --max-error 0.01 --json")
    assert (report["quantized_layers"], report["sensitive_layers"]) == (["minor"], ["major"])
    with pytest.raises(SystemExit, match="cannot be kept within 1e-06"):
        emery(f"{line} --samples samples.npz --max-error 1e-6")
    emery("quantize m.onnx -o q.onnx", status=2)
    assert "--samples and --max-error, or --weights" in emery.errors


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weights": "q5"}, "unknown format of weights: 'q5'"),
        ({"weights": "q4", "max_error": 0.1}, "max_error needs samples"),
        ({"weights": "q4", "output": None}, "output must be the path"),
        ({"max_error": 0.1}, "int8 needs samples and max_error"),
    ],
)
def test_bad_requests(arguments, message, tmp_path):
    with pytest.raises(emery.Error, match=message):
        emery.quantize("unread.onnx", **{"output": tmp_path / "q.onnx"} | arguments)
