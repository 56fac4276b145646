"""Fuzz the models that TensorFlow writes for the other tests."""

from tests.formats.fuzzing.launch import assert_fuzzing_passes
from tests.formats.tensorflow import test_control_flow, test_operators
from tests.formats.tensorflow.support import tf
from tests.formats.tensorflow.test_saved_models import Tally


def write_originals(folder):
    graphs = [test_operators.graph_for(label, True)[0] for label in test_operators.CASES]
    for form in ("v1", "functional", "lowered"):
        graphs += [test_control_flow.write(flow, form)[0] for flow in test_control_flow.FLOWS] * 3
    for number, graph in enumerate(graphs):
        (folder / f"{number}.pb").write_bytes(graph.SerializeToString())
    for name in ("score", "add"):
        module = Tally()
        tf.saved_model.save(module, str(folder / name), getattr(module, name))
        (folder / name / "saved_model.pb").rename(folder / name / "original")


def test_damaged_models_run_or_are_rejected(tmp_path):
    write_originals(tmp_path)
    assert_fuzzing_passes({"written_by_tensorflow": 500}, f"--originals={tmp_path}")
