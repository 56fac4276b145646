"""The file of weights: a header, and then a plan's constants as its kernels read them."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from emery.base import dim
from emery.plan.steps import Plan
from emery.runtime.constants import ConstantPool, store_constants
from emery.runtime.memory import ALIGNMENT, aligned

MAGIC = b"emery weights\r\n\0"
HEADER_BYTES = ALIGNMENT
# The checksum is Fletcher's, on each word of a row: a sum, and the sum of that sum as it grows.
ROW_WORDS = ALIGNMENT // 8
_PIECE_BYTES = 2**20


class Weights:
    """`offsets` and `size` leave out the header."""

    def __init__(self, plan: Plan) -> None:
        self._arrays = store_constants(plan.constants, ConstantPool())
        self.offsets, self.size = {}, 0
        for buffer in plan.constants:
            self.offsets[buffer] = self.size
            self.size += aligned(dim.evaluate(buffer.nbytes, {}))
        sums = np.zeros((2, ROW_WORDS), np.uint64)
        for piece in self._pieces():
            rows = piece.view(np.uint64).reshape(-1, ROW_WORDS)
            sums[1] += sums[0] * len(rows) + np.arange(len(rows), 0, -1, dtype=np.uint64) @ rows
            sums[0] += rows.sum(0)
        self.checksum = sums.tobytes()

    def header(self, code_identity: str) -> bytes:
        """No other export has the same."""
        digest = hashlib.sha256(code_identity.encode() + self.checksum).digest()
        return (MAGIC + digest).ljust(HEADER_BYTES, b"\0")

    def save(self, path: Path, header: bytes) -> None:
        with path.open("wb") as file:
            file.write(header)
            file.writelines(piece.data for piece in self._pieces())

    def _pieces(self) -> Iterator[np.ndarray]:
        for array in self._arrays.values():
            stored = array.reshape(-1).view(np.uint8)
            for start in range(0, len(stored), _PIECE_BYTES):
                piece = stored[start : start + _PIECE_BYTES]
                yield np.pad(piece, (0, -len(piece) % ALIGNMENT))
