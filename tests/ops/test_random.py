"""Random operators: their distributions, and what a seed guarantees."""

import numpy as np
import pytest

import emery
from tests.support.net import Net


def noise_model(**options):
    """Make a model with two identical RandomNormalLike nodes."""
    net = Net()
    x = net.input("x", ["n"])
    return net.model(net.RandomNormalLike(x, **options), net.RandomNormalLike(x, **options))


def run_twice(proto, **options):
    """Load a model, and return the results of two runs."""
    model = emery.load(proto, **options)
    return np.array([model(np.zeros(8, np.float32)) for _ in range(2)])


def test_a_seed_makes_runs_reproducible_but_no_two_draws_equal():
    first = run_twice(noise_model(), seed=7)
    assert len(np.unique(first)) == first.size
    np.testing.assert_array_equal(run_twice(noise_model(), seed=7), first)
    np.testing.assert_array_equal(run_twice(noise_model(), seed=7, backend="reference"), first)
    for others in (
        run_twice(noise_model(), seed=8),
        run_twice(noise_model()),
        run_twice(noise_model()),
    ):
        assert not np.isin(others, first).any()


def test_a_nodes_own_seed_overrides_the_models():
    first = run_twice(noise_model(seed=1.5))
    np.testing.assert_array_equal(run_twice(noise_model(seed=1.5), seed=3), first)
    assert not np.isin(first[0], first[1]).any()
    assert not np.isin(run_twice(noise_model(seed=1.0)), first).any()


@pytest.mark.parametrize("seed", [-1, 1.5, "one"])
def test_a_bad_seed_is_refused(seed):
    with pytest.raises(emery.BackendError, match="seed"):
        emery.load(noise_model(), seed=seed)


def test_distributions_of_nodes_with_constant_inputs_which_must_not_fold():
    net, count = Net(), 40_000
    model = net.load(
        net.RandomNormal(shape=[count], mean=3.0, scale=2.0),
        net.RandomUniform(shape=[count], low=-1.0, high=5.0, dtype=11),
        net.Bernoulli(np.full(count, 0.2, np.float32), dtype=9),
        net.Multinomial(np.log(np.float32([[1, 3, 4], [9, 1e-30, 1]])), sample_size=count),
        net.Dropout(np.ones(count, np.float32), 0.75, np.array(True)),
        seed=0,
    )
    normal, uniform, coins, classes, dropped_out = model()
    assert (normal.mean(), normal.std()) == pytest.approx((3, 2), abs=0.05)
    assert (uniform.min(), uniform.mean(), uniform.max()) == pytest.approx((-1, 2, 5), abs=0.05)
    assert (uniform.dtype, coins.dtype, classes.dtype) == (np.float64, bool, np.int32)
    assert coins.mean() == pytest.approx(0.2, abs=0.01)
    frequencies = [np.bincount(row) / count for row in classes]
    np.testing.assert_allclose(frequencies, [[0.125, 0.375, 0.5], [0.9, 0, 0.1]], atol=0.01)
    assert (set(dropped_out.tolist()), dropped_out.mean()) == ({0, 4}, pytest.approx(1, abs=0.05))
    assert not np.array_equal(model()[0], normal)
