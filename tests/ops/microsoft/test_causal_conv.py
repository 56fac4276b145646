"""CausalConvWithState and VarlenCausalConvWithState."""

import numpy as np
import pytest

from tests.ops.microsoft.attention_support import Call, for_each_form, i32
from tests.support.net import floats

CHANNELS = 6
COMMON = {"taps": (1, 4), "dilation": (1, 2), "bias": (False, True), "activation": ("none", "silu")}
CONV = COMMON | {
    "channels": ("first", "last", "last two"),
    "length": (1, 8),
    "has_state": (False, True),
}
VARLEN = COMMON | {"capacity": (0, 3), "dtype": ("f4", "f2")}


def conv_call(taps, dilation, bias, activation, channels, length, has_state):
    def signal(steps, seed):
        shapes = {"first": (CHANNELS, steps), "last": (steps, CHANNELS), "last two": (steps, 2, 3)}
        return floats(2, *shapes[channels], seed=seed)

    inputs = [signal(length, 0), floats(CHANNELS, 1, taps), floats(CHANNELS) if bias else None]
    inputs.append(signal((taps - 1) * dilation, 1) if has_state else None)
    attributes = {"activation": activation, "dilation": dilation, "ndim": 1, "state_window": 0}
    attributes["channels_last"] = int(channels != "first")
    return Call("CausalConvWithState", inputs, attributes, 2, weights=(1, 2))


@for_each_form(**CONV)
def test_causal_conv(form):
    conv_call(**form).assert_agrees()


def varlen_call(taps, dilation, bias, activation, capacity, dtype):
    inputs = [floats(11, CHANNELS), floats(CHANNELS, 1, taps), i32([0, 1, 9, 9, 11])]
    inputs += [floats(CHANNELS) if bias else None, floats(4, CHANNELS, (taps - 1) * dilation)]
    inputs.append(i32([2, 5, 1, -1]) if capacity else None)
    attributes = {"activation": activation, "dilation": dilation, "state_update_capacity": capacity}
    call = Call("VarlenCausalConvWithState", inputs, attributes, 3, weights=(1, 3))
    return call.cast(np.dtype(dtype))


@for_each_form(**VARLEN)
def test_varlen_causal_conv(form):
    varlen_call(**form).assert_agrees()


DENSE = conv_call(4, 1, True, "silu", "last", 8, True)
PACKED = varlen_call(4, 1, True, "silu", 3, "f4")


@pytest.mark.slow
@pytest.mark.parametrize("call", [DENSE, PACKED], ids=lambda call: call.op_type)
def test_compiled(call):
    call.assert_agrees("native")


GPU_ONLY = "input_channel_offset input_channels ndim state_channels_last state_length state_window"


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        *((DENSE.changed(**{name: 2}), f"{name} is not supported") for name in GPU_ONLY.split()),
        (DENSE.changed(dilation=0), "dilation is 0"),
        (PACKED.changed({6: floats(11, 2, 6), 7: floats(11, 1)}), "kernel_delta is not supported"),
        (PACKED.changed({2: i32([0, 1, 9, 12, 11])}), "give a sequence -1"),
        (PACKED.changed(dilation=2), "axis 2 of 'x4'"),
        (PACKED.changed(state_update_capacity=9), "from 0 to 8"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_refusals(call, cause):
    call.assert_refused(cause)
