"""TFLite's LSTM, RNN and SVDF against LiteRT, over several runs that share their state."""

import itertools

import numpy as np
import pytest

import emery
from tests.support.net import assert_close, floats
from tests.support.tflite import (
    TfliteBuilder,
    assert_runs_like_litert,
    both_backends,
    litert,
    options,
)

BATCH, STEPS, INPUTS, CELLS, PROJECTED = 2, 5, 3, 8, 4
NONE, RELU, RELU_N1_TO_1, RELU6, TANH = range(5)
KINDS = {"": "", "UNI": "UNIDIRECTIONAL_SEQUENCE_", "BI": "BIDIRECTIONAL_SEQUENCE_"}
X_QPARAMS, HIDDEN_QPARAMS, CELL_QPARAMS = (1 / 40, 3), (1 / 120, -2), (2**-11, 0)
# TensorFlow's converter may give these three tensors qparams that differ.
UNPROJECTED_QPARAMS, OUTPUT_QPARAMS = (1 / 125, 1), (1 / 110, -6)


class Layer(TfliteBuilder):
    """A model with seeded weights, whose matrices are stored as `dtype`."""

    def __init__(self, dtype=np.float32, is_integer=False):
        super().__init__()
        self.dtype, self.is_integer = dtype, is_integer

    def weights(self, *shape, dtype=None, scale=1 / 127):
        values = floats(*shape, seed=len(self.graph.tensors)).clip(-2, 2) / 2
        if (dtype := dtype or self.dtype) == np.float32:
            return self.constant(values)
        quantized = np.round(values / scale).astype(np.int8 if dtype == np.uint8 else dtype)
        return self.constant(quantized.view(dtype), (scale, 0))

    def bias(self, size, scale=X_QPARAMS[0] / 127):
        return self.weights(size, dtype=np.int32 if self.is_integer else np.float32, scale=scale)

    def tensor_type(self, qparams, dtype=np.int8):
        return {"dtype": dtype, "qparams": qparams} if self.is_integer else {"dtype": np.float32}

    def state(self, size, *quantized):
        return self.tensor(shape=(BATCH, size), isVariable=True, **self.tensor_type(*quantized))

    def sequence(self, name, kind, fields):
        steps = (STEPS, BATCH) if fields.get("timeMajor") else (BATCH, STEPS)
        return self.input(
            name, (*(steps if kind else [BATCH]), INPUTS), **self.tensor_type(X_QPARAMS)
        )

    def finish(self, opcode, inputs, table, count=1):
        dtypes = [np.int8 if self.is_integer else np.float32] * count
        qparams = OUTPUT_QPARAMS if self.is_integer else None
        results = self.op(opcode, *inputs, options=table, dtypes=dtypes, qparams=qparams)
        return self.set_outputs(*([results] if count == 1 else results))

    def calls(self):
        tensors = [self.graph.tensors[index] for index in self.graph.inputs]
        for seed in range(0, 9, 3):
            arrays = [floats(*x.shape, seed=seed + n) for n, x in enumerate(tensors)]
            yield [(x * 30).astype(np.int8) if self.is_integer else x for x in arrays]


