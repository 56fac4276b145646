"""How decision trees are stored, for NumPy and for the kernel alike.

Every test is made an interval: a feature from `low` to `high` leads to `inside`, NaN to `missing`,
and all else to `outside`. Branches come first. A leaf leads only to itself, so that several trees
can be walked in step until all have arrived.
"""

import numpy as np

NODE = np.dtype(
    [
        ("low", "f8"),
        ("high", "f8"),
        ("feature", "i4"),
        ("inside", "i4"),
        ("outside", "i4"),
        ("missing", "i4"),
    ]
)
NODE_WORDS = NODE.itemsize // 4
WORD_OF = {name: field[1] // 4 for name, field in dict(NODE.fields or {}).items()}
