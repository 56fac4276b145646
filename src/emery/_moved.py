"""The modules that pickles of earlier releases name, and that have moved since.

A pickle imports `emery` on its way to such a module, and then finds it in `sys.modules`.
"""

import importlib
import sys
from types import ModuleType

_NEW_MODULES = {
    "emery.api.variant": "emery.api.steps",
    "emery.data": "emery.tools.data",
    "emery.data.images": "emery.tools.data.images",
    "emery.ir.types": "emery.base.types",
    "emery.quantising": "emery.tools.quantization",
    "emery.reports": "emery.profiling",
    "emery.reports.profile": "emery.profiling.profile",
    "emery.reports.timings": "emery.profiling.timings",
}


class _MovedModule(ModuleType):
    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):  # Tools that scan `sys.modules` must not set off imports.
            raise AttributeError(name)
        return getattr(importlib.import_module(_NEW_MODULES[self.__name__]), name)


def register_moved_modules() -> None:
    sys.modules.update({name: _MovedModule(name) for name in _NEW_MODULES})
