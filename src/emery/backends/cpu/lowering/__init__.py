"""Lowerings, which turn each operator into views and kernels. One without any runs in NumPy."""

import importlib
import pkgutil

from emery.backends.cpu.lowering.registry import Lowering, lowering_of

for _module in pkgutil.iter_modules(__path__):  # Importing a family fills the table.
    importlib.import_module(f"{__name__}.{_module.name}")

__all__ = ["Lowering", "lowering_of"]
