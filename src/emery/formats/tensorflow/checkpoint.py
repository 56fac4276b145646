"""Read a SavedModel's variables (a tensor bundle). Its index is a LevelDB table."""

import struct
from collections.abc import Iterator

import google_crc32c
import numpy as np
from google.protobuf.message import DecodeError

from emery.base import host
from emery.base.errors import LimitError, ModelError, UnsupportedOperatorError, error_context
from emery.base.locks import cached_property
from emery.formats.folders import Folder
from emery.formats.protobuf_wire import read_varint
from emery.formats.tensorflow.schema import BundleEntry, BundleHeader
from emery.formats.tensorflow.tensors import from_bytes
from emery.formats.unpacking import MAX_EXPANSION_RATIO

_PREFIX = "variables/variables"
_TABLE_MAGIC = bytes.fromhex("57fb808b247547db")
_FOOTER_LENGTH = 48
_TRAILER_LENGTH = 5  # After each block: its compression type, and a checksum.
_CHECKSUM_OFFSET = 0xA282EAD8
_CHECKSUM_CHUNK_BYTES = 1 << 20


class Checkpoint:
    """The checkpoint in a SavedModel's folder. Each variable's checksum is verified on reading."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    def read(self, key: str) -> np.ndarray:
        with error_context(f"the variable {key!r}"):
            try:
                header = BundleHeader.FromString(self._entries[b""])
                if (serialized := self._entries.get(key.encode(errors="surrogateescape"))) is None:
                    raise ModelError("the checkpoint lacks it")
                entry = BundleEntry.FromString(serialized)
            except (DecodeError, struct.error, KeyError):
                raise ModelError(f"{_PREFIX}.index is cut short or damaged") from None
            if entry.slices or header.is_big_endian:
                raise UnsupportedOperatorError("it is stored in slices, or big-endian")
            name = f"{_PREFIX}.data-{entry.shard_id:05}-of-{header.num_shards:05}"
            contents = self._folder.read(name)[entry.offset :][: entry.size]
            array = (
                from_bytes(contents, entry.dtype, entry.shape)
                if len(contents) == entry.size
                else None
            )
            if array is None or _checksum(contents) != entry.crc32c:
                raise ModelError(f"{name} is cut short or damaged")
            return array

    @cached_property
    def _entries(self) -> dict[bytes, memoryview]:
        table = self._folder.read(f"{_PREFIX}.index")
        if table[-len(_TABLE_MAGIC) :] != _TABLE_MAGIC:
            raise DecodeError
        return dict(_LevelDbTable(table).entries())


def _checksum(contents: memoryview) -> int:
    """Return LevelDB's masked CRC-32C."""
    crc = 0
    for start in range(0, len(contents), _CHECKSUM_CHUNK_BYTES):
        crc = google_crc32c.extend(crc, bytes(contents[start : start + _CHECKSUM_CHUNK_BYTES]))
        host.release_pages(contents)
    return ((crc >> 15 | crc << 17) + _CHECKSUM_OFFSET) % 2**32


def _read_varints(contents: memoryview, offset: int, count: int) -> tuple[list[int], int]:
    """Return `count` varints, and the offset after them."""
    numbers = []
    for _ in range(count):
        number, offset = read_varint(contents, offset)
        numbers.append(number)
    return numbers, offset


class _LevelDbTable:
    """A LevelDB table (SSTable) with uncompressed blocks."""

    def __init__(self, contents: memoryview) -> None:
        self._contents, self._key_budget = contents, MAX_EXPANSION_RATIO * len(contents)

    def entries(self) -> Iterator[tuple[bytes, memoryview]]:
        # The footer has the start and length of the metaindex block, then of the index block.
        footer = self._contents[-_FOOTER_LENGTH:]
        (_, _, index_start, index_length), _ = _read_varints(footer, 0, 4)
        end = 0
        for _, handle in self._block(index_start, index_length):
            (start, length), _ = _read_varints(handle, 0, 2)
            if start < end:  # Blocks that overlap could be read any number of times.
                raise DecodeError
            yield from self._block(start, length)
            end = start + length

    def _block(self, start: int, length: int) -> Iterator[tuple[bytes, memoryview]]:
        """Yield a block's keys and values. Each key shares a prefix with the one before."""
        block = self._contents[start:][: length + _TRAILER_LENGTH]
        # The entries are followed by 32-bit restart offsets, their count, and the trailer.
        tail = 4 + _TRAILER_LENGTH
        restarts, is_compressed, checksum = struct.unpack("<IBI", block[-tail:])
        if is_compressed or checksum != _checksum(block[:-4]):
            raise DecodeError
        key, offset = b"", 0
        while offset < len(block) - tail - 4 * restarts:
            (shared, unshared, size), offset = _read_varints(block, offset, 3)
            key = key[:shared] + block[offset : offset + unshared]
            self._key_budget -= len(key)
            if self._key_budget < 0:
                raise LimitError(
                    f"the keys in {_PREFIX}.index unpack to over {MAX_EXPANSION_RATIO} times "
                    "its size"
                )
            yield key, block[offset + unshared :][:size]
            offset += unshared + size
