"""A vector of conditions as the bits of an integer, to find the lanes where it holds."""

from emery.base.dtypes import BOOL, I64
from emery.codegen.expr import Expr


def mask_bits(mask: Expr) -> Expr:
    """An i64 whose bit i is lane i of a mask of fewer than 64 lanes."""
    packed = mask.code.assign(f"bitcast {mask} to i{mask.lanes}")
    return mask.code.emit(f"zext i{mask.lanes} {packed} to i64", I64)


def first_lane(bits: Expr) -> Expr:
    """The position of the lowest bit that is set, or 64 if there is none."""
    return bits.code.call("llvm.cttz.i64", bits, bits.code.constant(0, BOOL), returns=I64)


def last_lane(bits: Expr) -> Expr:
    """The position of the highest bit that is set, or -1 if there is none."""
    return 63 - bits.code.call("llvm.ctlz.i64", bits, bits.code.constant(0, BOOL), returns=I64)