def lstm(kind="UNI", features="", dtype=np.float32, is_integer=False, **fields):
    lite, has = Layer(dtype, is_integer), features.split().__contains__
    width = PROJECTED if has("projection") and not has("square") else CELLS
    vector_type = {"dtype": np.int16, "scale": 2**-14} if is_integer else {}

    def gates(make, count=4):
        return [None if has("cifg") else make(), *(make() for _ in range(count - 1))]

    def direction():
        bias_scale = {"scale": 2**-24} if has("normalization") else {}
        return [
            *gates(lambda: lite.weights(CELLS, INPUTS)),
            *gates(lambda: lite.weights(CELLS, *([] if has("diagonal") else [width]))),
            *gates(lambda: lite.weights(CELLS, **vector_type) if has("peepholes") else None, 3),
            *gates(lambda: lite.bias(CELLS, **bias_scale)),
            lite.weights(width, CELLS) if has("projection") else None,
            lite.bias(width, UNPROJECTED_QPARAMS[0] / 127) if has("bias") else None,
        ]

    def states():
        return [lite.state(width, HIDDEN_QPARAMS), lite.state(CELLS, CELL_QPARAMS, np.int16)]

    if kind == "BI":
        fields.setdefault("timeMajor", False)
    inputs = [lite.sequence("x", kind, fields), *direction()]
    if kind == "BI":
        inputs += [*direction(), *states(), *states()]
        inputs += [lite.sequence("aux", kind, fields) if has("aux") else None]
        for _ in range(2):
            inputs += gates(lambda: lite.weights(CELLS, INPUTS) if has("stacked") else None)
    else:
        inputs += states()
    if has("normalization"):
        inputs += gates(lambda: lite.weights(CELLS, **vector_type or {"dtype": np.float32}))
    if has("diagonal"):
        fields["diagonalRecurrentTensors"] = True
    name = KINDS[kind].title().replace("_", "") + "LSTM"
    table = options(name, **{"fusedActivationFunction": TANH} | fields)
    lite.finish(
        KINDS[kind] + "LSTM", inputs, table, 1 + (kind == "BI" and "mergeOutputs" not in fields)
    )
    if is_integer:
        qparams = [(2**-12, 0)] * 4 + [UNPROJECTED_QPARAMS]
        lite.graph.operators[0].intermediates = [lite.tensor(np.int16, [0], q) for q in qparams]
    return lite


def basic_lstm():
    lite = Layer()
    x, hidden, cell = lite.sequence("x", "", {}), lite.state(CELLS, None), lite.state(CELLS, None)
    inputs = [x, hidden, lite.weights(4 * CELLS, INPUTS + CELLS), lite.bias(4 * CELLS), cell]
    return lite.finish(
        "LSTM", inputs, options("LSTM", fusedActivationFunction=TANH, kernelType=1), 4
    )


def rnn(kind="BI", features="", dtype=np.float32, **fields):
    lite, has = Layer(dtype), features.split().__contains__
    inputs = [lite.sequence("x", kind, fields)]
    for _ in range(1 + (kind == "BI")):
        inputs += [lite.weights(CELLS, INPUTS), lite.weights(CELLS, CELLS)]
        inputs += [lite.bias(CELLS), lite.state(CELLS, None)]
    if kind == "BI":
        inputs += [lite.sequence("aux", kind, fields) if has("aux") else None]
        inputs += [lite.weights(CELLS, INPUTS) if has("stacked") else None for _ in range(2)]
    name = {"": "RNN", "UNI": "SequenceRNN", "BI": "BidirectionalSequenceRNN"}[kind]
    table = options(name, **{"fusedActivationFunction": TANH} | fields)
    count = 1 + (kind == "BI" and "mergeOutputs" not in fields)
    return lite.finish(KINDS[kind] + "RNN", inputs, table, count)


def svdf(rank=2, dtype=np.float32, is_integer=False, activation=RELU):
    lite, memory, filters = Layer(dtype, is_integer), 2, rank * CELLS
    time_type = {"dtype": np.int16, "scale": 2**-10} if is_integer else {}
    inputs = [lite.sequence("x", "", {}), lite.weights(filters, INPUTS)]
    inputs += [lite.weights(filters, memory, **time_type), lite.bias(CELLS, 2**-21)]
    inputs += [lite.state(memory * filters, CELL_QPARAMS, np.int16)]
    return lite.finish(
        "SVDF", inputs, options("SVDF", rank=rank, fusedActivationFunction=activation)
    )


EVERYTHING = "cifg peepholes projection bias"
CLIPS = {"cellClip": 0.4, "projClip": 0.3}
FLOAT_LAYERS = {
    "lstm": lstm,
    "one step": lambda: lstm("", "peepholes projection normalization", **CLIPS),
    "time major": lambda: lstm("UNI", "peepholes", timeMajor=True, **CLIPS),
    "normalized": lambda: lstm("UNI", f"{EVERYTHING} normalization", **CLIPS),
    "diagonal": lambda: lstm("UNI", "diagonal", fusedActivationFunction=RELU6),
    "basic": basic_lstm,
    "both ways": lambda: lstm("BI", EVERYTHING, **CLIPS),
    "merged": lambda: lstm("BI", "aux", mergeOutputs=True, timeMajor=True),
    "stacked": lambda: lstm("BI", "aux stacked", fusedActivationFunction=RELU_N1_TO_1),
    "rnn step": lambda: rnn("", fusedActivationFunction=RELU),
    "rnn": lambda: rnn("UNI", fusedActivationFunction=NONE),
    "merged rnn": lambda: rnn("BI", "aux", mergeOutputs=True, timeMajor=True),
    "stacked rnn": lambda: rnn("BI", "aux stacked"),
    "svdf": svdf,
}


