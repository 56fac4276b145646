"""A tournament tree, which gives the positions of i32 keys one at a time, from the greatest down.

Building it takes a few vector instructions for each node, and taking a key from it has no branch
that depends on the keys. So it suits a search that may stop long before the last key.
"""

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.backends.cpu.kernels.loops import reduce_lanes
from emery.base.dim import Size
from emery.base.dtypes import I32, I64
from emery.codegen.expr import Expr, maximum, select
from emery.codegen.masks import first_lane, mask_bits
from emery.codegen.pointer import Pointer

NO_KEY = -(2**31)  # A position with this key is never given.

_ARITY = 16
_MAX_LEVELS = 16  # Enough for any 64-bit length.


class Tournament:
    """The first level is the keys, and each further one has the maxima of the nodes below it.

    Write `length` keys to `keys`, and then call `build`. Of equal keys, the first comes first.
    """

    def __init__(self, code: KernelBuilder, memory: Pointer, length: Expr) -> None:
        self._code, self.keys, self._length = code, memory, length
        self._level_starts = code.stack_array(I64, _MAX_LEVELS)
        self._levels = code.variable(0)
        self._best = code.variable(code.constant(NO_KEY, I32))

    @staticmethod
    def bytes_for(length: Size) -> Size:
        # Each level is padded by up to a node.
        return (length + length // (_ARITY - 1) + (_ARITY + 1) * _MAX_LEVELS) * I32.itemsize

    @property
    def is_empty(self) -> Expr:
        return self._best.value.eq(NO_KEY)

    def build(self) -> None:
        code = self._code
        start, length = code.variable(0), code.variable(self._length)
        with code.while_true() as levels:
            self._level_starts[self._levels.value] = start.value
            self._levels.value += 1
            level = self.keys + start.value
            (level + length.value).store(code.constant(NO_KEY, I32, _ARITY))
            length.value = maximum((length.value + (_ARITY - 1)) // _ARITY, 1)
            start.value += length.value * _ARITY
            for node in code.loop(length.value):
                self._best.value = reduce_lanes((level + node * _ARITY).load(_ARITY), maximum)
                self.keys[start.value + node] = self._best.value
            levels.break_if(length.value.eq(1))

    def pop(self) -> Expr:
        """Remove the greatest key, of which there must be one, and return its position."""
        code, levels = self._code, self._levels.value
        position = code.variable(0)
        for depth in code.loop(levels):
            first = position.value * _ARITY
            node = self.keys + self._level_starts[levels - 1 - depth] + first
            position.value = first + first_lane(mask_bits(node.load(_ARITY).eq(self._best.value)))
        winner = position.value
        self._best.value = code.constant(NO_KEY, I32)
        for level in code.loop(levels):
            lane = position.value % _ARITY
            node = self.keys + self._level_starts[level] + (position.value - lane)
            keys, is_on_path = node.load(_ARITY), code.iota(_ARITY, I32).eq(lane.to(I32))
            node.store(select(is_on_path, self._best.value, keys))
            # Leaving out the new key lets the levels' reductions overlap.
            runner_up = reduce_lanes(select(is_on_path, NO_KEY, keys), maximum)
            self._best.value = maximum(self._best.value, runner_up)
            position.value //= _ARITY
        return winner
