"""Make `import onnxruntime` resolve to this package."""

import sys
import warnings
from pathlib import Path

_NAME, _PACKAGE = "onnxruntime", "emery.compat.onnxruntime"

# A folder with an `onnxruntime` shim and its version metadata. It goes on `sys.path`, which
# multiprocessing passes to its children.
STAND_IN = str(Path(__file__).with_name("_stand_in"))


def install() -> None:
    """Make `import onnxruntime` give this package, here and in multiprocessing's children."""
    present = sys.modules.get(_NAME)
    if present is not sys.modules[_PACKAGE] and hasattr(present, "InferenceSession"):
        warnings.warn(
            "onnxruntime is already imported, and what has imported it goes on using it",
            stacklevel=2,
        )
    for name in list(sys.modules):
        if name.partition(".")[0] == _NAME:
            del sys.modules[name]
    for name, module in list(sys.modules.items()):
        if name.startswith(_PACKAGE):
            sys.modules[_NAME + name.removeprefix(_PACKAGE)] = module
    if STAND_IN not in sys.path:
        sys.path.insert(0, STAND_IN)
