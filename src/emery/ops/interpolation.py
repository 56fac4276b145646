"""Interpolate, which passes make of the Gathers and the weighted sum that a Resize becomes."""

import functools

import numpy as np
from numpy import ndarray

from emery.base.types import TensorType
from emery.ir.graph import Value
from emery.ir.inference import InferenceContext
from emery.ir.operator import Trait
from emery.ops.checks import shape_with_size
from emery.ops.registry import operator


def _interpolated_type(_: InferenceContext, x: Value, *taps: Value, axis: int) -> TensorType:
    return TensorType(x.dtype, shape_with_size(x, axis, taps[0].size))


@operator("Interpolate", _interpolated_type, Trait.INTERNAL)
def interpolate(x: ndarray, *taps: ndarray, axis: int) -> ndarray:
    """A weighted sum along an axis. `taps` alternates vectors of positions and of their weights."""
    rows = np.moveaxis(x, axis, -1)
    terms = (rows[..., at] * weights for at, weights in zip(taps[::2], taps[1::2], strict=True))
    return np.moveaxis(functools.reduce(np.add, terms), -1, axis)
