"""A run's results as plain arrays, and in a file."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from emery.base.atomic_files import replacing
from emery.base.dtypes import MINIFLOATS, STORAGE_ONLY, short_name
from emery.base.errors import Error


def save(results: Mapping[str, np.ndarray], path: Path) -> None:
    """As one .npy, or a .npz. An earlier file stays as it was if this fails."""
    if path.suffix == ".npy" and len(results) != 1:
        raise Error(f"{str(path)!r} can hold one array, not {len(results)}; use .npz")
    plain = {name: _storable(array) for name, array in results.items()}
    with replacing(path) as partial, partial.open("wb") as file:
        if path.suffix == ".npy":
            np.save(file, plain.popitem()[1])
            return
        # np.savez takes names as keywords, and an output may be called `file`.
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in plain.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)


def _storable(array: np.ndarray) -> np.ndarray:
    """NumPy's formats cannot name bf16 or the narrow types, and would pickle objects."""
    if array.dtype in STORAGE_ONLY:
        return array.astype("f4" if array.dtype in MINIFLOATS else "i1")
    return array.astype({"bf16": "f4", "object": "U"}.get(short_name(array.dtype), array.dtype))


def as_arrays(results: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """A sequence's tensors are `NAME[0]` and so on. Maps give `NAME.keys` and `NAME.values`."""
    arrays: dict[str, np.ndarray] = {}
    for name, result in results.items():
        if isinstance(result, list) and result and isinstance(result[0], dict):
            rows = [list(row.values()) for row in result]
            arrays |= {f"{name}.keys": np.array(list(result[0])), f"{name}.values": np.array(rows)}
        elif isinstance(result, dict):
            arrays |= as_arrays({name: [result]})
        elif isinstance(result, list):
            arrays |= as_arrays({f"{name}[{at}]": item for at, item in enumerate(result)})
        elif result is not None:
            arrays[name] = result
    return arrays
