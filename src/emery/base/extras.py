"""The optional dependencies, and the error that says how to install them."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from emery.base.errors import BackendError
from emery.base.locks import import_lock

_GENERATE = "huggingface_hub llguidance tokenizers"
# An error names all of an extra's packages, so that one command is enough.
PACKAGES = {
    "batch": "duckdb pyarrow",
    "draw": "pygraphviz",
    "export": "ziglang",
    "generate": _GENERATE,
    "heif": "pillow-heif",
    "hub": "huggingface_hub",
    "nnef": "lark nnef",
    "ray": "duckdb pyarrow 'ray[data]'",
    "serve": f"{_GENERATE} httptools jiter orjson prometheus-client starlette uvicorn",
    "tensorflow": "tensorboard google-crc32c",
    "tflite": "tflite flatbuffers",
    "torch": "onnxscript torch",
}


def missing_extra(extra: str, feature: str) -> BackendError:
    return BackendError(f"{feature} needs the extra `{extra}`: pip install {PACKAGES[extra]}")


def check_extra(extra: str, feature: str, *modules: str) -> None:
    """Raise unless these modules of an extra are installed. None of them is imported."""
    if not all(map(find_spec, modules)):
        raise missing_extra(extra, feature)


@contextmanager
def requiring_extra(extra: str, feature: str = "this format") -> Iterator[None]:
    """Turn an ImportError into an error that says what to install."""
    try:
        with import_lock:
            yield
    except ImportError as error:
        raise missing_extra(extra, feature) from error
