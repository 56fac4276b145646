"""Seeded random graphs in int16, bf16 and int8. Even the smallest layers take those kernels."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import emery
from emery.base import tuning
from emery.base.target import has_bf16, has_fast_int16
from tests.models.test_random_graphs import RandomGraph
from tests.support.net import floats, small_integers

pytestmark = pytest.mark.usefixtures("debug_arena")
fewer_examples = settings(max_examples=settings().max_examples // 8)


@pytest.fixture(autouse=True)
def _no_layer_is_too_small(monkeypatch):
    for name in "INT16_QUANTIZING_COST", "INT16_SCALING_COST", "MIN_INT16_HEAD":
        monkeypatch.setattr(tuning, name, 0)
    for name in "MIN_LOW_PRECISION_K", "MIN_LOW_PRECISION_N":
        monkeypatch.setattr(tuning, name, 1)


class IntegerGraph(RandomGraph):
    """Products and the nodes that move data. On small integers, every precision is exact."""

    def __dir__(self):
        moving = "transpose reshape slice split concat gather repeat"
        return [f"add_{name}" for name in (*moving.split(), *["linear", "conv"] * 6)]

    def other_adders(self):
        return []

    def weights(self, *shape, scale=1):
        return small_integers(*shape, seed=self.random.randrange(1000))

    def add_linear(self, x):
        return self.bounded(super().add_linear(x))

    def add_conv(self, x):
        return self.bounded(super().add_conv(x))

    def bounded(self, y):
        return y and (self.net.Clip(y[0], -50.0, 50.0), y[1])


class SmoothGraph(IntegerGraph):
    """Those nodes on floats, with attention and normalizations, none of which amplifies errors."""

    def __dir__(self):
        return [*super().__dir__(), *["add_attention", "add_layer_norm", "add_silu"] * 3]

    weights = RandomGraph.weights

    def bounded(self, y):
        return y and (self.net.Tanh(y[0]), y[1])


def results(graph, make_input, threads, precision):
    """Pairs of what the precision gives and what the interpreter does, for each tensor."""
    proto = graph.net.model(*{t.name: None for t in graph.tensors[-3:]})
    models = (
        emery.load(proto, threads=threads, precision=precision),
        emery.load(proto, backend="reference"),
    )
    for batch in 0, 1, 3:
        feeds = {"x": make_input(batch, *graph.tensors[0].shape)}
        yield from zip(*(model.run(feeds).values() for model in models), strict=True)


def skip_unless_supported(target, precision):
    if not {"int16": has_fast_int16(target), "bf16": has_bf16(target)}.get(precision, True):
        pytest.skip(f"this instruction set lacks {precision}")


@pytest.mark.parametrize("precision", ["int16", "bf16"])
@fewer_examples
@given(seed=st.integers(0, 2**32), threads=st.integers(1, 4))
def test_small_integers_are_exact(target, precision, seed, threads):
    skip_unless_supported(target, precision)
    for result, expected in results(IntegerGraph(seed), small_integers, threads, precision):
        np.testing.assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize(("precision", "bound"), [("int16", 1e-3), ("bf16", 0.05), ("int8", 0.1)])
@fewer_examples
@given(seed=st.integers(0, 2**32), threads=st.integers(1, 4))
def test_floats_are_close(target, precision, bound, seed, threads):
    skip_unless_supported(target, precision)
    for result, expected in results(SmoothGraph(seed), floats, threads, precision):
        assert result.shape == expected.shape
        assert np.sum((result - expected) ** 2) <= bound**2 * np.sum(expected**2 + 1)
