"""RotaryEmbedding and MRotaryEmbedding."""

import numpy as np
import pytest

from tests.ops.microsoft.attention_support import Call, for_each_form, i64, integers, rope_caches
from tests.support.net import floats

BATCH, HEADS, HEAD_SIZE, ROWS = 2, 3, 16, 9
ROTARY = {
    "positions": ("first", "each", "sections", "in turn"),
    "rank": (3, 4),
    "length": (1, 4, ROWS + 2),
    "rotated": (0, HEAD_SIZE, 12),
    "names_heads": (False, True),
    "interleaved": (0, 1),
    "is_packed": (0, 1),
    "scale": (1.0, 0.6),
    "dtype": ("f4", "f2"),
}


def is_valid(positions, length, rotated, names_heads, is_packed, rank, **_):
    if rank == 3 and not names_heads and positions in ("sections", "in turn"):
        return False
    return (names_heads or not rotated) and (length < ROWS or (is_packed and positions != "first"))


def rotary_call(
    positions, rank, length, rotated, names_heads, interleaved, is_packed, scale, dtype
):
    shape = (HEADS, length, HEAD_SIZE) if rank == 4 else (length, HEADS * HEAD_SIZE)
    pairs = (rotated or HEAD_SIZE) // 2
    ids = integers(0, ROWS, 3, BATCH, length, dtype=i64)
    inputs = [floats(BATCH, *shape), {"first": i64([3]), "each": ids[0]}.get(positions, ids)]
    attributes = {"interleaved": interleaved, "is_packed_batching": is_packed, "scale": scale}
    attributes |= {"num_heads": HEADS * names_heads, "rotary_embedding_dim": rotated}
    call = Call("RotaryEmbedding", inputs + rope_caches(ROWS, pairs), attributes, weights=(2, 3))
    if inputs[1].ndim == 3:
        call = call._replace(op_type="MRotaryEmbedding")
        call = call.changed(
            mrope_section=[pairs - 4, 3, 1], mrope_layout=int(positions == "in turn")
        )
    return call.cast(np.dtype(dtype))


@for_each_form(is_valid, **ROTARY)
def test_rotary_embeddings(form):
    rotary_call(**form).assert_agrees()


PLAIN, MULTIMODAL = (rotary_call(x, 3, 4, 12, True, 0, 0, 1.0, "f4") for x in ("each", "in turn"))


@pytest.mark.slow
@pytest.mark.parametrize("call", [PLAIN, MULTIMODAL], ids=lambda call: call.op_type)
def test_compiled(call):
    call.assert_agrees("native")


@pytest.mark.parametrize("call", [PLAIN, MULTIMODAL], ids=lambda call: call.op_type)
def test_a_cache_for_whole_heads_gives_its_first_columns(call):
    """onnxruntime reads such a cache as if its rows were only as long as it needs."""
    wide = {position: np.pad(call.inputs[position], [(0, 0), (0, 2)]) for position in (2, 3)}
    call.changed(wide).assert_agrees(expected=call.run_onnxruntime())


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (PLAIN.changed({1: i64([-1])}), "position -1 is outside the 9 rows"),
        (PLAIN.changed({1: i64([6])}), "position 9 is outside the 9 rows"),
        (PLAIN.changed({1: i64([[0], [1]])}), "counts of position IDs"),
        (PLAIN.changed(rotary_embedding_dim=14), "counts of angles"),
        (PLAIN.changed(rotary_embedding_dim=7), "must be even"),
        (PLAIN.changed(num_heads=0), "needs a positive num_heads"),
        (PLAIN.changed(num_heads=6), "a head and of its rotated part"),
        (MULTIMODAL.changed({1: MULTIMODAL.inputs[1] - 1}), "position -1 is outside"),
        (MULTIMODAL.changed(mrope_section=[2, 2, 1]), "add up to 6"),
        (MULTIMODAL.changed(mrope_layout=2), "mrope_layout is 2"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_refusals(call, cause):
    call.assert_refused(cause)
