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
        seconds: its median time in one run, over all iterations and without its bodies' steps.
        flops: the floating-point operations of the direct algorithm, or 0 inside a loop.
        bytes: its memory traffic, counting each operand once, or 0 inside a loop.
        share_of_peak: its fraction of peak FLOP/s or of peak bandwidth, whichever is greater.
            Winograd convolution and cached data can take it above 1.
        depth: the number of branches and loops that it is inside.
        operator: the one that it counts toward in the totals, such as `Conv` for `Conv+Relu`.
    """

    name: str
    executor: str
    nodes: tuple[str, ...]
    seconds: float
    flops: int
    bytes: int
    share_of_peak: float
    depth: int = 0
    operator: str = ""

    @property
    def flops_per_second(self) -> float:
        """The achieved arithmetic rate, or 0 if the step did not run."""
        return self.flops / self.seconds if self.seconds else 0.0

    @property
    def bytes_per_second(self) -> float:
        """The achieved bandwidth, or 0 if the step did not run."""
        return self.bytes / self.seconds if self.seconds else 0.0


class OperatorTotal(NamedTuple):
    """The number and the total time of the steps of one operator, on one executor."""

    name: str
    executor: str
    steps: int
    seconds: float


class Block(NamedTuple):
    """A temporary buffer: its offset and size in the arena, and its first and last steps."""

    offset: int
    size: int
    first: int
    last: int
