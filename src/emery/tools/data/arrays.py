"""Read arrays from NumPy files, JSON and serialized ONNX tensors."""

import json
import math
import os
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np
from google.protobuf.message import DecodeError

from emery.base.errors import Error, LimitError
from emery.formats.files import MappedFiles
from emery.formats.folders import DiskFolder
from emery.formats.onnx.schema import onnx
from emery.formats.onnx.tensors import TensorReader
from emery.formats.unpacking import UnpackBudget, check_member_count

_ZIP_MAGIC = b"PK"


def read_numpy(path: str) -> np.ndarray | dict[str, np.ndarray]:
    """Read a .npy file as an array, or a .npz file as a dict of arrays."""
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            is_archive = file.peek().startswith(_ZIP_MAGIC)
            return _read_npz(file, size) if is_archive else _read_npy(file, size)
    except (LimitError, MemoryError) as error:
        raise LimitError(f"{path!r}: {error}") from None
    except OSError as error:
        raise Error(f"cannot read {path!r}: {error.strerror or error}") from None
    except Exception as error:  # A damaged file fails in whichever parser it reaches.
        raise Error(f"{path!r} is not a .npy or .npz file of numbers: {error}") from None


def _read_npz(file: IO[bytes], size: int) -> dict[str, np.ndarray]:
    with zipfile.ZipFile(file) as archive:
        members, arrays = archive.infolist(), {}
        check_member_count(len(members))
        UnpackBudget("its arrays", size).add(sum(member.file_size for member in members))
        for member in members:
            # Other methods decompress a whole block at once, ignoring the declared size.
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError("it is compressed in a way that NumPy does not write")
            with archive.open(member) as member_file:
                arrays[member.filename.removesuffix(".npy")] = _read_npy(
                    member_file, member.file_size
                )
        return arrays


def _read_npy(file: IO[bytes], size: int) -> np.ndarray:
    """Read one .npy array, after checking that `size` bytes can hold its declared shape.

    NumPy would allocate the whole array before it found the file too short.
    """
    npy = np.lib.format
    is_first_version = npy.read_magic(file) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    if not dtype.hasobject and (needed := math.prod(shape) * dtype.itemsize) > size:
        raise ValueError(f"it holds under {size:,} bytes, but its shape needs {needed:,}")
    file.seek(0)
    return npy.read_array(file, allow_pickle=False)


def read_json(path: str) -> Any:
    """Parse a JSON file, rejecting duplicate keys."""
    try:
        return json.loads(read_bytes(path), object_pairs_hook=_reject_duplicate_keys)
    except (ValueError, RecursionError) as error:
        raise Error(f"{path!r} is not JSON: {error}") from None


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"it has the key {key!r} twice")
        found[key] = value
    return found


def read_tensor(path: str) -> tuple[str, np.ndarray]:
    """Read a TensorProto file. Return its name, which may be empty, and its array."""
    tensor = onnx.TensorProto()
    try:
        tensor.ParseFromString(read_bytes(path))
    except DecodeError:
        raise Error(f"{path!r} is not an ONNX tensor") from None
    try:
        return tensor.name, np.array(TensorReader(DiskFolder(path, MappedFiles())).read(tensor))
    except Error as error:
        raise Error(f"{path!r} is not an ONNX tensor: {error}") from None


def read_bytes(path: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise Error(f"cannot read {path!r}: {error.strerror}") from None
