"""Have TensorFlow write models, and compare its results with Emery's."""

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

import emery
from tests.support.net import assert_close

v1, raw = tf.compat.v1, tf.raw_ops
BACKENDS = ("native", "reference")


def specs(arrays, free_axes=0):
    """The first `free_axes` of each tensor that has more than one are left unknown."""
    return [
        tf.TensorSpec(
            [None if axis < free_axes and x.ndim > 1 else n for axis, n in enumerate(x.shape)],
            x.dtype,
            f"x{at}",
        )
        for at, x in enumerate(arrays)
    ]


def flat(results):
    return [np.asarray(item) for item in tf.nest.flatten(results)]


def graph_of(function, signature):
    """A TensorFlow 2 graph with its library, and the names of its outputs."""
    concrete = tf.function(lambda *x: function(*x), autograph=False).get_concrete_function(
        *signature
    )
    return concrete.graph.as_graph_def(), [tensor.name for tensor in concrete.outputs]


def frozen(function, signature, lowered=True):
    concrete = tf.function(function, autograph=False).get_concrete_function(*signature)
    result = convert_variables_to_constants_v2(concrete, lower_control_flow=lowered)
    return result.graph.as_graph_def(), [tensor.name for tensor in result.outputs]


def assert_runs_like(source, outputs, expected_of, calls, share=1e-5, **options):
    """Compiled and interpreted. Returns the compiled model."""
    models = [emery.load(source, outputs=outputs, backend=b, **options) for b in BACKENDS]
    for arrays in calls:
        expected = flat(expected_of(*arrays))
        for model in models:
            feeds = {
                f"x{at}": x
                for at, x in enumerate(arrays)
                if any(i.name == f"x{at}" for i in model.inputs)
            }
            assert_close(list(model.run(feeds).values()), expected, share)
    return models[0]


def in_session(build, signature):
    """A TensorFlow 1 graph, its outputs' names, and a function that runs it."""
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


def kinds_in(graph):
    nodes = [*graph.node, *(node for item in graph.library.function for node in item.node_def)]
    return {node.op for node in nodes}
