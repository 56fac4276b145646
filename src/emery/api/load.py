"""`emery.load`, which reads and compiles a model."""

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any

from emery.api.menoh.model_data import ModelData, snapshot_of
from emery.api.model import Model, driver_of
from emery.base.errors import BackendError, ModelError, unknown_name_error
from emery.base.memory import reporting_out_of_memory
from emery.base.target import Target
from emery.compiler import Assumptions, InputTypes, available_precision, choose_options
from emery.formats.locating import ModelSource
from emery.formats.opening import open_source
from emery.formats.pickling import pickle_source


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
    """Read a model and compile it for this CPU.

    Args:
        source: a path, bytes, an `onnx.ModelProto`, a `ModelData`, or `hf://OWNER/REPO/FILE`.
        inputs: facts that override the file's types, by name: `{"x": "N,3,224,224,f32"}`.
        outputs: the tensors to compute. Any intermediate can be named.
        threads: how many to run on. By default, as many as this process may use.
        precision: `"f32"` computes in the file's own dtypes. `"bf16"` and `"int8"` are faster and
            less accurate.
        backend: `"native"`, `"onednn"`, or `"reference"` for the NumPy interpreter.
        assume: assumptions such as `"S >= 1"`, which simplify sizes and are checked on every run.
        seed: makes random operators repeatable from one load to the next.
        signature: the signature of a SavedModel or TFLite model to run, if not the default or
            the first.
    """
    model = open_model(
        source, inputs, outputs, threads, precision, backend, assume, seed, signature
    )
    driver_of(model).compile()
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
    """Like `load`, but compile nothing until it is needed. Exports may give another `target`."""
    if inputs is not None and not isinstance(inputs, Mapping):
        raise ModelError(f"inputs must be a mapping of names to facts, not {type(inputs).__name__}")
    if seed is not None and (not isinstance(seed, Integral) or seed < 0):
        raise BackendError(f"seed must be a whole number from 0 up, not {seed!r}")
    options = choose_options(backend, {"threads": threads})
    options = replace(options, target=target or options.target)
    options = replace(options, seed=seed, precision=available_precision(precision, options))
    assume, outputs = _materialize(assume), _materialize(outputs)
    pickled_source: Callable[[], object]  # Returns what a pickle holds as the source.
    if not isinstance(source, ModelData):
        with reporting_out_of_memory("to read the model"):
            opened = open_source(source, signature, list(inputs or ()))
        pickled_source = pickle_source(source, opened)
    elif signature is None:
        opened = snapshot_of(source)
        # The inner copy keeps the caller's later edits out of the pickles.
        pickled_source = partial(copy.copy, copy.copy(source))
    else:
        raise unknown_name_error("signature", signature, ())
    # Unpickling calls `load` again, with these.
    arguments: dict[str, Any] = {
        "inputs": dict(inputs or {}),
        "outputs": outputs,
        "threads": threads,
        "precision": precision,
        "backend": backend,
        "assume": assume,
        "seed": seed,
        "signature": signature,
    }
    types = InputTypes(opened, inputs or {}, Assumptions(assume))
    return Model(
        opened, types, outputs, options, lambda: (partial(load, **arguments), (pickled_source(),))
    )


def _materialize(items: Any) -> Any:
    """Turn an iterable other than a string into a tuple, so that it can be read twice."""
    return tuple(items) if isinstance(items, Iterable) and not isinstance(items, str) else items


load.__module__ = "emery"  # Pickles must refer to it by its public name.
