"""Element types. They are NumPy's dtypes, with short names for facts and reports."""

import ml_dtypes
import numpy as np

BOOL = np.dtype(np.bool_)
I32 = np.dtype(np.int32)
I64 = np.dtype(np.int64)
F32 = np.dtype(np.float32)
F64 = np.dtype(np.float64)
BF16 = np.dtype(ml_dtypes.bfloat16)

FLOATS = frozenset({np.dtype(np.float16), BF16, F32, F64})
SIGNED = frozenset(np.dtype(f"i{size}") for size in (1, 2, 4, 8))
UNSIGNED = frozenset(np.dtype(f"u{size}") for size in (1, 2, 4, 8))
INTEGERS = SIGNED | UNSIGNED
NUMBERS = FLOATS | INTEGERS
SUPPORTED = NUMBERS | {BOOL}

BY_NAME = {f"{dtype.kind}{8 * dtype.itemsize}": dtype for dtype in NUMBERS - {BF16}}
BY_NAME |= {"bf16": BF16, "bool": BOOL}
_NAMES = {dtype: name for name, dtype in BY_NAME.items()}


def short_name(dtype: np.dtype) -> str:
    return _NAMES.get(dtype, str(dtype))


def lowest(dtype: np.dtype) -> float:
    """The value that every other is at least as large as."""
    if dtype in INTEGERS:
        return np.iinfo(dtype).min
    return False if dtype == BOOL else -np.inf


def highest(dtype: np.dtype) -> float:
    if dtype in INTEGERS:
        return np.iinfo(dtype).max
    return True if dtype == BOOL else np.inf
