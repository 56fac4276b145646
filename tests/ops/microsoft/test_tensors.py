"""onnxruntime's general operators on tensors."""

import numpy as np
import onnxruntime
import pytest

import emery
from tests.ops.microsoft.forms import EITHER, FormTable, call, optional
from tests.ops.microsoft.support import assert_refused, node_model
from tests.support.net import assert_close, floats, onnxruntime_session

f16, f32, f64, i32, i64 = np.float16, np.float32, np.float64, np.int32, np.int64
forms = FormTable()


def numbers(*shape, dtype):
    """Seeded elements of any dtype."""
    x = floats(*shape) * 9
    return np.asarray(np.asarray(x).astype(str) if dtype is object else x).astype(dtype)


@forms("SampleOp", shape=[(2, 3), ()])
def _sample_op(shape):
    return call(floats(*shape))


@forms("ExpandDims", shape=[(2, 3), (4,)], axis=[1, 0, -1, -2], dtype=[f32, i64, object])
def _expand_dims(shape, axis, dtype):
    return call(numbers(*shape, dtype=dtype), i32(axis))


@forms("GatherND", indices=[(3, 2), (1,), (2, 2, 3)], index_dtype=[i32, i64], dtype=[f32, object])
def _gather_nd(indices, index_dtype, dtype):
    return call(numbers(2, 3, 4, dtype=dtype), index_dtype(np.clip(floats(*indices) * 2, -2, 1)))


@forms("Trilu", shape=[(2, 3, 4), (4, 3)], k=[1, -1, 9, None], upper=[0, None], dtype=[f32, i64])
def _trilu(shape, k, upper, dtype):
    return call(numbers(*shape, dtype=dtype), k and i64(k), upper=upper)


@forms(
    "GridSample",
    mode=[None, "bilinear", "nearest", "bicubic"],
    padding_mode=[None, "border", "reflection"],
    align_corners=[0, 1],
)
def _grid_sample(**attributes):
    return call(floats(2, 3, 5, 4), floats(2, 3, 6, 2), **attributes)


@forms(
    "Pad",
    pads=[(0, 2, 1, 1), (1, -1, 0, 2)],
    pads_shape=[(4,), (1, 4)],
    mode=[None, "reflect", "edge"],
    value=[(1,), (), None],
)
def _pad(pads, pads_shape, mode, value):
    value = None if value is None else np.full(value, 1.5, f32)
    return call(floats(3, 5), i64(pads).reshape(pads_shape), value, mode=mode)


@forms(
    "Range",
    bounds=[(1, 9, 3), (2, 7), (5, -3, -2), (4, 1)],
    dtype=[i64, i32, np.int16, f32, f64],
    shape=[(), (1,)],
)
def _range(bounds, dtype, shape):
    return call(*(np.full(shape, bound, dtype) for bound in bounds))


@forms("Unique", length=[30, 1, 0])
def _unique(length):
    return call(np.round(floats(length) * 3), outputs=3)


@forms("UnfoldTensor", dim=[1, 0, None], size=[2, 4], step=[3, None], dtype=[f32, i64])
def _unfold_tensor(dtype, **attributes):
    return call(numbers(4, 9, 5, dtype=dtype), **attributes)


@forms("Inverse", shape=[(2, 3, 3), (1, 1), (0, 2, 2)], dtype=[f32, f64, f16], is_native=False)
def _inverse(shape, dtype):
    return call(dtype(floats(*shape) + 3 * np.eye(shape[-1])))


@forms("CDist", rows=[3, 1], dtype=[f32, f64], metric=["euclidean", "sqeuclidean", None])
def _cdist(rows, dtype, metric):
    return call(dtype(floats(rows, 4)), dtype(floats(5, 4)), metric=metric)


@forms(
    "ConvTransposeWithDynamicPads",
    rank=[2, 1],
    stride=[2, 1],
    dilation=[1, 2],
    group=[1, 2],
    bias=EITHER,
    auto_pad=[None, "SAME_UPPER", "VALID"],
)
def _conv_transpose(rank, stride, dilation, group, bias, auto_pad):
    return call(
        floats(2, 4, *[5] * rank),
        floats(4, 3, *[3] * rank),
        i64([1, 0, 2, 1][: 2 * rank]),
        optional(bias, floats(3 * group)),
        auto_pad=auto_pad,
        dilations=[dilation] * rank,
        group=group,
        kernel_shape=[3] * rank,
        output_padding=[stride - 1] * rank,
        strides=[stride] * rank,
    )


