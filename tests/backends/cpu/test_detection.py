"""RoiAlign and NonMaxSuppression, against the interpreter and onnxruntime."""

import numpy as np
import pytest

import emery
from tests.support.net import Net, assert_close, checker, floats, onnxruntime_session


def three_way_checker(proto):
    """Like `checker`, but the result must be onnxruntime's too."""
    check, session = checker(proto), onnxruntime_session(proto)

    def check_all(*arrays):
        feeds = {item.name: x for item, x in zip(proto.graph.input, arrays, strict=True)}
        assert_close(result := check(*arrays), session.run(None, feeds)[0])
        return result

    check_all.model = check.model
    return check_all


def roi_align(channels="c", is_nhwc=False, index_dtype=np.int64, **attributes):
    net = Net()
    x = net.input("x", ["n", "h", "w", channels] if is_nhwc else ["n", channels, "h", "w"])
    regions = net.input("rois", ["r", 4]), net.input("images", ["r"], index_dtype)
    x = net.Transpose(x, perm=[0, 3, 1, 2]) if is_nhwc else x
    y = net.RoiAlign(x, *regions, **{"output_height": 3, "output_width": 6} | attributes)
    return net.model(net.Transpose(y, perm=[0, 2, 3, 1]) if is_nhwc else y)


def regions(count, height, width):
    """Regions of every size, in and around two images. Some have samples on the borders."""
    rng = np.random.default_rng(count)
    starts = rng.uniform(-0.3, 1, (count, 2)) * (width, height)
    rois = np.hstack([starts, starts + rng.random((count, 2)) ** 2 * (width, height) * 1.5])
    rois[::2] = np.round(rois[::2])
    return rois.astype(np.float32), rng.integers(0, 2, count)


@pytest.mark.parametrize(
    "attributes",
    [
        {},
        {"mode": "max", "spatial_scale": 0.5},
        {"sampling_ratio": 2, "coordinate_transformation_mode": "output_half_pixel"},
    ],
    ids=str,
)
def test_roi_align_at_any_size(attributes):
    check = three_way_checker(roi_align(**attributes))
    for count, *shape in [
        (40, 17, 9, 35),
        (1, 145, 20, 7),
        (3, 20, 5, 200),
        (9, 1, 1, 1),
        (9, 15, 2, 1),
        (0, 3, 4, 4),
    ]:
        check(floats(2, *shape), *regions(count, *shape[1:]))


@pytest.mark.parametrize(("channels", "is_nhwc"), [(40, True), (3, True), (3, False)])
def test_roi_align_copies_neither_nhwc_nor_few_channels(channels, is_nhwc):
    check = three_way_checker(roi_align(channels, is_nhwc, sampling_ratio=3))
    check(
        floats(2, 11, 13, channels) if is_nhwc else floats(2, channels, 11, 13),
        *regions(20, 11, 13),
    )
    assert len(check.model.steps) == 1


@pytest.mark.parametrize("attributes", [{"mode": "max", "sampling_ratio": 3}, {}], ids=str)
def test_roi_align_of_swapped_corners_and_nan(attributes):
    check = checker(roi_align(index_dtype=np.int32, **attributes))
    x, (rois, images) = floats(2, 5, 12, 14), regions(30, 12, 14)
    x[:, 1, 5, 6] = np.nan
    rois[10:20], rois[20:] = rois[10:20, [2, 1, 0, 3]], rois[20:, [2, 3, 0, 1]]
    result = check(x, rois, images.astype(np.int32) - 1)
    assert 0 < np.isnan(result).mean() < 0.1


def test_roi_align_refuses_what_it_cannot_sample():
    x, model = floats(2, 3, 4, 4), emery.load(roi_align())
    for image, roi, index, error, message in [
        (x, [0, 0, 1, 1], 2, emery.ExecutionError, "index 2 is outside"),
        (x, [0, np.nan, 1, 1], 0, emery.ExecutionError, "not finite"),
        (x, [0, 0, np.inf, 1], 0, emery.ExecutionError, "not finite"),
        (x, [0, 0, 1e30, 1], 0, emery.LimitError, "samples across each bin"),
        (x[:, :, :0], [0, 0, 1, 1], 0, emery.ExecutionError, "empty image"),
    ]:
        with pytest.raises(error, match=message):
            model.run({"x": image, "rois": np.float32([roi]), "images": np.int64([index])})


