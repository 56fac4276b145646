"""Linear models and support vector machines."""

from typing import Any

import numpy as np
from numpy import ndarray

from emery.base.dtypes import F32, F64, FLOATS
from emery.base.errors import ModelError
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ir.inference import InferenceContext
from emery.ir.operator import Trait
from emery.ir.types import TensorType
from emery.ops import costs
from emery.ops.checks import check_choice, check_positive, check_rank, common_dtype
from emery.ops.ml.features import Floats, Ints, Strings, as_rows
from emery.ops.ml.scores import against, class_labels, transformed, verdict
from emery.ops.registry import composite, operator
from emery.ops.terms import Term

_LEAST_PROBABILITY = 1e-7
_MOST_COUPLING_ROUNDS = 100


def _affine(rows: Term, coefficients: Floats, intercepts: Floats, count: int) -> Term:
    check_positive(targets=count)
    build, dtype = rows.build, rows.value.dtype
    scores = rows @ build.constant(np.reshape(coefficients, (count, -1)).T, dtype)
    return scores + build.constant(intercepts, dtype) if intercepts else scores


@composite("ml:LinearRegressor")
def linear_regressor(
    build: GraphBuilder,
    x: Value,
    *,
    coefficients: Floats,
    intercepts: Floats = (),
    post_transform: str = "NONE",
    targets: int = 1,
) -> Value:
    return transformed(
        _affine(as_rows(build, x), coefficients, intercepts, targets), post_transform
    ).value


