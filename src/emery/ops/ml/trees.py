"""The three ways in which ONNX writes tree ensembles."""

from typing import Any

import numpy as np
from numpy import ndarray

from emery.base.dtypes import F32, F64, I64
from emery.base.errors import ModelError
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ops.checks import check_choice, check_positive
from emery.ops.ml.features import Ints, Strings, as_rows
from emery.ops.ml.forest import MODES, Branches, Votes, forest_scores
from emery.ops.ml.scores import TRANSFORMS, against, class_labels, transformed, verdict
from emery.ops.registry import composite
from emery.ops.terms import Term
from emery.ops.text import Vocabulary

_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
_EQUAL, _MEMBER = MODES.index("BRANCH_EQ"), len(MODES)
_NODE_LISTS = ("treeids", "nodeids", "featureids", "truenodeids", "falsenodeids")


def _rows(build: GraphBuilder, x: Value) -> Term:
    return as_rows(build, x, F32 if x.dtype.kind != "i" and x.dtype.itemsize <= 4 else F64)


class _Lists:
    """The many parallel lists of the older operators. Floats may also come as tensors."""

    def __init__(self, given: dict[str, Any]) -> None:
        self._given = dict(given)

    def take(self, name: str, dtype: Any = I64, default: Any = None) -> ndarray:
        items = self._given.pop(f"{name}_as_tensor", self._given.pop(name, default))
        if items is None:
            raise ModelError(f"the attribute {name!r} is missing")
        return np.array(items, dtype).ravel()

    def check_all_taken(self) -> None:
        for name in self._given:
            raise ModelError(f"it has no attribute {name!r}")


def _listed_scores(
    rows: Term, lists: _Lists, prefix: str, targets: int, how: str
) -> tuple[Term, Votes]:
    trees, numbers, features, if_true, if_false = (lists.take(f"nodes_{n}") for n in _NODE_LISTS)
    modes = Vocabulary([*MODES, "LEAF"]).find(lists.take("nodes_modes", object))
    is_leaf, keys = modes == len(MODES), trees << 32 | numbers
    # Branches come first, and then leaves.
    places, by_key = np.argsort(np.argsort(is_leaf, stable=True)), np.argsort(keys)
    if not keys.size or (np.diff(keys[by_key]) == 0).any():
        raise ModelError("it has no nodes, or two with one number")

    def place_of(tree: ndarray, number: ndarray) -> ndarray:
        found = by_key[np.searchsorted(keys[by_key], tree << 32 | number) % len(keys)]
        if (lost := keys[found] != tree << 32 | number).any():
            raise ModelError(f"tree {tree[lost][0]} has no node {number[lost][0]}")
        return places[found]

    tests = ~is_leaf
    branches = Branches(
        modes[tests],
        features[tests],
        lists.take("nodes_values", F64)[tests],
        place_of(trees[tests], if_true[tests]),
        place_of(trees[tests], if_false[tests]),
        np.resize(lists.take("nodes_missing_value_tracks_true", default=[0]), len(keys))[tests],
    )
    leaves = (
        place_of(lists.take(f"{prefix}_treeids"), lists.take(f"{prefix}_nodeids")) - tests.sum()
    )
    votes = Votes(leaves, lists.take(f"{prefix}_ids"), lists.take(f"{prefix}_weights", F64))
    lists.take("nodes_hitrates", F64, ())
    lists.check_all_taken()
    roots = places[np.unique(trees, return_index=True)[1]]
    return forest_scores(rows, roots, branches, votes, int(is_leaf.sum()), targets, how), votes


@composite("ml:TreeEnsembleRegressor")
def tree_ensemble_regressor(
    build: GraphBuilder,
    x: Value,
    *,
    n_targets: int = 1,
    aggregate_function: str = "SUM",
    post_transform: str = "NONE",
    **given: Any,
) -> Value:
    check_choice("aggregate_function", aggregate_function, _AGGREGATES)
    check_positive(n_targets=n_targets)
    lists = _Lists(given)
    base = np.broadcast_to(lists.take("base_values", F64, ()).tolist() or 0.0, n_targets)
    scores, _ = _listed_scores(_rows(build, x), lists, "target", n_targets, aggregate_function)
    return transformed((scores + build.constant(base)).cast(F32), post_transform).value


