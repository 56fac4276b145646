"""Libraries that import onnxruntime, run unmodified on Emery. `make test-clients` runs these."""

import numpy as np
import pytest

from benchmarks.client_programs import SENTENCES
from benchmarks.clients import CLIENTS, run_client
from tests.support.net import assert_close

pytestmark = pytest.mark.real_models


@pytest.mark.parametrize("name", CLIENTS)
def test_the_results_are_those_on_onnxruntime(name):
    own, peer = run_client(name, on_emery=True), run_client(name, on_emery=False)
    assert (own.engine, peer.engine) == ("emery.compat.onnxruntime", "onnxruntime")
    assert own.exact == peer.exact != []
    numbers, expected = np.array(own.numbers), np.array(peer.numbers)
    if name == "piper-tts":  # On either engine, single samples can be 1e-4 from those in f64.
        assert np.linalg.norm(numbers - expected) <= 1e-4 * np.linalg.norm(expected)
    else:
        assert_close(numbers, expected, 1e-4)
    if name == "rapidocr":
        assert own.exact[0] == SENTENCES
