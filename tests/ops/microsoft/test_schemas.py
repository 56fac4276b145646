"""Emery knows all of onnxruntime's operators for the CPU, and all that their schemas have."""

from inspect import Parameter

import numpy as np
import pytest
from onnx import ValueInfoProto, helper
from onnxruntime.capi import onnxruntime_pybind11_state as state

import emery
from emery.formats.onnx.adapters import is_supported
from emery.formats.onnx.resolution import DOMAIN_PREFIXES
from emery.ops import OPERATORS
from scripts.list_operators import LEFT_OUT
from tests.ops.microsoft import (
    test_fused,
    test_normalization,
    test_quantized,
    test_tensors,
    test_text,
)
from tests.ops.microsoft.forms import MICROSOFT, call, schemas
from tests.ops.microsoft.support import node_model, quantized
from tests.ops.microsoft.test_generation import search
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
# For each search: a kind of model, and its last input with what else its outputs need.
SEARCHES = {
    "BeamSearch": ("gpt", {"logits_processor": 0}),
    "GreedySearch": ("gpt", {"attention_mask": True}),
    "Sampling": ("gpt", {"seed": 1}),
    "WhisperBeamSearch": ("whisper+cross_qk", {"temperature": 1.0, "decoder_output_cross_qk": 1}),
}


def test_the_operators_that_are_left_out_are_those_that_the_manual_lists():
    kernels = {
        (kernel.domain, kernel.op_name)
        for kernel in state.get_all_opkernel_def()
        if kernel.provider == "CPUExecutionProvider"
    }
    missing = {
        (domain, name)
        for domain, name in kernels
        if domain not in DOMAIN_PREFIXES or not is_supported(DOMAIN_PREFIXES[domain] + name)
    }
    assert missing == {(domain, name) for domain, names in LEFT_OUT for name in names.split()}


def _example(name):
    """Return a model of one node that has all the outputs of its schema."""
    count = len(schemas()[name].outputs)
    if name not in SEARCHES:
        example = EXAMPLES[name]
        return node_model(name, example.inputs, outputs=count, **example.attributes)[0]
    kind, settings = SEARCHES[name]
    proto, _ = search(name, kind, **settings)
    outputs = [f"extra{index}" for index in range(1, count)]
    proto.graph.node[0].output.extend(outputs)
    proto.graph.output.extend(ValueInfoProto(name=output) for output in outputs)
    return proto


def _assert_attribute_is_known(name, key):
    """Load an example with the attribute. Its value may be refused, but not its name."""
    proto = _example(name)
    attributes = proto.graph.node[0].attribute
    if key not in (attribute.name for attribute in attributes):
        attributes.append(helper.make_attribute(key, 1))
        try:
            emery.load(proto, backend="reference")
        except emery.Error as error:
            assert key in str(error) and "has no attribute" not in str(error)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.slow) if name in SEARCHES else name
        for name in NAMES
        if name not in TABULATED
    ],
)
def test_every_input_attribute_and_output_is_known(name):
    schema, operator = schemas()[name], OPERATORS[PREFIX + name]
    kinds = {key: parameter.kind for key, parameter in operator.signature.parameters.items()}
    if Parameter.VAR_POSITIONAL in kinds.values():
        assert len(_example(name).graph.node[0].input) == len(schema.inputs)
    else:
        assert len(operator.input_names) == len(schema.inputs)
    for key in schema.attributes:
        if kinds.get(key) is not Parameter.KEYWORD_ONLY:
            _assert_attribute_is_known(name, key)
    if name in EXAMPLES or name in SEARCHES or len(schema.outputs) > 1:
        assert len(emery.load(_example(name), backend="reference").outputs) == len(schema.outputs)


def test_an_error_names_its_node_once():
    proto, _ = node_model("BiasGelu", [floats(2, 3), floats(3)], unheard=1)
    with pytest.raises(emery.ModelError, match=r"^BiasGelu node '\w+': it has no attribute"):
        emery.load(proto)
