"""Fuzz targets. Each takes a folder, and returns a function that runs one damaged model."""

import contextlib
import copy
import functools
import math
import signal
import struct

import numpy as np
from google.protobuf import text_format
from onnx import TensorProto, helper, numpy_helper

import emery
from emery.formats.nnef.operators import CONVERTERS as NNEF_OPERATORS
from emery.formats.tensorflow.operators import CONVERTERS as TENSORFLOW_OPERATORS
from emery.formats.tensorflow.schema import GraphDef, SavedModel
from emery.formats.tensorflow.scope import SCOPE_CONVERTERS
from emery.ops import OPERATORS
from tests.formats import saved_models, test_nnef_files, test_tensorflow_files
from tests.formats.fuzzing import damage
from tests.support.net import Net, floats

_MAX_ELEMENTS = 100_000
_TENSORFLOW_WORDS = {"op": sorted([*TENSORFLOW_OPERATORS, *SCOPE_CONVERTERS, "Merge", "Exit"])}


class Timeout(BaseException):
    """Raised by the timer. It is a BaseException so that the code under test cannot catch it."""


def _feed(item):
    shape = [size if isinstance(size, int) else 2 for size in item.shape or ()]
    is_small = item.dtype is not None and math.prod(filter(None, shape)) <= _MAX_ELEMENTS
    return np.ones(shape, item.dtype) if is_small else None


def _load_and_run(source, rng, has_loops=False, **options):
    """Load and run a model, except where damage may legitimately make it huge or endless."""
    is_native = rng.random() < 0.1 and not has_loops
    model = emery.load(source, backend="native" if is_native else "reference", threads=1, **options)
    feeds = {item.name: _feed(item) for item in model.inputs}
    if any(feed is None for feed in feeds.values()):
        return "too large to feed"
    if not has_loops:
        model.run(feeds)
        return None
    signal.setitimer(signal.ITIMER_PROF, 0.3)
    with contextlib.suppress(Timeout):
        model.run(feeds)
        return None
    return "still looping"


def _serialize_damaged(message, rng, vocabulary):
    if rng.random() < 0.25:
        return damage.mutate_bytes(message.SerializeToString(deterministic=True), rng)
    message = copy.deepcopy(message)
    for _ in range(rng.choice([1, 1, 2, 3])):
        damage.mutate_message(message, rng, vocabulary)
    return message.SerializeToString(deterministic=True)


def _write(folder, files):
    for name, contents in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).unlink(missing_ok=True)  # An earlier model may still map it.
        (folder / name).write_bytes(contents)
    return folder


def _model_with_every_tensor_encoding():
    net = Net()
    outside = TensorProto(name="outside", data_type=TensorProto.FLOAT, dims=[3, 2])
    outside.data_location = TensorProto.EXTERNAL
    for key, value in {"location": "weights.bin", "offset": "4", "length": "24"}.items():
        outside.external_data.add(key=key, value=value)
    listed = helper.make_tensor("listed", TensorProto.INT4, [2], [1, -2])
    net.initializers += [outside, listed]
    values, indices = numpy_helper.from_array(floats(1), "sparse"), np.array([[0, 1]])
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(indices), [1, 2])
    y = net.Add(net.MatMul(net.input("x", ["n", 3]), "outside"), net.Cast("listed", to=1))
    y = net.Sum(y, "sparse", net.Constant(sparse_value=sparse))
    model = net.model(y, net.Identity(np.array(["a", "б"], object)))
    model.graph.sparse_initializer.append(sparse)
    model.metadata_props.add(key="author", value="someone")
    return model


def _model_with_subgraphs():
    net, inner, then, otherwise = Net(), Net(label="f"), Net(label="then"), Net(label="else")
    inner.LeakyRelu("a", out="b")
    inner.nodes[0].attribute.add(name="alpha", ref_attr_name="slope", type=1)
    opsets = [helper.make_opsetid("", 21)]
    net.functions.append(
        helper.make_function("local", "F", "a", "b", inner.nodes, opsets, ["slope"])
    )
    x = net.input("x", [2, "n"])
    chosen = net.If(
        net.input("flag", [], bool),
        then_branch=then.graph(then.local_F(x, slope=0.5)),
        else_branch=otherwise.graph(otherwise.Add(x, 1.0)),
    )
    body = Net(label="body")
    total = body.Add(body.input("total", []), body.ReduceSum(body.input("row", None), keepdims=0))
    scanned = net.Scan(0.0, chosen, body=body.graph(total), num_scan_inputs=1)
    return net.model(scanned, net.SequenceAt(net.SplitToSequence(chosen), 0))


