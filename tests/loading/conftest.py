"""A fixture that tells whether the compiler, or even a front end, was needed."""

import pytest

from emery.loading.supplier import Supplier


@pytest.fixture
def parsed(monkeypatch):
    """A list with an item for each model that has been parsed during the test."""
    suppliers, parse = [], Supplier.source._compute

    def source(supplier):
        suppliers.append(supplier)
        return parse(supplier)

    monkeypatch.setattr(Supplier.source, "_compute", source)
    return suppliers
