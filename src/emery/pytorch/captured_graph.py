"""Describe a graph that Dynamo captured: its arguments and results, from their fake tensors.

Dynamo's guards ensure that every call of the graph fits that description.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from emery.pytorch.tensors import DTYPES, AxisOrder, axis_order, to_memory_order

Expression = Any  # An int, or a SymPy expression in Dynamo's symbols.

_SCALARS = torch.SymInt, torch.SymFloat, torch.SymBool, int, float

_GRADIENTS = "it needs gradients; for inference, call it under `torch.inference_mode()`"
MUTATION = "it changes an input or a buffer in place, as a module in training mode does"
_SHARED_MEMORY = "its results share memory in a way that cannot be reproduced"


class UnsupportedGraphError(Exception):
    """The graph must run in PyTorch. The message says why, as a clause."""


class TensorInfo(NamedTuple):
    """A tensor that Emery reads or computes. Emery's array has its axes in memory order."""

    node: fx.Node
    dtype: torch.dtype
    shape: tuple[Expression, ...]
    order: AxisOrder


class View(NamedTuple):
    """A result that shares the memory of an argument, or else of a computed tensor."""

    is_of_argument: bool
    base: int
    requires_grad: bool
    shape: tuple[Expression, ...]
    strides: tuple[Expression, ...]
    offset: Expression  # From the base's own.


class Scalar(NamedTuple):
    """A result that is a Python number. `convert` gives it the form that Dynamo expects."""

    convert: Callable[[Any], Any]
    value: Expression