@composite("ml:LinearClassifier")
def linear_classifier(
    build: GraphBuilder,
    x: Value,
    *,
    coefficients: Floats,
    classlabels_ints: Ints = (),
    classlabels_strings: Strings = (),
    intercepts: Floats = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> list[Value]:
    labels, rows = class_labels(classlabels_ints, classlabels_strings), as_rows(build, x)
    is_one_row = len(intercepts) == 1 or rows.shape[1] == len(coefficients)
    scores = _affine(rows, coefficients, intercepts, 1 if is_one_row else len(labels))
    scores = against(scores) if is_one_row and len(labels) == 2 else scores
    return verdict(labels, scores, transformed(scores, post_transform))


def _similarities(rows: Term, vectors: ndarray, kernel_type: str, kernel_params: Floats) -> Term:
    """In f64, since a distance is found here as the difference of large sums."""
    check_choice("kernel_type", kernel_type, ("LINEAR", "POLY", "RBF", "SIGMOID"))
    (gamma, offset, degree), build = kernel_params, rows.build
    products = rows @ build.constant(vectors.T, F64)
    if kernel_type == "RBF":
        squares = rows.op("ReduceSumSquare", [1]) + build.constant((vectors**2).sum(1), F64)
        return ((squares - products * 2) * -gamma).op("Exp")
    if kernel_type == "LINEAR":
        return products
    shifted = products * gamma + offset
    return shifted.op("Pow", degree) if kernel_type == "POLY" else shifted.op("Tanh")


@composite("ml:SVMRegressor")
def svm_regressor(
    build: GraphBuilder,
    x: Value,
    *,
    coefficients: Floats,
    rho: Floats,
    kernel_params: Floats = (0.0, 0.0, 0.0),
    kernel_type: str = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",
    support_vectors: Floats = (),
) -> Value:
    rows = as_rows(build, x, F64)
    if n_supports > 0:
        rows = _similarities(
            rows, np.reshape(support_vectors, (n_supports, -1)), kernel_type, kernel_params
        )
    scores = _affine(rows, coefficients, rho[:1], 1).cast(F32)
    scores = (scores > 0).cast(F32) * 2 - 1 if one_class else scores
    return transformed(scores, post_transform).value


@composite("ml:SVMClassifier")
def svm_classifier(
    build: GraphBuilder,
    x: Value,
    *,
    coefficients: Floats,
    rho: Floats,
    classlabels_ints: Ints = (),
    classlabels_strings: Strings = (),
    kernel_params: Floats = (0.0, 0.0, 0.0),
    kernel_type: str = "LINEAR",
    post_transform: str = "NONE",
    prob_a: Floats = (),
    prob_b: Floats = (),
    support_vectors: Floats = (),
    vectors_per_class: Ints = (),
) -> list[Value]:
    labels, rows = class_labels(classlabels_ints, classlabels_strings), as_rows(build, x, F64)
    if not sum(vectors_per_class):
        scores = _affine(rows, coefficients, rho[:1], len(labels))
        return verdict(labels, scores, transformed(scores, post_transform))
    vectors = np.reshape(support_vectors, (sum(vectors_per_class), -1))
    first, second = np.triu_indices(len(labels), 1)
    duels = _duel_weights(coefficients, vectors_per_class, first, second)
    margins = _affine(
        _similarities(rows, vectors, kernel_type, kernel_params), duels, rho, len(first)
    )
    wins, losses = np.eye(len(labels))[first], np.eye(len(labels))[second]
    votes = (margins > 0).cast(F64) @ build.constant(wins - losses) + build.constant(losses.sum(0))
    if prob_a:
        odds = margins * build.constant(prob_a, F64) + build.constant(prob_b, F64)
        scores = (-odds).op("Sigmoid").op("CoupleProbabilities", classes=len(labels))
    else:
        scores = against(margins) if len(labels) == 2 else margins
    return verdict(labels, votes, transformed(scores, post_transform))


def _duel_weights(coefficients: Floats, counts: Ints, first: ndarray, second: ndarray) -> Any:
    """For each pair of classes, a weight for every vector: zero, unless it is of one of the two."""
    if len(counts) < 2 or len(counts) != second.max(initial=0) + 1:
        raise ModelError("it needs a count of vectors for each of two or more classes")
    stored = np.reshape(coefficients, (len(counts) - 1, -1))
    owners = np.repeat(range(len(counts)), counts)
    return stored[second - 1] * (owners == first[:, None]) + stored[first] * (
        owners == second[:, None]
    )


def _coupled_type(_: InferenceContext, x: Value, *, classes: int) -> TensorType:
    return TensorType(x.dtype, (x.shape[0], classes))


@operator("CoupleProbabilities", _coupled_type, Trait.INTERNAL, cost=costs.unforeseeable)
def _couple_probabilities(duels: ndarray, *, classes: int) -> ndarray:
    """Wu, Lin and Weng's second method, stopped where LIBSVM stops, so as to agree with it."""
    beats, (first, second) = np.zeros((len(duels), classes, classes)), np.triu_indices(classes, 1)
    beats[:, first, second] = np.clip(duels, _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
    beats[:, second, first] = 1 - beats[:, first, second]
    cost = np.eye(classes) * (beats**2).sum(1)[:, None] - beats * beats.mT
    shares = np.full((len(duels), classes), 1 / classes)

    def imbalance() -> ndarray:
        slopes = np.einsum("nij,nj->ni", cost, shares)
        return (shares * slopes).sum(1, keepdims=True) - slopes

    for _ in range(_MOST_COUPLING_ROUNDS):
        unsettled = np.abs(imbalance()).max(1) >= 0.005 / classes
        if not unsettled.any():
            break
        for one in range(classes):
            shares[:, one] += unsettled * imbalance()[:, one] / cost[:, one, one]
            shares /= shares.sum(1, keepdims=True)
    return shares


@composite("microsoft:CDist")
def pairwise_distances(
    build: GraphBuilder, a: Value, b: Value, *, metric: str = "sqeuclidean"
) -> Value:
    check_choice("metric", metric, ("sqeuclidean", "euclidean"))
    check_rank(a, 2, 2)
    check_rank(b, 2, 2)
    left, right = Term(build, a).cast(F64), Term(build, b).cast(F64).transpose(1, 0)
    squares = left.op("ReduceSumSquare", [1]) + right.op("ReduceSumSquare", [0])
    squared = (squares - left @ right * 2).op("Relu")
    return (
        (squared.op("Sqrt") if metric == "euclidean" else squared)
        .cast(common_dtype([a, b], FLOATS))
        .value
    )
