"""SavedModels from TensorFlow 1, TensorFlow 2 and Keras, and frozen Keras networks."""

import shutil

import numpy as np
import pytest
from tensorflow.python.saved_model.loader_impl import parse_saved_model

import emery
from tests.formats.tensorflow.support import assert_runs_like, frozen, specs, tf, v1
from tests.support.net import assert_close, assert_native, floats
from tests.support.process import run_python

keras = tf.keras
X = floats(3, 4)


class Tally(tf.Module):
    def __init__(self):
        self.weights, self.table = tf.Variable(floats(4, 2)), tf.Variable(floats(5, 2))
        self.total, self.label = tf.Variable([1.0, 2.0]), tf.Variable("unused")

    @tf.function(input_signature=specs([X], 1))
    def score(self, x):
        picked = tf.gather(self.table, [4, 0]) + tf.gather_nd(self.table, [[1], [1]])
        return {"scores": x @ self.weights @ picked, "count": tf.shape(x)[0]}

    @tf.function(input_signature=specs([X], 1))
    def add(self, x):
        for row in x @ self.weights:
            if row[0] > 0:
                self.total.assign_add(row)
        return {"total": self.total + 0}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, module = tmp_path_factory.mktemp("saved") / "модель 1", Tally()
    tf.saved_model.save(module, str(folder), {"serving_default": module.score, "add": module.add})
    return folder


def test_signatures_and_variables(saved):
    peer = Tally()
    model = assert_runs_like(saved, None, peer.score, [[X], [X[:1]]])
    assert_native(model)
    assert [item.name for item in (*model.inputs, *model.outputs)] == ["x0", "count", "scores"]
    assert model.run({"serving_default_x0:0": X})["count"] == 3
    calls = [[floats(5, 4, seed=seed)] for seed in range(3)]
    assert_runs_like(saved, None, peer.add, calls, signature="add")
    with pytest.raises(emery.VariableNotFoundError, match="'add'"):
        emery.load(saved, signature="ad")


@pytest.mark.parametrize("form", ["file", "tar", "gztar", "text"])
def test_loading_from_a_file_an_archive_or_text(saved, tmp_path, form):
    source = saved / "saved_model.pb"
    if form.endswith("tar"):
        source = shutil.make_archive(tmp_path / "model", form, saved.parent)
    if form == "text":
        source = shutil.copytree(saved, tmp_path / "text", ignore=shutil.ignore_patterns("*.pb"))
        (source / "saved_model.pbtxt").write_text(str(parse_saved_model(str(saved))))
    peer = Tally()
    assert_runs_like(source, None, peer.score, [[X]])


def test_it_loads_without_tensorflow(saved):
    code = f"import sys, emery; emery.load({str(saved)!r}); print('tensorflow' in sys.modules)"
    assert run_python(code).strip() == "False"


def test_a_damaged_checkpoint_is_never_read_wrongly(saved, tmp_path):
    folder, random = shutil.copytree(saved, tmp_path / "copy"), np.random.default_rng(0)
    expected = emery.load(saved, backend="reference")(X)[1]
    for path in (folder / "variables").iterdir():
        whole, rejected = path.read_bytes(), 0
        flips = (
            whole[:index] + bytes([whole[index] ^ 4]) + whole[index + 1 :]
            for index in random.integers(0, len(whole), 60)
        )
        for damaged in (b"", whole[:9], whole[:-9], *flips):
            path.unlink()
            path.write_bytes(damaged)
            try:
                np.testing.assert_array_equal(
                    emery.load(folder, backend="reference")(X)[1], expected
                )
            except emery.ModelError as error:
                rejected += "cut short or damaged" in str(error)
        assert rejected > 3
        path.unlink()
        with pytest.raises(emery.ModelError, match=path.name):
            emery.load(folder)
        path.write_bytes(whole)
    with pytest.raises(emery.ModelError, match="load it from its folder"):
        emery.load((saved / "saved_model.pb").read_bytes())


@pytest.mark.parametrize("is_resource", [False, True])
def test_a_tensorflow_1_saved_model(tmp_path, is_resource):
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [None, 4])
        weights = v1.get_variable("w", [4, 2], use_resource=is_resource)
        y = x @ weights * v1.placeholder_with_default(2.0, [])
        step = v1.train.AdamOptimizer().minimize(tf.reduce_sum(y))
        session.run(v1.global_variables_initializer())
        session.run(step, {x: X})
        v1.saved_model.simple_save(session, str(tmp_path / "m"), {"x0": x}, {"y": y})
        assert_native(
            assert_runs_like(tmp_path / "m", None, lambda a: session.run(y, {x: a}), [[X]])
        )


layers = keras.layers
NETWORKS = {
    "lstm": lambda x: layers.LSTM(6)(
        layers.Bidirectional(layers.LSTM(5, return_sequences=True))(x)
    ),
    "gru": lambda x: layers.SimpleRNN(3)(layers.GRU(5, return_sequences=True)(x)),
    "masked": lambda x: layers.LSTM(4, return_sequences=True)(layers.Masking()(x)),
    "attention": lambda x: layers.LayerNormalization()(
        x + layers.MultiHeadAttention(2, 3)(x, x, use_causal_mask=True)
    ),
    "causal": lambda x: layers.Dense(2, "gelu")(
        layers.Conv1D(6, 3, padding="causal", dilation_rate=2)(x)
    ),
    "resampling": lambda x: layers.GlobalMaxPool1D()(
        layers.Conv1DTranspose(3, 3, 2)(layers.UpSampling1D()(x))
    ),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_keras_layers(name, tmp_path):
    keras.utils.set_random_seed(0)
    x = keras.Input((None, 4), name="x0")
    network = keras.Model(x, NETWORKS[name](x))
    network.export(tmp_path, verbose=False)
    calls = [[floats(2, 7, 4) * (floats(2, 7, 1) > -0.5)], [floats(1, 3, 4)]]
    assert_native(assert_runs_like(tmp_path, None, network, calls))
    graph, outputs = frozen(lambda x: network(x), specs(calls[0], 2))
    assert_runs_like(graph.SerializeToString(), outputs, network, calls)


@pytest.mark.parametrize(("name", "side"), [("MobileNetV2", 224), ("InceptionV3", 299)])
def test_frozen_keras_networks(name, side):
    keras.utils.set_random_seed(0)
    network = getattr(keras.applications, name)(weights=None, classifier_activation=None)
    images = floats(2, side, side, 3)
    for layer in network.layers:  # Without real statistics the activations would vanish.
        layer.momentum = 0.0
    network(images, training=True)
    graph, _ = frozen(lambda x: network(x), specs([images], 1))
    model = emery.load(graph.SerializeToString())
    assert_native(model)
    expected = network(images).numpy()
    assert np.abs(expected[0] - expected[1]).max() > 0.01
    assert_close(model(images), expected, 1e-4)


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_the_error_for_a_keras_file_says_how_to_export(tmp_path, suffix):
    keras.Sequential([keras.Input([2]), layers.Dense(1)]).save(tmp_path / f"m{suffix}")
    with pytest.raises(emery.ModelError, match=r"Keras.*model\.export"):
        emery.load(tmp_path / f"m{suffix}")
