"""The operators that passes make of the Gathers and the weighted sums that a Resize becomes."""

import functools
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from numpy import ndarray

from emery.base.types import TensorType
from emery.ir.graph import Value
from emery.ir.inference import InferenceContext
from emery.ir.operator import Trait
from emery.ops.checks import shape_with_size
from emery.ops.registry import operator

Operand = TypeVar("Operand")


def _interpolated_type(_: InferenceContext, x: Value, *taps: Value, axis: int) -> TensorType:
    return TensorType(x.dtype, shape_with_size(x, axis, taps[0].size))


@operator("Interpolate", _interpolated_type, Trait.INTERNAL)
def interpolate(x: ndarray, *taps: ndarray, axis: int) -> ndarray:
    """A weighted sum along an axis. `taps` alternates vectors of positions and of their weights."""
    rows = np.moveaxis(x, axis, -1)
    terms = (rows[..., at] * weights for at, weights in zip(taps[::2], taps[1::2], strict=True))
    return np.moveaxis(functools.reduce(np.add, terms), -1, axis)


def tap_axes(attributes: dict, taps: Sequence) -> tuple[int, ...]:
    """The axis of each pair of positions and weights, for an Interpolate or a Downsample."""
    return attributes.get("axes") or (attributes["axis"],) * (len(taps) // 2)


def taps_by_axis(taps: Sequence[Operand], axes: Sequence[int]) -> dict[int, list[Operand]]:
    groups: dict[int, list[Operand]] = {}
    for axis, positions, weights in zip(axes, taps[::2], taps[1::2], strict=True):
        groups.setdefault(axis, []).extend((positions, weights))
    return groups


def _downsampled_type(
    _: InferenceContext, x: Value, *taps: Value, axes: Sequence[int]
) -> TensorType:
    lengths = {axis: group[0].size for axis, group in taps_by_axis(taps, axes).items()}
    shape = tuple(lengths.get(axis, size) for axis, size in enumerate(x.shape))
    return TensorType(taps[1].dtype, shape)


@operator("Downsample", _downsampled_type, Trait.INTERNAL)
def _downsample(x: ndarray, *taps: ndarray, axes: Sequence[int]) -> ndarray:
    """A Cast to the type of the weights, and then an Interpolate along each of the taps' `axes`."""
    x = x.astype(taps[1].dtype, copy=False)
    for axis, group in taps_by_axis(taps, axes).items():
        x = interpolate(x, *group, axis=axis)
    return x
