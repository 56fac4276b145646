"""Random streamable graphs, in random chunks, against one run on the whole signal."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import emery
from tests.support.net import Net, floats
from tests.support.streams import assert_streams

END = 2**63 - 1


class Layers:
    """Builds random layers. Each maps [batch][channels][time] to as many channels."""

    def __init__(self, draw):
        self.draw, self.net, self.extra_outputs = draw, Net(), []
        self.channels = draw(st.sampled_from([1, 2, 4, 20]))

    def number(self, minimum, maximum):
        return self.draw(st.integers(minimum, maximum))

    def one_of(self, *choices):
        return self.draw(st.sampled_from(choices))

    def weights(self, *shape):
        return floats(*shape, seed=len(self.net.nodes)) / np.float32(np.prod(shape[1:]) ** 0.5)

    def window(self, keeps_length, may_dilate=True):
        kernel_size, dilation = self.number(1, 4), self.number(1, 3) if may_dilate else 1
        extent = (kernel_size - 1) * dilation + 1
        before = self.number(0, kernel_size - 1)
        after = extent - 1 - before if keeps_length else self.number(0, kernel_size - 1)
        stride = 1 if keeps_length else self.number(1, 3)
        return kernel_size, {"dilations": [dilation], "strides": [stride], "pads": [before, after]}

    def conv(self, x, keeps_length=False):
        (kernel_size, window), count = self.window(keeps_length), self.channels
        groups = self.one_of(1, count)
        if window["strides"] == [1] and self.number(0, 3) == 0:
            window = {"auto_pad": self.one_of("SAME_UPPER", "SAME_LOWER")}
        weights = self.weights(count, count // groups, kernel_size)
        return self.net.Tanh(self.net.Conv(x, weights, floats(count), group=groups, **window))

    def conv_2d(self, x):
        (kernel_size, window), time_axis = self.window(False), self.number(0, 1)

        def paired(along, across):
            return [across, along] if time_axis else [along, across]

        planes = self.net.Unsqueeze(x, [3 - time_axis])
        before, after = window.pop("pads")
        window = {key: paired(*value, 1) for key, value in window.items()}
        weights = self.weights(self.channels, self.channels, *paired(kernel_size, 2))
        y = self.net.Conv(planes, weights, pads=paired(before, 1) + paired(after, 2), **window)
        return self.net.ReduceMax(y, [3 - time_axis], keepdims=0)

    def transposed_conv(self, x):
        kernel_size, window = self.window(False)
        weights = self.weights(self.channels, self.channels, kernel_size)
        extra = self.number(0, window["strides"][0] - 1)
        return self.net.ConvTranspose(x, weights, output_padding=[extra], **window)

    def pool(self, x):
        kind = self.one_of("MaxPool", "AveragePool", "LpPool")
        kernel_size, window = self.window(False, may_dilate=False)
        if kind == "AveragePool":
            window["count_include_pad"] = self.number(0, 1)
        return getattr(self.net, kind)(
            x, kernel_shape=[kernel_size], ceil_mode=self.number(0, 1), **window
        )

    def pad(self, x):
        mode = self.one_of("constant", "reflect", "edge")
        pads = [self.number(-2, 3), self.number(-2, 3)]
        return self.net.Pad(x, pads, 0.5 if mode == "constant" else None, [2], mode=mode)

    def slice(self, x):
        start, end, step = self.number(0, 4), self.one_of(END, -1, -3), self.number(1, 3)
        return self.net.Slice(x, [start], [end], [2], [step])

    def shift(self, x):
        """Shift a signal in time, keeping its length."""
        net, count = self.net, self.number(1, 5)
        return self.one_of(
            lambda: net.Slice(net.Pad(x, [count, 0], None, [2]), [0], [-count], [2]),
            lambda: net.Pad(net.Slice(x, [count], [END], [2]), [0, count], None, [2]),
            lambda: net.Concat(
                net.Slice(x, [0], [count], [2]), net.Slice(x, [0], [-count], [2]), axis=2
            ),
        )()

    def concat_in_time(self, x):
        parts = [
            self.net.Expand("fixed", [1, self.channels, 1]),
            x,
            self.net.Neg(self.net.Expand("fixed", [1, self.channels, 1])),
        ]
        return self.net.Concat(*parts[self.number(0, 1) : self.number(2, 3)], axis=2)

    def branches(self, x):
        length_preserving = [
            lambda v: self.conv(v, True),
            self.shift,
            self.recurrent,
            self.per_frame,
            lambda v: v,
        ]
        left, right = (
            self.one_of(*length_preserving)(x),
            self.one_of(*length_preserving)(self.one_of(*length_preserving)(x)),
        )
        if self.number(0, 2):
            return getattr(self.net, self.one_of("Add", "Mul", "Max"))(left, right)
        both = self.net.Concat(left, right, axis=1)
        return self.net.Conv(both, self.weights(self.channels, 2 * self.channels, 1))

    def hourglass(self, x):
        net, weights = self.net, self.weights(self.channels, self.channels, 4)
        coarse = self.conv(net.Conv(x, weights, strides=[2], pads=[1, 2]), True)
        fine = net.ConvTranspose(coarse, weights, strides=[2], pads=[1, 1])
        return net.Add(x, net.Slice(fine, [0], net.Shape(x, start=2), [2]))

    def per_frame(self, x):
        net, count = self.net, self.channels
        rows = net.Transpose(x, perm=[0, 2, 1])

        def flattened():
            product = net.Gemm(net.Reshape(rows, [-1, count]), self.weights(count, count), transB=1)
            return net.Reshape(product, net.Shape(rows))

        result = self.one_of(
            lambda: net.Softmax(rows),
            lambda: net.LayerNormalization(rows, floats(count), epsilon=0.1),
            lambda: net.MatMul(rows, self.weights(count, count)),
            lambda: net.Sub(rows, net.ReduceMean(net.Abs(rows), [2])),
            lambda: net.Mul(net.CumSum(rows, 1), 0.1),
            flattened,
        )()
        return net.Transpose(result, perm=[0, 2, 1])

    def stacked_frames(self, x):
        net, count = self.net, self.channels
        rows = net.Transpose(net.Conv(x, self.weights(count, count, 1)), perm=[0, 2, 1])
        doubled = net.Reshape(net.Concat(rows, net.Neg(rows), axis=2), [0, -1, count])
        shifted = net.Slice(net.Pad(doubled, [0, 1], None, [1]), [1], [END], [1])
        pairs = net.MatMul(net.Reshape(shifted, [0, -1, 2 * count]), self.weights(2 * count, count))
        return net.Transpose(pairs, perm=[0, 2, 1])

    def recurrent(self, x):
        net, count = self.net, self.channels
        kind, gates = self.one_of(("LSTM", 4), ("GRU", 3), ("RNN", 1))
        weights = [self.weights(1, gates * count, count) for _ in range(2)]
        rows = net.Transpose(x, perm=[2, 0, 1])
        states, last = getattr(net, kind)(rows, *weights, hidden_size=count, outputs=2)
        self.extra_outputs += [last] * self.number(0, 1)
        return net.Transpose(net.Squeeze(states, [1]), perm=[1, 2, 0])

    def scan(self, x):
        body = Net(label=f"body{len(self.net.nodes)}")
        state, a, b = (body.input(body.label + name, None) for name in "sab")
        new = body.Tanh(body.Add(body.Mul(state, b), a))
        start = self.net.Expand(0.25, self.net.Shape(x, end=2))
        last, frames = self.net.Scan(
            *(start, x, self.shift(x)),
            body=body.graph(new, body.Neg(new)),
            num_scan_inputs=2,
            scan_input_axes=[2, 2],
            scan_output_axes=[2],
            outputs=2,
        )
        self.extra_outputs += [last] * self.number(0, 1)
        return frames

    def spectrum(self, x):
        net, length = self.net, self.number(2, 6)
        samples = net.Unsqueeze(net.ReduceSum(x, [1], keepdims=0), [2])
        bins = net.STFT(samples, self.number(1, 7), floats(length))
        flat = net.Reshape(bins, [0, 0, (length // 2 + 1) * 2])
        mixed = net.MatMul(flat, self.weights((length // 2 + 1) * 2, self.channels))
        return net.Transpose(mixed, perm=[0, 2, 1])


KINDS = [
    *(Layers.conv, Layers.conv, Layers.conv_2d, Layers.transposed_conv, Layers.pool),
    *(Layers.pad, Layers.slice, Layers.concat_in_time, Layers.stacked_frames, Layers.spectrum),
    *(Layers.branches, Layers.branches, Layers.hourglass),
    *(Layers.per_frame, Layers.recurrent, Layers.scan),
]


def check_random_stream(data, **options):
    layers = Layers(data.draw)
    net, batch = layers.net, layers.number(1, 2)
    x = net.input("x", [rows := layers.one_of(batch, "n"), layers.channels, "T"])
    net.input("fixed", [rows, 1, 3])
    for kind in data.draw(st.lists(st.sampled_from(KINDS), min_size=1, max_size=5), label="kinds"):
        x = kind(layers, x)
        layers.extra_outputs += [x] * (layers.number(0, 5) == 5)
    proto = net.model(*dict.fromkeys([x, *layers.extra_outputs]))
    feeds = {
        "x": floats(batch, layers.channels, layers.number(20, 150)),
        "fixed": floats(batch, 1, 3),
    }
    try:
        expected = emery.load(proto, backend="reference").run(feeds)
    except emery.DimensionMismatchError:
        expected = None
    assume(expected is not None and all(result.size for result in expected.values()))
    lengths = data.draw(
        st.lists(st.integers(0, 3) | st.integers(0, 40), max_size=8), label="chunks"
    )
    try:
        assert_streams(
            emery.load(proto, **options),
            feeds,
            [*lengths, 1],
            [0, 1],
            tolerance=2e-4,
            expected=expected,
        )
    except emery.DimensionMismatchError as error:
        assume("a stream's padding repeats" not in str(error))
        raise


@pytest.mark.usefixtures("debug_arena")
@settings(max_examples=settings.default.max_examples // 2)
@given(st.data())
def test_compiled_chunks_equal_the_whole_run(data):
    check_random_stream(data)


@pytest.mark.slow
@given(st.data())
def test_interpreted_chunks_equal_the_whole_run(data):
    check_random_stream(data, backend="reference")
