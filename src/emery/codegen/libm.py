"""Calls of the C math library for the lanes of a vector."""

from emery.base.dtypes import F32
from emery.codegen.expr import Expr, select
from emery.codegen.masks import any_lane


def call_libm(name: str, *operands: Expr) -> Expr:
    """Apply libm's function `name` to each lane, in a loop."""
    code, dtype, lanes = operands[0].code, operands[0].dtype, max(x.lanes for x in operands)
    arrays = [code.stack_array(dtype, lanes) for _ in operands]
    for array, operand in zip(arrays, operands, strict=True):
        array.store(operand.splat(lanes))
    function = f"{name}f" if dtype == F32 else name
    for lane in code.loop(lanes):
        arrays[0][lane] = code.call(function, *(array[lane] for array in arrays), returns=dtype)
    return arrays[0].load(lanes)


def fall_back_to_libm(is_special: Expr, usual: Expr, name: str, *operands: Expr) -> Expr:
    """Return `usual`, but with the result of libm's function `name` in the special lanes."""
    result = usual.code.variable(usual)
    with usual.code.if_(any_lane(is_special)):
        result.value = select(is_special, call_libm(name, *operands).to(usual.dtype), usual)
    return result.value
