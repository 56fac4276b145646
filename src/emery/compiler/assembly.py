"""Turn a plan into plain data: number its values and its constants, and compile its sizes."""

import itertools
from collections import defaultdict
from typing import Any

import numpy as np

from emery.base import dim
from emery.base.guards import Requirement
from emery.base.types import TensorType, Type, UnknownType
from emery.compiler.constants import ConstantPacker
from emery.executable.programs import (
    BodyData,
    LiveObject,
    NumpyStepData,
    ProgramData,
    SizeTensorData,
    Stage,
    Variables,
)
from emery.ir.operator import Trait
from emery.native.segment_layout import lay_out_segment
from emery.native.size_programs import SizeProgramBuilder, program_of_checks, program_of_sizes
from emery.ops.variables import VariableStore
from emery.plan.steps import NumpyStep, Plan, Port, Segment, SizeTensor
from emery.plan.views import Buffer
from emery.plan.working_sets import working_sets
from emery.runtime.segment import step_location


def assemble(plan: Plan, packer: ConstantPacker, debugs_arena: bool = False) -> ProgramData:
    """Describe a plan and those of its bodies as data, which is complete once `packer` has packed.

    With `debugs_arena`, no two buffers share a slot.
    """
    return _Assembler(plan, packer, debugs_arena).program()


class _Assembler:
    def __init__(self, plan: Plan, packer: ConstantPacker, debugs_arena: bool) -> None:
        self._plan, self._packer, self._debugs_arena = plan, packer, debugs_arena
        numeric = [buffer for buffer in plan.constants if not buffer.dtype.hasobject]
        self._constants = packer.add(numeric)
        self._constant_numbers = {buffer: number for number, buffer in enumerate(numeric)}
        # Each value's number, by its buffer or by the stage that makes it.
        self._values: dict[Any, int] = defaultdict(itertools.count().__next__)
        self._constant_values: dict[int, tuple[int, TensorType] | np.ndarray] = {}
        self._stages: list[Stage] = []
        self._last_uses: dict[int, int] = {}  # The index of the last stage that has each value.
        self._requirements = _requirements_by_stage(plan)
        self._working_sets = working_sets(plan.stages)
        self._has_size_outputs = any(isinstance(p, SizeTensor) for p in plan.outputs.values())

    def program(self) -> ProgramData:
        plan = self._plan
        inputs = {name: self._values[buffer] for name, buffer in plan.inputs.items()}
        random_states = {self._values[b]: seed for b, seed in plan.random_states.items()}
        fresh_results: set[int] = set()
        for stage in plan.stages:
            if isinstance(stage, Segment):
                fresh_results.update(self._add_segment(stage))
            else:
                self._add_numpy_step(stage)
                if Trait.FRESH in stage.op.traits:
                    fresh_results.update(self._values[buffer] for buffer in stage.outputs)
        outputs = {name: self._value_at(port) for name, port in plan.outputs.items()}
        # Only fresh results are sure to share no memory with an input, a weight or a result.
        aliased = []
        for name, number in outputs.items():
            if number in fresh_results:
                fresh_results.remove(number)  # Another output of this buffer would alias this one.
            else:
                aliased.append(name)
        finished: list[list[int]] = [[] for _ in self._stages]
        for number in sorted(self._last_uses.keys() - outputs.values()):
            if self._last_uses[number] < len(finished) - 1:
                finished[self._last_uses[number]].append(number)
        return ProgramData(
            value_count=len(self._values),
            inputs=inputs,
            input_types={name: _type_at(buffer) for name, buffer in plan.inputs.items()},
            outputs=outputs,
            aliased_outputs=aliased,
            constants=self._constants,
            constant_values=self._constant_values,
            random_states=random_states,
            stages=self._stages,
            finished=finished,
        )

    def _add_stage(self, stage: Stage, values: list[int]) -> None:
        self._last_uses |= dict.fromkeys(values, len(self._stages))
        self._stages.append(stage)

    def _value_at(self, port: Port) -> int:
        """The number of the value at a port. A tensor of sizes gets a stage that makes it now."""
        if isinstance(port, SizeTensor):
            number = self._values[len(self._stages)]
            elements = program_of_sizes(port.sizes.ravel().tolist())
            self._add_stage(SizeTensorData(number, port.dtype, port.sizes.shape, elements), [])
            return number
        if port.is_constant:
            self._constant_values[self._values[port]] = (
                port.array
                if port.array is not None and port.dtype.hasobject
                else (self._constant_numbers[port], TensorType(port.dtype, port.shape))
            )
        return self._values[port]

    def _add_segment(self, segment: Segment) -> list[int]:
        """Add a segment, and return the numbers of the values that it creates."""
        if self._debugs_arena:
            for slots in (segment.slots, segment.growable_slots):
                slots[:] = [[buffer] for slot in slots for buffer in slot]
        new = [b for b in segment.buffers if b.is_external and b not in self._values]
        sources = {
            name: f"from {step_location(step.name, step.nodes)}"
            for step in segment.steps
            for name in step.binds
        }
        requirements = self._requirements[segment]
        data = lay_out_segment(
            segment, self._values, self._constant_numbers, new, requirements, sources
        )
        if segment is self._plan.stages[-1] and not self._has_size_outputs:
            data = data._replace(shares_symbols=False)
        self._add_stage(data, data.externals + [number for number, *_ in data.grown])
        return [self._values[buffer] for buffer in new]

    def _add_numpy_step(self, step: NumpyStep) -> None:
        inputs = [None if port is None else self._value_at(port) for port in step.inputs]
        tensors = [buffer for buffer in step.outputs if not buffer.is_boxed]
        builder = SizeProgramBuilder()
        sizes = [builder.sizes(size) for buffer in tensors for size in buffer.shape]
        total = sum((builder.sizes(buffer.nbytes) for buffer in tensors), builder.sizes(0))
        total = total.max(*map(builder.sizes, dict.fromkeys(self._working_sets.get(step, ()))))
        sources = dict.fromkeys(step.new_symbols, f"from the result of {step.label}")
        checkable = self._requirements[step]
        is_registered = step.op.executor == "numpy"
        data = NumpyStepData(
            name=step.name,
            nodes=list(step.nodes),
            label=step.label,
            operator=step.op.name if is_registered else LiveObject(step.op.run),
            executor=step.op.executor,
            attributes={name: self._attribute(item) for name, item in step.attributes.items()},
            is_random=Trait.RANDOM in step.op.traits,
            inputs=inputs,
            outputs=[
                [self._values[b], *((None, None) if b.is_boxed else (b.dtype, len(b.shape)))]
                for b in step.outputs
            ],
            new_symbols=[item for item in _bare_symbols(step.outputs) if item[0] in sources],
            shapes=builder.finish([*sizes, total.checked()]),
            check=program_of_checks(checkable, sources) if checkable else None,
        )
        used = [number for number in inputs if number is not None]
        self._add_stage(data, used + [number for number, _, _ in data.outputs])

    def _attribute(self, item: Any) -> Any:
        if isinstance(item, VariableStore):
            return Variables(dict(item))
        if isinstance(item, Plan):
            return assemble_body(item, self._packer, self._debugs_arena)
        return item


