"""Gradient: build a graph, and then its derivative, from the last node back."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from emery.base.dim import product
from emery.base.errors import UnsupportedOperatorError
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Node, Value
from emery.ir.operator import Trait
from emery.ops.movement import permutation
from emery.ops.reduction import reduced_axes
from emery.ops.registry import composite
from emery.ops.terms import Term

# From the result's gradient, the result and the inputs, to the gradient of each input in turn.
_FORMULAS: dict[str, Callable[..., Sequence[Term]]] = {
    "Add": lambda g, y, a, b: (g, g),
    "Sub": lambda g, y, a, b: (g, -g),
    "Mul": lambda g, y, a, b: (g * b, g * a),
    "Div": lambda g, y, a, b: (g / b, -g * y / b),
    "Neg": lambda g, y, x: (-g,),
    "Exp": lambda g, y, x: (g * y,),
    "Log": lambda g, y, x: (g / x,),
    "Sqrt": lambda g, y, x: (g / (y * 2),),
    "Sin": lambda g, y, x: (g * x.op("Cos"),),
    "Cos": lambda g, y, x: (-g * x.op("Sin"),),
    "Tanh": lambda g, y, x: (g * (1 - y * y),),
    "Sigmoid": lambda g, y, x: (g * y * (1 - y),),
    "Relu": lambda g, y, x: ((x > 0).where(g, 0),),
    "Cast": lambda g, y, x: (g.cast(x.value.dtype),),
    "Expand": lambda g, y, x, shape: (g,),
}


def _swapped(x: Term, when: int = True) -> Term:
    rank = x.value.rank
    return x.transpose(*range(rank - 2), rank - 1, rank - 2) if when else x


def _of_inputs(node: Node, gradient: Term) -> Sequence[Term]:
    build, name, attributes = gradient.build, node.op.name, node.attributes
    result, x, *rest = (Term(build, value) for value in (node.output, *node.operands))
    if name in _FORMULAS:
        return _FORMULAS[name](gradient, result, x, *rest)
    if Trait.RESHAPE in node.op.traits:
        return [gradient.reshape(*x.shape)]
    if name == "Transpose":
        return [
            gradient.transpose(*np.argsort(permutation(attributes["perm"], len(x.shape))).tolist())
        ]
    if name == "Softmax":
        return [result * (gradient - (gradient * result).op("ReduceSum", [attributes["axis"]]))]
    if name == "LogSoftmax":
        return [gradient - result.op("Exp") * gradient.op("ReduceSum", [attributes["axis"]])]
    if name in ("MatMul", "Gemm") and min(x.value.rank, rest[0].value.rank) > 1:
        turns_a, turns_b = attributes.get("transA", 0), attributes.get("transB", 0)
        scaled = gradient * attributes.get("alpha", 1)
        of_a, of_b = scaled @ _swapped(rest[0], not turns_b), _swapped(x, not turns_a) @ scaled
        return [
            _swapped(of_a, turns_a),
            _swapped(of_b, turns_b),
            gradient * attributes.get("beta", 1),
        ]
    if name in ("ReduceSum", "ReduceMean"):
        axes = reduced_axes(x.value, node.optional_input(1), attributes["noop_with_empty_axes"])
        if axes is not None:
            kept = gradient.reshape(*(1 if axis in axes else n for axis, n in enumerate(x.shape)))
            count = product(x.shape[axis] for axis in axes) if name == "ReduceMean" else 1
            return [(kept / build.cast(build.size(count), x.value.dtype)).op("Expand", [*x.shape])]
    raise UnsupportedOperatorError(f"{node} cannot be differentiated")


def _summed_to(gradient: Term, x: Value) -> Term:
    """Undo broadcasting."""
    padded = (*[1] * (len(gradient.shape) - x.rank), *x.shape)
    axes = [axis for axis, size in enumerate(padded) if size == 1]
    return gradient.op("ReduceSum", axes, noop_with_empty_axes=1).reshape(*x.shape)


@composite("training:Gradient", Trait.CONTROL)
def gradient(
    build: GraphBuilder,
    *inputs: Value,
    function: Any,
    xs: Sequence[str],
    y: str,
    zs: Sequence[str] = (),
) -> list[Value]:
    """`function` is the part of the graph that leads from `xs` and `zs` to `y`."""
    arguments, start = [build.node("Identity", [x], {}).output for x in inputs], len(build.nodes)
    (result,) = function(build, arguments)
    forward, varying = build.nodes[start:], set(arguments[: len(xs)])
    for node in forward:
        if not varying.isdisjoint(node.operands) and node.output.known is None:
            varying.update(node.outputs)
    found = {result: Term(build, build.full(1, result.dtype, result.shape))}
    for node in reversed(forward):
        if any(value in found and value in varying for value in node.outputs):
            parts = _of_inputs(node, found.get(node.output) or found[result])
            for x, part in zip(node.operands, parts, strict=False):
                if x in varying:
                    found[x] = _summed_to(part, x).add_optional(found.get(x))
    return [
        found[x].value if x in found else build.full(0, x.dtype, x.shape)
        for x in arguments[: len(xs)]
    ]
