"""GridSample and DeformConv."""

import numpy as np
import pytest

import emery
from tests.support.net import Net, assert_native, checker, compare_node, floats

SPECIAL = np.float32([np.nan, np.inf, -np.inf, 1e30, -3e9, 5e6, -1, 1, 0, 0.5, -0.25, 3, -3])


def grid_with_special_points(*shape):
    grid = floats(*shape).ravel()
    rng = np.random.default_rng(0)
    grid[rng.choice(grid.size, grid.size // 3)] = rng.choice(SPECIAL, grid.size // 3)
    return grid.reshape(shape)


@pytest.mark.parametrize(
    ("mode", "padding_mode", "align_corners", "channels", "rank"),
    [
        ("linear", "zeros", 0, 19, 2),
        ("linear", "border", 1, 3, 2),
        ("linear", "reflection", 0, "c", 3),
        ("nearest", "zeros", 1, 1, 3),
        ("nearest", "reflection", 1, 16, 2),
        ("cubic", "zeros", 0, 2, 2),
        ("cubic", "border", 1, 5, 2),
        ("cubic", "reflection", 0, 2, 1),
    ],
)
def test_grid_sample(mode, padding_mode, align_corners, channels, rank):
    net = Net()
    x = net.input("x", ["n", channels, *"hwd"[:rank]])
    grid = net.input("grid", ["n", *"pqr"[:rank], rank])
    y = net.GridSample(x, grid, mode=mode, padding_mode=padding_mode, align_corners=align_corners)
    check, channels = checker(net.model(net.Neg(y))), 9 if channels == "c" else channels
    for image, points in [((1, 1, 1), (17, 1, 1)), ((4, 8, 3), (33, 5, 2)), ((5, 2, 2), (0, 3, 1))]:
        x = floats(2, channels, *image[:rank])
        check(x, floats(2, *points[:rank], rank))
        check(x, grid_with_special_points(2, *points[:rank], rank))


@pytest.mark.parametrize("channels", [1, 4])
def test_a_pixel_of_weight_zero_is_not_read(channels):
    net = Net()
    x = np.tile(np.float32([[np.inf, 2, np.nan]]), (1, channels, 1, 1))
    grid = np.float32([[[[0, 0], [9, 0], [-0.5, 0]]]])
    y = net.GridSample(net.input("x", x.shape), grid, align_corners=1)
    assert (checker(net.model(y))(x) == [2, 0, np.inf]).all()


def test_an_empty_image_is_all_padding():
    net = Net()
    y = net.GridSample(net.input("x", [1, 4, "h", 3]), floats(1, 2, 5, 2))
    result = checker(net.model(y))(floats(1, 4, 0, 3))
    assert result.shape == (1, 4, 2, 5) and not result.any()


def test_a_flow_warp_between_convolutions_stays_in_nhwc():
    net = Net()
    features = net.Conv(net.input("x", [1, 8, 9, 11]), floats(16, 8, 1, 1))
    flow = net.Transpose(net.Tanh(net.input("flow", [1, 2, 9, 11])), perm=[0, 2, 3, 1])
    y = net.Conv(net.Relu(net.ms_GridSample(features, flow, mode="bilinear")), floats(8, 16, 1, 1))
    check = checker(net.model(y))
    check(floats(1, 8, 9, 11), floats(1, 2, 9, 11))
    assert [step.name for step in check.model.steps].count("GridSample+Relu") == 1
    assert sum("copy" in step.name for step in check.model.steps) == 2  # The input and the output.


def test_deformable_attention_samples_strided_values_into_a_concat():
    net = Net()
    values = net.Transpose(net.input("values", [1, 26, 3, 8]), perm=[0, 2, 3, 1])
    levels = net.Split(net.Reshape(values, [3, 8, 26]), [20, 6], axis=2, outputs=2)
    grids = net.Split(net.input("grids", [3, 21, 4, 2]), [2, 2], axis=2, outputs=2)
    samples = [
        net.GridSample(net.Reshape(level, [3, 8, *shape]), grid)
        for level, shape, grid in zip(levels, [(4, 5), (2, 3)], grids, strict=True)
    ]
    y = net.ReduceSum(net.Concat(*samples, axis=3), [3])
    checker(net.model(y))(floats(1, 26, 3, 8), floats(3, 21, 4, 2))


def test_a_few_points_are_gathered_without_transposing_the_image():
    net = Net()
    y = net.GridSample(net.input("x", [2, 5, 20, 20]), net.input("grid", [2, 1, 3, 2]))
    check = checker(net.model(y))
    check(floats(2, 5, 20, 20), floats(2, 1, 3, 2))
    assert [step.name for step in check.model.steps] == ["GridSample"]


@pytest.mark.parametrize(
    ("weights", "offset_group", "has_mask", "attributes"),
    [
        ((7, 18, 3, 3), 1, True, {"pads": [1] * 4}),
        ((6, 4, 2, 3), 2, True, {"group": 3, "strides": [2, 1], "dilations": [1, 2]}),
        ((4, 1, 3), 4, False, {"group": 4, "pads": [2, 0]}),
    ],
)
def test_deformable_convolution(weights, offset_group, has_mask, attributes):
    net, rank = Net(), len(weights) - 2
    channels, taps = weights[1] * attributes.get("group", 1), int(np.prod(weights[2:]))
    x = net.input("x", ["n", channels, *"hw"[:rank]])
    offsets = net.input("offsets", ["n", offset_group * taps * rank, *"pq"[:rank]])
    mask = net.input("mask", ["n", offset_group * taps, *"pq"[:rank]]) if has_mask else None
    y = net.DeformConv(
        x,
        floats(*weights),
        offsets,
        floats(weights[0]),
        mask,
        offset_group=offset_group,
        **attributes,
    )
    check, plain = checker(net.model(y)), Net()
    convolution = plain.Conv(plain.input("x", [None] * (rank + 2)), floats(*weights), **attributes)
    convolve = plain.load(convolution, backend="reference")
    for batch, *image in [(2, 7, 9), (1, 2, 5), (0, 3, 6)]:
        x = floats(batch, channels, *image[:rank])
        pixels = convolve(x).shape[2:]
        offsets = grid_with_special_points(batch, offset_group * taps * rank, *pixels)
        check(x, offsets, *[floats(batch, offset_group * taps, *pixels)] * has_mask)


def test_deformable_convolution_with_computed_weights_matches_onnxruntime():
    inputs = floats(1, 4, 5, 6), floats(6, 2, 2, 2), floats(1, 16, 4, 5), floats(6)
    assert_native(compare_node("DeformConv", *inputs, group=2, offset_group=2))


def test_the_offset_groups_must_divide_the_channels():
    net = Net()
    x, offsets = net.input("x", [1, 3, 2, 2]), net.input("offsets", [1, 4, 2, 2])
    with pytest.raises(emery.DimensionMismatchError, match="multiple of offset_group"):
        net.load(net.DeformConv(x, floats(1, 3, 1, 1), offsets, offset_group=2))


def test_an_image_beyond_32_bit_offsets_is_refused():
    net = Net()
    image = net.Expand(net.input("x", [1, 1, 1, 1]), [1, 1, 1, 2**31])
    model = net.load(net.GridSample(image, floats(1, 1, 1, 2)))
    with pytest.raises(emery.LimitError, match="a sampled image spans"):
        model(floats(1, 1, 1, 1))
