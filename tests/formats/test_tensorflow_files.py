"""GraphDefs written as text, without TensorFlow: tensor names, and unusual or invalid files."""

import re
import sys

import numpy as np
import pytest
from google.protobuf import text_format

import emery
from emery.formats.tensorflow.operators import CONVERTERS
from emery.formats.tensorflow.schema import GraphDef, parse
from emery.formats.tensorflow.scope import SCOPE_CONVERTERS
from tests.support.net import assert_close, assert_native, floats
from tests.support.process import ROOT

X = np.float32([1, -2, 3])
LIBRARY = "library {", "}"


def node(name, op_type, *inputs, key="node", **attributes):
    listed = "".join(f' input: "{item}"' for item in inputs)
    given = "".join(f' attr {{ key: "{k}" value {{ {v} }} }}' for k, v in attributes.items())
    return f'{key} {{\n  name: "{name}" op: "{op_type}"{listed}{given}\n}}\n'


def shape(*sizes):
    return "".join(f" dim {{ size: {size} }}" for size in sizes)


def placeholder(name, *sizes, dtype="DT_FLOAT"):
    axes = "unknown_rank: true" if sizes == (None,) else shape(*sizes)
    return node(name, "Placeholder", dtype=f"type: {dtype}", shape=f"shape {{ {axes} }}")


def constant(name, values, *sizes, control_inputs=()):
    dtype, field = (
        ("DT_FLOAT", "float_val") if isinstance(values[0], float) else ("DT_INT32", "int_val")
    )
    tensor = f"tensor {{ dtype: {dtype} tensor_shape {{ {shape(*sizes)} }} {field}: {values} }}"
    return node(name, "Const", *control_inputs, value=tensor, dtype=f"type: {dtype}")


def function(name, body, result):
    signature = f'name: "{name}" input_arg {{ name: "x" }} output_arg {{ name: "y" }}'
    return f'function {{ signature {{ {signature} }} {body} ret {{ key: "y" value: "{result}" }} }}'


def load(*parts, **options):
    return emery.load("".join(parts).encode(), **options)


def binary(text):
    return text_format.Parse(text, GraphDef()).SerializeToString()


AFFINE = (
    node("y", "AddV2", "scaled:0", "offset")  # Before its producers.
    + placeholder("x", -1)
    + constant("two", [2.0], 1)
    + node("scaled", "Mul", "x", "two", T="type: DT_FLOAT")
    + constant("usual", [10.0, 20.0], 3)
    + node(
        "offset",
        "PlaceholderWithDefault",
        "usual",
        dtype="type: DT_FLOAT",
        shape=f"shape {{ {shape(3)} }}",
    )
)
COUNTING = (
    placeholder("x", 3)
    + constant("zero", [0])
    + "".join(
        node(f"enter{n}", "Enter", start, frame_name='s: "loop"')
        + node(f"merge{n}", "Merge", f"enter{n}", f"next{n}")
        + node(f"switch{n}", "Switch", f"merge{n}", "goes")
        + node(f"next{n}", "NextIteration", f"step{n}")
        for n, start in enumerate(["zero", "x"])
    )
    + constant("three", [3], control_inputs=["^merge0"])
    + constant("one", [1], control_inputs=["^merge0"])
    + node("below", "Less", "merge0", "three")
    + node("goes", "LoopCond", "below")
    + node("step0", "Add", "switch0:1", "one")
    + node("second", "Equal", "step0", "one")
    + node("fork", "Switch", "switch1:1", "second")
    + node("negated", "Neg", "fork:1")
    + node("doubled", "twice", "fork")
    + node("step1", "Merge", "negated", "doubled")
    + node("y", "Exit", "switch1")
    + function("twice", node("sum", "Add", "x", "x", key="node_def"), "sum:z:0").join(LIBRARY)
)


