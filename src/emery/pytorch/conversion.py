"""Convert a captured graph to ONNX, by `torch.export` and PyTorch's own exporter."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch import fx

from emery.formats.pytorch import convert_to_onnx, quietly
from emery.pytorch.captured_graph import (
    MUTATION,
    CapturedGraph,
    Expression,
    UnsupportedGraphError,
    expression_of,
    fake_of,
)
from emery.pytorch.operators import check_f64_constants, check_operators
from emery.pytorch.substitutes import SUBSTITUTES
from emery.pytorch.tensors import from_memory_order, to_memory_order


class Conversion:
    """The ONNX form of a graph, for the calls that it `accepts`. Every weight is an input.

    Sizes are symbolic where Dynamo's are, if `is_dynamic`. A float is a constant, unless it is in
    `fed_floats`. An integer that is no tensor's size is fed as the length of an empty tensor, so
    that Emery knows it as early as any other size.

    Attributes:
        model: the ONNX model.
        inputs: the name of the input for each argument that has one, by the argument's index.
        outputs: the name of the output for each of the graph's computed tensors.
    """

    def __init__(
        self,
        graph: CapturedGraph,
        arguments: Sequence[Any],
        is_dynamic: bool,
        fed_floats: Collection[int],
    ) -> None:
        self._graph = graph
        self._fixed_floats = [index for index in graph.floats if index not in fed_floats]
        axes = {size for info in graph.tensors.values() for size in info.shape}
        self._fed_integers = [
            index
            for index in graph.integers
            if (node := graph.arguments[index]).users and expression_of(fake_of(node)) not in axes
        ]
        self._constants = self._constants_of(arguments)
        fed = [*graph.tensors, *self._fed_integers, *fed_floats]
        examples = [self.feed(index, arguments[index]) for index in fed]
        shapes = tuple(
            dict.fromkeys(self._symbolic_axes(index) if is_dynamic else (), torch.export.Dim.AUTO)
            for index in fed
        )
        with torch.inference_mode(False), torch.no_grad(), quietly():
            # New tensors neither alias one another nor need gradients, and are never touched.
            blanks = tuple(torch.empty(item.shape, dtype=item.dtype) for item in examples)
            module = _ExportedModule(graph, fed, arguments)
            dynamic = (shapes,) if fed else None
            program = torch.export.export(module, blanks, dynamic_shapes=dynamic, strict=False)
            check_operators(program)
            converted = convert_to_onnx(program)
        if converted.exported_program.graph_signature.user_inputs_to_mutate:
            raise UnsupportedGraphError(MUTATION)
        if graph.returns_f64:
            check_f64_constants(converted.exported_program)
        self.model = converted.model
        _name_axes_alike(self.model.graph.inputs, blanks)
        self.inputs = {i: value.name for i, value in zip(fed, self.model.graph.inputs, strict=True)}
        self.outputs = [value.name for value in self.model.graph.outputs]
        self._varying = [index for index in fed if self._symbolic_axes(index)]
        self._guards = _ShapeGuards(program, [self.inputs[index] for index in self._varying])

    def accepts(self, arguments: Sequence[Any]) -> bool:
        """Whether a call has the constants, and meets the conditions, that the export assumed."""
        shapes = (self.feed(index, arguments[index]).shape for index in self._varying)
        return self._constants_of(arguments) == self._constants and self._guards.hold(shapes)

    def feed(self, index: int, argument: Any) -> torch.Tensor:
        """The tensor for an argument's input. It is contiguous if the argument has no gaps."""
        if info := self._graph.tensors.get(index):
            return to_memory_order(argument, info.order)
        return argument if isinstance(argument, torch.Tensor) else torch.empty(abs(argument), 0)

    def _symbolic_axes(self, index: int) -> list[int]:
        if (info := self._graph.tensors.get(index)) is None:
            return [0] if index in self._fed_integers else []
        order = info.order or range(len(info.shape))
        return [place for place, axis in enumerate(order) if not isinstance(info.shape[axis], int)]

    def _constants_of(self, arguments: Sequence[Any]) -> list[object]:
        floats = (arguments[index].item().hex() for index in self._fixed_floats)
        return [*floats, *(arguments[index] < 0 for index in self._fed_integers)]


def _name_axes_alike(inputs: Sequence[Any], examples: Sequence[torch.Tensor]) -> None:
    """Give inputs of one shape, such as the layers of a KV cache, the same symbols.

    Emery then speculates that they stay equal, which lets it fuse more.
    """
    first: dict[object, Any] = {}
    for value, example in zip(inputs, examples, strict=True):
        is_static = [isinstance(size, int) for size in value.shape]
        value.shape = first.setdefault((example.shape, *is_static), value.shape)


class _ExportedModule(torch.nn.Module):
    """The graph as a function from the `fed` arguments' inputs to the computed tensors."""

    def __init__(self, graph: CapturedGraph, fed: list[int], arguments: Sequence[Any]) -> None:
        super().__init__()
        self._graph, self._fed = graph, fed
        self._floats = {i: arguments[i].item() for i in graph.floats if i not in fed}
        self._is_negative = {index: arguments[index] < 0 for index in graph.integers}

    def forward(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        graph, feeds = self._graph, dict(zip(self._fed, inputs, strict=True))
        values: dict[fx.Node, Any] = {graph.arguments[i]: feeds.get(i) for i in graph.floats}
        sizes: dict[Expression, Any] = {}
        for index, info in graph.tensors.items():
            values[info.node] = tensor = from_memory_order(feeds[index], info.order)
            for expression, size in zip(info.shape, tensor.shape, strict=True):
                torch._check(sizes.setdefault(expression, size) == size)
        for index in graph.integers:
            node = graph.arguments[index]
            if index in feeds:
                length = feeds[index].shape[0]
                values[node] = -length if self._is_negative[index] else length
            else:
                values[node] = sizes.get(expression_of(fake_of(node)))
        for index, number in self._floats.items():
            values |= dict.fromkeys(graph.arguments[index].users, number)
        # The interpreter skips the nodes that have a value, and leaves the others' in `values`.
        interpreter = _Interpreter(graph.module, garbage_collect_values=False)
        interpreter.run(initial_env=values, enable_io_processing=False)
        return [to_memory_order(values[info.node], info.order) for info in graph.computed]


class _Interpreter(fx.Interpreter):
    def call_function(self, target: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        return SUBSTITUTES.get(target, target)(*args, **kwargs)


class _ShapeGuards:
    """What tracing and decomposing a program assumed of some inputs' sizes. ONNX drops that."""

    def __init__(self, program: torch.export.ExportedProgram, names: Sequence[str]) -> None:
        fakes = {node.name: node.meta["val"] for node in program.graph.find_nodes(op="placeholder")}
        sizes = [size for name in names for size in fakes[name].shape]
        self._static = {i: size for i, size in enumerate(sizes) if isinstance(size, int)}
        symbolic = [size for size in sizes if not isinstance(size, int)]
        self._environment: Any = symbolic[0].node.shape_env if symbolic else None
        self._code = self._environment and self._environment.produce_guards_expression(
            symbolic, ignore_static=False
        )

    def hold(self, shapes: Iterable[Sequence[int]]) -> bool:
        sizes = [size for shape in shapes for size in shape]
        if any(sizes[place] != size for place, size in self._static.items()):
            return False
        symbolic = [size for place, size in enumerate(sizes) if place not in self._static]
        return not self._code or self._environment.evaluate_guards_expression(self._code, symbolic)
