"""The state of planning: where each value lies, and the steps so far."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from emery.backends.cpu.kernel_cache import KernelCache
from emery.backends.cpu.kernels.builder import KernelSpec
from emery.backends.cpu.kernels.elementwise import Elementwise
from emery.backends.cpu.kernels.formula import Formula, Instruction, Leaf
from emery.base import dim
from emery.base.dim import Shape, Size
from emery.base.guards import Requirement
from emery.base.locks import cached_property
from emery.base.toposort import topological_order
from emery.codegen.target import Target
from emery.ir.graph import Graph, Node, Value
from emery.plan.steps import NativeStep, NumpyStep, Port, SizeTensor
from emery.plan.views import Buffer, View

# Smaller constants are copied, so that a model outlives its file. Larger ones stay mapped.
MAX_COPIED_BYTES = 2**28
# A longer row of padding is filled at each run, since a file can declare any count of channels.
_MAX_CONSTANT_PADDING = 2**16

Result = TypeVar("Result")


def _external_buffer(value: Value) -> Buffer:
    return Buffer(value.dtype, value.shape, is_external=True, is_boxed=value.boxed is not None)


def _convolutions_after(graph: Graph) -> dict[Node, int]:
    """For each node, the most convolutions that its result passes through."""
    counts = dict.fromkeys(graph.nodes, 0)
    for node in reversed(graph.nodes):
        through = counts[node] + node.op.name.startswith("Conv")
        for producer in filter(None, (value.producer for value in node.operands)):
            counts[producer] = max(counts.get(producer, 0), through)
    return counts


@dataclass(eq=False)
class _Provenance:
    """The source nodes whose work a step does: its own, after those of the views that it reads."""

    views: list["_Provenance"]
    own: list[str]
    is_attributed: bool = False  # Whether a step names them already.

    @cached_property
    def origins(self) -> tuple[str, ...]:
        credits = topological_order([self], lambda credit: credit.views) if self.views else [self]
        return tuple(dict.fromkeys(origin for credit in credits for origin in credit.own))


class PlanBuilder:
    def __init__(self, graph: Graph, target: Target, precision: str = "f32") -> None:
        self.target, self.precision, self.kernels = target, precision, KernelCache(target)
        self.users, self.typical_sizes = graph.users(), graph.typical_sizes
        self.convolutions_after = _convolutions_after(graph)
        self.most_convolutions_after = max(self.convolutions_after.values(), default=0)
        self.steps: list[NativeStep | NumpyStep] = []
        self.inputs = {value.name: _external_buffer(value) for value in graph.inputs}
        self._views = {value: self.inputs[value.name].view for value in graph.inputs}
        self._dense: dict[View, View] = {}
        self._places: dict[Value, View] = {}
        self._bound = dim.symbols_of(size for value in graph.inputs for size in value.shape)
        self._parts: dict[Node, dict[Value, View]] = {}
        self._view_provenance: dict[Value, _Provenance] = {}
        self._name, self._provenance = "", _Provenance([], [])
        self._remembered: dict[Hashable, Any] = {}

    def memoize(self, function: Callable[..., Result], *arguments: Hashable) -> Result:
        """For arithmetic on symbolic sizes, which is slow, and which like layers would repeat."""
        if (key := (function, *arguments)) not in self._remembered:
            self._remembered[key] = function(*arguments)
        return self._remembered[key]

    def begin_group(self, name: str, nodes: Sequence[Node], reads: Sequence[Value]) -> None:
        """Name the steps that follow."""
        views = [
            self._view_provenance.pop(value) for value in reads if value in self._view_provenance
        ]
        own = [origin for node in nodes for origin in node.origins]
        self._name, self._provenance = name, _Provenance(views, own)

    @contextmanager
    def inline_body(self, body: Graph, arguments: Sequence[View]) -> Iterator[None]:
        """Plan a body here. It may never run, so no copy that it makes is used after it."""
        outer = self._name, self._provenance, self._dense
        self._dense = {}
        self.users |= body.users()
        self.convolutions_after |= _convolutions_after(body)
        for value, view in zip(body.inputs, arguments, strict=True):
            self._views[value] = view.reshape(value.shape) if view.shape != value.shape else view
        yield
        self._name, self._provenance, self._dense = outer

    # Values

    def view(self, value: Value) -> View:
        if value not in self._views:
            stored = value.array is not None
            self._views[value] = self._constant_view(value) if stored else self._write_sizes(value)
        return self._views[value]

    def alias(self, value: Value, view: View) -> None:
        self._views[value] = view
        if not self._provenance.is_attributed:
            self._view_provenance[value] = self._provenance

    def allocate(self, value: Value, order: Sequence[int] | None = None) -> View:
        """New memory for `value`, dense when its axes are put in `order`."""
        order = order or range(value.rank)
        stored = Buffer(value.dtype, tuple(value.shape[axis] for axis in order)).view
        self._views[value] = stored.transpose(np.argsort(order).tolist())
        return self._views[value]

    def allocate_in_concat(self, value: Value) -> View:
        """Like `result`, but inside the Concat that joins `value`, if there is one."""
        chain = [value]  # Each is a part of the next.
        while chain[-1] not in self._places and (join := self._in_place_concat(chain[-1])):
            chain.append(join.output)
        if chain[-1] not in self._places:
            self._places[chain[-1]] = Buffer(chain[-1].dtype, chain[-1].shape).view
        for whole, part in itertools.pairwise(reversed(chain)):
            self._places[part] = self._concat_slices(whole)[part]
        self._views[value] = self._places[value]
        return self._views[value]

    def _concat_slices(self, whole: Value) -> dict[Value, View]:
        """Where each operand of a Concat first lies in its result."""
        join = whole.producer
        assert join
        if join not in self._parts:
            parts = self._places[whole].split(join.attributes["axis"], join.operands)
            self._parts[join] = dict(zip(join.operands[::-1], parts[::-1], strict=True))
        return self._parts[join]

    def _in_place_concat(self, value: Value) -> Node | None:
        join = next((user for user in self.users.get(value, ()) if user.op.name == "Concat"), None)
        if (
            not join
            or dim.symbols_of(join.output.shape) - dim.symbols_of(value.shape) - self._bound
        ):
            return None
        axis, whole = join.attributes["axis"] % value.rank, join.output.shape
        fits = all(
            a == b for at, (a, b) in enumerate(zip(value.shape, whole, strict=True)) if at != axis
        )
        # Rows shorter than a vector are written faster where they follow each other.
        is_narrow = axis == value.rank - 1 and dim.always_at_most(
            value.shape[-1], self.target.lanes - 1
        )
        return join if fits and not is_narrow else None

    def constant(self, array: np.ndarray) -> View:
        return self.deferred_constant(array.dtype, array.shape, partial(np.copyto, src=array))

    def padding_row(self, level: np.ndarray, length: int) -> View:
        if length <= _MAX_CONSTANT_PADDING:
            return self.constant(np.full(length, level))
        return self.materialize(self.constant(level).broadcast((length,)))

    def deferred_constant(
        self, dtype: np.dtype, shape: Shape, fill: Callable[[np.ndarray], object]
    ) -> View:
        return Buffer(dtype, shape, fill, is_constant=True).view

    def port(self, value: Value) -> Port:
        """`value` as an array of its own shape, for NumPy or the caller."""
        if value.is_constant and value.known is not None and value.array is None:
            return SizeTensor(value.dtype, value.known)
        return self._whole_buffer(self.view(value))

    def private_port(self, value: Value) -> Port:
        """As `port`, but a buffer that a kernel writes, and that is no other port."""
        view = self.view(value)
        if view.buffer.is_external or view.buffer.is_constant:
            view = self.materialize(view)
        return self._whole_buffer(view)

    def _whole_buffer(self, view: View) -> Buffer:
        buffer = view.buffer
        is_whole = view.is_contiguous and view.offset == 0
        is_whole &= dim.product(view.shape) == dim.product(buffer.shape)
        is_fixed = buffer.is_external or buffer.is_constant
        if not is_whole or (is_fixed and buffer.shape != view.shape):
            buffer = self.materialize(view).buffer
        buffer.shape, buffer.is_external = view.shape, not buffer.is_constant
        return buffer

    # Copies

    def materialize(self, view: View) -> View:
        copy = Buffer(view.dtype, view.shape).view
        self.copy(view, copy, suffix="copy")
        return copy

    def contiguous(self, view: View) -> View:
        if not view.is_contiguous and view not in self._dense:
            self._dense[view] = self.materialize(view)
        return self._dense.get(view, view)

    def contiguous_rows(self, view: View) -> View:
        return view if view.has_contiguous_rows else self.contiguous(view)

    def reshape(self, view: View, shape: Shape) -> View:
        return view.try_reshape(shape) or self.contiguous(view).reshape(shape)

    def copy(self, source: View, destination: View, suffix: str = "") -> None:
        source = source.broadcast(destination.shape)
        term = Instruction(Leaf.OPERAND, source.dtype, holds=0)
        formula = Formula((term,), (source.access, destination.access))
        self.add_kernel(Elementwise(destination.shape, formula), [source, destination], suffix)

    def fill(self, term: Instruction, destination: View, suffix: str = "") -> None:
        formula = Formula((term,), (destination.access,))
        self.add_kernel(Elementwise(destination.shape, formula), [destination], suffix)

    def clear(self, destination: View, suffix: str = "") -> None:
        dtype = destination.dtype
        self.fill(Instruction(Leaf.CONSTANT, dtype, holds=bytes(dtype.itemsize)), destination, suffix)

    # Steps

    def add_kernel(
        self,
        spec: KernelSpec,
        operands: Sequence[View],
        suffix: str = "",
        flops: Size = 0,
        *,
        requirements: Sequence[Requirement] = (),
        position: int | None = None,
    ) -> None:
        kernel = self.kernels.kernel(spec)
        name = f"{self._name} ({suffix})" if suffix else self._name
        step = NativeStep(name, self._provenance.origins, kernel, [*operands], flops, requirements)
        self._provenance.is_attributed = True
        self.steps.insert(len(self.steps) if position is None else position, step)

    def add_numpy_step(self, node: Node) -> None:
        inputs = [value and self.port(value) for value in node.inputs]
        outputs = list(map(_external_buffer, node.outputs))
        for value, buffer in zip(node.outputs, outputs, strict=True):
            self._views[value] = buffer.view
        self.steps.append(
            NumpyStep(
                self._name,
                self._provenance.origins,
                repr(node),
                node.op,
                dict(node.attributes),
                inputs,
                outputs,
                node.new_symbols,
            )
        )

    def _constant_view(self, value: Value) -> View:
        array = value.array
        assert array is not None
        if value.dtype.hasobject:
            return Buffer(value.dtype, value.shape, array=array, is_constant=True).view
        if array.nbytes > MAX_COPIED_BYTES and array.flags.c_contiguous and array.flags.aligned:
            return Buffer(value.dtype, value.shape, array=array, is_constant=True).view
        return self.constant(array)

    def _write_sizes(self, value: Value) -> View:
        view = Buffer(value.dtype, value.shape).view
        flat = view.reshape((value.size,))
        for position, size in enumerate(value.sizes or ()):
            element = replace(flat, shape=(1,), offset=position)
            self.fill(Instruction(Leaf.SIZE, value.dtype, holds=size), element, suffix="size")
        return view
