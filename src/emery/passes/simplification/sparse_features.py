"""Keep one-hot and TF-IDF features sparse, and make no string for each token."""

import functools
import itertools

import numpy as np

from emery.base.dtypes import BOOL, F32
from emery.ir.graph import Node, Value
from emery.ir.pattern import Bindings, call, match
from emery.ir.rewrite import Rewriter, Rules
from emery.ops.lookup import MISSING
from emery.ops.tokens import MARKS, simple_pattern

RULES = Rules()

# The optional inputs of CountNGrams.
_SPANS, _SCALES, _MATRIX = 3, 4, 5
_MAX_NESTED_CONCATS = 32  # Each Concat of a long chain would otherwise search all of it.

_ONE_HOT = call("Cast", call("Equal", "ids", "classes"))
_FREQUENCIES = {
    "LOG": call("Log", call("Add", "x", "ones")),
    "BINARY": call("Cast", call("Cast", "x", name="flags")),
}
_NORMS = {
    "L1": call("ReduceSum", call("Abs", "x"), "axes", name="norms"),
    "L2": call("Sqrt", call("ReduceSum", call("Mul", "x", "x"), "axes"), name="norms"),
}


def _before_reshape(value: Value) -> Value:
    """Look through a Reshape. Earlier rules have merged each chain of reshapes into one."""
    node = value.producer
    return node.operands[0] if node and node.op.name == "Reshape" else value


@RULES.on("CountNGrams")
def tokenize_in_kernel(rewriter: Rewriter, node: Node) -> Value | None:
    """Tokenize by a simple pattern in UTF-8 text, with any change of case made while encoding it.

    CountNGrams(Lookup(Tokenizer(x))) -> CountNGrams(FindTokens(EncodeText(x)))
    """
    tokens, edges, columns = node.operands[:3]
    lookup = tokens.producer
    if not lookup or lookup.op.name != "Lookup" or len(node.inputs) > _SPANS:
        return None
    tokenizer = _before_reshape(lookup.operands[0]).producer
    if not tokenizer or tokenizer.op.name != "microsoft:Tokenizer":
        return None
    texts, given = tokenizer.operands[0], tokenizer.attributes
    pattern = simple_pattern(given["tokenexp"], given["separators"], given["mincharnum"])
    if not pattern or tokens.shape != (texts.size, tokenizer.output.shape[-1]):
        return None
    vocabulary = lookup.attributes["vocabulary"]
    # A batch without any token has no marks either, which a kernel for each text cannot know.
    if given["mark"] and any(mark in vocabulary for mark in MARKS):
        return None
    case, source = "NONE", _before_reshape(texts).producer
    if source and source.op.name == "StringNormalizer" and not source.attributes["stopwords"]:
        texts, case = source.operands[0], source.attributes["case_change_action"]
    indices, spans = rewriter.apply(
        "FindTokens",
        rewriter.apply("EncodeText", [_before_reshape(texts)], {"case": case}),
        {"pattern": tuple(pattern), "mark": given["mark"], "vocabulary": vocabulary},
    )
    attributes = node.attributes | {"padding": vocabulary.get(given["pad_value"], MISSING)}
    counts = rewriter.op("CountNGrams", indices, edges, columns, spans, **attributes)
    shape = node.output.shape
    return counts if counts.shape == shape else rewriter.reshape(counts, shape)


def _ngram_features(value: Value) -> Node | None:
    """The CountNGrams whose features a value holds, if it has no matrix yet."""
    node = value.producer
    return node if node and node.op.name == "CountNGrams" and len(node.inputs) <= _MATRIX else None


def _with_input(rewriter: Rewriter, counting: Node, position: int, array: np.ndarray) -> Value:
    inputs = [*map(counting.optional_input, range(position)), rewriter.constant(array)]
    return rewriter.op("CountNGrams", *inputs, **counting.attributes)


