"""DFT and STFT, for each kind of length and layout, against the interpreter."""

import numpy as np
import pytest

import emery
from tests.support.net import Net, checker, floats


def dft_checker(shape, length=None, axis=None, dtype=np.float32, **attributes):
    net = Net()
    y = net.DFT(net.input("x", shape, dtype), length, axis, **attributes)
    return checker(net.model(y), tolerance=2e-6 if dtype == np.float32 else 1e-14)


# Unrolled radices, other small primes, a large prime, and lengths that take two kernels.
@pytest.mark.parametrize(
    ("length", "parts"), [(1, 2), (2, 1), (120, 2), (7 * 7 * 11, 1), (134, 2), (5000, 1), (2053, 2)]
)
def test_lengths(length, parts):
    check = dft_checker(["n", length, parts], onesided=int(parts == 1))
    for rows in (0, 1, 17):
        check(floats(rows, length, parts))


@pytest.mark.parametrize(("length", "onesided"), [(20, 1), (21, 0), (67, 1), (4100, 1)])
def test_inverses_that_pad_or_crop_an_inner_axis(length, onesided):
    check = dft_checker([2, "t", "n", 2], length, 1, inverse=1, onesided=onesided)
    for count, columns in [(0, 1), (9, 3), (length + 1, 16), (length // 2 + 1, 19)]:
        check(floats(2, count, columns, 2))


def test_f64():
    dft_checker([1, 301, 1], dtype=np.float64, inverse=1)(floats(1, 301, 1).astype("f8"))


@pytest.mark.parametrize("attributes", [{"onesided": 1}, {"inverse": 1, "onesided": 1}])
def test_a_symbolic_length(attributes):
    parts = len(attributes)
    check = dft_checker(["n", "t", parts], **attributes)
    for rows, length in [(3, 2), (1, 400), (17, 68), (2, 67), (0, 67), (1, 5000), (5, 9)]:
        check(floats(rows, length, parts))
    with pytest.raises(emery.Error):
        check.model(floats(1, parts - 1, parts))


def test_a_symbolic_length_of_one_signal():
    check = dft_checker([1, "t", 2], inverse=1)
    for length in (1, 256, 257, 2 * 3 * 61, 61 * 61, 2 * 67, 2**15, 5):
        check(floats(1, length, 2))


@pytest.mark.parametrize(("length", "parts"), [(400, 1), (16, 2), (67, 1)])
def test_stft(length, parts):
    net = Net()
    x = net.input("x", ["n", "t", parts])
    check = checker(net.model(net.STFT(x, 7, floats(length), onesided=int(parts == 1))), 2e-6)
    for batch, extra in [(0, 5), (1, 0), (3, 76)]:
        check(floats(batch, length + extra, parts))


def test_a_frame_is_not_affected_by_the_others():
    net, x = Net(), floats(1, 320, 1)
    model = net.load(net.STFT(net.input("x", x.shape), 32, None, 32))
    clean = model(x)
    x[0, 40], x[0, 100] = np.nan, 1e30
    spoiled = model(x)
    np.testing.assert_array_equal(np.delete(spoiled, [1, 3], 1), np.delete(clean, [1, 3], 1))
    assert np.isnan(spoiled[0, 1, :, 0]).all()
    ends = clean[:, :, [0, -1], 1]  # The first and the last bin are real.
    assert not ends.any()
    assert not np.signbit(ends).any()


@pytest.mark.parametrize("length", [2**35, 2**35 + 53, 2**50])
def test_a_length_that_outgrows_memory_is_refused(length):
    net = Net()
    with pytest.raises(emery.LimitError):
        net.load(net.DFT(net.input("x", [1, 8, 1]), length))(floats(1, 8, 1))
