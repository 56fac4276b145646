"""The records that a `Profile` holds."""

from dataclasses import dataclass
from typing import NamedTuple


class Peak(NamedTuple):
    """A machine's measured peak f32 arithmetic rate and memory bandwidth."""

    flops_per_second: float
    bytes_per_second: float  # Bytes read plus bytes written, in main memory.


@dataclass(frozen=True)
class StepProfile:
    """The time and the work of one step.

    Attributes:
        name, executor, nodes: as in `Model.steps`.
        seconds: its median time.
        flops: the floating-point operations of the direct algorithm.
        bytes: its memory traffic, counting each operand once.
        share_of_peak: its fraction of peak FLOP/s or of peak bandwidth, whichever is greater.
            Winograd convolution and cached data can take it above 1.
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
        """The achieved arithmetic rate, or 0 if the step did not run."""
        return self.flops / self.seconds if self.seconds else 0.0

    @property
    def bytes_per_second(self) -> float:
        """The achieved bandwidth, or 0 if the step did not run."""
        return self.bytes / self.seconds if self.seconds else 0.0


class Block(NamedTuple):
    """A temporary buffer: its offset and size in the arena, and its first and last steps."""

    offset: int
    size: int
    first: int
    last: int
