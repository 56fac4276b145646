"""RNN, GRU and LSTM: one product for all the inputs, and then a `Recurrence` in each direction."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from emery.base.dim import Size
from emery.base.dtypes import FLOATS, I64
from emery.base.errors import ExecutionError, ModelError
from emery.base.rnn_cell import GATES, Activation, RnnCell
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ir.inference import InferenceContext
from emery.ir.operator import Trait
from emery.ir.types import TensorType
from emery.ops import costs
from emery.ops.checks import INDEX_DTYPES, check_choice, check_rank, check_shape, common_dtype
from emery.ops.registry import OPERATORS, composite, operator
from emery.ops.special import widened
from emery.ops.terms import Term

Floats = Sequence[float] | None
Names = Sequence[str] | None

# Each activation, and the attributes that it takes from `activation_alpha` and `activation_beta`.
_ACTIVATIONS = {
    "Relu": (),
    "Tanh": (),
    "Sigmoid": (),
    "Softsign": (),
    "Softplus": (),
    "LeakyRelu": ("alpha",),
    "ThresholdedRelu": ("alpha",),
    "Elu": ("alpha",),
    "Affine": ("alpha", "beta"),
    "ScaledTanh": ("alpha", "beta"),
    "HardSigmoid": ("alpha", "beta"),
}
_USUAL = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}


def _recurrence_types(
    _: InferenceContext, gates: Value, __: Value, hidden: Value, *___: Any, **____: Any
) -> list:
    return [TensorType(gates.dtype, (gates.shape[0], *hidden.shape)), hidden.type, hidden.type]


@operator("Recurrence", _recurrence_types, Trait.INTERNAL, cost=costs.unforeseeable)
def _recurrence(
    gates: ndarray,
    weights: ndarray,
    hidden: ndarray,
    memory: ndarray,
    extra: ndarray | None = None,
    lengths: ndarray | None = None,
    *,
    cell: RnnCell,
) -> list[ndarray]:
    """`gates` is [time][batch][gates], with biases added. `weights` is [hidden][gates].

    `extra` holds an LSTM's peepholes, or the bias that a GRU's reset gate scales.
    """
    gates, weights, hidden, memory = map(widened, (gates, weights, hidden, memory))
    if lengths is not None and not ((lengths >= 0) & (lengths <= len(gates))).all():
        raise ExecutionError(f"a sequence's length is outside 0 to {len(gates)}")
    step: Any = {"RNN": _plain_step, "GRU": _gru_step, "LSTM": _lstm_step}[cell.kind]
    functions = [_function(activation, cell.clip) for activation in cell.activations]
    if cell.kind == "LSTM":
        functions[2] = _function(cell.activations[2], None)
    states = np.zeros((len(gates), *hidden.shape), hidden.dtype)
    for time in range(len(gates))[:: -1 if cell.is_reverse else 1]:
        new = step(gates[time], weights, hidden, memory, extra, cell.variant, *functions)
        runs = True if lengths is None else (time < lengths)[:, None]
        hidden, memory = np.where(runs, new, (hidden, memory))
        states[time] = np.where(runs, hidden, 0)
    return [states, hidden, memory]


def _function(activation: Activation, clip: float | None) -> Callable[[ndarray], ndarray]:
    evaluate, attributes = OPERATORS[activation.name].evaluate, dict(activation.attributes)
    return lambda x: evaluate(x if clip is None else np.clip(x, -clip, clip), **attributes)


def _plain_step(x: Any, weights: Any, hidden: Any, memory: Any, _: Any, __: bool, f: Any) -> tuple:
    return f(x + hidden @ weights), memory


def _gru_step(
    x: Any, weights: Any, hidden: Any, memory: Any, bias: Any, is_linear: bool, f: Any, g: Any
) -> tuple:
    both = 2 * hidden.shape[1]
    update, reset = np.split(f(x[:, :both] + hidden @ weights[:, :both]), 2, 1)
    if is_linear:
        recalled = reset * (hidden @ weights[:, both:] + (0 if bias is None else bias))
    else:
        recalled = (reset * hidden) @ weights[:, both:]
    return (1 - update) * g(x[:, both:] + recalled) + update * hidden, memory


def _lstm_step(
    x: Any,
    weights: Any,
    hidden: Any,
    memory: Any,
    peepholes: Any,
    is_coupled: bool,
    *functions: Any,
) -> tuple:
    (f, g, h), (enter, leave, forget, new) = functions, np.split(x + hidden @ weights, 4, 1)
    to_enter, to_leave, to_forget = (0, 0, 0) if peepholes is None else np.split(peepholes, 3)
    enter = f(enter + to_enter * memory)
    memory = (1 - enter if is_coupled else f(forget + to_forget * memory)) * memory + enter * g(new)
    return f(leave + to_leave * memory) * h(memory), memory


def _activations(names: Sequence[str], alphas: Floats, betas: Floats) -> Iterator[Activation]:
    spelled = {name.lower(): name for name in _ACTIVATIONS}
    numbers = {"alpha": list(alphas or ()), "beta": list(betas or ())}
    for name in (spelled.get(name.lower(), name) for name in names):
        check_choice("an activation", name, list(_ACTIVATIONS))
        given = {key: numbers[key].pop(0) for key in _ACTIVATIONS[name] if numbers[key]}
        defaults = OPERATORS[name].signature.parameters
        yield Activation(
            name, tuple((k, given.get(k, defaults[k].default)) for k in _ACTIVATIONS[name])
        )


def _cells(
    kind: str,
    variant: int,
    *,
    activations: Names,
    activation_alpha: Floats,
    activation_beta: Floats,
    clip: float | None,
    direction: str,
    **_: Any,
) -> list[RnnCell]:
    check_choice("direction", direction, ("forward", "reverse", "bidirectional"))
    ways = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    each = len(_USUAL[kind])
    names = activations or _USUAL[kind] * len(ways)
    if len(names) < each * len(ways):
        raise ModelError(f"it needs {each * len(ways)} activations, not {len(names)}")
    chosen = tuple(_activations(names, activation_alpha, activation_beta))
    return [
        RnnCell(kind, chosen[at * each : (at + 1) * each], clip, bool(variant), backwards)
        for at, backwards in enumerate(ways)
    ]


class _Inputs(NamedTuple):
    x: Value
    weights: Value
    recurrence: Value
    bias: Value | None
    lengths: Value | None
    hidden: Value | None
    memory: Value | None = None
    peepholes: Value | None = None


def _layer(
    build: GraphBuilder, kind: str, given: _Inputs, variant: int, **attributes: Any
) -> list[Value]:
    cells, batch_first = _cells(kind, variant, **attributes), attributes["layout"]
    check_rank(given.x, 3, 3)
    check_rank(given.recurrence, 3, 3)
    if batch_first:
        x, hidden, memory = (
            v and build.transpose(v, (1, 0, 2)) for v in (given.x, given.hidden, given.memory)
        )
        given = given._replace(x=x or given.x, hidden=hidden, memory=memory)
    _check(build, kind, given, len(cells), attributes["hidden_size"] or given.recurrence.shape[2])
    runs = [_one_way(build, given, way, cell) for way, cell in enumerate(cells)]
    states, *last = (
        build.op("Concat", *(build.op("Unsqueeze", part, [-3]) for part in parts), axis=-3)
        for parts in zip(*runs, strict=True)
    )
    if batch_first:
        return [
            build.transpose(states, (2, 0, 1, 3)),
            *(build.transpose(v, (1, 0, 2)) for v in last),
        ]
    return [states, *last]


def _check(build: GraphBuilder, kind: str, given: _Inputs, ways: int, width: Size) -> None:
    common_dtype([value for value in given if value is not given.lengths], FLOATS)
    (_, batch, features), gates = given.x.shape, GATES[kind] * width
    with build.requiring(kind) as context:
        check_shape(context, given.weights, ways, gates, features)
        check_shape(context, given.recurrence, ways, gates, width)
        check_shape(context, given.bias, ways, 2 * gates)
        check_shape(context, given.peepholes, ways, 3 * width)
        check_shape(context, given.lengths, batch)
        for state in (given.hidden, given.memory):
            check_shape(context, state, ways, batch, width)
    if given.lengths:
        common_dtype([given.lengths], INDEX_DTYPES)


def _one_way(build: GraphBuilder, given: _Inputs, way: int, cell: RnnCell) -> list[Value]:
    def own(value: Value) -> Term:
        return Term(build, value).select(way)

    batch, (count, width) = given.x.shape[1], given.recurrence.shape[1:]
    gates = Term(build, given.x) @ own(given.weights).transpose(1, 0)
    extra = own(given.peepholes) if given.peepholes else None
    if given.bias:
        first, second = (
            own(given.bias).slice(0, 0, count),
            own(given.bias).slice(0, count, 2 * count),
        )
        if cell.kind == "GRU" and cell.variant:
            extra, second = second.slice(0, 2 * width, count), second.slice(0, 0, 2 * width)
            second = second.op("Pad", [0, width])
        gates += first + second
    zeros = build.full(0, given.x.dtype, (batch, width))
    states = (
        own(v).reshape(batch, width).value if v else zeros for v in (given.hidden, given.memory)
    )
    inputs = [gates.value, own(given.recurrence).transpose(1, 0).value, *states]
    lengths = given.lengths and build.cast(given.lengths, I64)
    return build.apply(
        "Recurrence", [*inputs, extra.value if extra else None, lengths], {"cell": cell}
    )


def _define(kind: str) -> None:
    """An RNN takes the same inputs as a GRU, and has no variant."""

    @composite(kind)
    def layer(
        build: GraphBuilder,
        x: Value,
        weights: Value,
        recurrence: Value,
        bias: Value | None = None,
        sequence_lens: Value | None = None,
        initial_h: Value | None = None,
        *,
        activation_alpha: Floats = None,
        activation_beta: Floats = None,
        activations: Names = None,
        clip: float | None = None,
        direction: str = "forward",
        hidden_size: int | None = None,
        layout: int = 0,
        linear_before_reset: int = 0,
    ) -> list[Value]:
        given = _Inputs(x, weights, recurrence, bias, sequence_lens, initial_h)
        return _layer(build, kind, given, linear_before_reset, **_settings(locals()))[:2]


def _settings(arguments: dict[str, Any]) -> dict[str, Any]:
    names = "activation_alpha activation_beta activations clip direction hidden_size layout"
    return {name: arguments[name] for name in names.split()}


_define("RNN")
_define("GRU")


@composite("LSTM")
def lstm(
    build: GraphBuilder,
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    peepholes: Value | None = None,
    *,
    activation_alpha: Floats = None,
    activation_beta: Floats = None,
    activations: Names = None,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
) -> list[Value]:
    given = _Inputs(x, weights, recurrence, bias, sequence_lens, initial_h, initial_c, peepholes)
    return _layer(build, "LSTM", given, input_forget, **_settings(locals()))
