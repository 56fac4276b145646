"""Write docs/operators.md from the operator table: `python scripts/list_operators.py`."""

import textwrap
from collections import defaultdict
from pathlib import Path

from emery.backends.cpu.kernels.elementwise_ops import ELEMENTWISE_OPS
from emery.backends.cpu.lowering import LOWERED
from emery.formats.onnx.adapters import ADAPTERS
from emery.formats.onnx.resolution import DOMAIN_PREFIXES
from emery.ir.operator import Trait
from emery.ops import OPERATORS
from emery.ops.conv_pool import NHWC_SUFFIX
from emery.passes.simplification.decomposition import DECOMPOSED_OPERATORS

PAGE = Path(__file__).parent.parent / "docs" / "operators.md"

NATIVE, MIXED, NUMPY, CONTROL = "Native", "Partly native", "NumPy", "Control flow"
# Composite operators are native, except for these, which have a NumPy part. By domain prefix.
_WITH_NUMPY_PARTS = {
    "": "ConvInteger QLinearConv TfIdfVectorizer BlackmanWindow HammingWindow HannWindow Range",
    "ml:": "CategoryMapper LabelEncoder OneHotEncoder SVMClassifier SVMRegressor",
    "microsoft:": "CDist NhwcMaxPool QLinearConv GatherBlockQuantized GridSample",
}
# Operators that a pass replaces with native ones.
_REWRITTEN = ("Shape", "Size", "Sum", "Mean", "Dropout", "MatMulInteger")

_INTRODUCTION = """\
# Operators

<!-- scripts/list_operators.py writes this page from the operator table. -->

Each operator follows the opset that the model imports, from 7 to 29, and older opsets where their
meaning is clear. [onnx.md](onnx.md) has the types, the limits and the conformance.

- **Native**: generated machine code, for f32, f16 and bf16, if the output's shape does not
  depend on data. Data movement is native for every type except strings and complex numbers. So are
  most elementwise operators and reductions on integers and f64. MatMul, convolution and pooling on
  those types are not, except [for quantized int8](precision.md).
- **Partly native**: decomposed into other operators, some of which run in NumPy.
- **NumPy**: a vectorized step between native ones. Nodes with constant inputs are folded at load.
- **Control flow**: the subgraphs are compiled like any other graph.

`model.steps` and `emery inspect` show what runs where in a given model.
"""


def how_it_runs(name: str) -> str:
    """Return the category that an operator is listed under."""
    op = OPERATORS.get(name)
    if op and Trait.CONTROL in op.traits and ":" not in name:
        return CONTROL
    if any(name in (p + n for n in names.split()) for p, names in _WITH_NUMPY_PARTS.items()):
        return MIXED
    if name.startswith("Random"):
        return NUMPY
    if op is None or Trait.COMPOSITE in op.traits or Trait.RESHAPE in op.traits:
        return NATIVE
    tables = (ELEMENTWISE_OPS, LOWERED, DECOMPOSED_OPERATORS, _REWRITTEN)
    return NATIVE if any(n in t for t in tables for n in (name, name + NHWC_SUFFIX)) else NUMPY


def page() -> str:
    """Return the page's Markdown."""
    public = [name for name, op in OPERATORS.items() if Trait.INTERNAL not in op.traits]
    groups = defaultdict(list)
    for name in sorted({*public, *ADAPTERS}):
        prefix, colon, short_name = name.rpartition(":")
        groups[prefix + colon, how_it_runs(name)].append(short_name)
    parts = [_INTRODUCTION]
    for domain, prefix in DOMAIN_PREFIXES.items():
        parts.append(f"## {domain or 'ai.onnx'}\n")
        for kind in (NATIVE, MIXED, CONTROL, NUMPY):
            if names := groups[prefix, kind]:
                parts.append(textwrap.fill(f"**{kind}:** {', '.join(names)}.", 100) + "\n")
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page())
