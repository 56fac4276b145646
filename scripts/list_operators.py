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
from emery.ops.families import FAMILIES
from emery.passes.simplification.decomposition import DECOMPOSED_OPERATORS

PAGE = Path(__file__).parent.parent / "docs" / "operators.md"

NATIVE, NUMPY, CONTROL = "Native", "NumPy", "Control flow"
# Operators that a pass replaces with native ones.
_REWRITTEN = ("Shape", "Size", "Sum", "Mean", "Dropout", "MatMulInteger", "ConvInteger")
_REWRITTEN += ("microsoft:MurmurHash3",)
_ON_SEQUENCES = (
    "ConcatFromSequence SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert "
    "SequenceLength SplitToSequence"
)
_REDUCTIONS = "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMean ReduceSumSquare"

# The forms of native operators that run in NumPy, besides those that the introduction lists.
EXCEPTIONS = {
    "AveragePool Conv ConvTranspose DeformConv LRN MaxPool RoiAlign": (
        "f64 and integers, except for [quantized int8](precision.md)"
    ),
    "Col2Im": "bool; a `block_shape` that is not constant",
    "Conv ConvTranspose DeformConv": "weights whose shape is symbolic",
    "ConvInteger MatMulInteger QLinearConv QLinearMatMul": "[some forms](precision.md)",
    "DequantizeLinear QuantizeLinear": "blocks, unless they are a MatMul's or Gather's weights",
    "DFT STFT": (
        "a length that is computed from data; a `frame_step` that is not constant; a last axis of "
        "symbolic size"
    ),
    "Dropout": "training mode with a `seed` of its own",
    "Einsum Gemm MatMul": "integers",
    "GridSample": "f64 and integers; `linear` beyond six spatial axes, and `cubic` beyond three",
    "DynamicQuantizeLSTM GRU LSTM RNN": "f64; weights that are not constant",
    "GlobalLpPool LpPool": "f64; a `p` that is not positive and finite",
    "GatherPacked": "the dequantizing of the rows that it has gathered",
    "GatherBlockQuantized": "converting rows of floats, or of i4 or u4 that are not constant",
    "GroupedMatMul": "f64 and integers",
    "MatMulNBits QMoE": "weights, scales or zero points that are not constant",
    "MaxUnpool": "bool",
    "NhwcMaxPool": "a very wide window, a result one pixel wide, or a symbolic number of channels",
    "NonMaxSuppression": "types other than the specification's f32 and i64",
    "Pad": "a mode other than `constant`, with pads that are negative or computed from data",
    "Range": "f16 and bf16",
    _REDUCTIONS: "integers",
    "ScatterElements ScatterND": "the `mean` of integers",
    "Slice": "a symbolic number of starts",
    _ON_SEQUENCES: (
        "a sequence that is an input, or whose items differ in rank; one step for a sequence that "
        "is an output; a loop that inserts or erases anywhere but at the end, unless the items "
        "have one shape of at most 256 bytes; a loop that reads and appends to an outer loop's "
        "sequence"
    ),
}

# The operators for which onnxruntime has a CPU kernel and Emery has none, by domain.
LEFT_OUT = {
    ("", "MemcpyFromHost MemcpyToHost"): "onnxruntime inserts them to copy to and from a GPU",
    ("com.microsoft", "MaxpoolWithMask"): (
        "its schema marks it as internal, and does not say what the mask means"
    ),
    (
        "com.microsoft.nchwc",
        "AveragePool Conv GlobalAveragePool GlobalMaxPool MaxPool ReorderInput ReorderOutput "
        "Upsample",
    ): (
        "their layout is that of the CPU on which onnxruntime optimized the model. Use the "
        "original, or one that was saved at `ORT_ENABLE_EXTENDED`"
    ),
}

_INTRODUCTION = """\
# Operators

<!-- scripts/list_operators.py writes this page from the operator table. -->

Each operator follows the opset that the model imports, from 7 to 29, and older opsets where their
meaning is clear. [onnx.md](onnx.md) has the types, the limits and the conformance.

- **Native**: generated machine code, even where sizes depend on data, except for
  [the forms below](#forms-that-run-in-numpy).
- **NumPy**: a vectorized step between native ones. Nodes with constant inputs are folded at load.
- **Control flow**: native if all of its subgraphs' nodes are.

`model.steps` and `emery inspect` show what runs where in a given model.
"""

_LEFT_OUT_INTRODUCTION = """\
## Left out

Emery has every operator that onnxruntime runs on a CPU, except these:

| domain | operator | why |
|---|---|---|
"""

_EXCEPTIONS_INTRODUCTION = """\
## Forms that run in NumPy

Any operator runs in NumPy:

- on strings, complex numbers, maps and optionals. The encoders look all of a model's string columns
  up in one step, and TfIdfVectorizer needs one to encode its text. It then tokenizes and counts in
  native code, if its Tokenizer's pattern repeats one set of characters, as scikit-learn's does.
- if it computes with, or casts, floats of 8 bits or fewer or integers of under a byte. Moving
  those is native.
- if its `axis` or `axes` is an input that is not constant, except for Slice. So does one whose
  result's rank is [unknown at load](onnx.md#control-flow-and-data-dependent-sizes).

An operator that is decomposed has the exceptions of its parts.

| operator | in NumPy |
|---|---|
"""


def how_it_runs(name: str) -> str:
    """Return the category that an operator is listed under."""
    op = OPERATORS.get(name)
    if op and Trait.CONTROL in op.traits and ":" not in name:
        return CONTROL
    if name in FAMILIES["microsoft.generation"].split():
        return NUMPY  # The search is, but not the subgraphs that it calls.
    if op is None or Trait.COMPOSITE in op.traits or Trait.RESHAPE in op.traits:
        return NATIVE
    tables = (ELEMENTWISE_OPS, LOWERED, DECOMPOSED_OPERATORS, _REWRITTEN, _ON_SEQUENCES.split())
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
        for kind in (NATIVE, CONTROL, NUMPY):
            if names := groups[prefix, kind]:
                parts.append(textwrap.fill(f"**{kind}:** {', '.join(names)}.", 100) + "\n")
    left_out = (
        f"| {domain or 'ai.onnx'} | {', '.join(names.split())} | {reason} |\n"
        for (domain, names), reason in LEFT_OUT.items()
    )
    parts.append(_LEFT_OUT_INTRODUCTION + "".join(left_out))
    rows = (f"| {', '.join(names.split())} | {forms} |\n" for names, forms in EXCEPTIONS.items())
    return "\n".join([*parts, _EXCEPTIONS_INTRODUCTION + "".join(sorted(rows))])


if __name__ == "__main__":
    PAGE.write_text(page())
