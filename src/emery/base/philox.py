"""The Philox4x32-10 generator, which maps a key and a counter to a block of 128 random bits.

Its arithmetic serves NumPy arrays and generated code alike, so the two draw the same numbers.
"""

from typing import Any

_MULTIPLIERS, _KEY_INCREMENTS, _ROUNDS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85), 10
_LOW_WORD = 2**32 - 1


def philox(key: Any, counter: Any, stream: int = 0) -> tuple[Any, Any]:
    """The two u64 halves of each u64 counter's block. `stream` is the counters' upper half."""
    # Only the low word of each variable matters.
    a, b, c, d = counter, counter >> 32, (counter & 0) + (stream & _LOW_WORD), stream >> 32
    keys = key & _LOW_WORD, key >> 32
    for number in range(_ROUNDS):
        low, high = (k + number * step for k, step in zip(keys, _KEY_INCREMENTS, strict=True))
        left, right = (a & _LOW_WORD) * _MULTIPLIERS[0], (c & _LOW_WORD) * _MULTIPLIERS[1]
        a, b, c, d = (right >> 32) ^ b ^ low, right, (left >> 32) ^ d ^ high, left
    return (a & _LOW_WORD) | (b << 32), (c & _LOW_WORD) | (d << 32)
