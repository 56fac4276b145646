"""What a profile is made of."""

from dataclasses import dataclass
from typing import NamedTuple


class Peak(NamedTuple):
    flops_per_second: float
    bytes_per_second: float  # Read and written, in main memory.


@dataclass(frozen=True)
class StepProfile:
    """`flops` are those of the direct method, and `bytes` count each operand once.

    The share is of the nearer peak. Winograd's convolution and cached data can take it past 1.
    """

    name: str
    executor: str
    nodes: tuple[str, ...]
    seconds: float
    flops: int
    bytes: int
    share_of_peak: float

    @property
    def flops_per_second(self) -> float:
        return self.flops / self.seconds if self.seconds else 0.0

    @property
    def bytes_per_second(self) -> float:
        return self.bytes / self.seconds if self.seconds else 0.0


class Block(NamedTuple):
    """A temporary buffer: its place in the arena, and the first and last steps that use it."""

    offset: int
    size: int
    first: int
    last: int
