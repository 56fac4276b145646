"""Training operators: loss functions and optimizer updates."""

from collections.abc import Callable, Sequence

from emery.base.dtypes import BOOL, FLOATS, I64
from emery.base.errors import ModelError
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ops.attention import compute_dtype_for
from emery.ops.checks import check_choice, check_rank, check_shape, common_dtype
from emery.ops.registry import composite
from emery.ops.terms import Term


@composite("NegativeLogLikelihoodLoss")
def negative_log_likelihood_loss(
    build: GraphBuilder,
    x: Value,
    target: Value,
    weight: Value | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Value:
    check_choice("reduction", reduction, ("none", "sum", "mean"))
    check_rank(x, 2)
    compute_dtype = compute_dtype_for(common_dtype([x, weight], FLOATS))
    classes = Term(build, target)
    with build.requirements_for("NegativeLogLikelihoodLoss") as context:
        check_shape(context, target, x.shape[0], *x.shape[2:])
    ignored = Term(build, build.full(0, BOOL, target.shape))
    if ignore_index is not None:
        ignored = classes.cast(I64).equals(ignore_index)
        classes = ignored.where(0, classes)
    weights = (
        Term(build, weight).op("Gather", classes).cast(compute_dtype)
        if weight
        else build.constant(1, compute_dtype)
    )
    weights = ignored.where(0, weights)
    chosen = Term(build, x).op("GatherElements", classes.op("Unsqueeze", [1]), axis=1)
    loss = ignored.where(0, -chosen.select(0, 1).cast(compute_dtype) * weights)
    if reduction != "none":
        loss = loss.op("ReduceSum", keepdims=0)
    if reduction == "mean":
        loss /= weights.op("ReduceSum", keepdims=0)
    return loss.cast(x.dtype).value


@composite("SoftmaxCrossEntropyLoss")
def softmax_cross_entropy_loss(
    build: GraphBuilder,
    scores: Value,
    labels: Value,
    weight: Value | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> list[Value]:
    log_prob = build.op("LogSoftmax", scores, axis=1)
    options = {"ignore_index": ignore_index, "reduction": reduction}
    return [
        build.op("NegativeLogLikelihoodLoss", log_prob, labels, weight, **options),
        log_prob,
    ]


def _for_each_tensor(
    build: GraphBuilder, inputs: Sequence[Value], kinds: int, update: Callable[..., Sequence[Term]]
) -> list[Value]:
    """Apply an optimizer's `update` to each tensor.

    After the learning rate and the update count, the inputs are grouped by kind: all the tensors,
    all their gradients, and so on. The outputs are grouped the same way.
    """
    rate, count, *rest = (Term(build, value) for value in inputs)
    tensor_count = len(rest) // kinds
    if not rest or len(rest) % kinds:
        raise ModelError(f"it needs a rate, a count, and {kinds} inputs for each tensor")
    results = []
    for tensor_inputs in (rest[i::tensor_count] for i in range(tensor_count)):
        dtype = common_dtype([term.value for term in tensor_inputs], FLOATS)
        results.append(update(rate.cast(dtype), count.cast(dtype), *tensor_inputs))
    return [term.value for kind in zip(*results, strict=True) for term in kind]


@composite("training:Adagrad")
def adagrad(
    build: GraphBuilder,
    *inputs: Value,
    decay_factor: float = 0.0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
) -> list[Value]:
    def update(rate: Term, count: Term, x: Term, gradient: Term, squares: Term) -> list[Term]:
        gradient += x * norm_coefficient
        squares += gradient * gradient
        rate /= count * decay_factor + 1
        return [x - rate * gradient / (squares.op("Sqrt") + epsilon), squares]

    return _for_each_tensor(build, inputs, 3, update)


@composite("training:Adam")
def adam(
    build: GraphBuilder,
    *inputs: Value,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> list[Value]:
    def update(
        rate: Term, count: Term, x: Term, gradient: Term, mean: Term, squares: Term
    ) -> list[Term]:
        gradient += x * norm_coefficient
        mean = mean * alpha + gradient * (1 - alpha)
        squares = squares * beta + gradient * gradient * (1 - beta)
        mean_correction, squares_correction = (
            1 - count.op_on("Pow", decay, count) for decay in (alpha, beta)
        )
        rate = (count > 0).where(rate * squares_correction.op("Sqrt") / mean_correction, rate)
        x -= rate * mean / (squares.op("Sqrt") + epsilon)
        return [x * (1 - norm_coefficient_post), mean, squares]

    return _for_each_tensor(build, inputs, 4, update)


@composite("training:Momentum")
def momentum(
    build: GraphBuilder,
    *inputs: Value,
    alpha: float,
    beta: float,
    mode: str,
    norm_coefficient: float,
) -> list[Value]:
    check_choice("mode", mode, ("standard", "nesterov"))

    def update(rate: Term, count: Term, x: Term, gradient: Term, velocity: Term) -> list[Term]:
        gradient += x * norm_coefficient
        velocity = velocity * alpha + (count > 0).where(gradient * beta, gradient)
        return [
            x - rate * (gradient + velocity * alpha if mode == "nesterov" else velocity),
            velocity,
        ]

    return _for_each_tensor(build, inputs, 3, update)
