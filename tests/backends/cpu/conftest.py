import pytest


@pytest.fixture(autouse=True)
def _every_target_under_guard(target, debug_arena):
    """Kernel tests run on each instruction set, with NaN-filled and guarded buffers."""
