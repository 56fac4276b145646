"""Pack constant weights at load time into the panels that the GEMM microkernel reads."""

import numpy as np

from emery.base.dtypes import I32


def pack_panels(matrices: np.ndarray, nr: int, k_axes: int = 1) -> np.ndarray:
    """Rearrange [..., *K, N] as [..., panel, *K, NR], where K has `k_axes` axes.

    The last panel is padded with zeros. If it needs no padding, the result is a view.
    """
    missing = -matrices.shape[-1] % nr
    if missing:
        matrices = np.pad(matrices, [(0, 0)] * (matrices.ndim - 1) + [(0, missing)])
    split = matrices.reshape(*matrices.shape[:-1], matrices.shape[-1] // nr, nr)
    return np.moveaxis(split, -2, -2 - k_axes)


def pack_interleaved_panels(
    matrices: np.ndarray, nr: int, k_per_word: int, k_axes: int = 1
) -> np.ndarray:
    """Like `pack_panels`, but with consecutive elements along K in one 32-bit word.

    This is the VNNI layout, which the int8 and bf16 dot-product instructions take.
    """
    if k_per_word > 1:
        pads = [*[(0, 0)] * (matrices.ndim - 1), (0, -matrices.shape[-2] % k_per_word)]
        by_column = np.ascontiguousarray(np.pad(matrices.swapaxes(-1, -2), pads))
        matrices = by_column.view(I32).swapaxes(-1, -2)
    return pack_panels(matrices, nr, k_axes)
