"""An export of a mixture of experts, which is one segment for any number of tokens."""

import pytest

from tests.export.test_results import assert_export_matches_python
from tests.support.experts import Mixture


@pytest.mark.slow
def test_quantized_experts(tmp_path):
    mixture = Mixture(bits=8, block_size=32, has_bias=True)
    assert_export_matches_python(mixture.model(), tmp_path, mixture.feeds(1), mixture.feeds(20))
