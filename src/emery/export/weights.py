"""The weights file: a header, and then a plan's constants, packed as its kernels read them."""

import hashlib
import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from emery.base.dtypes import U64
from emery.executable.abi import ALIGNMENT
from emery.runtime.memory import align_up

MAGIC = b"emery weights\r\n\0"
HEADER_BYTES = ALIGNMENT
# The checksum is Fletcher's, for each word of a 64-byte row: its sum over the rows, and the sum of
# the cumulative sums.
ROW_WORDS = ALIGNMENT // 8
_CHUNK_BYTES = 2**20


class WeightsFile:
    """The contents of a weights file. `offsets` and `size` exclude the header."""

    def __init__(self, constants: list[np.ndarray]) -> None:
        self._constants = constants
        *self.offsets, self.size = itertools.accumulate(
            (align_up(data.nbytes) for data in constants), initial=0
        )
        sums = np.zeros((2, ROW_WORDS), U64)
        for chunk in self._chunks():
            rows = chunk.view(U64).reshape(-1, ROW_WORDS)
            sums[1] += sums[0] * len(rows) + np.arange(len(rows), 0, -1, dtype=U64) @ rows
            sums[0] += rows.sum(0)
        self.checksum = sums.tobytes()

    def header(self, code_identity: str) -> bytes:
        """Make the file's header, whose digest ties these weights to one export's code."""
        digest = hashlib.sha256(code_identity.encode() + self.checksum).digest()
        return (MAGIC + digest).ljust(HEADER_BYTES, b"\0")

    def save(self, path: Path, header: bytes) -> None:
        with path.open("wb") as file:
            file.write(header)
            file.writelines(chunk.data for chunk in self._chunks())

    def _chunks(self) -> Iterator[np.ndarray]:
        """Yield the constants' bytes in chunks, each padded to whole rows."""
        for data in self._constants:
            for start in range(0, len(data), _CHUNK_BYTES):
                chunk = data[start : start + _CHUNK_BYTES]
                yield np.pad(chunk, (0, -len(chunk) % ALIGNMENT))
