"""The node layout of a tree ensemble, shared by the NumPy implementation and the kernel.

Every split is normalized to an interval test: a feature from `low` to `high` leads to the node
`inside`, NaN to `missing`, and all else to `outside`. Branch nodes come before leaves. A leaf leads
only to itself, so that several trees can be traversed in lockstep until all reach a leaf.
"""

import numpy as np

from emery.base.dtypes import F64, I32

NODE_DTYPE = np.dtype(
    [
        ("low", F64),
        ("high", F64),
        ("feature", I32),
        ("inside", I32),
        ("outside", I32),
        ("missing", I32),
    ]
)
# A node's size, and the offset of each field, in 32-bit words.
NODE_WORDS = NODE_DTYPE.itemsize // 4
FIELD_OFFSETS = {name: field[1] // 4 for name, field in dict(NODE_DTYPE.fields or {}).items()}
