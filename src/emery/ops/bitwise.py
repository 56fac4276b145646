"""Bitwise operators, and the packing of small integers into words."""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from emery.base import dim
from emery.base.bit_packing import pack_fields, unpack_fields
from emery.base.dim import Size
from emery.base.dtypes import INTEGERS, U8, U64, DtypeSet
from emery.base.errors import DtypeMismatchError, ModelError
from emery.base.types import TensorType
from emery.ir.graph import Value
from emery.ir.inference import InferenceContext
from emery.ir.operator import Trait
from emery.ops.checks import check_choice, common_dtype, known_size, resolve_axis, shape_with_size
from emery.ops.registry import elementwise, operator

_WORD_DTYPES = DtypeSet("u8", "u32")


@elementwise("BitwiseAnd", INTEGERS)
def bitwise_and(a: ndarray, b: ndarray) -> ndarray:
    return a & b


@elementwise("BitwiseOr", INTEGERS)
def bitwise_or(a: ndarray, b: ndarray) -> ndarray:
    return a | b


@elementwise("BitwiseXor", INTEGERS)
def bitwise_xor(a: ndarray, b: ndarray) -> ndarray:
    return a ^ b


@elementwise("BitwiseNot", INTEGERS)
def bitwise_not(x: ndarray) -> ndarray:
    return ~x


def _shift_type(
    context: InferenceContext, x: Value, amount: Value, *, direction: str
) -> TensorType:
    check_choice("direction", direction, ("LEFT", "RIGHT"))
    return TensorType(common_dtype([x, amount], INTEGERS), context.broadcast(x.shape, amount.shape))


@operator("BitShift", _shift_type, Trait.ELEMENTWISE)
def bit_shift(x: ndarray, amount: ndarray, *, direction: str) -> ndarray:
    return x << amount if direction == "LEFT" else x >> amount


class _Packing(NamedTuple):
    """The packed layout: each `group` digits in base `radix` make one field of `width` bits."""

    radix: int
    group: int
    width: int

    def word_count(self, count: Size, dtype: np.dtype) -> Any:
        """Return the number of words of `dtype` that `count` digits take."""
        return dim.ceil_divide(dim.ceil_divide(count, self.group) * self.width, 8 * dtype.itemsize)

    @property
    def place_values(self) -> ndarray:
        """The place value of each digit of a field."""
        return U64.type(self.radix) ** np.arange(self.group, dtype=U64)


def _packing(bits: int | None, radix: int | None, group_size: int | None) -> _Packing:
    """Check the attributes of Pack or Unpack, and return the layout that they describe."""
    if bits is not None and radix is None and group_size is None and 1 <= bits <= 8:
        return _Packing(2**bits, 1, bits)
    if bits is None and radix and group_size and 2 <= radix <= 256 and 0 < group_size < 63:
        if radix**group_size < 2**63:
            return _Packing(radix, group_size, (radix**group_size - 1).bit_length())
        raise ModelError(f"{group_size} digits below {radix} do not fit 63 bits")
    raise ModelError("it needs bits from 1 to 8, or else a radix from 2 to 256 and a group_size")


def _pack_type(
    _: InferenceContext, x: Value, *, axis: int, output_type: np.dtype, **packing: Any
) -> TensorType:
    common_dtype([x], DtypeSet("u8"))
    if output_type not in _WORD_DTYPES:
        raise DtypeMismatchError("output_type must be u8 or u32")
    axis = resolve_axis(axis, x.rank)
    return TensorType(
        output_type,
        shape_with_size(x, axis, _packing(**packing).word_count(x.shape[axis], output_type)),
    )


def _pad_last_axis(rows: ndarray, multiple: int) -> ndarray:
    """Pad the last axis with zeros to a multiple of `multiple`."""
    return np.pad(rows, [*[(0, 0)] * (rows.ndim - 1), (0, -rows.shape[-1] % multiple)])


@operator("Pack", _pack_type)
def pack(
    x: ndarray,
    *,
    axis: int = -1,
    bits: int | None = None,
    radix: int | None = None,
    group_size: int | None = None,
    output_type: np.dtype = U8,
) -> ndarray:
    """Pack u8 values along `axis` into words: `bits` each, or as groups of base-`radix` digits."""
    packing = _packing(bits, radix, group_size)
    digits = _pad_last_axis(np.moveaxis(x, axis, -1), packing.group)
    fields = (
        digits.reshape(*digits.shape[:-1], digits.shape[-1] // packing.group, packing.group)
        @ packing.place_values
    )
    packed = _pad_last_axis(pack_fields(fields, packing.width), output_type.itemsize)
    return np.moveaxis(np.ascontiguousarray(packed).view(output_type), -1, axis)


def _unpack_type(
    context: InferenceContext, x: Value, count: Value, *, axis: int, **packing: Any
) -> TensorType:
    axis, dtype = resolve_axis(axis, x.rank), common_dtype([x], _WORD_DTYPES)
    (length,) = context.fill_unknown([known_size(context, count)])
    needed = _packing(**packing).word_count(length, dtype)
    context.require_equal(x.shape[axis], needed, "the counts of words given and needed")
    return TensorType(U8, shape_with_size(x, axis, length))


@operator("Unpack", _unpack_type)
def unpack(
    x: ndarray,
    count: ndarray,
    *,
    axis: int = -1,
    bits: int | None = None,
    radix: int | None = None,
    group_size: int | None = None,
) -> ndarray:
    """Unpack `count` values along `axis`. This is the inverse of `pack`."""
    packing, length = _packing(bits, radix, group_size), count.item()
    if length < 0 or packing.word_count(length, x.dtype) != x.shape[axis]:
        raise ValueError(f"{x.shape[axis]} words do not hold {length} codes")
    packed = np.ascontiguousarray(np.moveaxis(x, axis, -1)).view(U8)
    fields = unpack_fields(packed, packing.width, -(-length // packing.group))
    if packing.radix == 2**packing.width:
        return np.moveaxis(fields, -1, axis)
    digits = fields[..., None] // packing.place_values % U64.type(packing.radix)
    codes = digits.reshape(*fields.shape[:-1], fields.shape[-1] * packing.group)[..., :length]
    return np.moveaxis(codes, -1, axis)
