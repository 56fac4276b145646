"""More kinds of node for the random graphs, in a module for each subject.

Each `add_` function takes the graph and a tensor, as `RandomGraph`'s own `add_` methods do. A
module may also list operators in `NOT_IN_ONNXRUNTIME`, and in `MADE_BY_PASSES` the internal ones
that its nodes are lowered to.
"""

import importlib
import pkgutil

_MODULES = [importlib.import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__)]

ADDERS = [getattr(m, name) for m in _MODULES for name in dir(m) if name.startswith("add_")]
NOT_IN_ONNXRUNTIME = [name for m in _MODULES for name in getattr(m, "NOT_IN_ONNXRUNTIME", ())]
MADE_BY_PASSES = [name for m in _MODULES for name in getattr(m, "MADE_BY_PASSES", ())]
