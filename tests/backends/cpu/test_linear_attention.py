"""The kernel of LinearAttention, against its NumPy definition."""

import numpy as np
import pytest

from tests.support.net import Net, checker, floats

OPSET = 29


def check_sizes(rule, heads, sizes, has_state, wide_gates):
    """Check a model at each (batch, length, key size, value size). What varies is a symbol."""
    query_heads, key_heads, value_heads = heads

    def shapes(batch, length, key_size, value_size):
        def times(count, size):
            return None if size is None else count * size

        widths = {
            "query": times(query_heads, key_size),
            "key": times(key_heads, key_size),
            "value": times(value_heads, value_size),
            "decay": times(value_heads, key_size if wide_gates else 1),
            "beta": value_heads if wide_gates else 1,
        }
        state = {"state": (batch, value_heads, key_size, value_size)} if has_state else {}
        unused = {"decay": "gated" not in rule, "beta": "delta" not in rule}
        return state | {
            name: (batch, length, n) for name, n in widths.items() if not unused.get(name)
        }

    net = Net(OPSET)
    declared = shapes(
        *(each[0] if len({*each}) == 1 else None for each in zip(*sizes, strict=True))
    )
    names = {name: net.input(name, shape) for name, shape in declared.items()}
    results = net.LinearAttention(
        *map(names.get, ("query", "key", "value", "state", "decay", "beta")),
        outputs=3,
        q_num_heads=query_heads,
        kv_num_heads=key_heads,
        v_num_heads=value_heads,
        update_rule=rule,
        scale=0.0 if declared["query"][2] else 0.3,
    )
    check = checker(net.model(*results))
    for each in sizes:
        arrays = {name: floats(*shape, seed=len(name)) / 4 for name, shape in shapes(*each).items()}
        check(*(-np.abs(x) if name == "decay" else x for name, x in arrays.items()))


def test_any_sizes():
    sizes = [(2, 3, 5, columns) for columns in (0, 1, 7, 9, 15, 17, 31, 33, 63, 64, 65, 130)]
    sizes += [(0, 2, 3, 4), (1, 0, 3, 4), (1, 1, 1, 4), (3, 40, 16, 70)]
    check_sizes("gated_delta", (4, 2, 2), sizes, has_state=True, wide_gates=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rule", "heads", "value_size", "has_state", "wide_gates"),
    [
        ("linear", (1, 1, 1), 1, False, False),
        ("gated", (2, 4, 4), 17, True, False),
        ("delta", (8, 2, 4), 64, False, True),
        ("gated_delta", (2, 2, 6), 72, True, False),
    ],
)
def test_rules_and_shared_heads(rule, heads, value_size, has_state, wide_gates):
    sizes = [(batch, length, 8, value_size) for batch, length in ((2, 9), (1, 1), (3, 0))]
    check_sizes(rule, heads, sizes, has_state, wide_gates)
