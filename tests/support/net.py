"""Build small ONNX models, and compare Emery's results with onnxruntime and the interpreter."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import emery
from tests.support.error_bounds import assert_within_bounds, error_bounds

DOMAINS = {
    "": ("", None),
    "ml": ("ai.onnx.ml", None),
    "ms": ("com.microsoft", 1),
    "training": ("ai.onnx.preview.training", 1),
    "local": ("local", 1),
}


class Net:
    """A builder of ONNX models, in which `net.Add(x, 1.5)` adds a node and returns its output.

    Arrays and numbers become initializers; Python floats are f32. A prefix selects another domain,
    as in `net.ml_Scaler` and `net.ms_Gelu`. A subgraph needs a `label` to keep its names unique.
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
    """Seeded f32 samples of the standard normal distribution."""
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def wide_range_floats(*shape, seed=0, exponents=(-12, 3)):
    """Seeded f32 values of either sign, with magnitudes log-uniform between two powers of ten."""
    rng = np.random.default_rng([seed, *shape])
    return (rng.choice([-1, 1], shape) * 10 ** rng.uniform(*exponents, shape)).astype(np.float32)


def small_integers(*shape, seed=0, dtype=np.float32):
    """Seeded integers from -3 to 3, whose sums of products are exact in f32."""
    return np.random.default_rng([seed, *shape]).integers(-3, 4, shape).astype(dtype)


def onnxruntime_session(model):
    """A session on one thread, without graph optimizations."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])


def assert_close(result, expected, tolerance=1e-5):
    """Assert equal types and shapes, and values within a tolerance.

    For tensors, the tolerance is a fraction of the largest finite value expected, so an error in a
    small element goes unseen. `assert_within_bounds` sees it.
    """
    if not isinstance(expected, np.ndarray | np.generic):
        assert type(result) is type(expected)
        if isinstance(expected, dict):
            assert result == pytest.approx(expected, abs=tolerance)
        for pair in zip(result, expected, strict=True) if isinstance(expected, list) else ():
            assert_close(*pair, tolerance)
        return
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind != "f" or not expected.size:
        np.testing.assert_array_equal(result, expected)
        return
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(result, expected, rtol=0, atol=tolerance * float(largest))


def assert_native(model):
    assert [step.name for step in model.steps if step.executor != "native"] == []


def assert_matches_onnxruntime(proto, *all_feeds, tolerance=1e-5):
    """Compare both backends with onnxruntime, and return the compiled model.

    Outputs that have per-element error bounds must be within those too.
    """
    session = onnxruntime_session(proto)
    models = [emery.load(proto, backend=backend) for backend in ("native", "reference")]
    for feeds in all_feeds:
        expected, bounds = session.run(None, feeds), error_bounds(proto, feeds)
        for model in models:
            results = model.run(feeds)
            assert_close(list(results.values()), expected, tolerance)
            assert_within_bounds(results, bounds)
    return models[0]


def compare_node(op_type, *inputs, opset=21, fed=1, outputs=1, tolerance=1e-5, **attributes):
    """Compare a model of one node with onnxruntime, as `assert_matches_onnxruntime` does.

    The node runs first with all inputs fed. Then only the first `fed` inputs are fed, with
    symbolic axes, and the rest are constants; that model is returned. With `fed=0` it runs once,
    on constants alone.
    """
    for count in (len(inputs), fed) if fed else (0,):
        net = Net(opset)
        feeds = {f"x{i}": np.asarray(x) for i, x in enumerate(inputs[:count]) if x is not None}
        for name, x in feeds.items():
            is_symbolic = count == fed and x.ndim > 1
            net.input(name, [None] * x.ndim if is_symbolic else x.shape, x.dtype)
        names = [f"x{i}" if f"x{i}" in feeds else x for i, x in enumerate(inputs)]
        results = getattr(net, op_type)(*names, outputs=outputs, **attributes)
        proto = net.model(*([results] if outputs == 1 else results))
        model = assert_matches_onnxruntime(proto, feeds, tolerance=tolerance)
    return model


def checker(proto, tolerance=1e-5, thread_counts=(1, 3), require_bounds=False):
    """Compile a model, and return a function that checks it on the given input arrays.

    The native results must match the interpreter's, be within any per-element error bounds, and be
    identical for all thread counts. With `require_bounds`, every nonempty output must have such
    bounds. The function returns the first output, and has the compiled model as its `model`.
    """
    reference = emery.load(proto, backend="reference")
    models = [emery.load(proto, threads=threads) for threads in thread_counts]
    assert_native(models[0])

    def check(*arrays):
        feeds = {item.name: array for item, array in zip(reference.inputs, arrays, strict=True)}
        first, *others = (model.run(feeds) for model in models)
        interpreted, bounds = reference.run(feeds), error_bounds(proto, feeds)
        for name, expected in interpreted.items():
            assert name in bounds or not (require_bounds and expected.size)
            assert_close(first[name], expected, tolerance)
            for other in others:
                np.testing.assert_array_equal(other[name], first[name])
        for results in (first, interpreted):
            assert_within_bounds(results, bounds)
        return next(iter(first.values()))

    check.model = models[0]
    return check
