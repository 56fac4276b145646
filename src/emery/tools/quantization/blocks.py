"""Round a matrix of weights to blocks of a few bits, each with a scale and a zero point."""

from typing import NamedTuple

import numpy as np

from emery.base import dim
from emery.base.bit_packing import pack_fields
from emery.base.dtypes import F32, U8
from emery.base.large_arrays import chunks

BLOCK_SIZE = 32
# The numbers of steps to try dividing a block's range into, as differences from the number that
# the codes have. More steps clip its extremes, and fewer may happen to fit its weights better.
_EXTRA_STEPS = (0.0, -0.5, 0.5, -1.0, 1.0)


class Blocks(NamedTuple):
    """MatMulNBits's inputs B, scales and zero_points, which stand for a matrix of N by K."""

    codes: np.ndarray
    scales: np.ndarray
    zero_points: np.ndarray


def block_shapes(n: int, k: int, bits: int) -> tuple[tuple[int, ...], ...]:
    """Return the shapes of the three arrays of `Blocks`."""
    count = dim.ceil_divide(k, BLOCK_SIZE)
    return (n, count, BLOCK_SIZE * bits // 8), (n, count), (n, dim.ceil_divide(count * bits, 8))


def quantize_blocks(weights: np.ndarray, bits: int, dtype: np.dtype) -> Blocks:
    """Quantize each row in blocks, with scales of this dtype. The last block is padded with 0."""
    codes_shape, shape, _ = block_shapes(len(weights), weights.shape[1], bits)
    codes, scales, points = np.empty(codes_shape, U8), np.empty(shape, dtype), np.empty(shape, U8)
    for rows, columns in chunks(weights, {1: BLOCK_SIZE}):
        part = weights[rows, columns]
        count = dim.ceil_divide(part.shape[1], BLOCK_SIZE)
        padded = np.zeros((count * BLOCK_SIZE, len(part)), F32)
        padded[: part.shape[1]] = part.T
        found = _fit(padded.reshape(count, BLOCK_SIZE, -1), 2**bits - 1, dtype)
        first = columns.start // BLOCK_SIZE
        place = rows, slice(first, first + count)
        codes[place] = pack_fields(found.codes.transpose(2, 0, 1), bits)
        scales[place], points[place] = found.scales.T, found.zero_points.T
    return Blocks(codes, scales, pack_fields(points, bits))


def _fit(x: np.ndarray, top: int, dtype: np.dtype) -> Blocks:
    """Choose codes from 0 to `top` for blocks that run along the middle axis.

    Each candidate's codes get the scale that fits them in least squares, and the best is kept. The
    first is plain rounding to nearest, so no block has a larger squared error than with that.
    """
    # Blocks are scaled to magnitudes of at most 1, so that no square overflows or vanishes.
    magnitudes = np.maximum(np.abs(x).max(1, keepdims=True), np.finfo(F32).tiny)
    x = x / magnitudes
    low, high = x.min(1, keepdims=True, initial=0), x.max(1, keepdims=True, initial=0)
    span, scratch = np.maximum(high - low, 1), np.empty_like(x)
    best_error = np.full_like(low, np.inf)
    best_scale, best_point = np.zeros_like(low), np.zeros_like(low)

    def round_to(inverse: np.ndarray, point: np.ndarray) -> np.ndarray:
        np.rint(np.multiply(x, inverse, out=scratch), out=scratch)
        return np.minimum(np.maximum(scratch, -point, out=scratch), top - point, out=scratch)

    def dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.einsum("bkn,bkn->bn", a, b)[:, None]

    for extra in _EXTRA_STEPS:
        inverse = (top + extra) / span
        point = np.clip(np.rint(-low * inverse - extra / 2), 0, top)
        steps = round_to(inverse, point)
        scale = dot(x, steps) / np.maximum(dot(steps, steps), 1)
        steps *= scale
        steps -= x
        is_better = (error := dot(steps, steps)) < best_error
        for best, found in ((best_error, error), (best_scale, scale), (best_point, point)):
            np.copyto(best, found, where=is_better)
    # The codes are chosen last, for the scales as they are stored.
    scales = (best_scale * magnitudes).astype(dtype)
    stored = scales.astype(F32)
    inverse = np.divide(magnitudes, stored, out=np.zeros_like(stored), where=stored > 0)
    codes = round_to(inverse, best_point) + best_point
    return Blocks(codes.astype(U8), scales[:, 0], best_point[:, 0].astype(U8))
