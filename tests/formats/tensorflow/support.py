"""Have TensorFlow write models, and compare its results with Emery's."""

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

import emery
from tests.support.net import assert_close

v1, raw = tf.compat.v1, tf.raw_ops
BACKENDS = ("native", "reference")


def specs(arrays, dynamic_axes=0):
    """Return the arrays' TensorSpecs. At rank 2 and up, the first `dynamic_axes` are unknown."""
    return [
        tf.TensorSpec(
            [None if axis < dynamic_axes and x.ndim > 1 else n for axis, n in enumerate(x.shape)],
            x.dtype,
            f"x{index}",
        )
        for index, x in enumerate(arrays)
    ]


def flatten(results):
    return [np.asarray(item) for item in tf.nest.flatten(results)]


def graph_of(function, signature):
    """Return a TensorFlow 2 GraphDef with its function library, and the names of its outputs."""
    concrete = tf.function(lambda *x: function(*x), autograph=False).get_concrete_function(
        *signature
    )
    return concrete.graph.as_graph_def(), [tensor.name for tensor in concrete.outputs]


def frozen(function, signature, lowered=True):
    """Return a frozen GraphDef and its outputs' names. `lowered` uses Switch and Merge."""
    concrete = tf.function(function, autograph=False).get_concrete_function(*signature)
    result = convert_variables_to_constants_v2(concrete, lower_control_flow=lowered)
    return result.graph.as_graph_def(), [tensor.name for tensor in result.outputs]


def assert_runs_like(source, outputs, expected_of, calls, tolerance=1e-5, **options):
    """Compare both backends with `expected_of` on each call, and return the native model."""
    models = [emery.load(source, outputs=outputs, backend=b, **options) for b in BACKENDS]
    for arrays in calls:
        expected = flatten(expected_of(*arrays))
        for model in models:
            feeds = {
                f"x{index}": x
                for index, x in enumerate(arrays)
                if any(i.name == f"x{index}" for i in model.inputs)
            }
            assert_close(list(model.run(feeds).values()), expected, tolerance)
    return models[0]


def in_session(build, signature):
    """Return a TensorFlow 1 GraphDef, its outputs' names, and a function that runs it."""
    v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default() as graph:
            inputs = [v1.placeholder(spec.dtype, spec.shape, spec.name) for spec in signature]
            outputs = [tf.identity(item) for item in tf.nest.flatten(build(*inputs))]
            start = v1.global_variables_initializer()
    finally:
        v1.enable_control_flow_v2()
    session = v1.Session(graph=graph)
    session.run(start)

    def run(*arrays):
        return session.run(outputs, dict(zip(inputs, arrays, strict=True)))

    return graph.as_graph_def(), [tensor.name for tensor in outputs], run


def op_types_in(graph):
    nodes = [*graph.node, *(node for item in graph.library.function for node in item.node_def)]
    return {node.op for node in nodes}
