"""Tables of the forms of operators, which must agree with onnxruntime and cover its schemas."""

import functools
from collections.abc import Callable
from itertools import starmap
from typing import NamedTuple

import numpy as np
import pytest
from onnx.helper import make_attribute
from onnxruntime.capi import onnxruntime_pybind11_state as state

import emery
from tests.ops.microsoft.support import form_id, node_model, pairwise, run_onnxruntime
from tests.support.net import assert_close, assert_native

MICROSOFT = "com.microsoft"
EITHER = [True, False]
WINDOWS = ["padded", "plain", "dilated", "same", "valid"]
_F16_TOLERANCE = 2e-3  # Two units in the last place. onnxruntime rounds some intermediates too.


@functools.cache
def schemas(domain=MICROSOFT):
    """Return the first version of each of onnxruntime's schemas in a domain, by name."""
    newest_first = sorted(state.get_all_operator_schema(), key=lambda item: -item.since_version)
    return {schema.name: schema for schema in newest_first if schema.domain == domain}


class Call(NamedTuple):
    inputs: tuple
    outputs: int
    attributes: dict


def call(*inputs, outputs=1, **attributes):
    """Describe a node. An input or attribute of None is left out."""
    return Call(inputs, outputs, {k: v for k, v in attributes.items() if v is not None})


def optional(is_present, value):
    return value if is_present else None


def window_attributes(kind, rank):
    """The attributes of a window of size 3, for a convolution or a pooling."""
    return {"kernel_shape": [3] * rank} | {
        "plain": {},
        "padded": {"pads": [1] * rank + [2] * rank, "strides": [2] * rank},
        "dilated": {"dilations": [2] * rank},
        "valid": {"auto_pad": "VALID", "strides": [2] * rank},
        "same": {"auto_pad": "SAME_LOWER", "strides": [2] * rank},
    }[kind]


class OperatorForms(NamedTuple):
    """The forms of one operator: `make` returns the call for one value of each of the `choices`.

    Integer results may differ by `levels`, where onnxruntime approximates a function or rounds its
    ties another way. `untested` names what its schema has and its CPU kernel lacks.
    """

    op_type: str
    make: Callable
    choices: dict
    domain: str = MICROSOFT
    opset: int = 21
    tolerance: float = 1e-5
    levels: int = 0
    untested: tuple = ()
    is_native: bool = True
    is_slow: bool = False

    def model(self, node, constant=(), is_symbolic=False):
        """Return a call's model and feeds. With `is_symbolic`, the first input's sizes are open."""
        proto, feeds = node_model(self.op_type, node.inputs, constant, node.outputs, self.opset)
        proto.graph.node[0].domain = self.domain
        proto.graph.node[0].attribute.extend(starmap(make_attribute, node.attributes.items()))
        for item in proto.graph.input[:1] if is_symbolic else ():
            for axis in item.type.tensor_type.shape.dim:
                axis.Clear()
        return proto, feeds

    def compare(self, node, results, expected):
        has_halves = any(x is not None and x.dtype == np.float16 for x in node.inputs)
        for result, wanted in zip(results.values(), expected, strict=True):
            if self.levels and wanted.dtype.kind in "iu":
                assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape)
                np.testing.assert_allclose(result.astype(int), wanted, rtol=0, atol=self.levels)
            else:
                is_half = has_halves or wanted.dtype == np.float16
                assert_close(result, wanted, _F16_TOLERANCE if is_half else self.tolerance)

    def check(self, form, backend, has_weights):
        """Compare one form with onnxruntime. Return its model, or None if onnxruntime refuses it.

        With `has_weights`, the first input has symbolic sizes and the others are constants.
        """
        node = self.make(**form)
        proto, feeds = self.model(
            node, range(1, len(node.inputs)) if has_weights else (), has_weights
        )
        if (expected := run_onnxruntime(proto, feeds)) is None:
            return None
        try:
            model = emery.load(proto, backend=backend)
            self.compare(node, model.run(feeds), expected)
        except Exception as error:
            error.add_note(f"in the form {form_id(form)}")
            raise
        return model

    def check_all(self):
        """Check the interpreter on forms in which each two choices meet. They cover the schema."""
        forms = enumerate(pairwise(**self.choices))
        agreed = [form for index, form in forms if self.check(form, "reference", index % 2 == 0)]
        for name, values in self.choices.items():
            assert {form[name] for form in agreed} == set(values)
        schema, used = schemas(self.domain)[self.op_type], set(self.untested)
        for inputs, outputs, attributes in (self.make(**form) for form in agreed):
            given = (item for item, x in zip(schema.inputs, inputs, strict=False) if x is not None)
            used |= {*attributes, *(item.name for item in (*given, *schema.outputs[:outputs]))}
        assert used >= {*schema.attributes, *(x.name for x in (*schema.inputs, *schema.outputs))}

    def check_compiled(self):
        """Check the native backend on the form that has the first of each choice."""
        form = {name: values[0] for name, values in self.choices.items()}
        model = self.check(form, "native", has_weights=True)
        assert model
        if self.is_native:
            assert_native(model)


class FormTable(list):
    """The `OperatorForms` of a test module. Calling it gives the decorator that adds some."""

    def __call__(self, op_types, **arguments):
        """Arguments that are lists are choices; the others are fields of `OperatorForms`."""
        choices = {name: item for name, item in arguments.items() if isinstance(item, list)}
        options = {name: item for name, item in arguments.items() if name not in choices}

        def add(make):
            self.extend(OperatorForms(name, make, choices, **options) for name in op_types.split())
            return make

        return add

    def parametrize(self, test):
        cases = [pytest.param(x, id=x.op_type, marks=[pytest.mark.slow] * x.is_slow) for x in self]
        return pytest.mark.parametrize("operator", cases)(test)
