"""TFLite's SignatureDefs, sparse weights, control flow and variables, and invalid files."""

import re
import sys

import numpy as np
import pytest

import emery
from emery.formats.tflite.operators import CONVERTERS
from emery.formats.tflite.scope import SCOPE_CONVERTERS
from tests.formats.test_tflite_recurrent import lstm, rnn
from tests.support.net import assert_native, floats
from tests.support.process import ROOT
from tests.support.tflite import TfliteBuilder, assert_runs_like_litert, options, table


def small_network():
    lite = TfliteBuilder()
    padded = lite.op("PAD", lite.input("x", [-1, -1, -1, 8]), [[0, 0], [1, 1], [0, 2], [0, 0]])
    weights = lite.op("DEQUANTIZE", floats(16, 2, 3, 8).astype(np.float16))
    window = options("Conv2D", padding=1, strideH=2, strideW=1, fusedActivationFunction=3)
    features = lite.op("CONV_2D", padded, weights, floats(16), options=window)
    batch = lite.op(
        "STRIDED_SLICE",
        *(lite.op("SHAPE", features, options=options("Shape", outType=2), dtypes=[np.int32]),),
        *([0], [1], [1]),
        options=options("StridedSlice", shrinkAxisMask=1),
        dtypes=[np.int32],
    )
    shape = lite.op(
        "PACK", batch, -1, 16, options=options("Pack", valuesCount=3), dtypes=[np.int32]
    )
    return lite.set_outputs(lite.op("RESHAPE", features, shape))


def test_a_network_of_any_size_is_one_step(tmp_path):
    path = tmp_path / "named like another.onnx"
    path.write_bytes(small_network().to_bytes())
    model = emery.load(path)
    assert_native(model)
    assert [step.name for step in model.steps if "(" not in step.name] == ["Conv+Add+Clip"]
    assert model.outputs[0].shape[::2] == (model.inputs[0].shape[0], 16)
    assert_runs_like_litert(path.read_bytes(), [floats(1, 5, 4, 8)], [floats(3, 2, 9, 8)])


def test_signatures_name_the_inputs_and_outputs():
    lite = TfliteBuilder()
    for graph, key, opcode in [(lite, "other", "NEG"), (lite.subgraph(), "serving_default", "ABS")]:
        x = graph.input("inner", [2])
        y = graph.op(opcode, x)
        graph.set_outputs(y).sign(key, {"given": x}, {opcode.lower(): y})
    feeds = {"given": np.float32([1, -2])}
    assert emery.load(lite.to_bytes()).run(feeds)["abs"].tolist() == [1, 2]
    other = emery.load(lite.to_bytes(), signature="other")
    assert other.run(feeds)["neg"].tolist() == other.run(feeds, ["t1"])["t1"].tolist() == [-1, 2]
    with pytest.raises(emery.VariableNotFoundError, match=r"signature.*'other'"):
        emery.load(lite.to_bytes(), signature="others")


def sparse_blocks():
    lite, values = TfliteBuilder(), floats(3, 1, 2)
    rows = table("DimensionMetadata", format=0, denseSize=3)
    blocks = table("DimensionMetadata", format=1, arraySegmentsType=1, arrayIndicesType=3)
    blocks.arraySegments = table("Int32Vector", values=[0, 2, 2, 3])
    blocks.arrayIndices = table("Uint8Vector", values=[0, 2, 1])
    within = [table("DimensionMetadata", format=0, denseSize=size) for size in (1, 2)]
    sparsity = table("SparsityParameters", traversalOrder=[0, 1, 2, 3], blockMap=[0, 1])
    sparsity.dimMetadata = [rows, blocks, *within]
    dense = lite.op("DENSIFY", lite.tensor(shape=(3, 6), data=values, sparsity=sparsity))
    y = lite.op("ADD", lite.input("x", [3, 6]), dense, options=options("Add"))
    return lite.set_outputs(y)


def test_weights_in_sparse_blocks():
    assert_runs_like_litert(sparse_blocks().to_bytes(), [floats(3, 6)])


def quantized_layer():
    lite = TfliteBuilder()
    x = lite.input("x", [1, 3], np.int8, qparams=(0.5, 1))
    weights = lite.constant(np.int8([[1, 2, 3], [-4, 5, 6]]), qparams=([0.5, 0.25], 0, 0))
    bias = lite.constant(np.int32([7, 8]), qparams=([0.25, 0.125], 0, 0))
    arguments = {"options": options("FullyConnected"), "dtypes": [np.int8], "qparams": (1.0, -2)}
    return lite.set_outputs(lite.op("FULLY_CONNECTED", x, weights, bias, **arguments))