@composite("ml:TreeEnsembleClassifier")
def tree_ensemble_classifier(
    build: GraphBuilder,
    x: Value,
    *,
    classlabels_int64s: Ints = (),
    classlabels_strings: Strings = (),
    post_transform: str = "NONE",
    **given: Any,
) -> list[Value]:
    labels, lists = class_labels(classlabels_int64s, classlabels_strings), _Lists(given)
    base = lists.take("base_values", F64, ()).tolist() or [0.0]
    scores, votes = _listed_scores(_rows(build, x), lists, "class", len(labels), "SUM")
    if len(labels) == 2 and len(np.unique(votes.targets)) == 1:
        # One score stands for both classes: the second's probability, or its margin.
        score = (scores.op("ReduceSum", [1]) + base[-1]).cast(F32)
        is_probability = (votes.weights >= 0).all() and post_transform in ("NONE", "PROBIT")
        scores = (1 - score).op("Concat", score, axis=1) if is_probability else against(score)
    else:
        scores = (scores + build.constant(np.broadcast_to(base, len(labels)))).cast(F32)
    return verdict(labels, scores, transformed(scores, post_transform))


@composite("ml:TreeEnsemble")
def tree_ensemble(
    build: GraphBuilder,
    x: Value,
    *,
    aggregate_function: int = 1,
    membership_values: ndarray | None = None,
    n_targets: int | None = None,
    post_transform: int = 0,
    **given: Any,
) -> Value:
    if not (0 <= aggregate_function < len(_AGGREGATES) and 0 <= post_transform < len(TRANSFORMS)):
        raise ModelError("its aggregate_function or post_transform is no known code")
    lists = _Lists(given)
    modes, weights = lists.take("nodes_modes"), lists.take("leaf_weights", F64)
    sets = _sets(membership_values, int((modes == _MEMBER).sum()))
    count = len(modes) + sum(len(members) for members in sets)
    if_true, if_false = (
        lists.take(f"nodes_{side}nodeids") + count * (lists.take(f"nodes_{side}leafs") != 0)
        for side in ("true", "false")
    )
    nan_is_true = np.resize(lists.take("nodes_missing_value_tracks_true", default=[0]), len(modes))
    features, splits = lists.take("nodes_featureids"), lists.take("nodes_splits", F64)
    branches = _with_members(
        Branches(modes, features, splits, if_true, if_false, nan_is_true), sets
    )
    votes = Votes(np.arange(len(weights)), lists.take("leaf_targetids"), weights)
    roots = lists.take("tree_roots")
    lists.take("nodes_hitrates", F64, ())
    lists.check_all_taken()
    targets = n_targets or int(votes.targets.max(initial=0)) + 1
    how = _AGGREGATES[aggregate_function]
    scores = forest_scores(_rows(build, x), roots, branches, votes, len(weights), targets, how)
    return transformed(scores.cast(x.dtype), TRANSFORMS[post_transform]).value


def _sets(values: ndarray | None, count: int) -> list[ndarray]:
    """NaN ends each set."""
    listed = np.empty(0) if values is None else values.astype(F64).ravel()
    sets = np.split(listed, np.flatnonzero(np.isnan(listed)) + 1)
    if len(sets) < count:
        raise ModelError(f"it tests {count} sets, but lists {len(sets)}")
    return [members[~np.isnan(members)] for members in sets[:count]]


def _with_members(branches: Branches, sets: list[ndarray]) -> Branches:
    """A test for membership becomes one that only NaN can pass, and a chain of equalities."""
    heads, sizes = np.flatnonzero(branches.modes == _MEMBER), np.array(list(map(len, sets)), I64)
    count, owners = len(branches.modes), np.repeat(heads, sizes)
    grown = Branches(*(np.concatenate([column, column[owners]]) for column in branches))
    grown.modes[grown.modes == _MEMBER] = _EQUAL
    grown.thresholds[heads], grown.thresholds[count:] = np.nan, np.concatenate([[], *sets])
    links, is_listed = count + np.arange(len(owners)), sizes > 0
    goes_on = np.flatnonzero(owners[1:] == owners[:-1])
    grown.if_false[links[goes_on]] = links[goes_on + 1]
    grown.if_false[heads[is_listed]] = (count + sizes.cumsum() - sizes)[is_listed]
    return grown
