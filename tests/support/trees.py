"""Random decision trees, as the attributes of a TreeEnsembleRegressor of four features."""

import numpy as np

MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]


def random_trees(count, depth=3):
    rng, size, branch_count = np.random.default_rng(count), 2 ** (depth + 1) - 1, 2**depth - 1
    trees, nodes = np.divmod(np.arange(count * size), size)
    is_leaf = nodes >= branch_count
    attributes = {
        "nodes_treeids": trees,
        "nodes_nodeids": nodes,
        "nodes_featureids": rng.integers(0, 4, len(nodes)),
        "nodes_values": rng.integers(-1, 2, len(nodes)).astype(float),
        "nodes_modes": np.where(is_leaf, "LEAF", rng.choice(MODES, len(nodes))),
        "nodes_truenodeids": np.where(is_leaf, 0, 2 * nodes + 1),
        "nodes_falsenodeids": np.where(is_leaf, 0, 2 * nodes + 2),
        "nodes_missing_value_tracks_true": rng.integers(0, 2, len(nodes)),
        "target_treeids": trees[is_leaf],
        "target_nodeids": nodes[is_leaf],
        "target_ids": rng.integers(0, 3, is_leaf.sum()),
        "target_weights": rng.standard_normal(is_leaf.sum()),
    }
    return {name: items.tolist() for name, items in attributes.items()} | {"n_targets": 3}