@RULES.on("Log", "Cast")
def merge_frequency(rewriter: Rewriter, node: Node) -> Value | None:
    """Merge Log(counts + 1), or a Cast to bool and back, into CountNGrams."""
    for frequency, pattern in _FREQUENCIES.items():
        found = match(pattern, node.output)
        if not found or not (counting := _ngram_features(found["x"])):
            continue
        if frequency == "LOG":
            applies = found["ones"].array is not None and (found["ones"].array == 1).all()
        else:
            applies = found["flags"].dtype == BOOL
        given = counting.attributes
        is_plain = given["frequency"] == "COUNT" and given["norm"] == "NONE"
        is_plain &= len(counting.inputs) <= _SCALES
        if applies and is_plain and node.output.type == counting.output.type:
            return rewriter.op("CountNGrams", *counting.inputs, **given | {"frequency": frequency})
    return None


@RULES.on("Mul")
def merge_scales(rewriter: Rewriter, node: Node) -> Value | None:
    """Merge a constant factor for each feature, such as its IDF, into CountNGrams."""
    x, factors = sorted(node.operands, key=lambda value: value.is_constant)
    counting, scales = _ngram_features(x), factors.array
    if not counting or scales is None or counting.attributes["norm"] != "NONE":
        return None
    if node.output.shape != x.shape or scales.shape[:-1] not in ((), (1,)):
        return None
    # Any other factor would change the zeros, which the kernel skips.
    if len(counting.inputs) > _SCALES or not (np.isfinite(scales) & ~np.signbit(scales)).all():
        return None
    width = counting.attributes["width"]
    return _with_input(rewriter, counting, _SCALES, np.broadcast_to(scales.ravel(), width).copy())


@RULES.on("Div")
def merge_norm(rewriter: Rewriter, node: Node) -> Value | None:
    """Merge the decomposition of a Normalizer into CountNGrams."""
    counting = _ngram_features(node.operands[0])
    if not counting or counting.attributes["norm"] != "NONE":
        return None
    for norm, norms in _NORMS.items():
        divisor = call("Where", call("Equal", norms, 0.0), 1.0, "norms")
        found = match(call("Div", "x", divisor), node.output)
        if not found or found["axes"].sizes not in ([-1], [1]):
            continue
        if found["norms"].shape == node.operands[1].shape == (counting.output.shape[0], 1):
            attributes = counting.attributes | {"norm": norm}
            return rewriter.op("CountNGrams", *counting.inputs, **attributes)
    return None


def _match_one_hot(value: Value) -> Bindings | None:
    """Match a comparison of one of the `ids` for each row with a constant vector of `classes`."""
    found = match(_ONE_HOT, value)
    if not found or found["classes"].array is None or found["ids"].shape[-1:] != (1,):
        return None
    return found if found["classes"].shape == value.shape[-1:] else None


def _one_hot(rewriter: Rewriter, ids: Value, classes: Value, like: Value) -> Value:
    return rewriter.cast(rewriter.op("Equal", ids, classes), like.dtype)


@RULES.on("Gather")
def select_classes(rewriter: Rewriter, node: Node) -> Value | None:
    """Drop columns of a one-hot encoding by dropping their classes.

    Gather(Cast(ids == classes), columns, axis=-1) -> Cast(ids == classes[columns])
    """
    x, columns = node.operands
    if columns.array is None or columns.rank != 1 or not (found := _match_one_hot(x)):
        return None
    if node.attributes["axis"] not in (-1, x.rank - 1):
        return None
    return _one_hot(rewriter, found["ids"], rewriter.op("Gather", found["classes"], columns), x)


def _column_blocks(value: Value) -> list[Value]:
    """List the tensors that are joined, side by side, to make the rows of a value."""
    blocks, pending, concats_left = [], [value], _MAX_NESTED_CONCATS
    while pending:
        block = pending.pop()
        if _before_reshape(block).shape[-1:] == block.shape[-1:]:
            block = _before_reshape(block)
        concat = block.producer if block.producer and block.producer.op.name == "Concat" else None
        if concats_left and concat and concat.attributes["axis"] in (-1, block.rank - 1):
            pending += reversed(concat.operands)
            concats_left -= 1
        else:
            blocks.append(block)
    return blocks


