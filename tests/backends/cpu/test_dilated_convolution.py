"""Widely dilated convolutions, most of whose taps read only padding."""

import pytest

from tests.support.net import Net, checker, floats, small_integers


def atrous(net, shape, weights, dilation):
    x = net.input("x", shape)
    return net.Conv(x, weights, dilations=[dilation] * 2, pads=[dilation] * 4)


def test_register_tiles_skip_the_taps_that_read_only_padding():
    net = Net()
    y = atrous(net, ["n", 35, "h", "w"], small_integers(70, 35, 3, 3), 6)
    check = checker(net.model(y), tolerance=0)
    for shape in (1, 35, 1, 1), (2, 35, 5, 7), (1, 35, 12, 12), (3, 35, 13, 19):
        check(small_integers(*shape))


def test_a_tile_in_the_padding_skips_every_tap():
    net = Net()
    x = net.input("x", [1, 300, 2, 2])
    y = net.Conv(x, small_integers(20, 300, 1, 1), small_integers(20), pads=[9] * 4)
    checker(net.model(y), tolerance=0)(small_integers(1, 300, 2, 2))


@pytest.mark.parametrize(
    ("attributes", "taps"),
    [
        ({"dilations": [4, 5], "pads": [4, 5, 4, 5]}, 1),
        ({"dilations": [3, 5], "auto_pad": "SAME_UPPER"}, 3),
        ({"dilations": [4, 1], "pads": [8, 1, 0, 3], "strides": [1, 9]}, 2),
        ({"dilations": [9, 1], "pads": [1, 0, 14, 0]}, 6),
    ],
)
def test_taps_beyond_a_fixed_image_are_dropped(attributes, taps):
    net, x = Net(), small_integers(1, 4, 4, 5)
    y = net.Conv(net.input("x", x.shape), small_integers(8, 4, 3, 3), **attributes)
    check = checker(net.model(y), tolerance=0)
    outputs = check(x).size
    assert sum(step.flops for step in check.model.profile({"x": x}).steps) == outputs * 8 * taps


@pytest.mark.parametrize("size", [24, None])
@pytest.mark.parametrize(("dilation", "is_winograd"), [(2, True), (12, False)])
def test_winograd_is_not_chosen_where_it_would_compute_padding(size, dilation, is_winograd):
    net = Net()
    y = atrous(net, [1, 64, size, size], floats(64, 64, 3, 3), dilation)
    assert any("Winograd" in step.name for step in net.load(y).steps) == is_winograd
