"""Flatten a run's results to arrays, and save them."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from emery.base.atomic_files import replace_atomically
from emery.base.dtypes import F32, I8, MINIFLOATS, STORAGE_ONLY, short_name
from emery.base.errors import Error


def save(results: Mapping[str, np.ndarray], path: Path) -> None:
    """Write the results as .npy or .npz. If this fails, an existing file is left unchanged."""
    if path.suffix == ".npy" and len(results) != 1:
        raise Error(f"{str(path)!r} can hold one array, not {len(results)}; use .npz")
    arrays = {name: _to_storable(array) for name, array in results.items()}
    with replace_atomically(path) as partial, partial.open("wb") as file:
        if path.suffix == ".npy":
            np.save(file, arrays.popitem()[1])
            return
        # np.savez takes names as keywords, and an output may be called `file`.
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)


def _to_storable(array: np.ndarray) -> np.ndarray:
    """Convert what NumPy's formats cannot name (bf16, minifloats, sub-byte) or would pickle."""
    if array.dtype in STORAGE_ONLY:
        return array.astype(F32 if array.dtype in MINIFLOATS else I8)
    conversions: dict[str, Any] = {"bf16": F32, "object": str}
    return array.astype(conversions.get(short_name(array.dtype), array.dtype))


def as_arrays(results: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Flatten sequences to `NAME[0]` and so on, and maps to `NAME.keys` and `NAME.values`."""
    arrays: dict[str, np.ndarray] = {}
    for name, result in results.items():
        if isinstance(result, list) and result and isinstance(result[0], dict):
            rows = [list(row.values()) for row in result]
            arrays |= {f"{name}.keys": np.array(list(result[0])), f"{name}.values": np.array(rows)}
        elif isinstance(result, dict):
            arrays |= as_arrays({name: [result]})
        elif isinstance(result, list):
            arrays |= as_arrays({f"{name}[{index}]": item for index, item in enumerate(result)})
        elif result is not None:
            arrays[name] = result
    return arrays
