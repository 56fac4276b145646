"""Arrays from NumPy's files, JSON and ONNX's tensors."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from emery.base.errors import Error
from emery.formats.files import MappedFiles
from emery.formats.onnx.schema import onnx
from emery.formats.onnx.tensors import TensorReader


def read_numpy(path: str) -> np.ndarray | dict[str, np.ndarray]:
    try:
        with open(path, "rb") as file:
            contents = np.load(file, allow_pickle=False)
            return contents if isinstance(contents, np.ndarray) else dict(contents)
    except OSError as error:
        raise Error(f"cannot read {path!r}: {error.strerror or error}") from None
    except Exception as error:  # A damaged file fails in whichever parser it reaches.
        raise Error(f"{path!r} is not a .npy or .npz file of numbers: {error}") from None


def read_json(path: str) -> Any:
    try:
        return json.loads(read_bytes(path), object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise Error(f"{path!r} is not JSON: {error}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"it has the key {key!r} twice")
        found[key] = value
    return found


def read_tensor(path: str) -> tuple[str, np.ndarray]:
    """A TensorProto's name, which may be empty, and its elements."""
    tensor = onnx.TensorProto()
    try:
        tensor.ParseFromString(read_bytes(path))
    except DecodeError:
        raise Error(f"{path!r} is not an ONNX tensor") from None
    try:
        return tensor.name, np.array(TensorReader(MappedFiles(), Path(path), None).read(tensor))
    except Error as error:
        raise Error(f"{path!r} is not an ONNX tensor: {error}") from None


def read_bytes(path: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise Error(f"cannot read {path!r}: {error.strerror}") from None
