"""Load a model."""

from collections.abc import Iterable, Mapping

from emery.api.assumptions import Assumptions
from emery.api.facts import InputTypes
from emery.api.model import Model
from emery.api.model_data import ModelData
from emery.api.settings import check_choice, choose_settings
from emery.api.sources import ModelSource, open_source
from emery.base.errors import ModelError

_PRECISIONS = ("f32",)


def load(
    source: ModelSource | ModelData,
    *,
    inputs: Mapping[str, str] | None = None,
    outputs: Iterable[str] | None = None,
    threads: int | None = None,
    precision: str = "f32",
    backend: str = "native",
    assume: str | Iterable[str] = (),
) -> Model:
    """Read a model, and compile it for this CPU.

    Args:
        source: a path, bytes, an `onnx.ModelProto`, a `ModelData`, or `hf://OWNER/REPO/FILE`.
        inputs: facts that replace the file's, by input name: `{"x": "N,3,224,224,f32"}`.
        outputs: the tensors to compute. Any intermediate can be named.
        threads: by default, as many as this process may use.
        precision: `"f32"` computes as the file says.
        backend: `"native"`, `"onednn"`, or `"reference"` for the NumPy interpreter.
        assume: assertions such as `"S >= 1"`, used to simplify and checked on every run.
    """
    check_choice("precision", precision, _PRECISIONS)
    if inputs is not None and not isinstance(inputs, Mapping):
        raise ModelError(f"inputs must map names to facts, but came as {type(inputs).__name__}")
    settings = choose_settings(backend, {"threads": threads})
    opened = source._snapshot() if isinstance(source, ModelData) else open_source(source)
    return Model(opened, InputTypes(opened, inputs or {}, Assumptions(assume)), outputs, settings)
