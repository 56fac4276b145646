"""Lower a WhileLoop by inlining its body.

Its steps are these, of which those that bind sizes are there only if the sizes depend on data:

    bind the state's sizes, and copy the initial state
    unless the loop runs: jump to end
    body: if it may end early, bind the iteration's number, to make room in the scan outputs
    the body
    store the scan outputs; copy the next state, and bind its sizes
    if the loop goes on: jump to body
    end: bind the results' sizes
"""

from collections.abc import Callable, Collection, Sequence

from emery.backends.cpu.computed_sizes import read_sizes
from emery.backends.cpu.kernels.control_flow import Iterate, RecordRowSizes, StoreScanOutput
from emery.backends.cpu.kernels.sizes import WriteSizes
from emery.backends.cpu.plan_builder import PlanBuilder
from emery.base import dim
from emery.base.dim import Size
from emery.base.dtypes import I64
from emery.ir.graph import Graph, Node, Value
from emery.plan.views import Buffer, View

# Adds the steps of a body, given its arguments and those that are state, and returns its results.
LowerBody = Callable[[Graph, Sequence[View], Sequence[View]], list[View]]


def new_axes(values: Sequence[Value], symbols: Collection[str]) -> dict[str, tuple[int, int]]:
    """Map each of `symbols` that is a size of one of the values to that value's index and axis."""
    return {
        name: (index, axis)
        for index, value in enumerate(values)
        for axis, name in enumerate(map(dim.symbol_name, value.shape))
        if name and name in symbols
    }


