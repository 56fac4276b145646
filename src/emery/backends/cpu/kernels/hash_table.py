"""Hash tables with linear probing, which are built at compile time and searched by kernels.

A table is an array of (key, index) pairs of i64. An index of -1 marks an empty slot. Probing does
not wrap around: the table runs on past the last home slot, and ends with an empty one.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.base import tuning
from emery.base.dtypes import I64, U8, U64
from emery.codegen.expr import Expr, Index, select
from emery.codegen.pointer import Pointer

_MULTIPLIER = 0x9E3779B97F4A7C15  # 2⁶⁴ divided by the golden ratio.
_WORD_BYTES = 8


class HashTable(NamedTuple):
    """The slots of a table, and the shift that takes a key's hash to its home slot."""

    slots: np.ndarray
    shift: int


def build_table(keys: np.ndarray, indices: np.ndarray) -> HashTable:
    """Build the table that maps keys of 64 bits to indices, which are not negative."""
    fewest, most = (factor * len(keys) for factor in tuning.HASH_SLOTS_PER_KEY)
    bits = (max(fewest, min(most, tuning.MAX_SPARSE_HASH_SLOTS), 2) - 1).bit_length()
    keys = keys.view(U64)
    homes = ((keys ^ keys >> 32) * np.uint64(_MULTIPLIER) >> 64 - bits).astype(I64)
    order, ranks = np.argsort(homes, stable=True), np.arange(len(keys))
    # In this order, each key goes to its home or else just after the key before it.
    positions = np.maximum.accumulate(homes[order] - ranks) + ranks
    slots = np.full((max(2**bits, positions.max(initial=0) + 2), 2), -1, I64)
    slots[positions, 0], slots[positions, 1] = keys[order].view(I64), indices[order]
    return HashTable(slots, 64 - bits)


def search(
    slots: Pointer, shift: Expr, key: Expr, confirm: Callable[[Expr], Expr] | None = None
) -> Expr:
    """Emit a search for a key, which gives its index or -1.

    If keys are only digests, `confirm` tests whether an index is the one that is wanted.
    """
    code, bits = slots.code, key.to(U64)
    home = ((bits ^ bits >> 32) * _MULTIPLIER >> shift.to(U64)).to(I64)
    position, found = code.variable(2 * home), code.variable(-1)
    with code.while_true() as probing:
        slot = slots + position.value
        found.value = slot[1]
        if confirm:
            probing.break_if(found.value < 0)
            with code.if_(slot[0].eq(key)):
                probing.break_if(confirm(found.value))
        else:
            # One branch serves a match and an empty slot, so it is well predicted for any mix.
            is_full = ~(found.value >> 63)
            probing.break_if(code.emit(f"freeze {(slot[0] ^ key) & is_full}", I64).eq(0))
        position.value += 2
    return found.value


def build_string_table(vocabulary: dict[str, int]) -> tuple[HashTable, np.ndarray]:
    """Build the table of some strings' digests, and the records into which its indices point.

    A record is a string's vocabulary index, its length in bytes, and its UTF-8 in whole words. The
    digest is the length plus a polynomial in those words.
    """
    strings = [key.encode() for key in vocabulary]
    lengths = np.fromiter(map(len, strings), I64, len(strings))
    sizes = 2 + -(-lengths // _WORD_BYTES)
    starts = sizes.cumsum() - sizes
    blank_header = bytes(2 * _WORD_BYTES)
    joined = b"".join(blank_header + item + bytes(-len(item) % _WORD_BYTES) for item in strings)
    records = np.frombuffer(joined, "<i8").copy()
    exponents = np.repeat(starts + sizes, sizes) - np.arange(len(records))
    terms = records.view(U64) * np.uint64(_MULTIPLIER) ** exponents.astype(U64)
    digests = np.add.reduceat(terms, starts) + lengths.astype(U64)
    records[starts], records[starts + 1] = list(vocabulary.values()), lengths
    return build_table(digests, starts), records


def search_string(
    code: KernelBuilder, slots: Pointer, shift: Expr, records: Pointer, text: Pointer, length: Expr
) -> Expr:
    """Emit a search for a string, which gives its vocabulary index or -1.

    The string must not be empty, and up to seven bytes after it are read.
    """
    assert text.dtype == U8
    whole_words = (length - 1) // _WORD_BYTES

    def word(index: Index) -> Expr:
        return (text + index * _WORD_BYTES).load(_WORD_BYTES).bitcast_lanes(I64)

    unused_bits = ((-length & _WORD_BYTES - 1) * 8).to(U64)
    last = (word(whole_words).to(U64) << unused_bits >> unused_bits).to(I64)
    digest = code.variable(0)
    for index in code.loop(whole_words):
        digest.value = (digest.value + word(index)) * _MULTIPLIER

    def is_same(start: Expr) -> Expr:
        record = records + start
        differences = code.variable(record[1] ^ length)
        with code.if_(differences.value.eq(0)):
            differences.value = record[2 + whole_words] ^ last
            for index in code.loop(whole_words):
                differences.value |= record[2 + index] ^ word(index)
        return differences.value.eq(0)

    start = search(slots, shift, (digest.value + last) * _MULTIPLIER + length, is_same)
    return select(start < 0, -1, records[select(start < 0, 0, start)])