def test_per_channel_scales():
    assert_runs_like_litert(quantized_layer().to_bytes(), [np.int8([[9, -3, 20]])])


def branching():
    lite = TfliteBuilder()
    x, count = lite.input("x", [3]), lite.input("count", [], np.int32)
    cond, body, then, otherwise = (lite.subgraph() for _ in range(4))
    for graph, opcode in [(then, "TANH"), (otherwise, "NEG")]:
        graph.set_outputs(graph.op(opcode, graph.input("x", [3])))
    cond.input("x", [3])
    cond.set_outputs(cond.op("GREATER", cond.input("left", [], np.int32), 0, dtypes=[bool]))
    state, left = body.input("x", [3]), body.input("left", [], np.int32)
    branches = options("If", thenSubgraphIndex=then.number, elseSubgraphIndex=otherwise.number)
    state = body.op("IF", body.op("LESS", left, 3, dtypes=[bool]), state, options=branches)
    body.set_outputs(state, body.op("SUB", left, 1, options=options("Sub"), dtypes=[np.int32]))
    loop = options("While", condSubgraphIndex=cond.number, bodySubgraphIndex=body.number)
    return lite.set_outputs(
        lite.op("WHILE", x, count, options=loop, dtypes=[np.float32, np.int32])[0]
    )


def test_a_branch_in_a_loop():
    calls = ([floats(3), np.array(count, np.int32)] for count in (0, 1, 5))
    assert_runs_like_litert(branching().to_bytes(), *calls)
    assert_native(emery.load(branching().to_bytes()))


def accumulating_variable():
    def handle(graph):
        named = options("VarHandle", container="", sharedName="total")
        return graph.op("VAR_HANDLE", options=named, dtypes=["RESOURCE"])

    lite = TfliteBuilder()
    start = lite.subgraph()
    start.op("ASSIGN_VARIABLE", handle(start), [10.0, 20.0], dtypes=[])
    lite.op("CALL_ONCE", options=options("CallOnce", initSubgraphIndex=start.number), dtypes=[])
    total = handle(lite)
    before = lite.op("READ_VARIABLE", total)
    after = lite.op("ADD", before, lite.input("x", [2]), options=options("Add"))
    lite.op("ASSIGN_VARIABLE", total, after, dtypes=[])
    return lite.set_outputs(before)


def test_variables_persist_between_runs_of_one_model():
    contents, ones = accumulating_variable().to_bytes(), np.ones(2, np.float32)
    model = emery.load(contents)
    model(ones)[:] = 0  # The result must not alias the variable.
    assert model(ones).tolist() == [11, 21]
    bound = model.bind()
    bound.get_variable_mut("x")[:] = 5
    bound.run()
    assert model(ones).tolist() == [17, 27]
    assert emery.load(contents)(ones).tolist() == [10, 20]


def test_a_variable_that_is_an_input_takes_its_feed():
    lite = TfliteBuilder()
    a, b = lite.input("a", [3]), lite.input("b", [3])
    lite.graph.tensors[b].isVariable = True
    lite.set_outputs(lite.op("ADD", a, b, options=options("Add")), b)
    assert_runs_like_litert(lite.to_bytes(), *([floats(3), floats(3, seed=n)] for n in (1, 2)))


# The node that reads variables has no operands, which a rewrite that looks back must not assume.
@pytest.mark.parametrize("reader", ["TRANSPOSE", "GATHER"])
def test_a_variable_is_not_taken_for_quantized_weights(reader):
    lite = TfliteBuilder()
    ids, weights = lite.input("ids", [2], np.int32), lite.constant(np.int8([2, 6]), (0.5, 0))
    variable = lite.tensor(shape=[2, 2], isVariable=True)
    read = lite.op(reader, variable, ids if reader == "GATHER" else np.int32([1, 0]))
    lite.set_outputs(lite.op("ADD", read, lite.op("DEQUANTIZE", weights), options=options("Add")))
    assert emery.load(lite.to_bytes())([1, 0]).tolist() == [[1, 3], [1, 3]]


def test_variables_are_not_taken_for_the_halves_of_rope():
    lite = TfliteBuilder()
    x, (first, second) = (
        lite.input("x", [4]),
        (lite.tensor(shape=[2], isVariable=True) for _ in "ab"),
    )
    rotated = lite.op(
        "CONCATENATION", lite.op("NEG", second), first, options=options("Concatenation")
    )
    terms = (lite.op("MUL", each, floats(4), options=options("Mul")) for each in (x, rotated))
    lite.set_outputs(lite.op("ADD", *terms, options=options("Add")))
    assert emery.load(lite.to_bytes())([2] * 4).tolist() == (2 * floats(4)).tolist()


