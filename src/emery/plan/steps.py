"""A plan: stages that run in order, each one NumPy step or one native call of many steps."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from emery.base.dim import Size
from emery.base.guards import Requirement
from emery.ir.operator import Operator
from emery.plan.kernel import Kernel
from emery.plan.views import Buffer, View


class SizeTensor(NamedTuple):
    """A tensor of symbolic sizes, evaluated when the symbols are bound."""

    dtype: np.dtype
    sizes: np.ndarray


# A whole value, as a NumPy step or the plan's caller sees it.
Port = Buffer | SizeTensor


@dataclass(eq=False)
class NativeStep:
    """One call of a kernel. `nodes` are its origins: the source nodes whose work it does."""

    name: str
    nodes: tuple[str, ...]
    kernel: Kernel
    operands: list[View]
    flops: Size = 0
    requirements: Sequence[Requirement] = ()  # The step runs, and fails, only if one is broken.
    keeps_alive: Sequence[Buffer] = ()  # Live through this step, but not passed to its kernel.
    binds: tuple[str, ...] = ()  # The symbols whose values it writes to its last operand, as i64.
    enclosing: tuple[str, ...] = ()  # The inlined control flow around it, the outermost first.
    executor = "native"

    @property
    def buffers(self) -> list[Buffer]:
        """The buffers that are live during this step."""
        return [*(view.buffer for view in self.operands), *self.keeps_alive]

    @property
    def traffic(self) -> list[Size]:
        """The bytes that the step reads or writes in each distinct operand."""
        return [view.touched_bytes for view in dict.fromkeys(self.operands)]


@dataclass(eq=False)
class NumpyStep:
    """One call of an operator's NumPy implementation.

    It holds no node, so that a plan does not keep its graph's weights alive. Among its
    attributes, the compiler replaces each body by its plan.
    """

    name: str
    nodes: tuple[str, ...]
    label: str  # The node as error messages describe it.
    op: Operator
    attributes: dict[str, Any]
    inputs: list[Port | None]
    outputs: list[Buffer]
    new_symbols: tuple[str, ...]  # The data-dependent sizes that its results bind.
    flops: Size = 0

    @property
    def executor(self) -> str:
        return self.op.executor

    @property
    def buffers(self) -> list[Buffer]:
        return [port for port in (*self.inputs, *self.outputs) if isinstance(port, Buffer)]

    @property
    def traffic(self) -> list[Size]:
        """The bytes of each tensor that the step reads or writes."""
        return [buffer.nbytes for buffer in self.buffers if not buffer.is_boxed]


@dataclass(eq=False)
class Segment:
    """Native steps that run in one call. Buffers that share a slot are never live together.

    `slots` are in the arena. `growable_slots` hold the buffers whose sizes depend on `new_symbols`.
    """

    steps: list[NativeStep]
    slots: list[list[Buffer]] = field(default_factory=list)
    growable_slots: list[list[Buffer]] = field(default_factory=list)

    @property
    def new_symbols(self) -> tuple[str, ...]:
        """The data-dependent sizes that its steps bind."""
        return tuple(dict.fromkeys(name for step in self.steps for name in step.binds))

    @property
    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys(buffer for step in self.steps for buffer in step.buffers))


Stage = Segment | NumpyStep


@dataclass(eq=False)
class Plan:
    """The stages that compute a graph's outputs, and the requirements on its symbols."""

    inputs: dict[str, Buffer]
    stages: list[Stage]
    outputs: dict[str, Port]
    requirements: list[Requirement]
    random_states: dict[Buffer, int | None] = field(default_factory=dict)  # With their seeds.

    @property
    def steps(self) -> list[NativeStep | NumpyStep]:
        steps: list[NativeStep | NumpyStep] = []
        for stage in self.stages:
            steps += stage.steps if isinstance(stage, Segment) else [stage]
        return steps

    def all_steps(self) -> Iterator[NativeStep | NumpyStep]:
        """Yield every step, with each control-flow step followed by the steps of its bodies."""
        for step in self.steps:
            yield step
            for item in step.attributes.values() if isinstance(step, NumpyStep) else ():
                if isinstance(item, Plan):
                    yield from item.all_steps()

    @property
    def constants(self) -> list[Buffer]:
        """The constant buffers, in the order of their first use.

        The compiler's `ConstantPacker` lays them out in one block in this order. A GEMM relies on
        that for speed: it prefetches past the end of its own weights, into those of the next step.
        """
        used = [buffer for stage in self.stages for buffer in stage.buffers]
        used += [port for port in self.outputs.values() if isinstance(port, Buffer)]
        return [buffer for buffer in dict.fromkeys(used) if buffer.is_constant]

    @property
    def data_dependent_symbols(self) -> set[str]:
        """The symbols whose values depend on data, and which the plan's own steps bind."""
        return {name for stage in self.stages for name in stage.new_symbols}
