"""Linear models and support vector machines."""

from typing import Any

import numpy as np
from numpy import ndarray

from emery.base.dtypes import F32, F64, FLOATS
from emery.base.errors import ModelError
from emery.base.types import TensorType
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ir.inference import InferenceContext
from emery.ir.operator import Trait
from emery.ops import costs
from emery.ops.checks import check_choice, check_positive, check_rank, common_dtype
from emery.ops.ml.features import Floats, Ints, Strings, as_samples
from emery.ops.ml.scores import (
    apply_post_transform,
    binary_scores,
    class_labels,
    classifier_outputs,
)
from emery.ops.registry import composite, operator
from emery.ops.terms import Term

# LIBSVM's constants for pairwise coupling.
_COUPLING = {"min_probability": 1e-7, "tolerance": 0.005, "max_iterations": 100}


def _linear_scores(rows: Term, coefficients: Floats, intercepts: Floats, count: int) -> Term:
    """Compute `count` linear scores per sample. `coefficients` is [count][features], flattened."""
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
    return apply_post_transform(
        _linear_scores(as_samples(build, x), coefficients, intercepts, targets), post_transform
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
    labels = class_labels(classlabels_ints, classlabels_strings)
    rows = as_samples(build, x)
    is_one_row = len(intercepts) == 1 or rows.shape[1] == len(coefficients)
    scores = _linear_scores(rows, coefficients, intercepts, 1 if is_one_row else len(labels))
    scores = binary_scores(scores) if is_one_row and len(labels) == 2 else scores
    return classifier_outputs(labels, scores, apply_post_transform(scores, post_transform))


def _sum_of_squares(x: Term, axis: int) -> Term:
    return (x * x).op("ReduceSum", [axis])


def _svm_margins(
    rows: Term, vectors: ndarray, coefficients: Any, rho: Floats, kernel_type: str, params: Floats
) -> Term:
    """Sum the kernel over the support vectors, by each row of `coefficients`, as f64."""
    check_choice("kernel_type", kernel_type, ("LINEAR", "POLY", "RBF", "SIGMOID"))
    if kernel_type == "LINEAR":
        weights = np.dot(coefficients, vectors)
        return _linear_scores(rows.cast(F64), weights, rho, len(coefficients))
    kernel = _svm_kernel(rows, vectors, kernel_type, params)
    return _linear_scores(kernel.cast(F64), coefficients, rho, len(coefficients))


def _svm_kernel(samples: Term, vectors: ndarray, kernel_type: str, kernel_params: Floats) -> Term:
    """Evaluate a nonlinear kernel between each sample and each support vector.

    The RBF kernel needs f64, because it computes a distance as a difference of large sums.
    """
    gamma, offset, degree = kernel_params
    build, rows = samples.build, samples.cast(F64) if kernel_type == "RBF" else samples
    dot_products = rows @ build.constant(vectors.T, rows.value.dtype)
    if kernel_type == "RBF":
        squares = _sum_of_squares(rows, 1) + build.constant((vectors**2).sum(1), F64)
        return ((squares - dot_products * 2) * -gamma).op("Exp")
    shifted = dot_products * gamma + offset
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
    rows = as_samples(build, x, F32 if x.dtype == F32 else F64)
    if n_supports > 0:
        vectors = np.reshape(support_vectors, (n_supports, -1))
        scores = _svm_margins(rows, vectors, [coefficients], rho[:1], kernel_type, kernel_params)
    else:
        scores = _linear_scores(rows.cast(F64), coefficients, rho[:1], 1)
    scores = scores.cast(F32)
    scores = (scores > 0).cast(F32) * 2 - 1 if one_class else scores
    return apply_post_transform(scores, post_transform).value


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
    labels = class_labels(classlabels_ints, classlabels_strings)
    rows = as_samples(build, x, F32 if x.dtype == F32 else F64)
    if not sum(vectors_per_class):
        scores = _linear_scores(rows.cast(F64), coefficients, rho[:1], len(labels))
        return classifier_outputs(labels, scores, apply_post_transform(scores, post_transform))
    vectors = np.reshape(support_vectors, (sum(vectors_per_class), -1))
    first, second = np.triu_indices(len(labels), 1)
    pair_coefficients = _one_vs_one_coefficients(coefficients, vectors_per_class, first, second)
    margins = _svm_margins(rows, vectors, pair_coefficients, rho, kernel_type, kernel_params)
    wins, losses = np.eye(len(labels))[first], np.eye(len(labels))[second]
    votes = (margins > 0).cast(F64) @ build.constant(wins - losses) + build.constant(losses.sum(0))
    if prob_a:
        platt_scores = margins * build.constant(prob_a, F64) + build.constant(prob_b, F64)
        pairwise = (-platt_scores).op("Sigmoid")
        scores = pairwise.op("CoupleProbabilities", classes=len(labels), **_COUPLING)
    else:
        scores = binary_scores(margins) if len(labels) == 2 else margins
    return classifier_outputs(labels, votes, apply_post_transform(scores, post_transform))


def _one_vs_one_coefficients(
    coefficients: Floats, counts: Ints, first: ndarray, second: ndarray
) -> Any:
    """Return the one-vs-one coefficients as [class pair][support vector].

    A coefficient is zero unless the vector belongs to one of the pair's two classes.
    """
    if len(counts) < 2 or len(counts) != second.max(initial=0) + 1:
        raise ModelError("it needs a count of vectors for each of two or more classes")
    dual_coefficients = np.reshape(coefficients, (len(counts) - 1, -1))
    vector_classes = np.repeat(range(len(counts)), counts)
    of_first = dual_coefficients[second - 1] * (vector_classes == first[:, None])
    of_second = dual_coefficients[first] * (vector_classes == second[:, None])
    return of_first + of_second


def _couple_probabilities_type(
    _: InferenceContext, x: Value, *, classes: int, **__: Any
) -> TensorType:
    return TensorType(x.dtype, (x.shape[0], classes))


@operator("CoupleProbabilities", _couple_probabilities_type, Trait.INTERNAL, cost=costs.unbounded)
def _couple_probabilities(
    pairwise: ndarray,
    *,
    classes: int,
    min_probability: float,
    tolerance: float,
    max_iterations: int,
) -> ndarray:
    """Convert one-vs-one probabilities to class probabilities, by pairwise coupling.

    This is Wu, Lin and Weng's second method, with LIBSVM's stopping rule so that results agree.
    """
    beats = np.zeros((len(pairwise), classes, classes))
    first, second = np.triu_indices(classes, 1)
    beats[:, first, second] = np.clip(pairwise, min_probability, 1 - min_probability)
    beats[:, second, first] = 1 - beats[:, first, second]
    cost = np.eye(classes) * (beats**2).sum(1)[:, None] - beats * beats.mT
    probabilities = np.full((len(pairwise), classes), 1 / classes)

    def residual() -> ndarray:
        gradient = np.einsum("nij,nj->ni", cost, probabilities)
        return (probabilities * gradient).sum(1, keepdims=True) - gradient

    for _ in range(max_iterations):
        unconverged = np.abs(residual()).max(1) >= tolerance / classes
        if not unconverged.any():
            break
        for i in range(classes):
            probabilities[:, i] += np.where(unconverged, residual()[:, i] / cost[:, i, i], 0)
            probabilities /= probabilities.sum(1, keepdims=True)
    return probabilities


@composite("microsoft:CDist")
def pairwise_distances(
    build: GraphBuilder, a: Value, b: Value, *, metric: str = "sqeuclidean"
) -> Value:
    check_choice("metric", metric, ("sqeuclidean", "euclidean"))
    check_rank(a, 2, 2)
    check_rank(b, 2, 2)
    a_wide = Term(build, a).cast(F64)
    b_transposed = Term(build, b).cast(F64).transpose(1, 0)
    squares = _sum_of_squares(a_wide, 1) + _sum_of_squares(b_transposed, 0)
    squared = (squares - a_wide @ b_transposed * 2).op("Relu")
    return (
        (squared.op("Sqrt") if metric == "euclidean" else squared)
        .cast(common_dtype([a, b], FLOATS))
        .value
    )
