"""Find the lanes in which a vector of conditions holds."""

from emery.base.dtypes import BOOL, I64
from emery.codegen.expr import Expr


def any_lane(mask: Expr) -> Expr:
    if mask.lanes == 1:
        return mask
    return mask.code.call(f"llvm.vector.reduce.or.v{mask.lanes}i1", mask, returns=BOOL)


def mask_bits(mask: Expr) -> Expr:
    """An i64 whose bit i is lane i of a mask of at most 64 lanes."""
    if mask.lanes == 64:
        return mask.code.emit(f"bitcast {mask} to i64", I64)
    packed = mask.code.assign(f"bitcast {mask} to i{mask.lanes}")
    return mask.code.emit(f"zext i{mask.lanes} {packed} to i64", I64)


def first_lane(bits: Expr) -> Expr:
    """The position of the lowest bit that is set, or 64 if there is none."""
    return bits.code.call("llvm.cttz.i64", bits, bits.code.constant(0, BOOL), returns=I64)


def last_lane(bits: Expr) -> Expr:
    """The position of the highest bit that is set, or -1 if there is none."""
    return 63 - bits.code.call("llvm.ctlz.i64", bits, bits.code.constant(0, BOOL), returns=I64)
