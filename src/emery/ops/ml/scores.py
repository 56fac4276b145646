"""The post-processing of raw scores that classifiers and regressors share."""

import math
import statistics
from collections.abc import Sequence

import numpy as np
from numpy import ndarray

from emery.base.dtypes import F32, I64, OBJECT
from emery.ir.graph import Value
from emery.ir.operator import Trait
from emery.ops.checks import check_choice
from emery.ops.ml.features import one_of_attributes
from emery.ops.registry import operator
from emery.ops.terms import Term

POST_TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
_ZERO_THRESHOLD = 1e-7  # SOFTMAX_ZERO treats scores up to this magnitude as zero.


@operator("Probit", lambda _, x: x.type, Trait.INTERNAL | Trait.ELEMENTWISE)
def _probit(x: ndarray) -> ndarray:
    """Compute the inverse CDF of the standard normal distribution."""
    inside = (x > 0) & (x < 1)
    quantiles = np.frompyfunc(statistics.NormalDist().inv_cdf, 1, 1)(np.where(inside, x, 0.5))
    return np.select(
        [inside, x == 0, x == 1], [np.asarray(quantiles, float), -np.inf, np.inf], np.nan
    )


def apply_post_transform(scores: Term, post_transform: str) -> Term:
    check_choice("post_transform", post_transform, POST_TRANSFORMS)
    if post_transform == "SOFTMAX_ZERO":
        is_nonzero = scores.op("Abs") > _ZERO_THRESHOLD
        return is_nonzero.where(is_nonzero.where(scores, -math.inf).op("Softmax"), 0)
    names = {"SOFTMAX": "Softmax", "LOGISTIC": "Sigmoid", "PROBIT": "Probit"}
    return scores.op(names.get(post_transform, "Identity"))


def class_labels(numbers: Sequence[int], strings: Sequence[str]) -> ndarray:
    return one_of_attributes("class labels", (numbers, I64), (strings, OBJECT))


def binary_scores(score: Term) -> Term:
    """Expand a binary classifier's score to the two columns (-score, score)."""
    return (-score).op("Concat", score, axis=1)


def classifier_outputs(labels: ndarray, ranking: Term, scores: Term) -> list[Value]:
    """Return a classifier's outputs: the label at the argmax of `ranking`, and the f32 scores."""
    best = ranking.op("ArgMax", axis=1, keepdims=0)
    return [best.op_on("Gather", best.build.constant(labels), best).value, scores.cast(F32).value]