def test_names_with_and_without_a_port():
    model = load(AFFINE)
    assert [item.name for item in (*model.inputs, *model.outputs)] == ["x", "y"]
    assert model(X).tolist() == [12, 16, 26]
    results = model.run({"x:0": X, "offset:0": X}, ["y:0", "scaled", "y"])
    assert {k: v.tolist() for k, v in results.items()} == {
        "y:0": [3, -6, 9],
        "scaled": [2, -4, 6],
        "y": [3, -6, 9],
    }
    assert load(AFFINE, inputs={"x:0": "3"}, outputs=["y:0"]).run({"x": X})["y:0"][0] == 12
    assert model.bind({"x:0": [3]}).get_variable_dims("y") == (3,)
    with pytest.raises(emery.VariableNotFoundError, match="given twice"):
        model.run({"x": X, "x:0": X})
    with pytest.raises(emery.VariableNotFoundError, match="did you mean 'scaled'"):
        model.run({"x": X}, ["scale:0"])
    with pytest.raises(emery.ModelError, match="has no output 1"):
        model.run({"x": X}, ["scaled:1"])


def test_any_tensor_can_be_made_an_input():
    model = load(AFFINE.replace('"Mul"', '"DecodeJpeg"'), inputs={"scaled:0": "3"})
    assert [item.name for item in model.inputs] == ["scaled"]
    assert model(X).tolist() == [11, 18, 23]


@pytest.mark.parametrize(
    "saved",
    [
        binary,
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: f"\n\n# Ein Graph für Tests\n{text}".encode(),
        lambda text: text.replace("node {", "node: {").rstrip().encode(),
    ],
)
def test_binary_and_text_encodings(saved, tmp_path):
    (tmp_path / "graph.onnx").write_bytes(saved(COUNTING))
    model = emery.load(tmp_path / "graph.onnx")
    assert_native(model)
    assert model(X).tolist() == [-4, 8, -12]


def test_an_input_of_unknown_rank():
    model = load(AFFINE.replace(placeholder("x", -1), placeholder("x", None)))
    assert model(X).tolist() == [12, 16, 26]
    assert model(X[None, None]).shape == (1, 1, 3)


def test_a_shape_attribute_of_the_wrong_type_means_unknown():
    x = node("x", "Placeholder", dtype="type: DT_FLOAT", shape="tensor {}")
    assert load(x, node("y", "Neg", "x"))(X).tolist() == [-1, 2, -3]


def test_legacy_batch_normalization():
    numbers = {"mean": 1.0, "variance": 3.0, "beta": 5.0, "gamma": 7.0}
    parts = [placeholder("x", 1, 1, 3, 1), *(constant(k, [v], 1) for k, v in numbers.items())]
    for scales, gamma in (("true", 7), ("false", 1)):
        attributes = {"variance_epsilon": "f: 1", "scale_after_normalization": f"b: {scales}"}
        model = load(
            *parts, node("y", "BatchNormWithGlobalNormalization", "x", *numbers, **attributes)
        )
        assert_close(model(X.reshape(1, 1, 3, 1)).ravel(), (X - 1) / 2 * gamma + 5)


def test_nchw_matches_transposed_nhwc():
    """TensorFlow cannot be the reference, since it runs NCHW only on a GPU."""

    def network(layout, strides):
        window = {
            "data_format": f's: "{layout}"',
            "strides": f"list {{ i: {strides} }}",
            "padding": 's: "SAME"',
        }
        return load(
            placeholder("x", 2, 4, 4, 4),
            constant("w", floats(72).tolist(), 3, 3, 4, 2),
            node("c", "Conv2D", "x", "w", **window),
            node("y", "AvgPool", "c", ksize=f"list {{ i: {strides} }}", **window),
        )

    x = floats(2, 4, 4, 4)
    first = network("NCHW", [1, 1, 1, 2])(x.transpose(0, 3, 1, 2))
    assert_close(first.transpose(0, 2, 3, 1), network("NHWC", [1, 1, 2, 1])(x))


def test_unseeded_numbers_follow_the_models_seed():
    parts = constant("shape", [500], 1), node("y", "RandomUniform", "shape", dtype="type: DT_FLOAT")
    first, again, other = (load(*parts, seed=seed)() for seed in (1, 1, 2))
    assert first.tolist() == again.tolist() != other.tolist()
    assert 0 <= first.min() < 0.05 < 0.95 < first.max() < 1


