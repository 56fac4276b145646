"""Load a model."""

import numbers
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

from emery.api.facts import InputTypes
from emery.api.model import Model
from emery.api.sources import ModelSource, open_source
from emery.api.variant import Settings
from emery.base.errors import BackendError, ModelError, list_names
from emery.jit.compiler import Progress
from emery.jit.target import current_target
from emery.runtime.cpus import MAX_THREADS, default_threads

BACKENDS = ("native", "reference")
PRECISIONS = ("f32",)

_progress: ContextVar[Progress | None] = ContextVar("progress", default=None)


def load(
    source: ModelSource,
    *,
    inputs: Mapping[str, str] | None = None,
    outputs: Iterable[str] | None = None,
    threads: int | None = None,
    precision: str = "f32",
    backend: str = "native",
) -> Model:
    """Read a model, and compile it for this CPU.

    Args:
        source: a path, bytes, an `onnx.ModelProto`, or `hf://OWNER/REPO/FILE`.
        inputs: facts that replace the file's, by input name: `{"x": "N,3,224,224,f32"}`.
        outputs: the tensors to compute. Any intermediate can be named.
        threads: by default, as many as this process may use.
        precision: `"f32"` computes as the file says.
        backend: `"native"`, or `"reference"` for the NumPy interpreter.
    """
    for kind, given, choices in (
        ("backend", backend, BACKENDS),
        ("precision", precision, PRECISIONS),
    ):
        if given not in choices:
            raise BackendError(f"{given!r} is not an available {kind}: use {list_names(choices)}")
    if threads is None:
        threads = default_threads()
    if not isinstance(threads, numbers.Integral) or not 1 <= threads <= MAX_THREADS:
        raise BackendError(f"threads must be from 1 to {MAX_THREADS}, not {threads!r}")
    if inputs is not None and not isinstance(inputs, Mapping):
        raise ModelError(f"inputs must map names to facts, but came as {type(inputs).__name__}")
    settings = Settings(backend == "native", current_target(), int(threads), _progress.get())
    opened = open_source(source)
    return Model(opened, InputTypes(opened, inputs or {}), outputs, settings)


@contextmanager
def reporting_progress(progress: Progress | None) -> Iterator[None]:
    """Let models loaded inside this block report their compilation."""
    token = _progress.set(progress)
    try:
        yield
    finally:
        _progress.reset(token)
