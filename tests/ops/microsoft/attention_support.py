"""A call of an attention operator, and the models that are made from it."""

from typing import NamedTuple

import numpy as np
import pytest
from onnx import helper

import emery
from tests.ops.microsoft.support import assert_refused, form_id, node_model, pairwise
from tests.support.net import assert_close, assert_native, floats, onnxruntime_session

f16, f32, i32, i64 = np.float16, np.float32, np.int32, np.int64


class Call(NamedTuple):
    """One node with its inputs. Those at the positions in `weights` are constants.

    `valid_rows` has, for outputs whose later rows are unspecified, a count for each sequence.
    """

    op_type: str
    inputs: list
    attributes: dict
    outputs: int = 1
    weights: tuple = ()
    tolerance: float = 1e-5
    valid_rows: tuple = ()
    varying: int = -1

    def changed(self, inputs=(), **attributes):
        """Return the call with other attributes, and the other inputs in a dict by position."""
        padded = self.inputs + [None] * (max(inputs, default=0) + 1 - len(self.inputs))
        changed = [dict(inputs).get(position, x) for position, x in enumerate(padded)]
        return self._replace(inputs=changed, attributes=self.attributes | attributes)

    def model(self, symbolic=False):
        """Return a model and its feeds. In a symbolic one, data has `varying` unknown axes."""
        proto, feeds = node_model(
            self.op_type, self.inputs, self.weights, self.outputs, **self.attributes
        )
        for item in proto.graph.input if symbolic else ():
            axes = item.type.tensor_type.shape.dim
            for axis in axes if feeds[item.name].dtype in (i32, i64) else axes[: self.varying]:
                axis.Clear()
        if self.outputs == 4:  # onnxruntime does not infer the dtype of the scores.
            code = helper.np_dtype_to_tensor_dtype(self.inputs[0].dtype)
            proto.graph.output[3].type.tensor_type.elem_type = code
        return proto, feeds

    def run(self):
        proto, feeds = self.model()
        return list(emery.load(proto, backend="reference").run(feeds).values())

    def run_onnxruntime(self):
        proto, feeds = self.model()
        return onnxruntime_session(proto).run(None, feeds)

    def specified(self, results):
        results = [x.copy() for x in results]
        for x, counts in zip(results, self.valid_rows, strict=False):
            for sequence, count in enumerate(counts):
                x[sequence, ..., count:, :] = 0
        return results

    def assert_agrees(self, backend="reference", expected=None):
        """Compare with onnxruntime: with static sizes unless compiled, and with symbolic ones."""
        expected = expected or self.run_onnxruntime()
        for symbolic in (False, True)[backend == "native" :]:
            proto, feeds = self.model(symbolic)
            model = emery.load(proto, backend=backend)
            results = self.specified(model.run(feeds).values())
            assert_close(results, self.specified(expected), self.tolerance)
        if backend == "native":
            assert_native(model)

    def assert_refused(self, cause):
        assert_refused(*self.model(), cause)

    def cast(self, dtype, keep=()):
        """Return the call with its floats in `dtype`, except those at the positions in `keep`."""
        inputs = [
            x.astype(dtype) if x is not None and x.dtype == f32 and position not in keep else x
            for position, x in enumerate(self.inputs)
        ]
        return self._replace(inputs=inputs, tolerance=5e-3) if dtype != f32 else self


def for_each_form(where=lambda **form: True, **choices):
    """Parametrize a test by forms in which every two choices meet. Most are left to slow runs."""
    forms = [
        pytest.param(form, id=form_id(form), marks=[pytest.mark.slow] * bool(index % 6))
        for index, form in enumerate(pairwise(where, **choices))
    ]
    return pytest.mark.parametrize("form", forms)


def integers(low, high, *shape, dtype=i32):
    """Return seeded integers from `low` up to, but excluding, `high`."""
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def rope_caches(rows, pairs):
    angles = floats(rows, pairs)
    return [np.cos(angles), np.sin(angles)]
