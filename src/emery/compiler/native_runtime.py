"""Compile the generated runtime, which every executable holds a copy of."""

from emery.base import host
from emery.base.locks import compile_lock
from emery.base.target import Target
from emery.codegen.compilation import Compilation
from emery.codegen.routine import Routine
from emery.executable.code import CodeImage
from emery.native.executor import execute_routine
from emery.native.size_interpreter import evaluate_routine
from emery.native.thread_pool import start_routine
from emery.runtime.native import loaded_runtime

_started: dict[str, tuple[Compilation, dict[str, Routine]]] = {}  # By architecture, as is the next.
_images: dict[str, CodeImage] = {}


def start_runtime_code(target: Target) -> None:
    """Begin to compile the runtime for the target's architecture, unless that is not needed."""
    architecture, baseline = target.architecture, target.baseline
    with compile_lock:
        if (loaded := loaded_runtime()) and architecture == host.architecture():
            _images.setdefault(architecture, loaded.image)
        if architecture not in _images and architecture not in _started:
            entries = {
                "execute": execute_routine(baseline),
                "start": start_routine(baseline),
                "evaluate": evaluate_routine(baseline),
            }
            (compilation := Compilation(baseline)).add(entries.values())
            _started[architecture] = compilation, entries


def runtime_code(target: Target) -> CodeImage:
    """The runtime for the target's architecture, with the symbols that `NativeRuntime` expects."""
    with compile_lock:
        start_runtime_code(target)
        if target.architecture not in _images:
            compilation, entries = _started.pop(target.architecture)
            image = compilation.image()
            symbols = {name: image.symbols[routine.symbol] for name, routine in entries.items()}
            _images[target.architecture] = image._replace(symbols=symbols)
        return _images[target.architecture]
