"""ONNX's three tree ensemble operators, converted to the common form in `forest`."""

from typing import Any

import numpy as np
from numpy import ndarray

from emery.base.dtypes import F32, F64, I64
from emery.base.errors import ModelError
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ops.checks import check_choice, check_positive
from emery.ops.lookup import lookup, vocabulary_of
from emery.ops.ml.features import Ints, Strings, as_samples
from emery.ops.ml.forest import MODES, Branches, Votes, forest_scores
from emery.ops.ml.scores import (
    POST_TRANSFORMS,
    apply_post_transform,
    binary_scores,
    class_labels,
    classifier_outputs,
)
from emery.ops.registry import composite
from emery.ops.terms import Term

_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
_EQUAL = MODES.index("BRANCH_EQ")
_MEMBER = len(MODES)  # The code of BRANCH_MEMBER, which the common form lacks.
_NODE_LISTS = ("treeids", "nodeids", "featureids", "truenodeids", "falsenodeids")


def _tree_samples(build: GraphBuilder, x: Value) -> Term:
    """Return the samples as f64 if they are signed integers or 64 bits wide, or else as f32."""
    return as_samples(build, x, F32 if x.dtype.kind != "i" and x.dtype.itemsize <= 4 else F64)


class _ListAttributes:
    """The list attributes of a tree ensemble. Each is taken once, so unknown ones are left over."""

    def __init__(self, given: dict[str, Any]) -> None:
        self._remaining = dict(given)

    def take(self, name: str, dtype: Any = I64, default: Any = None) -> ndarray:
        """Remove and return an attribute, or its `_as_tensor` form if that is given."""
        items = self._remaining.pop(f"{name}_as_tensor", self._remaining.pop(name, default))
        if items is None:
            raise ModelError(f"the attribute {name!r} is missing")
        return np.array(items, dtype).ravel()

    def check_all_taken(self) -> None:
        if self._remaining:
            raise ModelError(f"it has no attribute {next(iter(self._remaining))!r}")


