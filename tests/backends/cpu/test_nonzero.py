"""NonZero and Compress, whose results' sizes depend on data."""

import numpy as np
import pytest

from tests.support.net import Net, checker, floats


def mask(share, *shape):
    return np.random.default_rng(shape).random(shape) < share


def test_nonzero_around_the_ends_of_words_and_blocks():
    net = Net()
    check = checker(net.model(net.NonZero(net.input("x", ["n"], bool))))
    for size in (0, 1, 63, 64, 65, 4096, 4097, 100_003):
        for share in (0, 0.02, 1):
            check(mask(share, size))
    assert check(np.uint8([0, 2, 128] * 30).view(bool)).shape == (1, 60)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int16, np.int64])
def test_which_values_are_zero(dtype):
    net = Net()
    check = checker(net.model(net.NonZero(net.input("x", [70], dtype))))
    if np.dtype(dtype).kind == "f":
        values = [0, -0.0, np.nan, -np.inf, np.finfo(dtype).smallest_subnormal]
    else:
        values = [0, 0, 1, -1, np.iinfo(dtype).min]
    assert check(np.array(values * 14, dtype)).tolist() == [[n for n in range(70) if n % 5 > 1]]


@pytest.mark.parametrize("shape", [(), (0, 3), (3, 0), (4, 1, 50), ("a", "b", "c")])
def test_the_coordinates_on_each_axis(shape):
    net = Net()
    check = checker(net.model(net.NonZero(net.Transpose(net.input("x", shape, bool)))))
    for sizes in [(2, 0, 3), (1, 1, 1), (30, 7, 101)] if "a" in shape else [shape]:
        for share in (0, 0.4, 1):
            check(np.asarray(mask(share, *sizes)))


@pytest.mark.parametrize(("axis", "dtype"), [(None, np.uint8), (0, np.float32), (-1, np.float64)])
def test_compress_by_a_condition_of_any_length(axis, dtype):
    net = Net()
    x, keep = net.input("x", ["a", "b"], dtype), net.input("keep", ["k"], bool)
    check = checker(net.model(net.Abs(net.Compress(x, keep, axis=axis))), 0)
    for shape in [(0, 3), (3, 0), (1, 1), (70, 19)]:
        for length, share in [(0, 1), (2, 1), (70, 0), (70, 0.5), (2000, 0.5)]:
            check(np.abs(floats(*shape) * 9).astype(dtype), mask(share, length))


def test_a_detectors_selection_of_boxes():
    net = Net()
    scores, boxes = net.input("scores", ["n"]), net.input("boxes", ["n", 4])
    found = net.Transpose(net.NonZero(net.Greater(scores, 1.0)))
    kept = net.Gather(boxes, net.Squeeze(found, [1]))
    rescored = net.ScatterND(net.Neg(scores), found, net.GatherND(scores, found))
    check = checker(net.model(kept, rescored), 0)
    for count in (3000, 0, 2, 9000):
        check(floats(count), floats(count, 4))
