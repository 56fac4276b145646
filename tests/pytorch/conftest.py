"""These tests need PyTorch, so `make test-torch` runs them in an environment of their own.

Emery's warnings are errors in all tests, so a graph that is left to PyTorch unexpectedly fails one.
"""

from collections import Counter

import pytest
import torch

from emery.pytorch import compiled_graph


@pytest.fixture(autouse=True)
def _fresh_pytorch():
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def work(monkeypatch):
    """Counts the backend's `conversions`, `compilations` and `runs`. `models` lists the models."""
    counts, open_model = Counter(), compiled_graph.open_model
    counts.models = []

    def counted(name, function):
        def call(*arguments, **keywords):
            result = function(*arguments, **keywords)
            counts[name] += 1
            return result

        return call

    def open_counted(*arguments, **keywords):
        counts.models.append(model := open_model(*arguments, **keywords))
        model.run = counted("runs", model.run)
        return model

    conversion = counted("conversions", compiled_graph.Conversion)
    monkeypatch.setattr(compiled_graph, "Conversion", conversion)
    monkeypatch.setattr(compiled_graph, "open_model", counted("compilations", open_counted))
    return counts
