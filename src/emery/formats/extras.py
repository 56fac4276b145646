"""The optional dependencies of the formats."""

from collections.abc import Iterator
from contextlib import contextmanager

from emery.base.errors import BackendError
from emery.base.locks import import_lock

# The packages that each extra installs.
_EXTRAS = {
    "tflite": "tflite",
    "tensorflow": "tensorboard google-crc32c",
    "nnef": "nnef lark",
    "torch": "onnxscript",
}


@contextmanager
def requiring_extra(extra: str) -> Iterator[None]:
    """Turn an ImportError into an error that says which optional dependencies to install."""
    try:
        with import_lock:
            yield
    except ImportError as error:
        raise BackendError(
            f"this format needs the extra `{extra}`: pip install {_EXTRAS[extra]}"
        ) from error
