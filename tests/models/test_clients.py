"""Libraries that import onnxruntime, run unmodified on Emery. `make test-clients` runs these."""

import numpy as np
import pytest

from benchmarks.client_programs import SENTENCES
from benchmarks.clients import CLIENTS, run_client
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