def test_a_variable_that_a_node_produces_keeps_its_value():
    lite = TfliteBuilder()
    x, total = lite.input("x", [3]), lite.tensor(shape=[3], isVariable=True)
    y = lite.op("ADD", x, total, options=options("Add"))
    lite.op("ABS", y)
    lite.graph.operators[-1].outputs = [total]
    lite.set_outputs(y)
    assert_runs_like_litert(lite.to_bytes(), *([floats(3, seed=n)] for n in range(3)))


def nested_composites():
    def composite(graph, decomposition, *inputs, **fields):
        called = {"name": "odml.made_up", "decompositionSubgraphIndex": decomposition.number}
        called = options("StableHLOComposite", compositeAttributes=[0], **called)
        return graph.op("STABLEHLO_COMPOSITE", *inputs, options=called, **fields)

    lite = TfliteBuilder()
    outer, inner = lite.subgraph(), lite.subgraph()
    inner.set_outputs(inner.op("TANH", inner.input("x", [2, 3])))
    a, b = outer.input("a", [2, 3]), outer.input("b", [3])
    difference = outer.op("SUB", composite(outer, inner, a), b, options=options("Sub"))
    outer.set_outputs(difference, composite(outer, inner, difference))
    x = lite.input("x", [2, 3])
    lite.set_outputs(*composite(lite, outer, x, floats(3), dtypes=[np.float32] * 2))
    for tensor in (tensor for graph in lite.model.subgraphs for tensor in graph.tensors):
        tensor.shape = tensor.shape or [2, 3]  # LiteRT does not infer a composite's shapes.
    return lite


def test_a_composite_is_its_decomposition():
    assert_runs_like_litert(nested_composites().to_bytes(), [floats(2, 3)])
    lite = nested_composites()
    lite.graph.operators[0].inputs.pop()
    with pytest.raises(emery.ModelError, match="subgraph 1 has 2 inputs, not 1"):
        emery.load(lite.to_bytes())


def test_an_opcode_that_is_only_in_the_newer_field():
    lite = TfliteBuilder()
    lite.set_outputs(lite.op("MUL", lite.input("x", [3]), floats(3), options=options("Mul")))
    lite.model.operatorCodes[0].deprecatedBuiltinCode = 0  # That is ADD.
    assert_runs_like_litert(lite.to_bytes(), [floats(3, seed=1)], backends=["reference"])


def test_all_missing_operators_are_listed():
    lite = TfliteBuilder()
    words = lite.op("SKIP_GRAM", lite.input("x", [4, 4]))
    lite.set_outputs(lite.op("Mine\x1b", words, custom=b"?"))
    with pytest.raises(emery.UnsupportedOperatorError) as caught:
        emery.load(lite.to_bytes())
    assert "SKIP_GRAM in 't1'" in str(caught.value)
    assert r"custom 'Mine\x1b' in 't2'" in str(caught.value)


@pytest.mark.parametrize("build", [small_network, quantized_layer, lstm, rnn])
def test_each_omitted_input_is_optional_or_rejected(build):
    rejected = 0
    for index, operator in enumerate(build().graph.operators):
        for position in range(len(operator.inputs)):
            lite = build()
            lite.graph.operators[index].inputs[position] = -1
            try:
                emery.load(lite.to_bytes(), backend="reference")
            except emery.Error as error:
                assert re.search("is missing|one size", str(error))
                rejected += 1
    assert rejected >= 2


def test_a_recursive_subgraph_is_rejected():
    lite = branching()
    lite.model.subgraphs[2].operators[1].builtinOptions.thenSubgraphIndex = 2
    with pytest.raises(emery.ModelError, match=r"cycle through subgraph 2$"):
        emery.load(lite.to_bytes())


def test_a_missing_extra_is_named(monkeypatch):
    for name in ("", ".source", ".reader"):
        monkeypatch.delitem(sys.modules, f"emery.formats.tflite{name}")
    monkeypatch.setitem(sys.modules, "tflite", None)
    with pytest.raises(emery.BackendError, match="pip install tflite"):
        emery.load(accumulating_variable().to_bytes())


def test_a_truncated_file():
    contents = small_network().to_bytes()
    for length in (8, 20, len(contents) // 2):
        with pytest.raises(emery.ModelError, match="cut short or damaged"):
            emery.load(contents[:length])


def test_the_manual_lists_every_operator():
    listed = re.findall(
        r"\b[A-Z][A-Z\d_]+\b",
        (ROOT / "docs/formats.md")
        .read_text()
        .split("TFLite's operators")[1]
        .split("Two custom")[0],
    )
    assert listed == sorted(
        opcode for opcode in (*CONVERTERS, *SCOPE_CONVERTERS) if opcode.isupper()
    )