def _model_of_an_old_opset():
    net = Net(opset=9)
    y = net.Conv(net.input("x", ["n", 2, 4, 4]), floats(2, 2, 3, 3), pads=[1] * 4)
    y = net.Upsample(net.MaxPool(y, kernel_shape=[2, 2]), [1.0, 1.0, 2.0, 2.0], mode="nearest")
    y = net.Pad(net.Slice(y, starts=[1], ends=[3], axes=[2]), pads=[0] * 7 + [1])
    return net.model(net.Softmax(net.Reshape(net.Clip(y, max=1.0), [0, -1])))


def onnx(folder):
    originals = [
        _model_with_every_tensor_encoding(),
        _model_with_subgraphs(),
        _model_of_an_old_opset(),
    ]
    words = {
        "op_type": sorted(name for name in OPERATORS if name.isidentifier() and name != "Loop"),
        "data_type": list(range(28)),
        "elem_type": list(range(28)),
        "value": ["../weights.bin", ".", "model.onnx", "-4", "9" * 30],
    }
    _write(folder, {"weights.bin": floats(7).tobytes()})

    def attempt(rng):
        _write(folder, {"model.onnx": _serialize_damaged(rng.choice(originals), rng, words)})
        return _load_and_run(folder / "model.onnx", rng)

    return attempt


def _graph_texts():
    return test_tensorflow_files.AFFINE, test_tensorflow_files.COUNTING


def _try_graph(graph, rng):
    contents = _serialize_damaged(graph, rng, _TENSORFLOW_WORDS)
    return _load_and_run(contents, rng, b"While" in contents or b"LoopCond" in contents)


def graph_def(_):
    originals = [text_format.Parse(text, GraphDef()) for text in _graph_texts()]
    return lambda rng: _try_graph(rng.choice(originals), rng)


def graph_def_text(_):
    def attempt(rng):
        text = damage.mutate_text(rng.choice(_graph_texts()), rng, _TENSORFLOW_WORDS["op"])
        return _load_and_run(text.encode(), rng, "LoopCond" in text)

    return attempt


def _try_saved_model(message, folder, rng):
    contents = _serialize_damaged(message, rng, _TENSORFLOW_WORDS)
    return _load_and_run(_write(folder, {"saved_model.pb": contents}), rng, b"While" in contents)


def saved_model(folder):
    _write(folder, saved_models.checkpoint_files(saved_models.VARIABLES))
    message = text_format.Parse(saved_models.TEXT, SavedModel())
    return functools.partial(_try_saved_model, message, folder)


def written_by_tensorflow(folder):
    """Fuzz the folder's GraphDefs, and its SavedModels, whose main files are named `original`."""
    graphs = [GraphDef.FromString(path.read_bytes()) for path in sorted(folder.glob("*.pb"))]
    saved = [
        (SavedModel.FromString(path.read_bytes()), path.parent)
        for path in sorted(folder.glob("*/original"))
    ]

    def attempt(rng):
        if rng.random() < 0.15:
            return _try_saved_model(*rng.choice(saved), rng)
        return _try_graph(rng.choice(graphs), rng)

    return attempt


def tflite(_):
    from tests.formats import test_tflite_files as files
    from tests.formats import test_tflite_more_operators as more
    from tests.formats import test_tflite_operators as operators
    from tests.formats import test_tflite_recurrent as recurrent
    from tests.formats.test_tflite_detection import post_process
    from tests.formats.test_tflite_weights import tied_embedding
    from tests.support.tflite import serialize_model

    cases = [operators.one_operator(*case.values[:4])[0] for case in operators.CASES + more.CASES]
    larger = [
        files.small_network(),
        files.accumulating_variable(),
        files.sparse_blocks(),
        files.nested_composites(),
    ]
    larger += [files.quantized_layer(), looping := files.branching()]
    larger += [post_process(), post_process(np.uint8, use_regular_nms=True)]

    larger += [tied_embedding()[0], tied_embedding("INT2", 0)[0]]
    layers = [build() for build in (recurrent.FLOAT_LAYERS | more.LARGER).values()]
    layers += [recurrent.lstm("UNI", "projection", np.int8, True, **recurrent.CLIPS)]

    def attempt(rng):
        lite = rng.choice(rng.choice([cases, larger, layers]))
        contents = None
        while contents is None and rng.random() < 0.75:
            damage.mutate_tables(model := copy.deepcopy(lite.model), rng)
            with contextlib.suppress(TypeError, AttributeError, OverflowError, struct.error):
                contents = serialize_model(model)  # Unless the field cannot hold it.
        contents = contents or damage.mutate_bytes(lite.to_bytes(), rng)
        return _load_and_run(contents, rng, lite is looping)

    return attempt