class CapturedGraph:
    """Raises `UnsupportedGraphError` for a graph whose effects ONNX could not reproduce.

    Attributes:
        arguments: the placeholders, followed by the nodes that read `attributes`.
        attributes: the tensors that the graph holds itself, as it does under Inductor's freezing.
        tensors: the arguments that are tensors, by index.
        integers, floats: the indices of the arguments that are Python's numbers.
        weights: the indices of the parameters and buffers that are worth packing.
        computed: the tensors that Emery returns.
        results: an index into `computed`, a `View` or a `Scalar` for each result.
    """

    def __init__(self, module: fx.GraphModule, examples: Sequence[Any]) -> None:
        self.module, graph = module, module.graph
        held = {node: _attribute(module, node) for node in graph.find_nodes(op="get_attr")}
        held = {node: item for node, item in held.items() if isinstance(item, torch.Tensor)}
        self.arguments = [*graph.find_nodes(op="placeholder"), *held]
        self.attributes = tuple(held.values())
        # Taking the value of a `SymInt` in any other way would make Dynamo specialize on it.
        examples = [e.node.hint if isinstance(e, torch.SymInt) else e for e in examples]
        examples += self.attributes
        _check_modes(graph)
        for example in examples:
            _check_argument(example)

        # Each symbol's place: an argument's index and, for a tensor, an index into its layout.
        self._symbols: dict[Expression, tuple[int, int | None]] = {}
        for index, node in enumerate(self.arguments):
            fake = fake_of(next(iter(node.users)) if _holds_python_float(node) else node)
            is_tensor = isinstance(fake, torch.Tensor)
            for place, size in enumerate(_layout(fake)) if is_tensor else [(None, fake)]:
                if getattr(expression_of(size), "is_Symbol", False):
                    self._symbols.setdefault(expression_of(size), (index, place))
        self._example_values = self.bind(examples)

        self.tensors: dict[int, TensorInfo] = {}
        self.integers, self.floats, self.weights = list[int](), list[int](), list[int]()
        for index, (node, example) in enumerate(zip(self.arguments, examples, strict=True)):
            if not isinstance(example, torch.Tensor):
                self.integers.append(index)
            elif _holds_python_float(node):
                self.floats.append(index)
            else:
                self.tensors[index] = self._describe(node)
                if _is_weight(self.tensors[index], example):
                    self.weights.append(index)

        self.computed: list[TensorInfo] = []
        (outputs,) = graph.output_node().args
        self.results = self._describe_results(outputs)
        self.returns_f64 = any(info.dtype == torch.float64 for info in self.computed)
        if any(fake_of(info.node)._version for info in self.tensors.values()):
            raise UnsupportedGraphError(MUTATION)

    def bind(self, arguments: Sequence[Any]) -> dict[Expression, float]:
        """The symbols' values in a call."""
        return {
            symbol: _number(arguments[index]) if place is None else _layout(arguments[index])[place]
            for symbol, (index, place) in self._symbols.items()
        }

    def is_determined(self, expressions: Sequence[Expression]) -> bool:
        """Whether the arguments' sizes determine these, so that they do not depend on data."""
        return all(self._symbols.keys() >= set(_symbols_of(item)) for item in expressions)

    def _describe(self, node: fx.Node) -> TensorInfo:
        fake = fake_of(node)
        _check_tensor(fake)
        shape, strides = ([*map(self._estimate, sizes)] for sizes in (fake.shape, fake.stride()))
        order = axis_order(shape, strides)
        return TensorInfo(node, fake.dtype, tuple(map(expression_of, fake.shape)), order)

    def _estimate(self, size: Any) -> int:
        """A size in the example call, with a guess for any symbol that depends on data."""
        expression = expression_of(size)
        guesses = dict.fromkeys(_symbols_of(expression), 2)
        return int(evaluate(expression, guesses | self._example_values))

    def _describe_results(self, outputs: Sequence[fx.Node]) -> list[int | View | Scalar]:
        """Results that share memory must go on sharing it, since the caller may write to one."""
        fakes = list(map(fake_of, outputs))
        sharers = Counter(_storage(fake) for fake in fakes)
        of_arguments = defaultdict[int | None, list[int]](list)
        for index, info in self.tensors.items():
            of_arguments[_storage(fake_of(info.node))].append(index)
        of_computed: dict[int | None, int] = {}
        results: list[int | View | Scalar] = []
        for node, fake in zip(outputs, fakes, strict=True):
            if (storage := _storage(fake)) is None:
                results.append(self._describe_scalar(fake))
                continue
            if (number := self._wrapped_float(node)) is not None:
                results.append(Scalar(_wrap_float, number))
                continue
            # A view of a parameter requires gradients even where they are turned off.
            if fake.requires_grad and (torch.is_grad_enabled() or fake.grad_fn is not None):
                raise UnsupportedGraphError(_GRADIENTS)
            if storage in of_arguments:
                index, *others = of_arguments[storage]
                if others:  # No guard says that they will share it in the next call.
                    raise UnsupportedGraphError(_SHARED_MEMORY)
                results.append(self._describe_view(fake, True, index, self.tensors[index]))
            elif sharers[storage] == 1:
                results.append(len(self.computed))
                self.computed.append(self._describe(node))
            else:
                if storage not in of_computed:
                    of_computed[storage] = len(self.computed)
                    self.computed.append(self._owner_of(storage))
                index = of_computed[storage]
                results.append(self._describe_view(fake, False, index, self.computed[index]))
        return results

    def _describe_scalar(self, fake: Any) -> Scalar:
        if not isinstance(fake, _SCALARS) or not self.is_determined([expression_of(fake)]):
            raise UnsupportedGraphError("it returns a Python object that depends on its data")
        python_type = fake.node.pytype if hasattr(fake, "node") else type(fake)
        return Scalar(python_type, expression_of(fake))

    def _wrapped_float(self, node: fx.Node) -> Expression | None:
        """The float in a result that Dynamo made to return one. ONNX would round it to f32."""
        if node.target is torch.scalar_tensor and isinstance(node.args[0], fx.Node):
            number = expression_of(fake_of(node.args[0]))
            if fake_of(node).dtype == torch.float64 and self.is_determined([number]):
                return number
        return None

    def _describe_view(self, fake: Any, is_of_argument: bool, index: int, base: TensorInfo) -> View:
        _check_tensor(fake)
        offset = expression_of(fake.storage_offset() - fake_of(base.node).storage_offset())
        shape, strides = ((*map(expression_of, sizes),) for sizes in (fake.shape, fake.stride()))
        if fake.dtype != base.dtype or not self.is_determined([*shape, *strides, offset]):
            raise UnsupportedGraphError(_SHARED_MEMORY)
        return View(is_of_argument, index, fake.requires_grad, shape, strides, offset)

    def _owner_of(self, storage: int) -> TensorInfo:
        """The first tensor in a storage, of which later ones are views if it fills the storage."""
        node = next(n for n in self.module.graph.nodes if _storage(fake_of(n)) == storage)
        fake = fake_of(node)
        size = self._estimate(fake.numel()) * fake.element_size()
        is_broadcast = any(self._estimate(stride) == 0 for stride in fake.stride())
        if is_broadcast or size != self._estimate(fake.untyped_storage().nbytes()):
            raise UnsupportedGraphError(_SHARED_MEMORY)
        return self._describe(node)


