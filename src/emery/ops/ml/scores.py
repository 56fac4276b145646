"""What every classifier and regressor does with its raw scores."""

import math
import statistics
from collections.abc import Sequence

import numpy as np
from numpy import ndarray

from emery.base.dtypes import F32, I64, OBJECT
from emery.ir.graph import Value
from emery.ir.operator import Trait
from emery.ops.checks import check_choice
from emery.ops.ml.features import one_listed
from emery.ops.registry import operator
from emery.ops.terms import Term

TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
_NEGLIGIBLE = 1e-7


@operator("Probit", lambda _, x: x.type, Trait.INTERNAL | Trait.ELEMENTWISE)
def _probit(x: ndarray) -> ndarray:
    inside = (x > 0) & (x < 1)
    quantiles = np.frompyfunc(statistics.NormalDist().inv_cdf, 1, 1)(np.where(inside, x, 0.5))
    return np.select(
        [inside, x == 0, x == 1], [np.asarray(quantiles, float), -np.inf, np.inf], np.nan
    )


def transformed(scores: Term, post_transform: str) -> Term:
    check_choice("post_transform", post_transform, TRANSFORMS)
    if post_transform == "SOFTMAX_ZERO":
        counts = scores.op("Abs") > _NEGLIGIBLE
        return counts.where(counts.where(scores, -math.inf).op("Softmax"), 0)
    names = {"SOFTMAX": "Softmax", "LOGISTIC": "Sigmoid", "PROBIT": "Probit"}
    return scores.op(names.get(post_transform, "Identity"))


def class_labels(numbers: Sequence[int], strings: Sequence[str]) -> ndarray:
    return one_listed("class labels", (numbers, I64), (strings, OBJECT))


def against(score: Term) -> Term:
    """Two classes' columns from the second's."""
    return (-score).op("Concat", score, axis=1)


def verdict(labels: ndarray, ranks: Term, scores: Term) -> list[Value]:
    """The label of the first greatest of `ranks`, and the scores."""
    best = ranks.op("ArgMax", axis=1, keepdims=0)
    return [best.op_on("Gather", best.build.constant(labels), best).value, scores.cast(F32).value]
