"""ArgMax, ArgMin and TopK of contiguous rows that are short enough to be transposed."""

import numpy as np
import pytest

from tests.support.net import Net, checker
from tests.support.orderings import awkward


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int8])
def test_every_remainder_of_a_tile(dtype):
    net = Net()
    x = net.input("x", ["rows", "n"], dtype)
    last = net.ArgMin(x, axis=1, select_last_index=1)
    check = checker(net.model(net.ArgMax(x, axis=1), last, *net.TopK(x, [1], outputs=2)))
    for length in (*range(1, 12), 127, 128, 129):
        for rows in (32, 37):
            check(awkward(rows, length, dtype=dtype))


@pytest.mark.parametrize("length", [3, 22])
def test_rows_with_gaps_between_them(length):
    net = Net()
    x = net.Slice(net.input("x", [2, 48, 30]), [1, 30 - length], [48, 30], [1, 2])
    check = checker(net.model(net.ArgMax(x, axis=2), *net.TopK(x, [3], outputs=2)))
    check(awkward(2, 48, 30))