@RULES.on("Concat")
def flatten_one_hot_blocks(rewriter: Rewriter, node: Node) -> Value | None:
    """Join one-hot encodings and other columns in one Concat, into which they are written directly.

    Concat(Reshape(Concat(a, b)), c) -> Concat(a, b, c)
    """
    if node.output.rank != 2:
        return None
    blocks, rows = _column_blocks(node.output), node.output.shape[0]
    if not any(block.rank != 2 and _match_one_hot(block) for block in blocks):
        return None
    parts = [
        _one_hot(rewriter, rewriter.reshape(found["ids"], (rows, 1)), found["classes"], block)
        if (found := _match_one_hot(block))
        else rewriter.reshape(block, (rows, block.shape[-1]))
        for block in blocks
    ]
    return rewriter.reshape(rewriter.op("Concat", *parts, axis=1), node.output.shape)


def _is_sparse(block: Value) -> bool:
    return bool(_match_one_hot(block) or _ngram_features(block))


@RULES.on("MatMul")
def multiply_sparse_blocks(rewriter: Rewriter, node: Node) -> Value | None:
    """Multiply each block of one-hot or n-gram features by its own rows of a constant matrix.

    MatMul(Concat(a, b), matrix) -> MatMul(a, matrix[:k]) + MatMul(b, matrix[k:])
    """
    x, matrix = node.operands[0], node.operands[1].array
    if matrix is None or matrix.ndim != 2 or not matrix.size or matrix.dtype != F32 or x.rank != 2:
        return None
    blocks = _column_blocks(x)
    widths = [block.shape[-1] for block in blocks if isinstance(block.shape[-1], int)]
    if len(widths) != len(blocks) or sum(widths) != len(matrix) or 0 in widths:
        return None
    # In the MatMul, a weight that is not finite would put NaN in every row.
    if not any(map(_is_sparse, blocks)) or not np.isfinite(matrix).all():
        return None
    terms, dense = [], []
    matrices = np.split(matrix, [*itertools.accumulate(widths[:-1])])
    for block, rows in zip(blocks, matrices, strict=True):
        if counting := _ngram_features(block):
            terms.append(_with_input(rewriter, counting, _MATRIX, rows))
        elif product := _one_hot_product(rewriter, block, rows):
            terms.append(product)
        else:
            dense.append((rewriter.reshape(block, (x.shape[0], len(rows))), rows))
    if not terms:
        return None
    if dense:
        parts, weights = zip(*dense, strict=True)
        joined = rewriter.op("Concat", *parts, axis=1)
        terms.append(rewriter.op("MatMul", joined, rewriter.constant(np.concatenate(weights))))
    terms = [rewriter.reshape(term, node.output.shape) for term in terms]
    return functools.reduce(functools.partial(rewriter.op, "Add"), terms)


def _one_hot_product(rewriter: Rewriter, block: Value, rows: np.ndarray) -> Value | None:
    """Multiply the one-hot encoding of a Lookup's results by a matrix, with a Gather."""
    found = _match_one_hot(block)
    lookup = found and _before_reshape(found["ids"]).producer
    if not found or not lookup or lookup.op.name != "Lookup":
        return None
    classes = found["classes"].array
    assert classes is not None
    count = max(lookup.attributes["vocabulary"].values(), default=MISSING) + 1
    if ((classes < 0) | (classes >= count)).any():
        return None
    # A missing id is -1, which selects the zeros at the end.
    table = np.zeros((count + 1, rows.shape[1]), rows.dtype)
    np.add.at(table, classes, rows)
    ids = rewriter.reshape(lookup.output, [lookup.output.size])
    return rewriter.op("Gather", rewriter.constant(table), ids)
