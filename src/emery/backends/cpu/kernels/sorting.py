"""A stable sort of keys with their indices, as a subroutine, and the keys that order numbers.

A short array is sorted by counting, in vectors, the keys that go before each one. A longer one
gets a radix sort, least significant digit first, on as many bits as the keys' range needs.
"""

import functools

import numpy as np

from emery.base import tuning
from emery.base.dim import Size
from emery.base.dtypes import HALF_FLOATS, I32, I64, U32, U64
from emery.base.target import Target
from emery.codegen import half_floats
from emery.codegen.expr import Expr, Index, maximum, minimum, select
from emery.codegen.masks import last_lane
from emery.codegen.pointer import Pointer
from emery.codegen.routine import Routine, RoutineBuilder


def key_dtype(dtype: np.dtype) -> np.dtype:
    """The type of the sort keys of a type of number."""
    return U64 if dtype.itemsize == 8 else U32


def sort_key(value: Expr, descending: bool = False) -> Expr:
    """Map a scalar or a vector to unsigned keys, which ascend in the wanted order of the values.

    The two zeros are equal. All NaNs are equal, and greater than infinity.
    """
    value = half_floats.to_f32(value) if value.dtype in HALF_FLOATS else value
    dtype = key_dtype(value.dtype)
    bits = 8 * dtype.itemsize
    signed, sign = I64 if dtype == U64 else I32, 1 << (bits - 1)
    if value.is_float:
        raw = value.bitcast(signed)
        magnitude = raw & (sign - 1)
        key = select(value.ne(value), sign - 1, select(raw < 0, -magnitude, magnitude)) ^ sign
    else:
        key = value.to(signed) ^ sign if value.is_signed else value.to(dtype)
    return (~key if descending else key).bitcast(dtype)


def sort_workspace_bytes(count: Size, keys: np.dtype, indices: np.dtype) -> Size:
    """The size of the workspace that `sort` needs for keys and indices of these types."""
    return (count + 1) * (keys.itemsize + indices.itemsize)


def sort(keys: Pointer, indices: Pointer, count: Index, workspace: Pointer) -> None:
    """Sort `count` keys in place, ascending and stably, and move `indices` along with them.

    The keys are from `sort_key`. The indices may be any values of 32 or 64 bits. The workspace is
    aligned to 8 bytes.
    """
    code = keys.code
    routine = _sort_routine(code.target._replace(embeds_sizes=True), keys.dtype, indices.dtype)
    code.call_void(routine, keys, indices, count, workspace)


@functools.lru_cache(tuning.MAX_CACHED_SUBROUTINES)
def _sort_routine(target: Target, key_type: np.dtype, index_type: np.dtype) -> Routine:
    code = RoutineBuilder(target)
    keys, indices = code.pointer_parameter(key_type), code.pointer_parameter(index_type)
    count, spare_keys = code.integer_parameter(), code.pointer_parameter(key_type)
    spare_indices = (spare_keys + (count + 1 & -2)).to(index_type)
    width = target.lanes * 4 // key_type.itemsize
    with code.if_(count < 2):
        code.ret()
    is_short = count <= tuning.MAX_RANK_SORT_VECTORS * width
    with code.if_(is_short):
        _rank_sort(keys, indices, count, width)
        code.ret()
    _radix_sort((keys, indices), (spare_keys, spare_indices), count)
    return code.finish("sort")


def _copy(source: Pointer, destination: Pointer, count: Expr) -> None:
    code, width = source.code, source.code.target.lanes * 4 // source.dtype.itemsize
    whole = count // width * width
    for start in code.loop(whole, 0, width):
        (destination + start).store((source + start).load(width))
    for position in code.loop(count, whole):
        destination[position] = source[position]


def _rank_sort(keys: Pointer, indices: Pointer, count: Expr, width: int) -> None:
    """Move each key to its rank: the number of smaller keys, and of equal ones before it."""
    code, capacity = keys.code, tuning.MAX_RANK_SORT_VECTORS * width
    old_keys, ranks = (code.stack_array(keys.dtype, capacity) for _ in range(2))
    old_indices, lanes = code.stack_array(indices.dtype, capacity), code.iota(width, keys.dtype)
    for start in code.loop(count, 0, width):
        end = minimum(start + width, count)
        exists = lanes < (end - start).to(keys.dtype)
        own = (keys + start).load(width, exists)
        (old_keys + start).store(own)
        (old_indices + start).store((indices + start).load(width, exists))
        rank = code.variable(code.constant(0, keys.dtype, width))
        for other in code.loop(start):
            rank.value += (keys[other] <= own).to(keys.dtype)
        for other in code.loop(end, start):
            key, is_before = keys[other], lanes > code.index(other - start).to(keys.dtype)
            rank.value += ((key < own) | (key.eq(own) & is_before)).to(keys.dtype)
        for other in code.loop(count, end):
            rank.value += (keys[other] < own).to(keys.dtype)
        (ranks + start).store(rank.value)
    for position in code.loop(count):
        destination = ranks[position].to(I64)
        keys[destination], indices[destination] = old_keys[position], old_indices[position]


def _bit_length(number: Expr) -> Expr:
    return last_lane(number.to(I64)) + 1


def _key_range(keys: Pointer, count: Expr) -> tuple[Expr, Expr]:
    """The smallest and the largest of some keys, of which there is at least one."""
    code = keys.code
    low, high = code.variable(keys[0]), code.variable(keys[0])
    for position in code.loop(count):
        key = keys[position]
        low.value, high.value = minimum(low.value, key), maximum(high.value, key)
    return low.value, high.value


def _radix_sort(
    arrays: tuple[Pointer, Pointer], spares: tuple[Pointer, Pointer], count: Expr
) -> None:
    code, key_type = count.code, arrays[0].dtype
    low, high = _key_range(arrays[0], count)
    bits = _bit_length(high - low)
    widest = minimum(maximum(_bit_length(count) - 2, tuning.MIN_RADIX_BITS), tuning.MAX_RADIX_BITS)
    passes = (bits + widest - 1) // widest
    digit_bits = (bits + passes - 1) // maximum(passes, 1)
    radix = code.index(1) << digit_bits
    starts, width = code.stack_array(I64, 2**tuning.MAX_RADIX_BITS), code.target.lanes // 2

    def arrays_after(done: Index) -> list[Pointer]:
        """The keys and the indices after a number of passes, each of which swaps the arrays."""
        is_odd = (code.index(done) & 1).ne(0)
        pairs = zip(arrays, spares, strict=True)
        return [code.pointer(select(is_odd, b.address, a.address), a.dtype) for a, b in pairs]

    for done in code.loop(passes):
        (keys, indices), (new_keys, new_indices) = arrays_after(done), arrays_after(done + 1)
        shift = (digit_bits * done).to(key_type)
        for digit in code.loop(radix, 0, width):
            (starts + digit).store(code.constant(0, I64, width))
        for position in code.loop(count):
            starts[((keys[position] - low) >> shift).to(I64) & (radix - 1)] += 1
        total = code.variable(0)
        for digit in code.loop(radix):
            starts[digit], total.value = total.value, total.value + starts[digit]
        for position in code.loop(count):
            key = keys[position]
            cursor = starts + (((key - low) >> shift).to(I64) & (radix - 1))
            destination = cursor.load()
            cursor.store(destination + 1)
            new_keys[destination], new_indices[destination] = key, indices[position]
    with code.if_((passes & 1).ne(0)):
        for spare, array in zip(spares, arrays, strict=True):
            _copy(spare, array, count)
