"""The types of the C interface, as 64-bit words. `header.h.jinja` spells the same in C."""

from enum import IntEnum

from emery.ir.graph import MAX_RANK

MESSAGE_BYTES = 1024  # They follow an error's code, which is an int.


class Status(IntEnum):
    OK = 0
    BAD_ARGUMENT = 1
    UNSUPPORTED_CPU = 2
    BAD_WEIGHTS = 3
    BAD_SIZES = 4
    BAD_VALUES = 5
    OUT_OF_MEMORY = 6


class Input(IntEnum):
    DATA = 0
    BYTES = 1
    RANK = 2
    SHAPE = 3
    WORDS = SHAPE + MAX_RANK


class Output(IntEnum):
    DATA = 0
    BYTES = 1
    CAPACITY = 2
    RANK = 3
    SHAPE = 4
    WORDS = SHAPE + MAX_RANK