@forms(
    "CropAndResize",
    size=[(4, 7), (1, 3), (2, 1)],
    count=[5, 0],
    mode=[None, "nearest"],
    extrapolation_value=[-2.0, None],
    is_slow=True,
)
def _crop_and_resize(size, count, **attributes):
    """The boxes are whole, flipped, partly outside, on the edge, and not numbers."""
    boxes = [[0, 0, 1, 1], [0.9, 0.8, 0.1, 0.23], [-0.3, 0.4, 0.6, 1.2], [0.11, 0.37, 1, 1]]
    boxes = f32([*boxes, [np.nan, 0, 1, np.inf]])[:count]
    return call(floats(2, 3, 8, 12), boxes, i32([0, 1, 1, 0, 1][:count]), i32(size), **attributes)


@forms(
    "DynamicTimeWarping", shape=[(5, 9), (1, 7, 3), (1, 4), (4, 1)], ties=EITHER, is_native=False
)
def _dynamic_time_warping(shape, ties):
    return call(np.round(floats(*shape)) if ties else floats(*shape))


@forms.parametrize
def test_forms_agree_with_onnxruntime(operator):
    operator.check_all()


@pytest.mark.slow
@forms.parametrize
def test_compiled_forms_agree_with_onnxruntime(operator):
    operator.check_compiled()


@pytest.mark.parametrize("attributes", [{}, {"transA": 1, "transB": 1, "alpha": 0.5}], ids=str)
def test_a_sparse_matrix_is_fed_as_a_dense_one(attributes):
    a, b = np.maximum(floats(4, 4), 0), floats(4, 4, seed=1)
    proto, feeds = node_model("SparseToDenseMatMul", [a, b], **attributes)
    declared = proto.graph.input[0].type
    shape, code = declared.tensor_type.shape, declared.tensor_type.elem_type
    declared.CopyFrom(type(declared)(sparse_tensor_type={"elem_type": code, "shape": shape}))
    values, positions = a[a != 0], np.argwhere(a).copy()
    device = onnxruntime.OrtDevice.make("cpu", 0)
    sparse = onnxruntime.SparseTensor.sparse_coo_from_numpy(a.shape, values, positions, device)
    given = {
        "x0": onnxruntime.OrtValue.ort_value_from_sparse_tensor(sparse),
        "x1": onnxruntime.OrtValue.ortvalue_from_numpy(b),
    }
    (expected,) = onnxruntime_session(proto).run_with_ort_values(None, given)
    assert_close(emery.load(proto, backend="reference")(*feeds.values()), expected.numpy())


def test_a_singular_matrix_gives_nans_and_spares_its_batch():
    inverses = emery.functional.microsoft_inverse(f32([[[1, 2], [2, 4]], [[2, 0], [0, 4]]]))
    np.testing.assert_array_equal(inverses, [np.full((2, 2), np.nan), [[0.5, 0], [0, 0.25]]])


IMAGE, BOX = floats(1, 2, 4, 4), f32([[0, 0, 1, 1]])


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "cause"),
    [
        ("CropAndResize", [IMAGE, BOX, i32([-1]), i32([2, 2])], {}, "in image -1, but there are 1"),
        ("CropAndResize", [IMAGE, BOX, i32([0]), i32([2, 0])], {}, "a crop has the size 0"),
        ("CropAndResize", [IMAGE, BOX, i32([0]), i32([2, 2])], {"mode": "area"}, "'area'"),
        ("ConvTransposeWithDynamicPads", [IMAGE, floats(2, 1, 2, 2), i64([0, -1, 0, 0])], {}, "-1"),
        ("UnfoldTensor", [IMAGE], {"size": 5}, "axis 3 and of a window"),
        ("UnfoldTensor", [IMAGE], {"size": 2, "step": 0}, "step is 0"),
        ("Inverse", [BOX], {}, "rows and of columns"),
        ("DynamicTimeWarping", [IMAGE[0]], {}, "count of matrices"),
    ],
)
def test_refusals(op_type, inputs, attributes, cause):
    assert_refused(*node_model(op_type, inputs, **attributes), cause)
