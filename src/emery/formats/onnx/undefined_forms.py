"""Forms of operators that exporters write and ONNX leaves undefined. They run as in onnxruntime."""

from collections.abc import Callable
from typing import Any, NamedTuple

from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ir.operator import Trait
from emery.ops import OPERATORS
from emery.ops.checks import known_integers, resolve_axis
from emery.ops.conv_pool import allow_small_input
from emery.ops.empty_operands import conform_empty_operands
from emery.ops.families import FAMILIES

REDUCTIONS = [
    name for name in FAMILIES["reduction"].split() if Trait.REDUCTION in OPERATORS[name].traits
]
_ABSENT_IF_EMPTY = (
    *("auto_pad", "dilations", "kernel_shape", "output_padding", "output_shape", "pads", "strides"),
    *("axes", "split"),
)


class _Call(NamedTuple):
    """An operator that is about to be applied. Its inputs are tensors, and it has a first one."""

    build: GraphBuilder
    name: str
    inputs: list[Any]
    attributes: dict[str, Any]

    @property
    def second_input(self) -> Value | None:
        return self.inputs[1] if len(self.inputs) > 1 else None


# A rule edits a call's inputs and attributes into a form that the operator defines.
_Rule = Callable[[_Call], None]
_RULES: dict[str, _Rule] = {}


def drop_empty_attributes(op_type: str, attributes: dict[str, Any]) -> None:
    """Remove the optional attributes that are written as an empty list or string."""
    if op_type not in ("Pad", "Unsqueeze"):  # Theirs are required.
        for name in _ABSENT_IF_EMPTY:
            if isinstance(attributes.get(name), tuple | str) and not attributes[name]:
                del attributes[name]


def apply_operator(
    build: GraphBuilder, name: str, inputs: list[Any], attributes: dict[str, Any]
) -> list[Value]:
    """Apply an operator as `GraphBuilder.apply` does, accepting its undefined forms too."""
    if name in _RULES and inputs and inputs[0] and not any(x and x.boxed for x in inputs):
        inputs, attributes = [*inputs], dict(attributes)
        _RULES[name](_Call(build, name, inputs, attributes))
    return build.apply(name, inputs, attributes)


def _rule(*names: str) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


@_rule("Concat")
def _empty_operands(call: _Call) -> None:
    if all(call.inputs) and "axis" in call.attributes:
        call.inputs[:] = conform_empty_operands(call.build, call.inputs, call.attributes["axis"])


@_rule("MaxPool", "MaxPoolIndices", "AveragePool", "LpPool")
def _small_input(call: _Call) -> None:
    """A window may be larger than its input."""
    build, name, inputs, attributes = call
    attributes |= allow_small_input(build, name, inputs[0], attributes)


@_rule("Squeeze", *REDUCTIONS)
def _loose_axes(call: _Call) -> None:
    """Axes may repeat, as in TensorFlow. A scalar may be reduced along 0 or -1, as in PyTorch."""
    if not call.second_input or not (axes := known_integers(call.second_input)):
        return
    rank = call.inputs[0].rank
    if rank == 0 and call.name != "Squeeze" and set(axes) <= {0, -1}:
        call.inputs[1], call.attributes["noop_with_empty_axes"] = None, 0
    elif len(unique := {resolve_axis(axis, rank) for axis in axes}) < len(axes):
        call.inputs[1] = call.build.sizes(sorted(unique))


@_rule("ArgMax", "ArgMin")
def _scalar_as_vector(call: _Call) -> None:
    if call.inputs[0].rank == 0:
        call.inputs[0], call.attributes["keepdims"] = call.build.reshape(call.inputs[0], [1]), 0


@_rule("Pad", "Compress")
def _flattened_vector(call: _Call) -> None:
    """Pads may be a matrix of one row, and a condition may have the shape of the data."""
    vector = call.second_input
    if vector and vector.rank > 1 and (call.name == "Compress" or vector.shape[:-1] == (1,)):
        call.inputs[1] = call.build.reshape(vector, [vector.size])


@_rule("Split")
def _no_lengths(call: _Call) -> None:
    if call.second_input and call.second_input.size == 0:
        call.inputs[1] = None


@_rule("SplitToSequence")
def _unbind(call: _Call) -> None:
    """PyTorch writes `unbind` as parts of length 1 with `keepdims=0`, which must then apply."""
    if (length := call.second_input) and length.rank == 0 and length.scalar == 1:
        call.inputs[1] = None


@_rule("RoiAlign")
def _mode_in_capitals(call: _Call) -> None:
    call.attributes["mode"] = str(call.attributes.get("mode", "avg")).lower()
