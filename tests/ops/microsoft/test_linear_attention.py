"""LinearAttention, LinearAttentionGate and GatedDeltaNet."""

import numpy as np
import pytest

from tests.ops.microsoft.attention_support import Call, f16, f32, for_each_form, i32
from tests.support.net import floats

KEY_SIZE, VALUE_SIZE = 6, 5
RULES = ("linear", "gated", "delta", "gated_delta")
LINEAR = {
    "rule": RULES,
    "heads": ((2, 2, 2), (4, 2, 2), (2, 4, 4), (2, 2, 4), (1, 1, 3)),  # Queries, keys, values.
    "length": (1, 5),
    "has_state": (False, True),
    "wide_gates": (False, True),
    "scale": (0.0, 0.7),
}


def linear_call(rule, heads, length, has_state, wide_gates, scale):
    sizes = zip(heads, (KEY_SIZE, KEY_SIZE, VALUE_SIZE), strict=True)
    inputs = [floats(2, length, n * size, seed=i) / 2 for i, (n, size) in enumerate(sizes)]
    inputs.append(floats(2, heads[2], KEY_SIZE, VALUE_SIZE) if has_state else None)
    inputs.append(-np.abs(floats(2, length, heads[2] * (KEY_SIZE if wide_gates else 1))))
    inputs.append(np.cos(floats(2, length, heads[2] if wide_gates else 1)) ** 2)
    attributes = {"q_num_heads": heads[0], "kv_num_heads": heads[2], "update_rule": rule}
    return Call("LinearAttention", inputs, attributes | {"scale": scale, "state_window": 0}, 2)


@for_each_form(**LINEAR)
def test_linear_attention(form):
    linear_call(**form).assert_agrees()


GATE = Call(
    "LinearAttentionGate", [floats(2, 3, 4) * 30, floats(4), -(floats(4) ** 2)], {}, 1, (1, 2)
)
GATES = GATE.changed({3: floats(2, 3, 4, seed=1)})._replace(outputs=2)


@pytest.mark.parametrize("call", [GATE, GATES, GATES.cast(f16, keep=(1, 2))])
def test_gates(call):
    call.assert_agrees()


DELTA = {
    "rule": RULES,
    "tokens": ("batch", "uniform", "ragged"),
    "packed": (False, True),
    "heads": (2, 4),
    "has_state": (False, True),
    "decay": ("by head", "by row", "bias by row"),
    "gate": ("none", "softplus", "sigmoid"),
    "normalizes": (0, 1),
    "capture": (None, "some", "beyond the end", "inactive"),
    "dtype": ("f4", "f2"),
}


def is_valid_delta(tokens, packed, has_state, **_):
    return has_state or (tokens != "uniform" and not packed)


def delta_call(rule, tokens, packed, heads, has_state, decay, gate, normalizes, capture, dtype):
    outer = (3, 3) if tokens == "batch" else (9,)
    parts = [floats(*outer, 2, KEY_SIZE, seed=seed) / 2 for seed in (0, 1)]
    parts.append(floats(*outer, heads, VALUE_SIZE))
    joined = np.concatenate([x.reshape(*outer, -1) for x in parts], -1)
    inputs = dict(enumerate([joined] if packed else parts))
    attributes = {"update_rule": rule, "qk_l2_norm": normalizes, "scale": 0.7 * normalizes}
    inputs[3] = i32([0, 7, 7, 9]) if tokens == "ragged" else None
    inputs[6] = floats(3, heads, VALUE_SIZE, KEY_SIZE) if has_state else None
    if "gated" in rule:
        inputs[4] = floats(*outer, heads, *[KEY_SIZE] * (decay != "by head")) - 1
    if "delta" in rule:
        inputs[5] = np.cos(floats(*outer, heads))
    if gate != "none":
        is_wide = "gated" in rule and decay == "bias by row"
        inputs |= {7: floats(heads), 8: floats(heads * (KEY_SIZE if is_wide else 1), seed=1)}
        attributes |= {"gate_activation": gate, "beta_activation": "sigmoid"}
        attributes["gate_lower_bound"] = -2.0
    if capture:
        inputs |= {9: i32([9, -1, 1]), 10: i32([0]) if capture == "inactive" else None}
        attributes["state_update_capacity"] = 8 if capture == "beyond the end" else 2
    call = Call("GatedDeltaNet", [], attributes, 3, weights=(7, 8), varying=1)
    return call.changed(inputs).cast(np.dtype(dtype), keep=(6, 7, 8))


@for_each_form(is_valid_delta, **DELTA)
def test_gated_delta_net(form):
    delta_call(**form).assert_agrees()


QWEN = linear_call("gated_delta", (2, 2, 4), 5, True, False, 0.0)
DENSE = delta_call("gated_delta", "batch", True, 4, True, "by head", "softplus", 1, None, "f4")
RAGGED = delta_call("gated_delta", "ragged", False, 4, True, "by row", "sigmoid", 1, "some", "f2")


@pytest.mark.parametrize(
    "call",
    [QWEN, *(pytest.param(call, marks=pytest.mark.slow) for call in (GATES, DENSE, RAGGED))],
)
def test_compiled(call):
    call.assert_agrees("native")


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (QWEN.changed(state_window=2), "state_window is not supported"),
        (QWEN.changed({4: floats(2, 5, 8)}), "a head's decay"),
        (QWEN.changed({5: floats(2, 5, 3)}), "a time step's beta"),
        (QWEN.changed({1: floats(2, 5, 13)}), "axis 2 of 'x1'"),
        (QWEN.changed({5: None}), "decay and beta must be given"),
        (DENSE.changed({6: None}), "a packed QKV needs initial_state"),
        (DENSE.changed({7: None}), "needs a_log and dt_bias"),
        (DENSE.changed({8: floats(4, KEY_SIZE)}), "dt_bias has shape"),
        (DENSE.changed({3: i32([0, 9])}), "cu_seqlens needs a single axis"),
        (DENSE.changed(state_update_capacity=2), "capture_count must be given"),
        (DENSE.changed(gate_activation="relu"), "gate_activation is 'relu'"),
        (RAGGED.changed({3: i32([1, 7, 7, 9])}), "start at 1"),
        (RAGGED.changed({3: i32([0, 7, 7, 8])}), "end at 8, but there are 9"),
        (RAGGED.changed({3: i32([0, 7, 6, 9])}), "give a sequence -1"),
        (RAGGED.changed({6: np.zeros((2, 4, 5, 6), f32)}), "axis 0 of"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_refusals(call, cause):
    call.assert_refused(cause)
