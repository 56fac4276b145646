"""Write docs/operators.md from the operator table: `python scripts/list_operators.py`."""

import textwrap
from collections import defaultdict
from pathlib import Path

from emery.backends.cpu.kernels.elementwise_ops import ELEMENTWISE_OPS
from emery.backends.cpu.lowering.registry import LOWERINGS
from emery.formats.onnx.support import PREFIXES
from emery.formats.onnx.versions import ADAPTERS
from emery.ir.operator import Trait
from emery.ops import OPERATORS
from emery.ops.spatial import NHWC_SUFFIX
from emery.passes.simplification.decomposition import DECOMPOSED

PAGE = Path(__file__).parent.parent / "docs" / "operators.md"

NATIVE, MIXED, NUMPY, CONTROL = "Native", "Partly native", "NumPy", "Control flow"
# Composites are native, unless one of their parts is among these.
_WITH_NUMPY_PARTS = {
    "ConvInteger QLinearConv TfIdfVectorizer BlackmanWindow HammingWindow HannWindow Range": "",
    "CategoryMapper LabelEncoder OneHotEncoder SVMClassifier SVMRegressor": "ml:",
    "CDist NhwcMaxPool QLinearConv GatherBlockQuantized GridSample": "microsoft:",
}
_REWRITTEN = ("Shape", "Size", "Sum", "Mean", "Dropout", "MatMulInteger")

_INTRODUCTION = """\
# Operators

<!-- scripts/list_operators.py writes this page from the operator table. -->

Each operator follows the rules of the opset that the model imports, from 7 to 29, and older ones
where their meaning is clear. [onnx.md](onnx.md) has the types, the limits and the conformance.

- **Native**: generated machine code, for f32, f16 and bf16, provided that the result's sizes do not
  depend on data. Moving data is native for every type but strings and complex numbers. So is most
  elementwise arithmetic and reduction of integers and f64; their products and windows are not,
  but for [those of quantized bytes](precision.md).
- **NumPy**: a vectorized step between native ones. Any node of constants is worked out at load.
- **Control flow**: the bodies are compiled like any graph.

`model.steps` and `emery inspect` show what runs where in a given model.
"""


def how_it_runs(name: str) -> str:
    op = OPERATORS.get(name)
    if op and Trait.CONTROL in op.traits and ":" not in name:
        return CONTROL
    if any(name in (p + n for n in names.split()) for names, p in _WITH_NUMPY_PARTS.items()):
        return MIXED
    if name.startswith("Random"):
        return NUMPY
    if op is None or Trait.COMPOSITE in op.traits or Trait.RESHAPE in op.traits:
        return NATIVE
    tables = (ELEMENTWISE_OPS, LOWERINGS, DECOMPOSED, _REWRITTEN)
    return NATIVE if any(n in t for t in tables for n in (name, name + NHWC_SUFFIX)) else NUMPY


def page() -> str:
    public = [name for name, op in OPERATORS.items() if Trait.INTERNAL not in op.traits]
    groups = defaultdict(list)
    for name in sorted({*public, *ADAPTERS}):
        prefix, colon, own = name.rpartition(":")
        groups[prefix + colon, how_it_runs(name)].append(own)
    parts = [_INTRODUCTION]
    for domain, prefix in PREFIXES.items():
        parts.append(f"## {domain or 'ai.onnx'}\n")
        for kind in (NATIVE, MIXED, CONTROL, NUMPY):
            if names := groups[prefix, kind]:
                parts.append(textwrap.fill(f"**{kind}:** {', '.join(names)}.", 100) + "\n")
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page())
