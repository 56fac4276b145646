"""Pack stored weights at load time into the panels that the GEMM microkernel reads."""

import numpy as np

from emery.base.dtypes import I32


def pack_panels(matrices: np.ndarray, width: int, depth_axes: int = 1) -> np.ndarray:
    """Stored weights [..., *depth, columns] as [..., panel, *depth, width], uncopied if it can."""
    missing = -matrices.shape[-1] % width
    if missing:
        matrices = np.pad(matrices, [(0, 0)] * (matrices.ndim - 1) + [(0, missing)])
    split = matrices.reshape(*matrices.shape[:-1], matrices.shape[-1] // width, width)
    return np.moveaxis(split, -2, -2 - depth_axes)


def pack_interleaved_panels(
    matrices: np.ndarray, width: int, per_word: int, depth_axes: int = 1
) -> np.ndarray:
    """As `pack_panels`, with each column's neighbors along the last depth axis in one word."""
    if per_word > 1:
        margins = [*[(0, 0)] * (matrices.ndim - 1), (0, -matrices.shape[-2] % per_word)]
        by_column = np.ascontiguousarray(np.pad(matrices.swapaxes(-1, -2), margins))
        matrices = by_column.view(I32).swapaxes(-1, -2)
    return pack_panels(matrices, width, depth_axes)
