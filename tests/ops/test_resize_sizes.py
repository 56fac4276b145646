"""Resize by sizes and scales that are computed from data, and by ones that are too large."""

import tracemalloc

import numpy as np
import pytest

import emery
from tests.support.net import Net, assert_matches_onnxruntime, assert_native, floats


@pytest.mark.parametrize(
    "attributes",
    [
        {"mode": "nearest"},
        {"mode": "linear", "coordinate_transformation_mode": "pytorch_half_pixel"},
        {"mode": "linear", "antialias": 1},
    ],
)
def test_sizes_from_data_run_natively(attributes):
    net = Net()
    x = net.input("x", [1, 2, "h", "w"])
    sizes = net.Concat(net.Shape(x, end=2), net.input("size", [2], np.int64), axis=0)
    proto = net.model(net.Resize(x, None, None, sizes, **attributes))
    feeds = ({"x": floats(1, 2, 9, 14), "size": np.array(s)} for s in ([20, 5], [3, 33], [9, 14]))
    model = assert_matches_onnxruntime(proto, *feeds)
    assert_native(model)
    assert model(floats(1, 2, 9, 14), np.array([0, 3])).shape == (1, 2, 0, 3)
    with pytest.raises(emery.ExecutionError, match="-4, but must not be negative"):
        model(floats(1, 2, 9, 14), np.array([-4, 3]))


def test_the_constant_part_of_computed_scales_leaves_its_axes_alone():
    net = Net()
    x = net.input("x", [1, 2, "h", "w"])
    scale = net.Div(12.0, net.Cast(net.ReduceMin(net.Shape(x, start=2)), to=1))
    scales = net.Concat([1.0, 1.0], scale, scale, axis=0)
    proto = net.model(net.Resize(x, None, scales, mode="linear"))
    model = assert_matches_onnxruntime(
        proto, {"x": floats(1, 2, 8, 10)}, {"x": floats(1, 2, 32, 16)}
    )
    assert_native(model)
    assert model.outputs[0].shape[:2] == (1, 2)


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize("is_fed", [False, True])
@pytest.mark.parametrize(
    ("mode", "factors"), [("cubic", [1, 1e8]), ("nearest", [1e7, 1e4]), ("linear", [1e30, 1e30])]
)
def test_a_huge_resize_is_refused_before_its_tables_are_made(backend, is_fed, mode, factors):
    net, feeds = Net(), {"x": floats(1, 3000, 4, 4), "scales": np.float32([1, 1, *factors])}
    x = net.input("x", feeds["x"].shape)
    scales = net.input("scales", [4]) if is_fed else feeds.pop("scales")
    proto = net.model(net.Resize(x, None, scales, mode=mode))
    tracemalloc.start()
    try:
        with pytest.raises(emery.LimitError):
            emery.load(proto, backend=backend).run(feeds)
        assert tracemalloc.get_traced_memory()[1] < 2**27
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_antialiasing_makes_no_filter_for_an_empty_result(backend):
    net = Net()
    y = net.Resize(
        net.input("x", [1, 1, 4, 4]), None, net.input("s", [4]), mode="linear", antialias=1
    )
    model = net.load(y, backend=backend)
    assert model(floats(1, 1, 4, 4), np.float32([1, 1, 1, 1e-12])).shape == (1, 1, 4, 0)


def test_a_loop_resizes_each_mask_to_its_box_natively():
    net, body = Net(), Net(label="body")
    masks, boxes = net.input("masks", ["n", 1, 6, 6]), net.input("boxes", ["n", 2], np.int64)
    step, condition = body.input("step", [], np.int64), body.input("condition", [], bool)
    size, mask = body.Gather(boxes, step), body.Gather(masks, body.Reshape(step, [1]))
    resized = body.Resize(mask, None, None, body.Concat([1, 1], size, axis=0), mode="linear")
    pasted = body.Pad(resized, body.Concat([0] * 6, body.Sub([40, 40], size), axis=0))
    graph = body.graph(condition, body.Reshape(pasted, [40, 40]))
    proto = net.model(net.Loop(net.Gather(net.Shape(masks), 0), True, body=graph))
    feeds = {"masks": floats(3, 1, 6, 6), "boxes": np.array([[3, 40], [33, 1], [17, 18]])}
    assert_native(assert_matches_onnxruntime(proto, feeds))