def tflite_custom_options(_):
    """Damage a FlexBuffers map, or the values in it."""
    from flatbuffers import flexbuffers

    from tests.formats.test_tflite_detection import OPTIONS, post_process

    values = [None, -1, 0, 7, 2**31 - 1, 2**40, 1e38, -math.inf, math.nan, True, "text", [1], {}]

    def attempt(rng):
        options = OPTIONS | {"use_regular_nms": rng.random() < 0.5, "detections_per_class": 3}
        if rng.random() < 0.4:
            custom = flexbuffers.Dumps(options | {rng.choice(list(options)): rng.choice(values)})
        else:
            # A map is read from its end, and most of the rest is the text of its keys.
            backwards = bytes(flexbuffers.Dumps(options))[::-1]
            custom = damage.mutate_bytes(backwards, rng, rng.choice([80, None]))[::-1]
        return _load_and_run(post_process(custom=custom).to_bytes(), rng)

    return attempt


_NNEF_WORDS = ["[]", "[n, -1]", "1.5", "'text'", "true", "(1, x)", "[[1], 2]", "x", "[x]", "-9"]
_NNEF_WORDS += ["x[0]", "[1]", "<", "==", "tract_core_shape_of(x)[1]"]


def _try_nnef(folder, text, rng):
    words = rng.choice([_NNEF_WORDS, sorted(NNEF_OPERATORS)])
    # Most damage goes to the last lines, where the operators are.
    after = rng.choice([0, text.index("\ngraph"), text.rfind("\n", 0, text.rfind(";"))])
    contents = damage.mutate_text(text, rng, words, after).encode()
    return _load_and_run(_write(folder, {"graph.nnef": contents}), rng)


def _standard_texts(folder):
    from tests.formats import test_nnef_operators as operators

    models = (operators.standard_model(folder, expression) for expression in operators.STANDARD)
    return [(path / "graph.nnef").read_text() for path in models]


def nnef_standard(folder):
    texts = _standard_texts(test_nnef_files.save(folder))
    texts += [test_nnef_files.STANDARD] * len(texts)
    return lambda rng: _try_nnef(folder, rng.choice(texts), rng)


def nnef_tract(folder):
    """Fuzz tract's dialect, and the standard operators without the checks of Khronos's parser."""
    from tests.formats import test_nnef_operators as operators
    from tests.support.nnef import written_by_tract

    texts = [test_nnef_files.TRACT_DIALECT, *_standard_texts(test_nnef_files.save(folder))]
    originals = [(folder, text.replace(";", "; \nextension tract_core;", 1)) for text in texts]

    @functools.cache
    def written(name):
        source = operators.onnx_model(functions[name], folder / "model.onnx")
        path = written_by_tract(source, folder / f"{written.cache_info().currsize}.nnef")
        return path, (path / "graph.nnef").read_text()

    functions = operators.READ_AND_WRITTEN | operators.ONLY_READ

    def attempt(rng):
        is_written = rng.random() < 0.5
        original = written(rng.choice(list(functions))) if is_written else rng.choice(originals)
        return _try_nnef(*original, rng)

    return attempt


def nnef_transformers(folder):
    """Fuzz tract's operators for language models, its subscripts, Q4_0 and KV caches."""
    from tests.formats import test_tract_dialect as dialect

    def text_of(path):
        return (path / "graph.nnef").read_text()

    texts = [text_of(dialect.expression_model(folder, item)) for item in dialect.EXPRESSIONS]
    texts += [
        text_of(dialect.write_model(folder, body, shape=[5, 64], variables=dialect.Q4_0_VARIABLES))
        for body in dialect.Q4_0_BODIES
    ]
    cache = "name = 'keys', axis = 0, datum_type = 'f32', past_sequence_shape = [p, n]"
    body = f"y = tract_transformers_dyn_kv_cache(x, {cache});"
    texts += [
        text_of(dialect.write_model(folder, body, shape=["p + s", "2 * n"], variables={}))
    ] * 4
    return lambda rng: _try_nnef(folder, rng.choice(texts), rng)


TARGETS = {
    target.__name__: target
    for target in (
        *(onnx, graph_def, graph_def_text, saved_model, written_by_tensorflow),
        *(tflite, tflite_custom_options, nnef_standard, nnef_tract, nnef_transformers),
    )
}
