"""The conventions by which onnxruntime's generation operators call GPT-2, T5 and Whisper.

An encoder or `init_decoder` runs once, so its nodes join the graph. Only the decoder is a body.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from emery.base.dim import Size
from emery.base.dtypes import F32, I32, I64
from emery.base.errors import ModelError, UnsupportedOperatorError
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ops.checks import check_rank
from emery.ops.search.building import Call, Decoding
from emery.ops.terms import Term, arange


def decoder_only(
    build: GraphBuilder, ids: Value, mask: Value | None, pad: int, decoder: Any, init_decoder: Any
) -> Decoding:
    """GPT-2's convention. Its subgraphs take positions, a mask, and each layer's stacked caches."""
    is_token = Term(build, ids).equals(pad).op("Not").cast(I32)
    counts = is_token.op("CumSum", build.constant(1))
    # The last column of each is for the first generated token.
    context = [
        build.op("Concat", ((counts - 1) * is_token).value, _last_column(counts), axis=1),
        build.op("Concat", mask or is_token.value, build.full(1, I32, [ids.shape[0], 1]), axis=1),
    ]
    pasts = _past_names(decoder, 3)
    caches = [_empty_cache(build, ids.shape[0], decoder, name) for name in pasts for _ in "kv"]
    first_logits = None
    if init_decoder:
        first_call = Call(build, ids, 0, caches, context)
        first_logits, *caches = _call_gpt("init_decoder", init_decoder, first_call)
    return Decoding(ids, first_logits, caches, context, partial(_call_gpt, "decoder", decoder))


def _last_column(x: Term) -> Value:
    return x.op("Gather", [-1], axis=1).value


def _call_gpt(role: str, subgraph: Any, call: Call) -> list[Value]:
    build, (positions, mask) = call.build, call.context
    new, last = call.tokens.shape[1], build.size(mask.shape[1] - 1)
    indices = arange(build, new) + build.size(call.past)
    clipped = indices.op("Min", last)
    ids = (indices - clipped).cast(I32) + build.op("Gather", positions, clipped.value, axis=1)
    mask = build.op("Gather", mask, arange(build, call.past + new).op("Min", last).value, axis=1)
    arguments = [call.tokens, ids.value, mask]
    halves = [build.op("Unsqueeze", cache, [0]) for cache in call.caches]
    pairs = zip(halves[::2], halves[1::2], strict=True)
    pasts = [build.op("Concat", *pair, axis=0) for pair in pairs]
    logits, *presents = _call_decoder(role, subgraph, call, arguments, pasts)
    if len(presents) != len(pasts):
        raise ModelError(f"its {role} takes {len(pasts)} KV caches, but returns {len(presents)}")
    for present in presents:
        check_rank(present, 5, 5)
    return [logits, *(Term(build, each).select(half).value for each in presents for half in (0, 1))]


def encoder_decoder(
    build: GraphBuilder, inputs: dict[str, Value], prompts: Value, encoder: Any, decoder: Any
) -> Decoding:
    """The convention of T5, BART and Whisper. `inputs` are the encoder's, except for the prompts.

    An encoder that takes the prompts also runs the decoder on them. It returns the logits, the
    hidden states and the self-attention's caches, before the cross-attention's caches.
    """
    optional = [*inputs, "encoder_hidden_states"]
    leading = [name for name in decoder.parameters if name in optional]
    pasts = _past_names(decoder, 1 + len(leading))
    count, takes_prompts = len(pasts) // 2, len(encoder.parameters) > len(inputs)
    if len(pasts) % 4:
        raise ModelError(f"its decoder takes {len(pasts)} KV caches, but each layer needs four")
    results = _call(build, "encoder", encoder, [*inputs.values(), *[prompts][:takes_prompts]])
    if len(results) != (expected := 2 + 2 * count if takes_prompts else count):
        raise ModelError(f"its encoder has {len(results)} outputs, but needs {expected}")
    if takes_prompts:
        first_logits, hidden_states, *caches = results[:-count]
        inputs = {**inputs, "encoder_hidden_states": hidden_states}
    elif "encoder_hidden_states" in leading:
        raise ModelError("its decoder takes encoder_hidden_states, which its encoder lacks")
    else:
        first_logits = None
        caches = [_empty_cache(build, prompts.shape[0], decoder, name) for name in pasts[:count]]

    def call_decoder(call: Call) -> list[Value]:
        arguments, cross = [call.tokens, *call.context[:-count]], call.context[-count:]
        return _call_decoder("decoder", decoder, call, arguments, call.caches, cross)

    context = [*(inputs[name] for name in leading), *results[-count:]]
    token_axes = next(iter(decoder.parameters.values())).axes or ()
    return Decoding(prompts, first_logits, caches, context, call_decoder, token_axes[1:] != (1,))


def _past_names(decoder: Any, start: int) -> list[str]:
    """The names of a decoder's inputs from `start` on that are KV caches."""
    names = list(decoder.parameters)[start:]
    if "past_sequence_length" in names:
        del names[names.index("past_sequence_length") :]
    if not names:
        raise ModelError(f"its decoder must take KV caches after its first {start} inputs")
    return names


def _empty_cache(build: GraphBuilder, batch: Size, decoder: Any, name: str) -> Value:
    match decoder.parameters[name].axes:
        case (*_, int(heads), _, int(head_size)):
            return build.full(0, F32, [batch, heads, 0, head_size])
    raise ModelError(f"its decoder must declare the number and size of the heads of {name!r}")


def _call_decoder(
    role: str,
    subgraph: Any,
    call: Call,
    leading: Sequence[Value],
    pasts: Sequence[Value],
    cross: Sequence[Value] = (),
) -> list[Value]:
    build, (rows, new) = call.build, call.tokens.shape
    trailing = []
    if "past_sequence_length" in subgraph.parameters:
        # It appends within its pasts, so they get just enough room. The search reorders their rows
        # itself, so each row is a batch item of one beam.
        pasts = [build.op("Pad", past, [0, new], None, [-2]) for past in pasts]
        trailing = [build.sizes([call.past])]
        if "cache_indirection" in subgraph.parameters:
            trailing += build.sizes([1]), build.full(0, I64, [rows, 1, call.past + new])
    return _call(build, role, subgraph, [*leading, *pasts, *cross, *trailing])


def _call(build: GraphBuilder, role: str, subgraph: Any, arguments: Sequence[Value]) -> list[Value]:
    """Add a subgraph's nodes, given arguments of any dtypes."""
    dtypes = [declaration.dtype for declaration in subgraph.parameters.values()]
    if len(dtypes) != len(arguments):
        raise ModelError(f"its {role} takes {len(dtypes)} inputs, not {len(arguments)}")
    pairs = zip(arguments, dtypes, strict=True)
    results = subgraph(build, [x if dtype is None else build.cast(x, dtype) for x, dtype in pairs])
    if not results or any(value.boxed for value in results):
        raise UnsupportedOperatorError(f"its {role} must return tensors of known ranks")
    return results
