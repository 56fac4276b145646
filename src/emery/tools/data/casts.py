"""Cast users' numbers to an input's dtype, without changing any in silence."""

import numpy as np

from emery.base.dtypes import BOOLEANS, INTEGERS


def cast_numbers(values: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """Return the cast, and a mask of the integers that it changes or the floats that overflow."""
    with np.errstate(all="ignore"):
        converted = values.astype(dtype)
    if dtype in INTEGERS | BOOLEANS:
        return converted, converted != values
    return converted, np.isfinite(converted) != np.isfinite(values)
