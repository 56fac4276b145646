"""Load a model."""

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any

from emery.api.menoh.model_data import ModelData
from emery.api.model import Model
from emery.base.errors import BackendError, ModelError, unknown_name
from emery.base.memory import reporting_out_of_memory
from emery.codegen.target import Target
from emery.compiler import Assumptions, InputTypes, available_precision, choose_options
from emery.formats.opening import ModelSource, open_source, pickle_source


def load(
    source: ModelSource | ModelData,
    *,
    inputs: Mapping[str, str] | None = None,
    outputs: Iterable[str] | None = None,
    threads: int | None = None,
    precision: str = "f32",
    backend: str = "native",
    assume: str | Iterable[str] = (),
    seed: int | None = None,
    signature: str | None = None,
) -> Model:
    """Read a model, and compile it for this CPU.

    Args:
        source: a path, bytes, an `onnx.ModelProto`, a `ModelData`, or `hf://OWNER/REPO/FILE`.
        inputs: facts that replace the file's, by input name: `{"x": "N,3,224,224,f32"}`.
        outputs: the tensors to compute. Any intermediate can be named.
        threads: by default, as many as this process may use.
        precision: `"f32"` computes as the file says; `"bf16"` and `"int8"` are faster and coarser.
        backend: `"native"`, `"onednn"`, or `"reference"` for the NumPy interpreter.
        assume: assertions such as `"S >= 1"`, used to simplify and checked on every run.
        seed: makes random operators repeatable from one load to the next.
        signature: which to run of a SavedModel's or TFLite model's, if not the usual or the first.
    """
    model = open_model(
        source, inputs, outputs, threads, precision, backend, assume, seed, signature
    )
    _ = model.steps  # Listing them compiles them.
    return model


def open_model(
    source: ModelSource | ModelData,
    inputs: Mapping[str, str] | None = None,
    outputs: Iterable[str] | None = None,
    threads: int | None = None,
    precision: str = "f32",
    backend: str = "native",
    assume: str | Iterable[str] = (),
    seed: int | None = None,
    signature: str | None = None,
    target: Target | None = None,
) -> Model:
    """As `load`, but nothing is compiled until it is needed. A `target` is for export."""
    if inputs is not None and not isinstance(inputs, Mapping):
        raise ModelError(f"inputs must map names to facts, but came as {type(inputs).__name__}")
    if seed is not None and (not isinstance(seed, Integral) or seed < 0):
        raise BackendError(f"seed must be a whole number from 0 up, not {seed!r}")
    settings = choose_options(backend, {"threads": threads})
    settings = replace(settings, target=target or settings.target)
    settings = replace(settings, seed=seed, precision=available_precision(precision, settings))
    assume, outputs = _kept(assume), _kept(outputs)
    again: Callable[[], object]
    if not isinstance(source, ModelData):
        with reporting_out_of_memory("to read the model"):
            opened = open_source(source, signature, list(inputs or ()))
        again = pickle_source(source, opened)
    elif signature is None:
        opened, again = source._snapshot(), partial(copy.copy, copy.copy(source))
    else:
        raise unknown_name("signature", signature, ())
    options: dict[str, Any] = {"inputs": dict(inputs or {}), "outputs": outputs, "threads": threads}
    options |= {"precision": precision, "backend": backend, "assume": assume}
    options |= {"seed": seed, "signature": signature}
    types = InputTypes(opened, inputs or {}, Assumptions(assume))
    return Model(opened, types, outputs, settings, lambda: (partial(load, **options), (again(),)))


def _kept(items: Any) -> Any:
    return tuple(items) if isinstance(items, Iterable) and not isinstance(items, str) else items


load.__module__ = "emery"  # Pickles name it, so they must use the name that is promised.
