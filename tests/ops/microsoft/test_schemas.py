"""Emery knows all of onnxruntime's operators for the CPU, and all that their schemas have."""

from inspect import Parameter

import numpy as np
import pytest
from onnx import helper

import emery
from emery.formats.onnx.resolution import DOMAIN_PREFIXES
from emery.ops import OPERATORS
from tests.ops.microsoft import (
    test_fused,
    test_normalization,
    test_quantized,
    test_tensors,
    test_text,
)
from tests.ops.microsoft.forms import MICROSOFT, call, schemas
from tests.ops.microsoft.support import node_model, quantized
from tests.support.net import floats

f32, i32, u8 = np.float32, np.int32, np.uint8
PREFIX = DOMAIN_PREFIXES[MICROSOFT]
NAMES = sorted(name.removeprefix(PREFIX) for name in OPERATORS if name.startswith(PREFIX))
# The test of each of these tables checks that its forms use all that the schema has.
TABLES = (test_fused, test_normalization, test_quantized, test_tensors, test_text)
TABULATED = {operator.op_type for module in TABLES for operator in module.forms}

TOKEN, ROW, PAST, IMAGE = floats(1, 1, 8), floats(8), floats(1, 1, 16, 8), floats(1, 2, 2, 8)
HEADS = {"num_heads": 1, "kv_num_heads": 1}
# A call of each other operator that has several outputs, or passes its arguments on unnamed.
EXAMPLES = {
    "Attention": call(
        TOKEN,
        floats(8, 24),
        None,
        None,
        floats(2, 1, 1, 3, 8),
        num_heads=1,
        qkv_hidden_sizes=[8] * 3,
    ),
    "CausalConvWithState": call(TOKEN, floats(1, 1, 2)),
    "DecoderMaskedMultiHeadAttention": call(
        *(TOKEN, TOKEN, TOKEN, None, None, PAST, PAST, i32([3])),
        num_heads=1,
        output_qk=1,
        past_present_share_buffer=1,
    ),
    "GatedDeltaNet": call(PAST, PAST, PAST, update_rule="linear"),
    "GroupQueryAttention": call(
        TOKEN, TOKEN, TOKEN, PAST, PAST, i32([3]), i32(4), qk_output=1, **HEADS
    ),
    "LinearAttention": call(
        TOKEN, TOKEN, TOKEN, update_rule="linear", q_num_heads=1, kv_num_heads=1
    ),
    "LinearAttentionGate": call(TOKEN, ROW, ROW, TOKEN),
    "MoEGroupRouter": call(TOKEN, ROW, top_k=2),
    "MultiHeadAttention": call(TOKEN, TOKEN, TOKEN, None, None, None, PAST, PAST, num_heads=1),
    "NhwcConv": call(IMAGE, floats(3, 1, 1, 8), floats(3)),
    "QAttention": call(
        *(quantized(1, 1, 8), quantized(8, 24), floats(24), f32(1), f32(1)),
        *(None, None, None, floats(2, 1, 1, 3, 8)),
        num_heads=1,
    ),
    "QLinearReduceMean": call(quantized(2), f32(1), u8(0), f32(1), u8(0), axes=[0], keepdims=0),
    "SkipGroupNorm": call(IMAGE, ROW, ROW, IMAGE, ROW, activation=0, groups=2),
    "SparseAttention": call(
        *(TOKEN, TOKEN, TOKEN, PAST, PAST, i32([[0, 1]]), i32([[0]]), i32(4), i32([4])),
        sparse_block_size=16,
        **HEADS,
    ),
    "SparseToDenseMatMul": call(floats(2, 2), floats(2, 2)),
    "VarlenCausalConvWithState": call(TOKEN[0], floats(8, 1, 2), i32([0, 1]), None, TOKEN.mT),
}


def _load_with_all_outputs(name, **attributes):
    example, outputs = EXAMPLES[name], len(schemas()[name].outputs)
    proto, _ = node_model(name, example.inputs, outputs=outputs, **example.attributes)
    for key in attributes.keys() - example.attributes.keys():
        proto.graph.node[0].attribute.append(helper.make_attribute(key, attributes[key]))
    return emery.load(proto, backend="reference")


@pytest.mark.parametrize("name", sorted({*NAMES} - TABULATED))
def test_every_input_attribute_and_output_is_known(name):
    schema, operator = schemas()[name], OPERATORS[PREFIX + name]
    kinds = {key: parameter.kind for key, parameter in operator.signature.parameters.items()}
    if Parameter.VAR_POSITIONAL in kinds.values():
        assert len(EXAMPLES[name].inputs) == len(schema.inputs)
    else:
        assert len(operator.input_names) == len(schema.inputs)
    for key in schema.attributes:
        if kinds.get(key) is not Parameter.KEYWORD_ONLY:
            try:
                _load_with_all_outputs(name, **{key: 1})
            except emery.Error as error:  # A known attribute may refuse this value.
                assert key in str(error) and "has no attribute" not in str(error)
    if name in EXAMPLES or len(schema.outputs) > 1:
        assert len(_load_with_all_outputs(name).outputs) == len(schema.outputs)
