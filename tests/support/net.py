"""Write small ONNX models, and compare Emery's results with its oracles'."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import emery


class Net:
    """`net.Add(x, 1.5)` adds a node. Arrays and numbers become initializers; floats are f32."""

    def __init__(self, opset=21):
        self.opset = opset
        self.inputs, self.nodes, self.initializers = [], [], []

    def input(self, name, shape, dtype=np.float32):
        code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.inputs.append(helper.make_tensor_value_info(name, code, shape))
        return name

    def constant(self, value, name=None):
        array = np.asarray(value)
        if array.dtype == np.float64 and not isinstance(value, np.ndarray | np.generic):
            array = array.astype(np.float32)
        name = name or f"constant{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(array, name))
        return name

    def __getattr__(self, op_type):
        def add(*inputs, outputs=1, out=None, name=None, **attributes):
            name = name or f"{op_type}{len(self.nodes)}"
            names = [
                x if isinstance(x, str) else "" if x is None else self.constant(x) for x in inputs
            ]
            results = [out] if out else [f"{name}:{i}" for i in range(outputs)]
            self.nodes.append(helper.make_node(op_type, names, results, name, **attributes))
            return results[0] if outputs == 1 else results

        return add

    def model(self, *outputs):
        declared = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(self.nodes, "test", self.inputs, declared, self.initializers)
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def load(self, *outputs, **options):
        return emery.load(self.model(*outputs), **options)


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def small_integers(*shape, seed=0, dtype=np.float32):
    """Sums of products of these are exact in f32."""
    return np.random.default_rng([seed, *shape]).integers(-3, 4, shape).astype(dtype)


def onnxruntime_session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])


def assert_close(result, expected, share=1e-5):
    """Equal in type and shape, and within `share` of the largest finite value expected."""
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(result, expected)
        return
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(result, expected, rtol=0, atol=share * float(largest))


def assert_native(model):
    assert [step.name for step in model.steps if step.executor != "native"] == []


def checker(proto, share=1e-5, thread_counts=(1, 3)):
    """A function of feeds: the native result must match the interpreter's, whatever the threads."""
    reference = emery.load(proto, backend="reference")
    models = [emery.load(proto, threads=threads) for threads in thread_counts]
    assert_native(models[0])

    def check(*arrays):
        feeds = {item.name: array for item, array in zip(reference.inputs, arrays, strict=True)}
        first, *others = (model.run(feeds) for model in models)
        for name, expected in reference.run(feeds).items():
            assert_close(first[name], expected, share)
            for other in others:
                np.testing.assert_array_equal(other[name], first[name])
        return next(iter(first.values()))

    check.model = models[0]
    return check