def assemble_body(plan: Plan, packer: ConstantPacker, debugs_arena: bool) -> BodyData:
    """Like `assemble`, for the body of a control-flow node."""
    bound_later = plan.data_dependent_symbols
    on_entry = (item for item in plan.requirements if item.symbols.isdisjoint(bound_later))
    return BodyData(
        assemble(plan, packer, debugs_arena),
        _bare_symbols(list(plan.inputs.values())),
        program_of_checks(on_entry, {}),
        list(map(_type_at, plan.outputs.values())),
    )


def _requirements_by_stage(plan: Plan) -> dict[Segment | NumpyStep, list[Requirement]]:
    """List for each stage the requirements whose last symbol it binds."""
    positions = {name: n for n, stage in enumerate(plan.stages) for name in stage.new_symbols}
    by_stage: dict[Segment | NumpyStep, list[Requirement]] = defaultdict(list)
    for item in plan.requirements if positions else ():
        if bound := [positions[name] for name in item.symbols if name in positions]:
            by_stage[plan.stages[max(bound)]].append(item)
    return by_stage


def _bare_symbols(buffers: list[Buffer]) -> list[list[Any]]:
    """List each symbol that is by itself a size of a buffer, with that buffer's index and axis."""
    return [
        [name, position, axis]
        for position, buffer in enumerate(buffers)
        for axis, size in enumerate(buffer.shape)
        if (name := dim.symbol_name(size))
    ]


def _type_at(port: Port) -> Type:
    if isinstance(port, SizeTensor):
        return TensorType(port.dtype, port.sizes.shape)
    return UnknownType() if port.is_boxed else TensorType(port.dtype, port.shape)
