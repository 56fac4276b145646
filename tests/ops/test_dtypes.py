"""Low-precision dtypes, sparse weights, and models stored in f16."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

import emery
from emery.base.dtypes import COMPLEX, HALF_FLOATS, STORAGE_ONLY, dtype_named
from tests.support.net import Net, assert_close, assert_native, floats


def onnx_type(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


@pytest.mark.parametrize("name", (STORAGE_ONLY | COMPLEX).names)
@pytest.mark.parametrize("raw", [False, True])
def test_weights_of_every_type_are_read_and_moved(name, raw):
    stored = np.array([1, 1, 1, 1, 1] if name == "f8e8m0" else [1, 0, 1, 1, 0]).astype(
        dtype_named(name)
    )
    net = Net(25)
    tensor = (
        numpy_helper.from_array(stored, "w")
        if raw
        else helper.make_tensor("w", onnx_type(stored.dtype), [5], stored)
    )
    net.initializers.append(tensor)
    x = net.input("x", ["n"], stored.dtype)
    model = net.load(net.Gather(net.Concat(x, "w", axis=0), [6, 0, 3, 5]))
    assert model(stored[:2]).tobytes() == stored[[4, 0, 1, 3]].tobytes()


@pytest.mark.parametrize("name", HALF_FLOATS.names)
def test_every_half_float_is_converted_as_numpy_does(target, name):
    half_floats = np.arange(2**16, dtype=np.uint16).view(dtype_named(name))
    with np.errstate(all="ignore"):
        exact = half_floats.astype(np.float32)
        # Each value, the midpoint between it and the next, and that midpoint's two neighbors.
        ties = (exact[:-1] / 2 + exact[1:] / 2)[np.abs(exact[1:]) > 1e-30]
        wide = np.concatenate(
            [exact, ties, *(np.nextafter(ties, side) for side in (-np.inf, np.inf))]
        )
        wide = np.append(wide, np.float32([65519.9, 65520, 1e9, -1e9, 2.0**-25, 3e38]))
        expected = wide.astype(half_floats.dtype).astype(np.float32)
    net = Net()
    up, down = net.input("up", ["n"], half_floats.dtype), net.input("down", ["m"])
    model = net.load(net.Cast(up, to=1), net.Cast(down, to=onnx_type(half_floats.dtype)))
    assert_native(model)
    widened, narrowed = model(half_floats, wide)
    np.testing.assert_array_equal(widened, exact)
    np.testing.assert_array_equal(narrowed.astype(np.float32), expected)


def small_network(dtype):
    def weights(*shape):
        return (floats(*shape) / 4).astype(np.float16).astype(dtype)

    net = Net()
    x = net.Relu(net.Conv(net.input("x", ["n", 3, 6, 6], dtype), weights(8, 3, 3, 3), weights(8)))
    x = net.Add(
        net.Transpose(net.Reshape(x, [0, 8, 16]), perm=[0, 2, 1]),
        net.Gather(weights(9, 8), [4] * 16),
    )
    large = net.Mul(x, np.array(512, dtype))  # Its squares overflow f16.
    centered = net.Sub(large, net.ReduceMean(large, [-1]))
    variance = net.ReduceMean(net.Pow(centered, np.array(2, dtype)), [-1])
    normal = net.Div(centered, net.Sqrt(net.Add(variance, np.array(2**-10, dtype))))
    return net.load(net.Softmax(net.MatMul(normal, weights(8, 5))))


def test_a_model_stored_in_f16_runs_on_the_f32_kernels():
    half = small_network(np.float16)
    full = small_network(np.float32)
    x = floats(2, 3, 6, 6).astype(np.float16)
    assert_native(half)
    assert [step.name for step in half.steps] == ["Cast", *(s.name for s in full.steps), "Cast"]
    assert_close(half(x), full(x.astype(np.float32)).astype(np.float16), 1e-3)


def test_a_cast_to_f16_in_the_file_still_rounds():
    net = Net()
    rounded = net.Cast(net.input("x", [1]), to=onnx_type(np.float16))
    assert net.load(net.Cast(net.Neg(rounded), to=1))([2049.0]).tolist() == [-2048]


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]], ids=["flat", "coordinates"])
def test_sparse_weights(indices):
    def sparse(name, positions):
        values = numpy_helper.from_array(np.float32([7, 9]), name)
        return helper.make_sparse_tensor(
            values, numpy_helper.from_array(np.int64(positions)), [2, 3]
        )

    net = Net()
    proto = net.model(
        net.Sum(net.input("x", [3]), "w", net.Constant(sparse_value=sparse("", indices)))
    )
    proto.graph.sparse_initializer.append(sparse("w", indices))
    assert emery.load(proto)([1.0, 1, 1]).tolist() == [[1, 15, 1], [1, 1, 19]]
    proto.graph.sparse_initializer[0].CopyFrom(sparse("w", np.add(indices, 2)))
    with pytest.raises(emery.ModelError, match=r"'w'.*outside its shape"):
        emery.load(proto)
