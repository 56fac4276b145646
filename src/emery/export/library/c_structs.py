"""The layouts of the C interface's structs, which must match `header.h.jinja`."""

from enum import IntEnum

from emery.base.types import MAX_RANK

MESSAGE_BYTES = 1024


class ErrorRecord(IntEnum):
    """The fields of the `_error` struct, in 32-bit words."""

    CODE = 0
    MESSAGE = 1


class Status(IntEnum):
    """What a function that can fail returns."""

    OK = 0
    BAD_ARGUMENT = 1
    UNSUPPORTED_CPU = 2
    BAD_WEIGHTS = 3
    BAD_SIZES = 4
    BAD_VALUES = 5
    OUT_OF_MEMORY = 6


class InputWord(IntEnum):
    """The fields of the `_input` struct, in 64-bit words."""

    DATA = 0
    BYTES = 1
    RANK = 2
    SHAPE = 3
    WORDS = SHAPE + MAX_RANK


class OutputWord(IntEnum):
    """The fields of the `_output` struct, in 64-bit words. The first two match `InputWord`'s."""

    DATA = 0
    BYTES = 1
    CAPACITY = 2
    RANK = 3
    SHAPE = 4
    WORDS = SHAPE + MAX_RANK
