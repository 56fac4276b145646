"""The groups of samples, and of trees, that a tree ensemble follows in lockstep."""

import numpy as np
import pytest

import emery
from tests.support.net import Net, assert_close, small_integers
from tests.support.trees import random_trees


@pytest.mark.parametrize("trees", [1, 11])
def test_a_sample_scores_the_same_in_any_batch(trees):
    net = Net()
    y = net.ml_TreeEnsembleRegressor(net.input("x", ["n", 4]), **random_trees(trees))
    model, x = net.load(y), small_integers(75, 4)
    x[::7, 1] = np.nan
    scores = model(x)
    assert_close(scores, emery.load(net.model(y), backend="reference")(x))
    for count in (0, 1, 7, 8, 9, 64):
        np.testing.assert_array_equal(model(x[:count]), scores[:count])