def _legacy_ensemble_scores(
    rows: Term, lists: _ListAttributes, prefix: str, targets: int, aggregate: str
) -> tuple[Term, Votes]:
    """Build the scores of TreeEnsembleRegressor or TreeEnsembleClassifier. Also return the votes.

    `prefix` starts the names of the leaf attributes: "target" or "class".
    """
    trees, node_ids, features, if_true, if_false = (lists.take(f"nodes_{n}") for n in _NODE_LISTS)
    modes = lookup(lists.take("nodes_modes", object), vocabulary=vocabulary_of([*MODES, "LEAF"]))
    is_leaf = modes == len(MODES)
    keys = trees << 32 | node_ids
    # Branches come first, and then leaves.
    indices, by_key = np.argsort(np.argsort(is_leaf, stable=True)), np.argsort(keys)
    if not keys.size or (np.diff(keys[by_key]) == 0).any():
        raise ModelError("it has no nodes, or two with the same ID")

    def index_of(tree: ndarray, node_id: ndarray) -> ndarray:
        found = by_key[np.searchsorted(keys[by_key], tree << 32 | node_id) % len(keys)]
        if (missing := keys[found] != tree << 32 | node_id).any():
            raise ModelError(f"tree {tree[missing][0]} has no node {node_id[missing][0]}")
        return indices[found]

    is_branch = ~is_leaf
    branches = Branches(
        modes[is_branch],
        features[is_branch],
        lists.take("nodes_values", F64)[is_branch],
        index_of(trees[is_branch], if_true[is_branch]),
        index_of(trees[is_branch], if_false[is_branch]),
        np.resize(lists.take("nodes_missing_value_tracks_true", default=[0]), len(keys))[is_branch],
    )
    leaves = (
        index_of(lists.take(f"{prefix}_treeids"), lists.take(f"{prefix}_nodeids")) - is_branch.sum()
    )
    votes = Votes(leaves, lists.take(f"{prefix}_ids"), lists.take(f"{prefix}_weights", F64))
    lists.take("nodes_hitrates", F64, ())  # Only a hint, and ignored.
    lists.check_all_taken()
    roots = indices[np.unique(trees, return_index=True)[1]]
    scores = forest_scores(rows, roots, branches, votes, int(is_leaf.sum()), targets, aggregate)
    return scores, votes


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
    lists = _ListAttributes(given)
    base = np.broadcast_to(lists.take("base_values", F64, ()).tolist() or 0.0, n_targets)
    scores, _ = _legacy_ensemble_scores(
        _tree_samples(build, x), lists, "target", n_targets, aggregate_function
    )
    return apply_post_transform((scores + build.constant(base)).cast(F32), post_transform).value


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
    labels = class_labels(classlabels_int64s, classlabels_strings)
    lists = _ListAttributes(given)
    base = lists.take("base_values", F64, ()).tolist() or [0.0]
    scores, votes = _legacy_ensemble_scores(
        _tree_samples(build, x), lists, "class", len(labels), "SUM"
    )
    if len(labels) == 2 and len(np.unique(votes.targets)) == 1:
        # One score stands for both classes: the second's probability, or its margin.
        score = (scores.op("ReduceSum", [1]) + base[-1]).cast(F32)
        is_probability = (votes.weights >= 0).all() and post_transform in ("NONE", "PROBIT")
        scores = (1 - score).op("Concat", score, axis=1) if is_probability else binary_scores(score)
    else:
        scores = (scores + build.constant(np.broadcast_to(base, len(labels)))).cast(F32)
    return classifier_outputs(labels, scores, apply_post_transform(scores, post_transform))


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
    if not (
        0 <= aggregate_function < len(_AGGREGATES) and 0 <= post_transform < len(POST_TRANSFORMS)
    ):
        raise ModelError("its aggregate_function or post_transform is not a known code")
    lists = _ListAttributes(given)
    modes, weights = lists.take("nodes_modes"), lists.take("leaf_weights", F64)
    sets = _membership_sets(membership_values, int((modes == _MEMBER).sum()))
    count = len(modes) + sum(len(members) for members in sets)
    if_true, if_false = (
        lists.take(f"nodes_{side}nodeids") + count * (lists.take(f"nodes_{side}leafs") != 0)
        for side in ("true", "false")
    )
    nan_is_true = np.resize(lists.take("nodes_missing_value_tracks_true", default=[0]), len(modes))
    features, splits = lists.take("nodes_featureids"), lists.take("nodes_splits", F64)
    branches = _expand_membership_tests(
        Branches(modes, features, splits, if_true, if_false, nan_is_true), sets
    )
    votes = Votes(np.arange(len(weights)), lists.take("leaf_targetids"), weights)
    roots = lists.take("tree_roots")
    lists.take("nodes_hitrates", F64, ())  # Only a hint, and ignored.
    lists.check_all_taken()
    targets = n_targets or int(votes.targets.max(initial=0)) + 1
    aggregate = _AGGREGATES[aggregate_function]
    scores = forest_scores(
        _tree_samples(build, x), roots, branches, votes, len(weights), targets, aggregate
    )
    return apply_post_transform(scores.cast(x.dtype), POST_TRANSFORMS[post_transform]).value


def _membership_sets(values: ndarray | None, count: int) -> list[ndarray]:
    """Split `membership_values` into `count` sets. A NaN ends each set."""
    listed = np.empty(0) if values is None else values.astype(F64).ravel()
    sets = np.split(listed, np.flatnonzero(np.isnan(listed)) + 1)
    if len(sets) < count:
        raise ModelError(f"it tests {count} sets, but lists {len(sets)}")
    return [members[~np.isnan(members)] for members in sets[:count]]


def _expand_membership_tests(branches: Branches, sets: list[ndarray]) -> Branches:
    """Replace each BRANCH_MEMBER by a test that only NaN can pass and a chain of equalities."""
    heads = np.flatnonzero(branches.modes == _MEMBER)
    sizes = np.array(list(map(len, sets)), I64)
    count, owners = len(branches.modes), np.repeat(heads, sizes)
    extended = Branches(*(np.concatenate([column, column[owners]]) for column in branches))
    extended.modes[extended.modes == _MEMBER] = _EQUAL
    extended.thresholds[heads] = np.nan
    extended.thresholds[count:] = np.concatenate([[], *sets])
    links = count + np.arange(len(owners))
    is_nonempty = sizes > 0
    continues = np.flatnonzero(owners[1:] == owners[:-1])
    extended.if_false[links[continues]] = links[continues + 1]
    extended.if_false[heads[is_nonempty]] = (count + sizes.cumsum() - sizes)[is_nonempty]
    return extended