def test_all_missing_operators_are_listed():
    library = function("f", node("inner", "Qr", "x", key="node_def"), "inner:q:0").join(LIBRARY)
    with pytest.raises(emery.UnsupportedOperatorError) as caught:
        load(
            placeholder("x", 3),
            node("a", "Svd", "x"),
            node("b", r"Mine\033", "a"),
            node("c", "f", "b"),
            library,
        )
    for line in ("'Svd' in 'a'", r"'Mine\x1b' in 'b'", "'Qr' in 'inner'"):
        assert line in str(caught.value)


def doubling_calls(depth):
    def calls_twice(n):
        body = node("a", f"f{n + 1}", "x", key="node_def") + node(
            "b", f"f{n + 1}", "a:y:0", key="node_def"
        )
        return function(f"f{n}", body, "b:y:0")

    last = function(f"f{depth}", node("a", "Neg", "x", key="node_def"), "a:y:0")
    return node("y", "f0", "x") + f"library {{ {' '.join(map(calls_twice, range(depth)))} {last} }}"


@pytest.mark.parametrize(
    ("rest", "error", "message"),
    [
        (node("y", "Neg", "z"), emery.ModelError, "'y' needs 'z'"),
        (node("x", "Neg", "x"), emery.ModelError, "two nodes"),
        (
            node("a", "Add", "x", "b") + node("b", "Neg", "a") + node("y", "Neg", "b"),
            emery.ModelError,
            "cycle",
        ),
        (node("y", "Neg", "x", novel="b: true"), emery.UnsupportedOperatorError, "'novel'"),
        (node("y", "Cast", "x", DstT="type: DT_QINT8"), emery.UnsupportedOperatorError, "DT_QINT8"),
        (constant("y", [1.0], 10**6, 10**7), emery.LimitError, "memory"),
        (constant("y", [1.0, 2.0], 1), emery.ModelError, "2 elements"),
        (
            node("v", "VariableV2") + node("y", "Add", "x", "v"),
            emery.ModelError,
            "freeze the graph",
        ),
        (node("y", "Merge", "x", "x"), emery.UnsupportedOperatorError, "two branches"),
        (
            node("up", "Less", "x", "x")
            + node("fork", "Switch", "x", "up")
            + node("y", "Merge", "fork", "fork:2"),
            emery.ModelError,
            "'fork' has no output 2",
        ),
        (doubling_calls(3).replace('op: "f3"', 'op: "f0"'), emery.LimitError, "call themselves"),
        (doubling_calls(30), emery.LimitError, "2,000,000 nodes"),
        ("node { name: ", emery.ModelError, "cut short or damaged"),
    ],
    ids=lambda item: item[:20] if isinstance(item, str) else "",
)
def test_an_invalid_graph_is_rejected(rest, error, message):
    with pytest.raises(error, match=message):
        load(placeholder("x", 3), rest)


def test_a_missing_extra_is_named(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("emery.formats.tensorflow")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto", None)
    with pytest.raises(emery.BackendError, match="pip install tensorboard"):
        load(AFFINE)


def test_the_manual_lists_every_operator():
    section = (
        (ROOT / "docs/formats.md").read_text().split("### TensorFlow's operators")[1].split("#")[0]
    )
    assert re.findall(r"\w+", section) == sorted(
        {*CONVERTERS, *SCOPE_CONVERTERS, "Merge", "Exit", "NextIteration"}
    )


def test_a_large_constant_is_read_in_place():
    weights, x = floats(40, 50), floats(2, 40)
    text = placeholder("x", 2, 40) + constant("w", [0.0], 40, 50) + node("y", "MatMul", "x", "w")
    graph = text_format.Parse(text, GraphDef())
    graph.node[1].attr["value"].tensor.tensor_content = weights.tobytes()
    contents = graph.SerializeToString()
    assert_close(emery.load(contents)(x), x @ weights)
    parsed, payloads = parse(GraphDef, memoryview(contents), "graph")
    tensor = parsed.node[1].attr["value"].tensor
    assert payloads.of(tensor).obj is contents
    tensor.tensor_content = weights.tobytes()
    assert parsed == graph