def nms(fed=3, constants=(), **attributes):
    """A model that is fed the first `fed` of the operator's three limits."""
    net = Net()
    inputs = [net.input("boxes", ["n", "b", 4]), net.input("scores", ["n", "c", "b"])]
    limits = [("most", np.int64), ("iou", np.float32), ("score", np.float32)][:fed]
    inputs += [net.input(name, [1], dtype) for name, dtype in limits]
    return net.model(net.NonMaxSuppression(*inputs, *constants, **attributes))


def candidates(images, classes, count, step=1.0):
    """Boxes on a coarse grid and scores with few values, so that IoUs and scores tie.

    Some boxes are empty, and some have swapped corners or negative sizes.
    """
    rng = np.random.default_rng(count)
    boxes = rng.integers(-2, 9, (images, count, 4)) * step
    return np.float32(boxes), np.float32(rng.integers(-4, 12, (images, classes, count)) / 8)


@pytest.mark.parametrize("center_point_box", [0, 1])
def test_nms_selects_as_onnxruntime_does(center_point_box):
    check = three_way_checker(nms(center_point_box=center_point_box))
    for count in (0, 1, 15, 16, 17, 256, 257, 1000):
        for most, iou, score, step in [
            (2**63 - 1, 0.5, 0.25, 1),
            (17, 0, -9, 1),
            (300, 1 / 3, 0, 0.1),
            (40, 1, 1, 1),
            (-1, 0.5, 0, 1),
            (5, 0.5, np.nan, 1),
        ]:
            limits = np.int64([most]), np.float32([iou]), np.float32([score])
            check(*candidates(2, 2, count, step), *limits)
    for shape in [(0, 2, 5), (2, 0, 5)]:
        assert check(*candidates(*shape), *limits).shape == (0, 3)


def test_nms_without_thresholds():
    check = three_way_checker(nms(0, [[4]]))
    check(*candidates(1, 3, 50))
    apart = np.float32([[[i, 0, i + 1, 1] for i in range(4)]])
    assert check(apart, np.float32([[[-np.inf, -0.0, 0, np.inf]]]))[:, 2].tolist() == [3, 1, 2, 0]
    assert not three_way_checker(nms(0))(*candidates(1, 3, 50)).size


def test_nms_of_boxes_and_scores_that_are_not_finite():
    boxes, scores = candidates(1, 2, 200)
    boxes.flat[::7], boxes.flat[::11], boxes.flat[::13] = np.nan, np.inf, -3e38
    scores.flat[::5] = np.nan
    three_way_checker(nms(0, [[200], 0.3, -np.inf]))(boxes, scores)
    # With no threshold a NaN is a candidate, which onnxruntime ranks arbitrarily, and Emery last.
    selected = checker(nms(0, [[200], 1.0]))(boxes, scores)
    assert selected[160:200, 2].tolist() == [*range(0, 200, 5)]


def test_nms_of_transposed_operands():
    net = Net()
    rows = net.input("rows", [1, 90, 7])
    boxes, scores = net.Split(net.Transpose(rows, perm=[0, 2, 1]), [4, 3], axis=1, outputs=2)
    selected = net.NonMaxSuppression(net.Transpose(boxes, perm=[0, 2, 1]), scores, [20], 0.2, 0.1)
    assert len(three_way_checker(net.model(selected))(floats(1, 90, 7))) > 20


def test_nms_takes_an_iou_threshold_out_of_range():
    check, boxes = checker(nms(2)), np.float32([[[0, 0, 1, 1], [0, 0, 1, 1], [2, 2, 3, 3]]])
    for iou, expected in [(-0.1, [0]), (1.1, [0, 1, 2]), (np.nan, [0, 1, 2])]:
        selected = check(boxes, np.float32([[[3, 2, 1]]]), np.int64([3]), np.float32([iou]))
        assert selected[:, 2].tolist() == expected
