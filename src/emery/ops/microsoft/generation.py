"""onnxruntime's operators that generate tokens: their inputs, and the `SearchLoop` for each."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy import ndarray

from emery.base.dtypes import F32, FLOATS, I32, DtypeSet
from emery.base.errors import ModelError
from emery.base.types import TensorType
from emery.ir.attributes import convert_attribute
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ir.inference import InferenceContext
from emery.ir.operator import Trait
from emery.ops.checks import (
    INDEX_DTYPES,
    check_positive,
    check_rank,
    check_scalar,
    check_shape,
    common_dtype,
    reject_unsupported,
)
from emery.ops.microsoft.decoders import decoder_only, encoder_decoder
from emery.ops.registry import composite, operator
from emery.ops.search.building import SearchLoopBuilder
from emery.ops.search.logits import repeating_tokens
from emery.ops.search.settings import Settings, check_tokens
from emery.ops.terms import Term

_GPT, _T5, _WHISPER = range(3)  # The values of `model_type`.

_MASKS = "vocab_mask prefix_vocab_mask attention_mask"
_GREEDY_INPUTS = f"input_ids max_length min_length repetition_penalty {_MASKS}"
_SAMPLING_INPUTS = f"{_GREEDY_INPUTS} presence_mask seed"
_BEAM_INPUTS = (
    "input_ids max_length min_length num_beams num_return_sequences length_penalty "
    f"repetition_penalty {_MASKS} decoder_input_ids logits_processor"
)
_BEAM_OUTPUTS = "sequences sequences_scores scores"
_REQUIRED_INPUTS = ("input_ids", "max_length", "num_beams", "num_return_sequences")
_FLOAT_INPUTS = ("length_penalty", "repetition_penalty", "temperature")
_INTEGER_INPUTS = (*_REQUIRED_INPUTS[1:], "min_length", "logits_processor", "seed")
_TOKENS = DtypeSet("i32")


def _generate(
    method: str,
    input_names: list[str],
    output_names: list[str],
    build: GraphBuilder,
    *inputs: Value | None,
    decoder: Any,
    eos_token_id: int,
    pad_token_id: int,
    encoder: Any = None,
    init_decoder: Any = None,
    model_type: int | None = None,
    vocab_size: int = -1,
    decoder_output_cross_qk: int = 0,
    outputs_used: Sequence[int] = (1,),
    **attributes: Any,
) -> list[Value]:
    """Add the nodes that run once, and a `SearchLoop`. The other `attributes` are its settings."""
    settings = _checked_settings(attributes, input_names)
    settings |= {"eos_token_id": eos_token_id, "pad_token_id": pad_token_id}
    wanted = [name for name, used in zip(output_names, outputs_used, strict=False) if used]
    if "cross_qk" in wanted and not decoder_output_cross_qk:
        raise ModelError("its output cross_qk needs the attribute decoder_output_cross_qk")
    if model_type is None:
        model_type = _WHISPER if "cross_qk" in output_names else _GPT
    _check_subgraphs(model_type, decoder, encoder, init_decoder)
    given = _checked_inputs(build, inputs, input_names)
    with build.requirements_for("SearchLoop") as context:
        if model_type == _GPT:
            ids, mask = _text_inputs(context, given)
            decoding = decoder_only(build, ids, mask, pad_token_id, decoder, init_decoder)
        else:
            arguments = _encoder_inputs(build, context, given, settings, model_type)
            decoding = encoder_decoder(build, *arguments, encoder, decoder)
        heads = given.pop("cross_qk_layer_head", None)
        check_shape(context, heads, heads.shape[0] if heads and heads.rank else 0, 2)
        loop = SearchLoopBuilder(build, context, decoding, method, vocab_size)
        loop.trace("cross_qk" in wanted, heads)
        batch, vocab_size = decoding.prompts.shape[0], loop.vocab_size
        check_shape(context, given.get("vocab_mask"), vocab_size)
        for name in ("prefix_vocab_mask", "presence_mask"):
            check_shape(context, given.get(name), batch, vocab_size)
        if forced := given.get("extra_decoding_ids"):
            check_shape(context, forced, batch, forced.shape[-1] if forced.rank else 0)
    dtype = next((given[name].dtype for name in _FLOAT_INPUTS if name in given), F32)
    results = loop.add(given, settings, wanted, dtype)
    return [results.get(name, decoding.prompts) for name in output_names]  # Any will do if unused.


def _register(name: str, method: str, inputs: str, outputs: str) -> None:
    expand = partial(_generate, method, inputs.split(), outputs.split())
    composite(f"microsoft:{name}", Trait.CONTROL)(expand)


_register("GreedySearch", "greedy", _GREEDY_INPUTS, "sequences")
_register("Sampling", "sampling", _SAMPLING_INPUTS, "sequences filtered_logits")
_register("BeamSearch", "beams", _BEAM_INPUTS, _BEAM_OUTPUTS)
_register(
    "WhisperBeamSearch",
    "beams",
    f"{_BEAM_INPUTS} cross_qk_layer_head extra_decoding_ids temperature",
    f"{_BEAM_OUTPUTS} cross_qk no_speech_probs",
)


def _checked_settings(attributes: dict[str, Any], input_names: list[str]) -> dict[str, Any]:
    types = Settings.__annotations__
    for name in attributes:
        if name in (*input_names, *_INTEGER_INPUTS) or types.get(name) not in (int, float):
            raise ModelError(f"it has no attribute {name!r}")
    return {name: convert_attribute(name, item, types[name]) for name, item in attributes.items()}


def _check_subgraphs(model_type: int, decoder: Any, encoder: Any, init_decoder: Any) -> None:
    if model_type not in (_GPT, _T5, _WHISPER):
        raise ModelError(f"model_type is {model_type}, but must be 0, 1 or 2")
    needed = {"decoder": decoder, "encoder": encoder, "init_decoder": init_decoder or decoder}
    del needed["encoder" if model_type == _GPT else "init_decoder"]
    for name, subgraph in needed.items():
        if not callable(subgraph):
            raise ModelError(f"the attribute {name!r} must be a graph for model_type {model_type}")


def _checked_inputs(
    build: GraphBuilder, inputs: Sequence[Value | None], names: list[str]
) -> dict[str, Value]:
    """Return the inputs that are present, by name. Those that are one number get the rank 0."""
    if len(inputs) > len(names):
        raise ModelError(f"it has {len(inputs)} inputs, but takes at most {len(names)}")
    given = {name: value for name, value in zip(names, inputs, strict=False) if value}
    for name in _REQUIRED_INPUTS:
        if name in names and name not in given:
            raise ModelError(f"the input {name!r} is missing")
    for name, value in given.items():
        if name != "input_ids":
            common_dtype([value], FLOATS if name in _FLOAT_INPUTS else _TOKENS)
        if name in _FLOAT_INPUTS or name in _INTEGER_INPUTS:
            with build.requirements_for("SearchLoop") as context:
                check_scalar(context, value)
            given[name] = build.reshape(value, [])
    return given


def _text_inputs(context: InferenceContext, given: dict[str, Value]) -> tuple[Value, Value | None]:
    """Take the tokens and their mask out of `given`."""
    ids, mask = given.pop("input_ids"), given.pop("attention_mask", None)
    reject_unsupported(decoder_input_ids=given.get("decoder_input_ids"))
    given.pop("logits_processor", None)  # It selects only among Whisper's.
    common_dtype([ids], _TOKENS)
    check_rank(ids, 2, 2)
    check_shape(context, mask, *ids.shape)
    context.require_at_least(ids.shape[1], 1, "the length of input_ids and its minimum")
    return ids, mask


def _encoder_inputs(
    build: GraphBuilder,
    context: InferenceContext,
    given: dict[str, Value],
    settings: dict[str, Any],
    model_type: int,
) -> tuple[dict[str, Value], Value]:
    """Take the encoder's inputs and the decoder's prompts out of `given`."""
    if model_type == _T5:
        x, mask = _text_inputs(context, given)
        if not mask:  # Only padding on the left is masked, as the end token may be the same token.
            is_token = Term(build, x).equals(settings["pad_token_id"]).op("Not").cast(I32)
            mask = (is_token.op("CumSum", build.constant(1)) > 0).cast(I32).value
        inputs = {"encoder_input_ids": x, "encoder_attention_mask": mask}
    else:
        given.pop("attention_mask", None)  # Whisper's encoder takes none.
        inputs = {"encoder_input_ids": (x := given.pop("input_ids"))}
        common_dtype([x], FLOATS)
        check_rank(x, 3, 3)
    if prompts := given.pop("decoder_input_ids", None):
        check_rank(prompts, 2, 2)
        check_shape(context, prompts, x.shape[0], prompts.shape[1])
        context.require_at_least(prompts.shape[1], 1, "the prompt's length and its minimum")
        return inputs, prompts
    if (start := settings.get("decoder_start_token_id", -1)) < 0:
        raise ModelError("it needs the attribute decoder_start_token_id")
    return inputs, build.full(start, I32, [x.shape[0], 1])


def _blocked_type(
    context: InferenceContext, input_ids: Value, scores: Value, *, ngram_size: int
) -> TensorType:
    check_positive(ngram_size=ngram_size)
    common_dtype([input_ids], INDEX_DTYPES)
    for value in (input_ids, scores):
        check_rank(value, 2, 2)
    context.require_equal(input_ids.shape[0], scores.shape[0], "the batch sizes")
    return TensorType(common_dtype([scores], FLOATS), scores.shape)


@operator("microsoft:NGramRepeatBlock", _blocked_type, Trait.FRESH)
def _ngram_repeat_block(input_ids: ndarray, scores: ndarray, *, ngram_size: int) -> ndarray:
    rows, tokens = repeating_tokens(input_ids, ngram_size)
    check_tokens("input_ids", tokens, scores.shape[1])
    blocked = scores.copy()
    blocked[rows, tokens] = -np.inf
    return blocked
