"""The Gradient operator: reverse-mode automatic differentiation of a subgraph."""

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

# Each rule takes the output's gradient, the output and the inputs, and gives the inputs' gradients.
_GRADIENT_RULES: dict[str, Callable[..., Sequence[Term]]] = {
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


def _transpose_matrices(x: Term, enabled: int = True) -> Term:
    """Transpose the last two axes, if `enabled`."""
    rank = x.value.rank
    return x.transpose(*range(rank - 2), rank - 1, rank - 2) if enabled else x


def _input_gradients(node: Node, gradient: Term) -> Sequence[Term]:
    """Return the gradients of a node's inputs from its output's, before undoing broadcasts."""
    build, name, attributes = gradient.build, node.op.name, node.attributes
    result, x, *rest = (Term(build, value) for value in (node.output, *node.operands))
    if name in _GRADIENT_RULES:
        return _GRADIENT_RULES[name](gradient, result, x, *rest)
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
        trans_a, trans_b = attributes.get("transA", 0), attributes.get("transB", 0)
        scaled = gradient * attributes.get("alpha", 1)
        grad_a = scaled @ _transpose_matrices(rest[0], not trans_b)
        grad_b = _transpose_matrices(x, not trans_a) @ scaled
        return [
            _transpose_matrices(grad_a, trans_a),
            _transpose_matrices(grad_b, trans_b),
            gradient * attributes.get("beta", 1),
        ]
    if name in ("ReduceSum", "ReduceMean"):
        axes = reduced_axes(x.value, node.optional_input(1), attributes["noop_with_empty_axes"])
        if axes is not None:
            unsqueezed = gradient.reshape(
                *(1 if axis in axes else n for axis, n in enumerate(x.shape))
            )
            count = product(x.shape[axis] for axis in axes) if name == "ReduceMean" else 1
            return [
                (unsqueezed / build.cast(build.size(count), x.value.dtype)).op("Expand", [*x.shape])
            ]
    raise UnsupportedOperatorError(f"{node} cannot be differentiated")


def _unbroadcast(gradient: Term, x: Value) -> Term:
    """Sum a gradient over the axes along which `x` was broadcast."""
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
    """Differentiate `y` with respect to `xs`. `function` computes `y` from `xs` and `zs`."""
    arguments = [build.node("Identity", [x], {}).output for x in inputs]
    start = len(build.nodes)
    (result,) = function(build, arguments)
    forward, varying = build.nodes[start:], set(arguments[: len(xs)])
    for node in forward:
        if not varying.isdisjoint(node.operands) and node.output.known is None:
            varying.update(node.outputs)
    gradients = {result: Term(build, build.full(1, result.dtype, result.shape))}
    for node in reversed(forward):
        if any(value in gradients and value in varying for value in node.outputs):
            input_gradients = _input_gradients(
                node, gradients.get(node.output) or gradients[result]
            )
            for x, input_gradient in zip(node.operands, input_gradients, strict=False):
                if x in varying:
                    gradients[x] = _unbroadcast(input_gradient, x).add_optional(gradients.get(x))
    return [
        gradients[x].value if x in gradients else build.full(0, x.dtype, x.shape)
        for x in arguments[: len(xs)]
    ]
