"""A plan: stages that run in order, each one NumPy step or one native call of many steps."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from emery.base.dim import Size
from emery.base.errors import list_names
from emery.base.guards import Requirement
from emery.ir.operator import Operator
from emery.plan.kernel import Kernel
from emery.plan.views import Buffer, View


class SizeTensor(NamedTuple):
    """A tensor of symbolic sizes, worked out when the symbols are bound."""

    dtype: np.dtype
    sizes: np.ndarray


Port = Buffer | SizeTensor


@dataclass(eq=False)
class NativeStep:
    name: str
    nodes: tuple[str, ...]
    kernel: Kernel
    operands: list[View]
    flops: Size = 0
    requirements: Sequence[Requirement] = ()  # The step runs, and fails, only if one is broken.
    executor = "native"

    @property
    def location(self) -> str:
        return f"{self.name} at {list_names(self.nodes[::-1])}"

    @property
    def buffers(self) -> list[Buffer]:
        return [view.buffer for view in self.operands]

    @property
    def traffic(self) -> list[Size]:
        """The bytes of each operand."""
        return [view.touched_bytes for view in dict.fromkeys(self.operands)]


@dataclass(eq=False)
class NumpyStep:
    """It holds no node, so that a plan does not keep its graph's weights alive."""

    name: str
    nodes: tuple[str, ...]
    label: str
    op: Operator
    attributes: dict[str, Any]
    inputs: list[Port | None]
    outputs: list[Buffer]
    new_symbols: tuple[str, ...]
    flops: Size = 0

    @property
    def executor(self) -> str:
        return self.op.executor

    @property
    def buffers(self) -> list[Buffer]:
        return [port for port in (*self.inputs, *self.outputs) if isinstance(port, Buffer)]

    @property
    def traffic(self) -> list[Size]:
        return [buffer.nbytes for buffer in self.buffers if not buffer.is_boxed]


@dataclass(eq=False)
class Segment:
    """Native steps that run in one call. Buffers that share a slot are never alive together."""

    steps: list[NativeStep]
    slots: list[list[Buffer]] = field(default_factory=list)

    @property
    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys(buffer for step in self.steps for buffer in step.buffers))


Stage = Segment | NumpyStep


@dataclass(eq=False)
class Plan:
    inputs: dict[str, Buffer]
    stages: list[Stage]
    outputs: dict[str, Port]
    requirements: list[Requirement]

    @property
    def steps(self) -> list[NativeStep | NumpyStep]:
        steps: list[NativeStep | NumpyStep] = []
        for stage in self.stages:
            steps += stage.steps if isinstance(stage, Segment) else [stage]
        return steps

    @property
    def constants(self) -> list[Buffer]:
        """In the order of first use."""
        used = [buffer for stage in self.stages for buffer in stage.buffers]
        used += [port for port in self.outputs.values() if isinstance(port, Buffer)]
        return [buffer for buffer in dict.fromkeys(used) if buffer.is_constant]

    @property
    def defined_symbols(self) -> set[str]:
        """Those that its own steps find in data."""
        return {
            name for step in self.stages if isinstance(step, NumpyStep) for name in step.new_symbols
        }