class LoopLowering:
    """Lowers one loop. Its loop-carried state is kept in the buffers of its results."""

    def __init__(self, builder: PlanBuilder, node: Node) -> None:
        self._builder, self._node, self._body = builder, node, node.bodies["body"]
        self._inputs = list(map(builder.view, node.operands))
        self._carried = carried = len(node.operands) - 2 - node.attributes["captures"]
        self._parameters = self._body.inputs[1 : 1 + carried]
        self._state = [Buffer(value.dtype, value.shape).view for value in self._parameters]
        self._stacks = list(map(builder.allocate, node.outputs[carried:]))
        self._iteration = Buffer(I64, ()).view
        self._result_axes = new_axes(node.outputs, set(node.new_symbols))
        # A size of the state that changes has one symbol in the body, and another after the loop.
        self._state_axes = {
            str(self._parameters[index].shape[axis]): (index, axis)
            for index, axis in self._result_axes.values()
            if index < carried
        }
        self._positions = {place: n for n, place in enumerate(self._result_axes.values())}
        self._result_sizes = Buffer(I64, (len(self._result_axes),)).view

    def lower(self, lower_body: LowerBody) -> None:
        builder, state, iteration = self._builder, self._state, self._iteration
        trip_count, condition, *arguments = self._inputs
        self._bind_state(arguments)
        for initial, current in zip(arguments, state, strict=False):
            builder.copy(initial, current.buffer.view_as(initial.shape), "initial state")
        self._write_result_sizes(self._sizes_without_iterations())
        row_count = self._fixed_row_count()
        start = len(builder.steps)
        if row_count is None:
            builder.bind([done := builder.new_symbol()], iteration)
            row_count = dim.symbol(done) + 1
        self._append_in_place()
        captures = arguments[self._carried :]
        next_condition, *outputs = lower_body(self._body, [iteration, *state, *captures], state)
        for index, row in enumerate(outputs[self._carried :]):
            self._store_scan_output(index, row, row_count)
        next_condition = self._advance(next_condition, outputs[: self._carried])
        length = len(builder.steps) - start + 1
        # Slots are assigned as if each step ran once, so these must be live at both ends.
        outer = [*self._inputs, *state, *self._stacks, self._result_sizes]
        used = {buffer for step in builder.steps[start:] for buffer in step.buffers}
        live = [b for b in dict.fromkeys(view.buffer for view in outer) if b in used]
        builder.add_kernel(
            Iterate(-length), [iteration, trip_count, next_condition], "loop end", keeps_alive=live
        )
        builder.enclose_steps(start, self._node.op.name)
        builder.add_kernel(
            Iterate(length), [iteration, trip_count, condition], keeps_alive=live, position=start
        )
        self._bind_results()

    def _bind_state(self, views: Sequence[View]) -> None:
        if axes := self._state_axes:
            self._builder.bind_to_sizes(list(axes), [views[n].shape[a] for n, a in axes.values()])

    def _fixed_row_count(self) -> Size | None:
        """The rows to make room for in growable scan outputs, or None if the loop may end early."""
        if all(index < self._carried for index, _ in self._result_axes.values()):
            return 0
        trip_count, condition, *_ = self._node.operands
        if not (condition.scalar and next(iter(self._body.outputs.values())).scalar):
            return None
        # Even a known count is bound, since room is made only where a step binds symbols.
        (count,) = read_sizes(self._builder, trip_count, are_signed=True)
        return dim.maximum(count, 0)

    def _append_in_place(self) -> None:
        """Where the next state only adds to the end of the state, keep it in the same memory."""
        results = list(self._body.outputs.values())[1:]
        for parameter, current, result in zip(self._parameters, self._state, results, strict=False):
            while result.producer and result.producer.op.name == "ScatterND":
                result = result.producer.operands[0]  # The scatter may then be in place too.
            concat = result.producer
            if not concat or concat.op.name != "Concat":
                continue
            first = source = concat.operands[0]
            if first.producer and first.producer.op.name == "Reshape":
                source = first.producer.operands[0]  # As it is if it may be empty with other sizes.
            if source is not parameter:
                continue
            axis = concat.attributes["axis"] % result.rank
            is_outermost = all(size == 1 for size in result.shape[:axis])
            others = [value.shape[:axis] + value.shape[axis + 1 :] for value in (first, result)]
            if is_outermost and others[0] == others[1] and result.shape != parameter.shape:
                self._builder.concats.views[result] = _extend(current.buffer, result.shape)

    def _store_scan_output(self, index: int, row: View, row_count: Size) -> None:
        builder, stack = self._builder, self._stacks[index]
        row_bytes = dim.product(row.shape) * row.dtype.itemsize
        axes = [axis for n, axis in self._result_axes.values() if n == self._carried + index]
        if axes:
            stack.buffer.extents += (row_count * row_bytes,)
        if row_axes := [axis for axis in axes if axis]:
            spec = RecordRowSizes(tuple(row.shape[axis - 1] for axis in row_axes))
            record = self._result_size(self._carried + index, row_axes[0])
            builder.add_kernel(spec, [self._iteration, record], "sizes")
        # The copy is not shared with steps outside the loop, which may run once or not at all.
        source = row if row.is_contiguous else builder.materialize(row)
        operands = [self._iteration, source, stack.buffer.view]
        builder.add_kernel(StoreScanOutput(row_bytes), operands, "scan output")

    def _advance(self, condition: View, next_state: list[View]) -> View:
        """Replace the state, and return the next condition in memory that this leaves alone."""
        builder, old = self._builder, {current.buffer for current in self._state}
        # Binding the state's sizes may move a view whose offset depends on them.
        if condition.buffer in old or (self._state_axes and not isinstance(condition.offset, int)):
            condition = builder.materialize(condition)
        copies = []
        for view, current in zip(next_state, self._state, strict=True):
            if not view.has_same_elements(destination := _extend(current.buffer, view.shape)):
                # A view of the old state is copied before that is overwritten.
                copies.append(
                    (builder.materialize(view) if view.buffer in old else view, destination)
                )
        for source, destination in copies:
            builder.copy(source, destination, "next state")
        self._bind_state(next_state)
        return condition

    def _sizes_without_iterations(self) -> dict[tuple[int, int], Size]:
        """The sizes of scan outputs' rows if the body never runs. Its own symbols count as 0."""
        inner = [*self._state_axes, *(name for n in self._body.nodes for name in n.new_symbols)]
        results, zeros = list(self._body.outputs.values())[1:], dict.fromkeys(inner, 0)
        return {
            (index, axis): dim.maximum(dim.substitute(results[index].shape[axis - 1], zeros), 0)
            for index, axis in self._result_axes.values()
            if index >= self._carried and axis
        }

    def _bind_results(self) -> None:
        builder, axes = self._builder, self._result_axes
        self._write_result_sizes(
            {place: dim.symbol(name) for name, place in self._state_axes.items()}
        )
        for index, axis in axes.values():
            if index >= self._carried and axis == 0:
                builder.copy(self._iteration, self._result_size(index, axis), "sizes")
        if axes:
            builder.bind(list(axes), self._result_sizes)
        for value, current in zip(self._node.outputs, self._state, strict=False):
            builder.alias(value, current.buffer.view_as(value.shape))

    def _write_result_sizes(self, sizes: dict[tuple[int, int], Size]) -> None:
        for place, size in sizes.items():
            self._builder.add_kernel(WriteSizes((size,)), [self._result_size(*place)], "sizes")

    def _result_size(self, index: int, axis: int) -> View:
        """The memory for one size of a result. Those of its later axes follow."""
        return self._result_sizes.slice(0, self._positions[index, axis], 1)


def _extend(buffer: Buffer, shape: dim.Shape) -> View:
    """View a buffer in another shape, and have room made for that."""
    if shape != buffer.shape:
        buffer.extents += (dim.product(shape) * buffer.dtype.itemsize,)
    return buffer.view_as(shape)
