"""A model pickles as its source and options."""

import copy
import pickle

import numpy as np
import onnx
import pytest

import emery
from tests.support.net import Net, floats
from tests.support.process import run_python

X = floats(2, 300)


def proto(seed=0):
    net = Net()
    hidden = net.MatMul(net.input("x", ["n", 300]), floats(300, 300, seed=seed), out="hidden")
    return net.model(net.Relu(hidden, out="y"))


def round_trip(model):
    return pickle.loads(pickle.dumps(model))


def test_a_path_is_pickled_as_a_path_and_compiled_for_the_receiver(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(proto(), "model.onnx")
    options = {"inputs": {"x": "B,300"}, "outputs": iter(["hidden"]), "assume": iter(["B <= 2"])}
    model = emery.load("model.onnx", **options)
    (tmp_path / "pickle").write_bytes(data := pickle.dumps(model))
    assert len(data) < 1000
    source = """
        import pickle
        model = pickle.load(open(sys.argv[1], "rb"))
        options = model._supplier.options
        print(options.target.name, options.threads, model.outputs[0].shape)
    """
    shown = run_python(source, tmp_path / "pickle", EMERY_TARGET="portable", OMP_NUM_THREADS="1")
    assert shown == "portable 1 (Dim('B'), 300)"
    with pytest.raises(emery.DimensionMismatchError):
        round_trip(model)(floats(3, 300))


def test_later_changes_to_the_source_are_not_pickled(tmp_path):
    onnx.save(message := proto(), path := tmp_path / "model.onnx")
    data, serialized = emery.ModelData.from_onnx(path), bytearray(message.SerializeToString())
    models = [emery.load(source) for source in (path, message, serialized, data)]
    expected = models[0](X)
    onnx.save(proto(1), other := tmp_path / "other.onnx")
    other.replace(path)
    message.Clear()
    serialized.clear()
    data.add_node("Neg", ["y"], ["z"])
    for model in models:
        np.testing.assert_array_equal(round_trip(round_trip(model))(X), expected)
    np.testing.assert_array_equal(copy.deepcopy(models[1])(X), expected)


def test_a_model_with_external_data_cannot_be_pickled_once_its_file_is_gone(tmp_path):
    onnx.save(proto(), path := tmp_path / "model.onnx", save_as_external_data=True)
    model = emery.load(path)
    np.testing.assert_array_equal(round_trip(model)(X), model(X))
    path.unlink()
    with pytest.raises(emery.ModelError, match="moved or replaced"):
        pickle.dumps(model)


def test_a_graph_built_in_code():
    data = emery.ModelData().add_parameter("w", np.float32([2]))
    data.add_node("Mul", ["x", "w"], ["t"]).add_node("LeakyRelu", "t", "y", alpha=0.5)
    data.add_node("Unknown", "t", "z")
    builder = emery.VariableProfileTableBuilder().add_input("x", [2]).add_output("y")
    model = emery.load(data.optimize(builder.build(data)), inputs={"x": "n"})
    assert round_trip(model)([1, -3]).tolist() == [2, -3]


def test_a_pickle_of_the_first_release_opens():
    serialized = (
        b"cfunctools\npartial\n(cemery\nload\ntR(cemery\nload\n(t(dVinputs\n(dVx\nVn\nssNtb"
        b"(cemery\nModelData\n)\x81(N(l(Vadd_node\n(VNeg\nVx\nVy\nt(dta"
        b"(V_keep\n((Vx\nl(Vy\nlt(dtatbtR."
    )
    assert pickle.loads(serialized)([1, -3]).tolist() == [-1, 3]