@both_backends
@pytest.mark.parametrize("name", FLOAT_LAYERS)
def test_float_layers(name, backend):
    lite = FLOAT_LAYERS[name]()
    assert_runs_like_litert(lite.to_bytes(), *lite.calls(), backends=[backend])


@pytest.mark.slow
def test_every_combination_of_lstm_features():
    features = ["cifg", "peepholes", "projection", "projection bias", "normalization"]
    for kind, *chosen in itertools.product(KINDS, *(["", name] for name in features)):
        if kind != "BI" or not chosen[-1]:
            lite = lstm(kind, " ".join(chosen), **CLIPS)
            assert_runs_like_litert(lite.to_bytes(), *lite.calls(), backends=["reference"])


def test_only_the_states_are_outside_native_code():
    steps = emery.load(FLOAT_LAYERS["normalized"]().to_bytes()).steps
    assert [s.name for s in steps if s.executor != "native"] == ["ReadVariables", "WriteVariables"]


@both_backends
def test_states_that_are_inputs_take_their_feeds(backend):
    lite = lstm()
    states = lite.graph.operators[0].inputs[18:20]
    lite.graph.inputs += states
    lite.graph.outputs += states
    assert_runs_like_litert(lite.to_bytes(), *lite.calls(), backends=[backend])


def largest_difference(lite, backend):
    contents = lite.to_bytes()
    model, expected_of = emery.load(contents, backend=backend), litert(contents)
    differences = []
    for (x,) in lite.calls():
        for y, expected in zip(model.run({"x": x}).values(), expected_of(x).values(), strict=True):
            assert (y.dtype, y.shape) == (expected.dtype, expected.shape)
            assert len(np.unique(expected)) > 4
            differences.append(np.abs(y.astype(float) - expected).max())
    return max(differences)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("name", ["lstm", "both ways", "rnn", "svdf"])
def test_hybrid_layers(name, dtype):
    """LiteRT also rounds the activations to 8 bits. The exact result is that of float weights."""
    build = {
        "lstm": lambda dtype: lstm("UNI", EVERYTHING, dtype),
        "both ways": lambda dtype: lstm("BI", "", dtype),
        "rnn": lambda dtype: rnn("", "", dtype),
        "svdf": lambda dtype: svdf(2, dtype),
    }[name]
    hybrid, widened = build(dtype), build(dtype)
    assert largest_difference(hybrid, "reference") < 0.03
    for tensor in (tensor for tensor in widened.graph.tensors if tensor.quantization):
        buffer = widened.model.buffers[tensor.buffer]
        buffer.data = (buffer.data.view(np.int8) * np.float32(1 / 127)).view(np.uint8)
        tensor.type, tensor.quantization = 0, None
    model, expected_of = (
        emery.load(hybrid.to_bytes(), backend="reference"),
        litert(widened.to_bytes()),
    )
    for (x,) in hybrid.calls():
        assert_close(list(model.run({"x": x}).values()), list(expected_of(x).values()))


@both_backends
@pytest.mark.parametrize(
    "build",
    [
        lambda: lstm("UNI", "", np.int8, True, cellClip=10.0),
        lambda: lstm("UNI", "cifg peepholes", np.int8, True, timeMajor=True),
        lambda: lstm("", "projection bias", np.int8, True, **CLIPS),
        # LiteRT's integer kernel takes the length of the peepholes from the projection.
        lambda: lstm("", "peepholes projection square", np.int8, True),
        lambda: lstm("", "normalization projection", np.int8, True),
        lambda: svdf(2, np.int8, True),
    ],
)
def test_integer_layers_are_within_one_step(build, backend):
    assert largest_difference(build(), backend) <= 1


def test_an_lstm_with_8_bit_gates_is_refused():
    lite = lstm("", "normalization projection", np.int8, True)
    lite.graph.operators[0].intermediates = (lite.graph.operators[0].intermediates * 3)[:12]
    with pytest.raises(emery.UnsupportedOperatorError, match="gates are computed in 8 bits"):
        emery.load(lite.to_bytes())