def _wrap_float(number: Any) -> torch.Tensor:
    return torch.scalar_tensor(float(number), dtype=torch.float64)


def fake_of(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def expression_of(size: Any) -> Expression:
    expression = size.node.expr if hasattr(size, "node") else size
    return int(expression) if getattr(expression, "is_Integer", False) else expression


def evaluate(expression: Expression, values: Mapping[Expression, float]) -> Any:
    return expression.xreplace(values) if _symbols_of(expression) else expression


def _symbols_of(expression: Expression) -> set[Expression]:
    return getattr(expression, "free_symbols", set())


def _number(argument: Any) -> float:
    return argument.item() if isinstance(argument, torch.Tensor) else argument


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return *tensor.shape, *tensor.stride()


def _storage(fake: Any) -> int | None:
    """What identifies a tensor's storage."""
    if isinstance(fake, torch.Tensor) and fake.layout == torch.strided:
        return fake.untyped_storage()._cdata
    return None


def _attribute(module: fx.GraphModule, node: fx.Node) -> Any:
    owner, _, name = node.target.rpartition(".")
    return getattr(module.get_submodule(owner), name)


def _holds_python_float(node: fx.Node) -> bool:
    """Dynamo wraps a float that may vary in a tensor, which the graph unwraps at once."""
    is_unwrapped = bool(node.users) and all(user.target == "item" for user in node.users)
    return is_unwrapped and getattr(fake_of(node), "dtype", None) == torch.float64


def _is_weight(info: TensorInfo, example: torch.Tensor) -> bool:
    is_of_module = info.node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    return (
        bool(is_of_module or info.node.op == "get_attr" or type(example) is torch.nn.Parameter)
        and all(isinstance(expression_of(size), int) for size in _layout(fake_of(info.node)))
        and to_memory_order(example, info.order).is_contiguous()
        # A table that is only looked up gains nothing from packing, so it is read where it is.
        and any(user.target is not torch.nn.functional.embedding for user in info.node.users)
    )


def _check_modes(graph: fx.Graph) -> None:
    if torch.autograd.forward_ad._current_level >= 0:
        raise UnsupportedGraphError(_GRADIENTS)
    if graph.find_nodes(op="call_module"):  # Its parameters are not among the arguments.
        raise UnsupportedGraphError("it calls a module that Dynamo did not trace")
    switches = graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    if switches and switches[-1].args[0] != torch.is_grad_enabled():
        raise UnsupportedGraphError("it turns gradients on or off for its caller")


def _check_argument(example: Any) -> None:
    if type(example) not in (torch.Tensor, torch.nn.Parameter, int):
        raise UnsupportedGraphError(f"it takes a {type(example).__name__}")
    if isinstance(example, torch.Tensor):
        _check_tensor(example)


def _check_tensor(tensor: torch.Tensor) -> None:
    if tensor.device.type != "cpu":
        raise UnsupportedGraphError(f"it has a tensor on the device {tensor.device.type!r}")
    if tensor.dtype not in DTYPES:
        raise UnsupportedGraphError(f"it takes or returns a tensor of {tensor.dtype}")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_neg():
        raise UnsupportedGraphError("it has a sparse, nested or lazily negated tensor")
