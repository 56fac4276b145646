"""`emery quantize` measures the error before NMS, TopK and their like."""

import numpy as np
import onnx
import pytest

import emery
from tests.support.net import Net, floats
from tests.support.timing import invent_times

SAMPLES = [{"x": floats(200, 32, seed=seed)} for seed in range(4)]


@pytest.fixture
def quantize(tmp_path, monkeypatch):
    """Quantize a model, and check that the file has its inputs and outputs."""
    invent_times(monkeypatch)

    def run(proto, budget=0.05, **options):
        report = emery.quantize(proto, SAMPLES, budget, tmp_path / "q.onnx", **options)
        written = onnx.load(tmp_path / "q.onnx").graph
        assert written.input == proto.graph.input
        assert [item.name for item in written.output] == [item.name for item in proto.graph.output]
        return report

    return run


def head(net, columns, name, x="x"):
    return net.MatMul(x, floats(32, columns) / 6, name=f"{name} layer", out=name)


def new_net(opset=21):
    net = Net(opset)
    net.input("x", ["n", 32])
    return net


@pytest.mark.parametrize("opset", [11, 21])
def test_a_detector(quantize, opset):
    net = new_net(opset)
    boxes = net.Gather(head(net, 8, "offsets"), [[0, 1, 2, 3]], axis=1)
    boxes = net.Transpose(boxes, perm=[1, 0, 2], out="boxes")
    scores = net.Reshape(net.Transpose(head(net, 8, "logits")), [1, 8, -1], out="scores")
    kept = net.NonMaxSuppression(boxes, scores, [50], [0.5], [0.0])
    report = quantize(net.model(net.Gather(boxes, net.Gather(kept, 2, axis=1), axis=1)))
    assert (report.float_layers, report.measured_tensors) == ((), ("boxes", "scores"))
    assert 0.001 < report.error < 0.05


def test_thresholds_and_labels_count_as_selections_and_classes_as_one_tensor(quantize):
    net = new_net()
    scores = net.Softmax(head(net, 8, "logits"), out="scores")
    labels = net.ArgMax(scores, axis=1, keepdims=0)
    columns = [net.Gather(scores, number, axis=1) for number in (1, 2, 3)]
    report = quantize(net.model(*(net.Compress(labels, net.Greater(c, 0.2)) for c in columns)))
    assert (report.float_layers, report.measured_tensors) == ((), ("scores",))


@pytest.mark.parametrize("container", ["If", "Loop", "function"])
def test_a_selection_in_a_body(quantize, container):
    net, body = new_net(), Net(label="body")
    scores = head(net, 8, "scores")
    found = body.NonZero(body.Greater(scores, 1.0))
    if container == "If":
        branches = dict.fromkeys(("then_branch", "else_branch"), body.graph(found))
        result = net.If(net.Greater(net.Size("x"), 0), **branches)
    elif container == "Loop":
        body.input("i", [], np.int64)
        result = net.Loop(2, None, body=body.graph(body.input("more", [], bool), found))
    else:
        nodes = [onnx.helper.make_node("NonZero", ["a"], ["b"])]
        opsets = [onnx.helper.make_opsetid("", 21)]
        net.functions = [onnx.helper.make_function("local", "Find", ["a"], ["b"], nodes, opsets)]
        result = net.local_Find(net.Greater(scores, 1.0))
    report = quantize(net.model(result))
    assert (report.float_layers, report.measured_tensors) == ((), ("scores",))


def two_stages(second_weights):
    net = new_net()
    features = head(net, 32, "features")
    best = net.ReduceMax(head(net, 8, "logits"), [1], keepdims=0, out="objectness")
    proposals = net.Gather(features, net.TopK(best, [100], outputs=2)[1])
    hidden = net.Concat(net.Add(proposals, 50.0), net.Sub(50.0, proposals), axis=1)
    return net.model(net.MatMul(hidden, second_weights, name="second", out="y"))


@pytest.mark.parametrize("weights", [None, "q8"])
def test_a_later_stage_is_measured_on_the_float_models_proposals(quantize, weights):
    report = quantize(two_stages(floats(64, 8)), weights=weights)
    assert (report.float_layers, report.measured_tensors) == ((), ("y", "objectness"))


def test_a_later_stage_counts_toward_the_budget(quantize):
    report = quantize(two_stages(np.vstack([floats(32, 8), -floats(32, 8)])))
    assert report.sensitive_layers == ("second",)


def test_selections_that_no_layer_affects_and_a_classifiers_label_change_nothing(quantize):
    net = new_net()
    rows = net.Compress("x", net.Greater(net.Gather("x", 0, axis=1), 0.0), axis=0)
    logits = head(net, 8, "logits", rows)
    from_sizes = net.NonZero(net.Shape(logits), out="sizes")
    report = quantize(net.model(net.ArgMax(logits, axis=1, out="label"), from_sizes), 0.2)
    assert report.measured_tensors == ("label", "sizes")
