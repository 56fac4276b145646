"""One plan serves a merged decoder: an If on `use_cache_branch`, with placeholders for the past."""

import numpy as np
import pytest

import emery
from emery.formats.onnx import OnnxSource
from tests.support.exports import Export
from tests.support.net import Net, assert_close, floats, onnxruntime_session


def attend(net, queries, keys, mask):
    scores = net.Add(net.MatMul(queries, net.Transpose(keys, perm=[0, 2, 1])), mask)
    return net.MatMul(net.Softmax(scores), keys)


def merged_decoder(has_encoder, mask_axis="keys", returns_placeholder=False):
    """Self-attention over the past and `x`, or cross-attention over an encoder's result."""
    net, first, later = Net(), Net(label="first"), Net(label="later")
    x, flag = net.input("x", ["batch", "new", 8]), net.input("use_cache_branch", [1], bool)
    mask = net.input("attention_mask", ["batch", 1, mask_axis])
    past = net.input("past", ["batch", "keys" if has_encoder else "old", 8])
    branches = {
        first: first.Neg(net.input("encoded", ["batch", "keys", 8]) if has_encoder else x),
        later: later.Identity(past) if has_encoder else later.Concat(past, later.Neg(x), axis=1),
    }
    presents = dict(branches)
    if returns_placeholder:
        presents[later] = later.Identity(floats(0, 1, 8))
    first, later = (
        part.graph(attend(part, x, keys, mask), presents[part]) for part, keys in branches.items()
    )
    y, present = net.If(flag, outputs=2, then_branch=later, else_branch=first)
    return net.model(net.Identity(y, out="y"), net.Identity(present, out="present"))


def calls(has_encoder):
    """The feeds of a prompt of three tokens and of two more tokens, apart from the past."""
    for new, total in [(3, 3), (1, 4), (1, 5)]:
        yield {
            "x": floats(2, new, 8, seed=total),
            "attention_mask": floats(2, 1, 6 if has_encoder else total),
            "use_cache_branch": np.array([total > new]),
        } | ({"encoded": floats(2, 6, 8)} if has_encoder else {})


@pytest.mark.parametrize(
    ("has_encoder", "mask_axis"), [(False, "keys"), (False, "new"), (True, "keys")]
)
def test_the_first_and_later_calls_share_a_plan(has_encoder, mask_axis, monkeypatch):
    proto = merged_decoder(has_encoder, mask_axis)
    model, session = emery.load(proto), onnxruntime_session(proto)
    state = model.state()
    softmaxes = {step.name.split()[0] for step in model.steps if "Softmax" in step.name}
    assert softmaxes == {"MatMul+Add+Softmax+MatMul"}
    monkeypatch.setattr(OnnxSource, "build", lambda *_: pytest.fail("another graph was built"))
    for placeholder_length in (0, 1):
        past = floats(2, placeholder_length, 8)
        state.reset()
        for feeds in calls(has_encoder):
            expected = session.run(None, feeds | {"past": past})
            assert_close(list(model.run(feeds | {"past": past}).values()), expected)
            assert_close(state.run(feeds)["y"], expected[0])
            past = expected[1]


def test_a_placeholder_does_not_replace_the_cross_attention_cache(tmp_path):
    proto = merged_decoder(has_encoder=True, returns_placeholder=True)
    session, state = onnxruntime_session(proto), emery.load(proto).state()
    with Export(proto, tmp_path, carry={}).start() as program:
        for scale in (1, 2):
            encoded = floats(2, 6, 8) * scale
            for feeds in calls(has_encoder=True):
                feeds["encoded"] = encoded
                (expected,) = session.run(["y"], feeds | {"past": -encoded})
                assert_close(program.run(feeds)["y"], expected)
                assert_close(state.fork().run(feeds)["y"], expected)
                del feeds["use_cache_branch"]
                assert_close(state.run(feeds)["y"], expected)
            program.reset()
            state.reset()


def test_another_carried_input_is_not_a_past():
    net, first, later = Net(), Net(label="first"), Net(label="later")
    x, past = net.input("x", [1]), net.input("past", ["old"])
    present = net.If(
        net.input("use_cache_branch", [1], bool),
        then_branch=later.graph(later.Concat(past, x, axis=0)),
        else_branch=first.graph(first.Neg(x)),
        out="present",
    )
    total = net.Add(net.input("sum", [1]), x, out="next sum")
    model = net.load(net.Identity(present, out="y"), present, total, backend="reference")
    state = model.state({"next sum": "sum"})
    state.reset({"sum": [5]})
    assert [state.run({"x": [1]})["y"].tolist() for _ in range(2)] == [[-1], [-1, 1]]


def test_an_output_can_be_excluded_from_the_state():
    net = Net()
    x, pasts = net.input("x", [1]), [net.input(f"past.{n}", [f"p{n}"]) for n in (0, 1)]
    model = net.load(*(net.Concat(p, x, axis=0, out=f"present.{p[-1]}") for p in pasts))
    state = model.state(carry={"present.1": None})
    for _ in range(2):
        np.testing.assert_equal(state.run({"x": [1], "past.1": [5]}), {"present.1": [5, 1]})
    with pytest.raises(emery.VariableNotFoundError, match=r"no output named 'present\.2'"):
        model.state(carry={"present.2": None})


def test_a_branch_still_broadcasts_its_mask_and_checks_its_length():
    proto = merged_decoder(has_encoder=False)
    model, session = emery.load(proto), onnxruntime_session(proto)
    feeds = {"x": floats(2, 1, 8), "past": floats(2, 4, 8), "use_cache_branch": np.array([True])}
    feeds["attention_mask"] = floats(2, 1, 1)
    assert_close(list(model.run(feeds).values()), session.run(None, feeds))
    for past_length in (4, 0):  # One key would broadcast with the mask, but has too few values.
        with pytest.raises(emery.DimensionMismatchError):
            model.run(
                feeds | {"past": floats(2, past_length, 8), "attention_mask": floats(2, 1, 3)}
            )


def test_the_inputs_keep_the_names_of_their_axes():
    shapes = {item.name: item.shape for item in emery.load(merged_decoder(True)).inputs}
    assert (
        shapes["past"][1]
        == shapes["encoded"][1]
        == shapes["attention_mask"][2]
        == emery.Dim("keys")
    )


def test_another_model_with_a_flag_has_no_placeholders():
    net, added, negated = Net(), Net(label="added"), Net(label="negated")
    extra, x = net.input("extra", ["batch", "T"]), net.input("x", ["batch", "T"])
    y = net.If(
        net.input("flag", [1], bool),
        then_branch=added.graph(added.Add(x, extra)),
        else_branch=negated.graph(negated.Neg(x)),
    )
    model = net.load(y)
    assert model.outputs[0].shape == (emery.Dim("batch"), emery.Dim("T"))
    assert {step.executor for step in model.steps} == {"native"}


def test_a_branch_that_requires_a_constant_size_keeps_its_other_sizes_constant():
    net, first, second = Net(), Net(label="first"), Net(label="second")
    x, z = net.input("x", [2, "n"]), net.input("z", [3, "m"])
    _, y = net.If(
        net.input("flag", [1], bool),
        outputs=2,
        then_branch=first.graph(first.MatMul(x, floats(5, 3)), first.Add(z, floats(5))),
        else_branch=second.graph(second.Neg(x), second.Add(z, floats(5))),
    )
    assert net.load(y).outputs[0].shape == (3, 5)
