"""Make `import onnxruntime` resolve to this package."""

import importlib.util
import sys
import warnings
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType

_NAME, _PACKAGE = "onnxruntime", "emery.compat.onnxruntime"
_TOOLS = ("backend", "datasets", "quantization", "tools", "transformers")

# A folder with an `onnxruntime` shim and its version metadata. It goes on `sys.path`, which
# multiprocessing passes to its children.
STAND_IN = str(Path(__file__).with_name("_stand_in"))


def install() -> None:
    """Make `import onnxruntime` give this package, here and in multiprocessing's children.

    If the real package is installed, its subpackages of tools stay importable, and run on Emery.
    """
    package, present = sys.modules[_PACKAGE], sys.modules.get(_NAME)
    if present is not package and hasattr(present, "InferenceSession"):
        warnings.warn(
            "onnxruntime is already imported, and what has imported it goes on using it",
            stacklevel=2,
        )
    for name in list(sys.modules) if present is not package else ():
        if name.partition(".")[0] == _NAME:
            del sys.modules[name]
    for name, module in list(sys.modules.items()):
        if name == _PACKAGE or name.startswith(f"{_PACKAGE}.capi"):
            sys.modules[_NAME + name.removeprefix(_PACKAGE)] = module
    # The real engine is in `capi`, and so stays out of reach: that name is now taken.
    real = PathFinder.find_spec(_NAME, [folder for folder in sys.path if folder != STAND_IN])
    folders = (real and real.submodule_search_locations) or ()
    package.__path__ = [*folders, str(Path(__file__).parent)]
    if STAND_IN not in sys.path:
        sys.path.insert(0, STAND_IN)


def import_tools(name: str) -> ModuleType | None:
    """Import one of the real package's subpackages, if this one stands in for it and finds it.

    `from onnxruntime import NAME` would import it a second time, under this package's name.
    """
    is_installed = sys.modules.get(_NAME) is sys.modules[_PACKAGE]
    if name in _TOOLS and is_installed and importlib.util.find_spec(f"{_NAME}.{name}"):
        return importlib.import_module(f"{_NAME}.{name}")
    return None
