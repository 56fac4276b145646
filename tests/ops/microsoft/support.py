"""Generate the forms of an operator, and compare each with onnxruntime, which defines it."""

import itertools
import random

import numpy as np
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as state

import emery
from tests.support.net import Net, assert_close, floats, onnxruntime_session

_ONNXRUNTIME_ERRORS = (
    *(state.Fail, state.InvalidArgument, state.InvalidGraph),
    *(state.NotImplemented, state.RuntimeException),
)


def quantized(*shape, dtype=np.uint8, span=255, seed=0):
    """Return random integers that span `span + 1` values, centered on zero if signed."""
    low = -span // 2 if np.dtype(dtype).kind == "i" else 0
    return np.random.default_rng([seed, *shape]).integers(low, low + span + 1, shape).astype(dtype)


def scales(*shape):
    return np.abs(floats(*shape)) / 50 + np.float32(0.01)


def pairwise(where=lambda **form: True, **choices):
    """Return few forms, as dicts, among which every two values that `where` allows together meet.

    The choice is seeded. Values must be hashable, so name an array's kind instead of giving it.
    """
    rng = random.Random(0)
    items = [[(name, value) for value in values] for name, values in choices.items()]
    drawn = dict.fromkeys(tuple(map(rng.choice, items)) for _ in range(999))
    candidates = [form for form in map(dict, drawn) if where(**form)]
    pairs = [set(itertools.combinations(form.items(), min(2, len(form)))) for form in candidates]
    uncovered, chosen = set().union(*pairs), []
    while uncovered:
        best = max(range(len(pairs)), key=lambda index: len(pairs[index] & uncovered))
        uncovered -= pairs[best]
        chosen.append(candidates[best])
    return chosen


def form_id(form):
    return ",".join(f"{name}={value}" for name, value in form.items())


def node_model(op_type, inputs, constant=(), outputs=1, opset=21, **attributes):
    """Return a model of one `com.microsoft` node, and its feeds. An input of None is left out.

    The inputs at the positions in `constant` are initializers; the others are fed.
    """
    net, feeds, names = Net(opset), {}, []
    for position, x in enumerate(inputs):
        if x is not None and position not in constant:
            feeds[f"x{position}"] = x = np.asarray(x)
            x = net.input(f"x{position}", x.shape, x.dtype)
        names.append(x)
    results = getattr(net, f"ms_{op_type}")(*names, outputs=outputs, **attributes)
    return net.model(*([results] if outputs == 1 else results)), feeds


def run_onnxruntime(proto, feeds):
    """Return onnxruntime's results, or None if it refuses the model or the feeds."""
    try:
        return onnxruntime_session(proto).run(None, feeds)
    except _ONNXRUNTIME_ERRORS:
        return None


def assert_agrees(proto, feeds, backends=("reference",), tolerance=1e-5):
    """Assert that onnxruntime runs the model, and that each backend gives the same results."""
    expected = onnxruntime_session(proto).run(None, feeds)
    for backend in backends:
        results = emery.load(proto, backend=backend).run(feeds)
        assert_close(list(results.values()), expected, tolerance)


def assert_refused(proto, feeds, cause):
    """Assert that loading or running the model fails with a message that matches `cause`."""
    with pytest.raises(emery.Error, match=cause):
        emery.load(proto, backend="reference").run(feeds)
