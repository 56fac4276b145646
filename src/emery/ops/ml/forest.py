"""The common, validated form of tree ensembles, and the internal operator that evaluates it."""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from emery.base.dtypes import F64, I32
from emery.base.errors import ModelError
from emery.base.tree_ensemble import NODE_DTYPE, NODE_WORDS
from emery.base.types import TensorType
from emery.ir.graph import Value
from emery.ir.inference import InferenceContext
from emery.ir.operator import Trait
from emery.ops import costs
from emery.ops.registry import operator
from emery.ops.terms import Term

# In the order of their codes in TreeEnsemble.
MODES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ")
_COMBINE = {"SUM": (np.add, 0), "MIN": (np.minimum, np.inf), "MAX": (np.maximum, -np.inf)}


class Branches(NamedTuple):
    """The decision nodes of an ensemble, as parallel arrays.

    A child is a branch's index, or the number of branches plus a leaf's index.
    """

    modes: ndarray
    features: ndarray
    thresholds: ndarray
    if_true: ndarray
    if_false: ndarray
    nan_is_true: ndarray


class Votes(NamedTuple):
    """The leaf weights, as parallel arrays. Each adds to a target when its leaf is reached."""

    leaves: ndarray
    targets: ndarray
    weights: ndarray


def forest_scores(
    rows: Term,
    roots: ndarray,
    branches: Branches,
    votes: Votes,
    leaf_count: int,
    target_count: int,
    aggregate: str,
) -> Term:
    """Validate an ensemble, and build its f64 scores as [sample][target].

    `aggregate` is SUM, AVERAGE, MIN or MAX.
    """
    build, count = rows.build, len(branches.modes)
    if len({len(column) for column in branches}) > 1 or len({len(column) for column in votes}) > 1:
        raise ModelError("its lists of nodes, or of leaves, differ in length")
    _check_range(
        "a node", np.concatenate([roots, branches.if_true, branches.if_false]), count + leaf_count
    )
    _check_range("a mode", branches.modes, len(MODES))
    _check_range("a feature", branches.features, 2**31)
    _check_range("a target", votes.targets, target_count)
    _check_acyclic(branches)
    with build.requirements_for("TreeEnsembleScores") as context:
        needed = int(branches.features.max(initial=0)) + 1
        context.require_at_least(rows.shape[1], needed, "the counts of features given and used")
    order = np.argsort(votes.leaves, stable=True)
    starts = np.searchsorted(votes.leaves[order], np.arange(leaf_count + 1))
    tables = (
        build.constant(_encode_nodes(branches, leaf_count).view(I32).reshape(-1, NODE_WORDS)),
        *(build.constant(table, I32) for table in (roots, starts, votes.targets[order])),
        build.constant(votes.weights[order], F64),
    )
    scores = rows.op(
        "TreeEnsembleScores",
        *tables,
        targets=target_count,
        aggregate=aggregate.replace("AVERAGE", "SUM"),
    )
    if aggregate in ("MIN", "MAX"):  # A target without any vote scores zero.
        return scores.equals(_COMBINE[aggregate][1]).where(0, scores)
    return scores / max(len(roots), 1) if aggregate == "AVERAGE" else scores


def _check_range(what: str, numbers: ndarray, count: int) -> None:
    if (outside := numbers[(numbers < 0) | (numbers >= count)]).size:
        raise ModelError(f"{what} is given as {outside[0]}, which does not exist")


def _check_acyclic(branches: Branches) -> None:
    """Check for cycles by repeatedly removing branches without parents (Kahn's algorithm)."""
    count = len(branches.modes)
    children = np.stack([branches.if_true, branches.if_false], 1)
    parents = np.bincount(children[children < count], minlength=count)
    free = np.flatnonzero(parents == 0)
    while free.size:
        reached = children[free][children[free] < count]
        np.subtract.at(parents, reached, 1)
        free = np.unique(reached[parents[reached] == 0])
    if parents.any():
        raise ModelError("a tree has a cycle")


def _encode_nodes(branches: Branches, leaf_count: int) -> ndarray:
    """Encode the branches and leaves as the `NODE_DTYPE` records of `base.tree_ensemble`."""
    count, thresholds = len(branches.modes), branches.thresholds.astype(F64)
    modes = np.array(MODES)[branches.modes]
    records = np.zeros(count + leaf_count, NODE_DTYPE)
    # A leaf points to itself. The branches' fields are overwritten below.
    for field in ("inside", "outside", "missing"):
        records[field] = np.arange(len(records))
    # A strict or negated test is the opposite one with its children swapped.
    swaps = np.isin(modes, ("BRANCH_LT", "BRANCH_GT", "BRANCH_NEQ"))
    tests = records[:count]
    tests["low"] = np.where(np.isin(modes, ("BRANCH_LEQ", "BRANCH_GT")), -np.inf, thresholds)
    tests["high"] = np.where(np.isin(modes, ("BRANCH_GTE", "BRANCH_LT")), np.inf, thresholds)
    # With a NaN threshold only NEQ holds, so the other tests must not be negated.
    swaps &= ~np.isnan(thresholds) | (modes == "BRANCH_NEQ")
    tests["feature"] = branches.features
    tests["inside"] = np.where(swaps, branches.if_false, branches.if_true)
    tests["outside"] = np.where(swaps, branches.if_true, branches.if_false)
    nan_is_true = (branches.nan_is_true != 0) | (modes == "BRANCH_NEQ")
    tests["missing"] = np.where(nan_is_true, branches.if_true, branches.if_false)
    return records


def _scores_type(
    _: InferenceContext, rows: Value, *__: Value, targets: int, **___: Any
) -> TensorType:
    return TensorType(F64, (rows.shape[0], targets))


@operator("TreeEnsembleScores", _scores_type, Trait.INTERNAL, cost=costs.unbounded)
def _tree_ensemble_scores(
    rows: ndarray,
    nodes: ndarray,
    roots: ndarray,
    vote_starts: ndarray,
    vote_targets: ndarray,
    vote_weights: ndarray,
    *,
    targets: int,
    aggregate: str,
) -> ndarray:
    """Walk all trees for all samples at once, and aggregate the votes of the leaves reached.

    The votes of leaf i are those from `vote_starts[i]` up to `vote_starts[i + 1]`.
    """
    records = nodes.view(NODE_DTYPE)[:, 0]
    branch_count = len(nodes) - len(vote_starts) + 1
    samples = np.repeat(np.arange(len(rows)), len(roots))
    current = np.tile(roots, len(rows))
    while (walking := np.flatnonzero(current < branch_count)).size:
        node = records[current[walking]]
        x = rows[samples[walking], node["feature"]]
        chosen = np.where((x >= node["low"]) & (x <= node["high"]), node["inside"], node["outside"])
        current[walking] = np.where(np.isnan(x), node["missing"], chosen)
    leaves = current - branch_count
    first, counts = vote_starts[leaves], np.diff(vote_starts)[leaves]
    votes = np.repeat(first - counts.cumsum() + counts, counts) + np.arange(counts.sum())
    combine, initial = _COMBINE[aggregate]
    scores = np.full((len(rows), targets), initial, F64)
    combine.at(scores, (np.repeat(samples, counts), vote_targets[votes]), vote_weights[votes])
    return scores
