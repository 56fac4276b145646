"""Element types. They are NumPy's dtypes, with short names for facts and reports.

ml_dtypes takes longer to import than most models take to load, so bf16 is known here by its name
and imported only when a tensor has it.
"""

import functools

import numpy as np

BOOL: np.dtype = np.dtype(np.bool_)
I32: np.dtype = np.dtype(np.int32)
I64: np.dtype = np.dtype(np.int64)
F32: np.dtype = np.dtype(np.float32)
F64: np.dtype = np.dtype(np.float64)
OBJECT: np.dtype = np.dtype(object)  # Strings, byte blobs and symbolic dimensions.


@functools.cache
def short_name(dtype: np.dtype) -> str:
    if dtype.kind in "fiu":
        return f"{dtype.kind}{8 * dtype.itemsize}"
    return "bf16" if dtype.name == "bfloat16" else dtype.name


def named(name: str) -> np.dtype:
    """The dtype for one of `SUPPORTED.names`."""
    if name == "bf16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    return (
        np.dtype(name) if name in ("bool", "object") else np.dtype(f"{name[0]}{int(name[1:]) // 8}")
    )


class Dtypes:
    """A set of dtypes, given by their short names."""

    def __init__(self, *names: str) -> None:
        self.names = dict.fromkeys(names).keys()

    def __contains__(self, dtype: np.dtype) -> bool:
        return short_name(dtype) in self.names

    def __or__(self, other: "Dtypes") -> "Dtypes":
        return Dtypes(*self.names, *other.names)


BOOLEANS = Dtypes("bool")
FLOATS = Dtypes("f16", "bf16", "f32", "f64")
SIGNED = Dtypes("i8", "i16", "i32", "i64")
INTEGERS = SIGNED | Dtypes("u8", "u16", "u32", "u64")
NUMBERS = FLOATS | INTEGERS
PLAIN = NUMBERS | BOOLEANS
SUPPORTED = PLAIN | Dtypes("object")


def lowest(dtype: np.dtype) -> float:
    """The value that every other is at least as large as."""
    if dtype in INTEGERS:
        return np.iinfo(dtype).min
    return False if dtype == BOOL else -np.inf


def highest(dtype: np.dtype) -> float:
    if dtype in INTEGERS:
        return np.iinfo(dtype).max
    return True if dtype == BOOL else np.inf
