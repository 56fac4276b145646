"""Write small ONNX models, and compare Emery's results with its oracles'."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import emery

DOMAINS = {
    "": ("", None),
    "ml": ("ai.onnx.ml", None),
    "ms": ("com.microsoft", 1),
    "training": ("ai.onnx.preview.training", 1),
    "local": ("local", 1),
}


class Net:
    """`net.Add(x, 1.5)` adds a node. Arrays and numbers become initializers; floats are f32.

    `net.ml_Scaler` and `net.ms_Gelu` are in other domains. A subgraph needs a `label` of its own.
    """

    def __init__(self, opset=21, label="", ml_opset=3):
        self.opset, self.label, self.ml_opset, self.functions = opset, label, ml_opset, []
        self.inputs, self.nodes, self.initializers = [], [], []

    def input(self, name, shape, dtype=np.float32):
        code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.inputs.append(helper.make_tensor_value_info(name, code, shape))
        return name

    def constant(self, value, name=None):
        array = np.asarray(value)
        if array.dtype == np.float64 and not isinstance(value, np.ndarray | np.generic):
            array = array.astype(np.float32)
        name = name or f"{self.label}constant{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(array, name))
        return name

    def __getattr__(self, op_type):
        prefix, _, op_type = op_type.rpartition("_")

        def add(*inputs, outputs=1, out=None, name=None, **attributes):
            attributes.setdefault("domain", DOMAINS[prefix][0])
            name = name or f"{self.label}{op_type}{len(self.nodes)}"
            names = [
                x if isinstance(x, str) else "" if x is None else self.constant(x) for x in inputs
            ]
            results = [out] if out else [f"{name}:{i}" for i in range(outputs)]
            self.nodes.append(helper.make_node(op_type, names, results, name, **attributes))
            return results[0] if outputs == 1 else results

        return add

    def graph(self, *outputs):
        declared = [onnx.ValueInfoProto(name=name) for name in outputs]
        return helper.make_graph(self.nodes, "test", self.inputs, declared, self.initializers)

    def model(self, *outputs):
        versions = dict(DOMAINS.values()) | {"": self.opset, "ai.onnx.ml": self.ml_opset}
        opsets = [helper.make_opsetid(*item) for item in versions.items()]
        return helper.make_model(
            self.graph(*outputs), opset_imports=opsets, ir_version=10, functions=self.functions
        )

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
    if not isinstance(expected, np.ndarray | np.generic):
        assert type(result) is type(expected)
        if isinstance(expected, dict):
            assert result == pytest.approx(expected, abs=share)
        for pair in zip(result, expected, strict=True) if isinstance(expected, list) else ():
            assert_close(*pair, share)
        return
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind != "f" or not expected.size:
        np.testing.assert_array_equal(result, expected)
        return
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(result, expected, rtol=0, atol=share * float(largest))


def assert_native(model):
    assert [step.name for step in model.steps if step.executor != "native"] == []


def assert_matches_onnxruntime(proto, *all_feeds, share=1e-5):
    """Compiled and interpreted. Returns the compiled model."""
    peer = onnxruntime_session(proto)
    models = [emery.load(proto, backend=backend) for backend in ("native", "reference")]
    for feeds in all_feeds:
        expected = peer.run(None, feeds)
        for model in models:
            assert_close(list(model.run(feeds).values()), expected, share)
    return models[0]


def compare_node(op_type, *inputs, opset=21, fed=1, outputs=1, share=1e-5, **attributes):
    """One node against onnxruntime: with all inputs fed, and with only the first `fed`, whose
    axes are then symbolic. With `fed=0` all are stored. Returns the second model."""
    for count in (len(inputs), fed) if fed else (0,):
        net = Net(opset)
        feeds = {f"x{at}": np.asarray(x) for at, x in enumerate(inputs[:count]) if x is not None}
        for name, x in feeds.items():
            is_symbolic = count == fed and x.ndim > 1
            net.input(name, [None] * x.ndim if is_symbolic else x.shape, x.dtype)
        names = [f"x{at}" if f"x{at}" in feeds else x for at, x in enumerate(inputs)]
        results = getattr(net, op_type)(*names, outputs=outputs, **attributes)
        proto = net.model(*([results] if outputs == 1 else results))
        model = assert_matches_onnxruntime(proto, feeds, share=share)
    return model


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
