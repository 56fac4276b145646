"""Libraries that import onnxruntime, run unmodified on Emery. `make test-clients` runs these."""

import venv
from pathlib import Path

import numpy as np
import pytest

from benchmarks.client_programs import SENTENCES
from benchmarks.clients import CLIENTS, client_python, run_client, run_program
from tests.support.net import assert_close

pytestmark = pytest.mark.real_models


@pytest.mark.parametrize("name", CLIENTS)
def test_results_match_onnxruntime(name):
    ours, theirs = run_client(name, on_emery=True), run_client(name, on_emery=False)
    assert (ours.engine, theirs.engine) == ("emery.compat.onnxruntime", "onnxruntime")
    assert ours.exact == theirs.exact != []
    numbers, expected = np.array(ours.numbers), np.array(theirs.numbers)
    if name == "piper-tts":  # On either engine, single samples can be 1e-4 from those in f64.
        assert np.linalg.norm(numbers - expected) <= 1e-4 * np.linalg.norm(expected)
    else:
        assert_close(numbers, expected, 1e-4)
    if name == "rapidocr":
        assert ours.exact[0] == SENTENCES


def without_onnxruntime(python, folder):
    """Make an environment that links to all of another's packages but onnxruntime."""
    venv.create(folder)
    theirs, ours = (next(r.glob("lib/*/site-packages")) for r in (python.parents[1], folder))
    for package in theirs.iterdir():
        if not package.name.startswith("onnxruntime"):
            (ours / package.name).symlink_to(package)
    return folder / "bin" / "python"


@pytest.mark.parametrize("is_installed", [True, False], ids=["beside onnxruntime", "without it"])
def test_optimum_exports_saves_and_binds(is_installed, tmp_path):
    python = client_python("optimum")
    if not is_installed:
        python = without_onnxruntime(python, tmp_path / "environment")
    script = Path(__file__).with_name("optimum_workflow.py")
    distances, engine_files = run_program(python, True, script, tmp_path)
    assert not engine_files
    if is_installed:
        assert distances.pop("quantized") < 0.15 and "optimized" in distances
    assert max(distances.values()) < 1e-4, distances
