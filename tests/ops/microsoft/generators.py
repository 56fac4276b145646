"""Tiny seeded decoders in the conventions of onnxruntime's generation operators."""

import numpy as np
from onnx import TensorProto, helper

from tests.support.net import Net, floats

HEADS, HEAD_SIZE, WIDTH, LAYERS, MELS, FRAMES = 2, 4, 8, 2, 3, 5
VOCAB, PAD, EOS, START = 12, 0, 3, 4
WHISPER_VOCAB, FIRST_TIMESTAMP = 70, 10
WHISPER_TOKENS = {
    "translate_token_id": 5,
    "transcribe_token_id": 6,
    "start_of_lm_token_id": 7,
    "no_speech_token_id": 8,
    "no_timestamps_token_id": 9,
    "beginning_timestamp_token_id": FIRST_TIMESTAMP,
}

_MASKS = "vocab_mask prefix_vocab_mask attention_mask"
_GREEDY = f"input_ids max_length min_length repetition_penalty {_MASKS}"
_BEAMS = (
    "input_ids max_length min_length num_beams num_return_sequences length_penalty "
    f"repetition_penalty {_MASKS} decoder_input_ids logits_processor"
)
INPUTS = {
    "GreedySearch": _GREEDY,
    "Sampling": f"{_GREEDY} presence_mask seed",
    "BeamSearch": _BEAMS,
    "WhisperBeamSearch": f"{_BEAMS} cross_qk_layer_head extra_decoding_ids temperature",
}
_BEAM_OUTPUTS = ["sequences", "sequences_scores", "scores", "cross_qk", "no_speech_probs"]
_CACHE = ["rows", HEADS, "past", HEAD_SIZE]
_CROSS = ["rows", HEADS, "source", HEAD_SIZE]


class _Layers(Net):
    """A subgraph. The weights that have one seed are equal in all subgraphs."""

    def __init__(self, label, vocab=VOCAB):
        super().__init__(17, label)
        self.vocab, self.outputs = vocab, []

    def embed(self, ids, seed=1):
        """The table of the decoder's tokens is the outer graph's."""
        return self.Gather("table" if seed == 1 else floats(80, WIDTH, seed=seed), ids)

    def heads(self, x, seed):
        projected = self.MatMul(x, floats(WIDTH, WIDTH, seed=seed) / 2)
        return self.Transpose(self.Reshape(projected, [0, 0, HEADS, HEAD_SIZE]), perm=[0, 2, 1, 3])

    def attend(self, x, keys, values, bias, seed):
        """Return the new hidden states, and the attention's scores."""
        scores = self.MatMul(self.heads(x, seed), self.Transpose(keys, perm=[0, 1, 3, 2]))
        mixed = self.MatMul(self.Softmax(self.Add(scores, bias) if bias else scores), values)
        merged = self.Reshape(self.Transpose(mixed, perm=[0, 2, 1, 3]), [0, 0, WIDTH])
        return self.Tanh(self.Add(x, merged)), scores

    def bias(self, mask):
        return self.Unsqueeze(self.Mul(self.Sub(self.Cast(mask, to=1), 1.0), 1e4), [1, 2])

    def logits(self, x):
        bias = np.where(np.arange(self.vocab) < FIRST_TIMESTAMP, 0, -3 * (self.vocab > VOCAB))
        bias[EOS] = 1
        y = self.MatMul(x, floats(WIDTH, self.vocab, seed=2))
        self.output("logits", self.Add(y, np.float32(bias)), ["rows", "new", self.vocab])

    def output(self, name, value, shape):
        shape = [n if isinstance(n, int) else None for n in shape]
        self.outputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
        self.Identity(value, out=name)

    def cache_outputs(self, kind, caches):
        for name, cache in zip(_cache_names("present", kind), caches, strict=True):
            self.output(name, cache, _CACHE)

    def finish(self):
        return helper.make_graph(self.nodes, "g", self.inputs, self.outputs, self.initializers)

    def attend_in_buffers(self, x, layer, pasts, shared):
        """The self-attention of `decode`, as the converters write it for GPUs."""
        seeds = 20 + layer, 10 + 2 * layer, 11 + 2 * layer
        qkv = (self.MatMul(x, floats(WIDTH, WIDTH, seed=seed) / 2) for seed in seeds)
        options = {"num_heads": HEADS, "scale": 1.0, "past_present_share_buffer": 1, "outputs": 3}
        y, *own = self.ms_DecoderMaskedMultiHeadAttention(
            *qkv, None, None, *pasts, *shared, **options
        )
        return self.Tanh(self.Add(x, y)), own

    def decode(self, ids, pasts, cross, bias, shared=()):
        """Add the logits. Return the self-attention's caches and the cross-attention's scores."""
        x, presents, all_scores = self.embed(ids), [], []
        for layer in range(LAYERS):
            own_pasts = pasts[2 * layer : 2 * layer + 2]
            if shared:
                x, own = self.attend_in_buffers(x, layer, own_pasts, shared)
            else:
                own = [self.heads(x, 10 + 2 * layer + i) for i in range(2)]
                if pasts:
                    own = [self.Concat(*pair, axis=2) for pair in zip(own_pasts, own, strict=True)]
                x, _ = self.attend(x, *own, None, 20 + layer)
            x, scores = self.attend(x, *cross[2 * layer : 2 * layer + 2], bias, 30 + layer)
            presents += own
            all_scores.append(scores)
        self.logits(x)
        return presents, all_scores


def _cache_names(tense, kind):
    return [f"{tense}_{half}_{kind}_{n}" for n in range(LAYERS) for half in ("key", "value")]


def gpt_decoder(attention="fused", label="d", vocab=VOCAB):
    """`attention` is "fused", or else the operator that takes the keys and values from a past."""
    net = _Layers(label, vocab)
    ids, positions = (
        net.input(x, ["rows", "new"], np.int32) for x in ("input_ids", "position_ids")
    )
    mask = net.input("attention_mask", ["rows", "total"], np.int32)
    x, presents = net.Add(net.embed(ids), net.embed(positions, seed=3)), []
    for layer in range(LAYERS):
        past = net.input(f"past_{layer}", [2, *_CACHE])
        if attention == "fused":
            weights = floats(WIDTH, 3 * WIDTH, seed=layer) / 2, floats(3 * WIDTH)
            options = {"num_heads": HEADS, "unidirectional": 1, "outputs": 2}
            y, present = net.ms_Attention(x, *weights, mask, past, **options)
            x = net.Tanh(net.Add(x, y))
        else:
            if attention == "Split":
                halves = [net.Squeeze(half, [0]) for half in net.Split(past, outputs=2)]
            else:
                halves = [net.Gather(past, i) for i in range(2)]
            own = [net.Concat(halves[i], net.heads(x, 2 * layer + i), axis=-2) for i in range(2)]
            x, _ = net.attend(x, *own, net.bias(mask), 20 + layer)
            present = net.Concat(*(net.Unsqueeze(half, [0]) for half in own), axis=0)
        presents.append(present)
    net.logits(x)
    for layer, present in enumerate(presents):
        net.output(f"present_{layer}", present, [2, *_CACHE])
    return net.finish()


def encoder(is_whisper, runs_decoder=True):
    net = _Layers("e", WHISPER_VOCAB if is_whisper else VOCAB)
    if is_whisper:
        features = net.input("encoder_input_ids", ["rows", MELS, FRAMES])
        x, bias = net.MatMul(net.Transpose(features, perm=[0, 2, 1]), floats(MELS, WIDTH)), None
    else:
        x = net.embed(net.input("encoder_input_ids", ["rows", "source"], np.int32), seed=4)
        bias = net.bias(net.input("encoder_attention_mask", ["rows", "source"], np.int32))
    cross = [net.heads(x, 40 + i) for i in range(2 * LAYERS)]
    if runs_decoder:
        prompts = net.input("decoder_input_ids", ["rows", "new"], np.int32)
        presents, _ = net.decode(prompts, [], cross, bias)
        net.output("encoder_hidden_states", x, ["rows", "source", WIDTH])
        net.cache_outputs("self", presents)
    net.cache_outputs("cross", cross)
    return net.finish()


def decoder(is_whisper, extra=""):
    """`extra` is an optional input, "sequences" for all the tokens, "shared" or "cross_qk"."""
    net = _Layers("d", WHISPER_VOCAB if is_whisper else VOCAB)
    ids = net.input("input_ids", ["rows", "length" if extra == "sequences" else 1], np.int32)
    if extra == "sequences":
        ids = net.ReduceMax(net.Slice(ids, [-2], [99], [1]), axes=[1])
    if extra == "encoder_input_ids":
        ids = net.Max(ids, net.Slice(net.input(extra, ["rows", "source"], np.int32), [0], [1], [1]))
    bias = None
    if not is_whisper:
        bias = net.bias(net.input("encoder_attention_mask", ["rows", "source"], np.int32))
    if extra == "encoder_hidden_states":
        net.input(extra, ["rows", "source", WIDTH])
    pasts = [net.input(name, _CACHE) for name in _cache_names("past", "self")]
    cross = [net.input(name, _CROSS) for name in _cache_names("past", "cross")]
    shapes = {"past_sequence_length": [1], "beam_width": [1], "cache_indirection": [None] * 3}
    shared = [net.input(*item, np.int32) for item in shapes.items() if extra == "shared"]
    presents, all_scores = net.decode(ids, pasts, cross, bias, shared)
    net.cache_outputs("self", presents)
    for layer, scores in enumerate(all_scores if extra == "cross_qk" else ()):
        net.output(f"output_cross_qk_{layer}", scores, ["rows", HEADS, 1, FRAMES])
    return net.finish()


def subgraphs(kind):
    """The attributes for a kind of model, such as "gpt", "gpt+init" or "t5+sequences"."""
    family, _, extra = kind.partition("+")
    if family == "gpt":
        if extra == "init":
            return {"decoder": gpt_decoder(), "init_decoder": gpt_decoder("Gather", "i")}
        return {"decoder": gpt_decoder(extra or "fused")}
    is_whisper = family == "whisper"
    return {
        "model_type": 1 + is_whisper,
        "decoder_start_token_id": START,
        "encoder": encoder(is_whisper, runs_decoder=extra != "cross_only"),
        "decoder": decoder(is_whisper, extra),
    }


def as_feeds(**values):
    """Convert numbers and lists to i32 or f32 arrays of at least one axis, and drop each None."""
    arrays = {name: np.atleast_1d(x) for name, x in values.items() if x is not None}
    return {name: x.astype("f4" if x.dtype.kind == "f" else "i4") for name, x in arrays.items()}


def search_model(op_type, kind, feeds, outputs=("sequences",), constant=(), **attributes):
    """A model of one search, which takes those `feeds` that are not `constant`."""
    net = Net(17)
    net.constant(floats(80, WIDTH, seed=1), "table")
    for name, x in feeds.items():
        if name in constant:
            net.constant(x, name)
        else:
            net.input(name, [None] * x.ndim, x.dtype)
    all_outputs = ["sequences", "filtered_logits"] if op_type == "Sampling" else _BEAM_OUTPUTS
    names = [
        [name if name in present else "" for name in listed[: max(map(listed.index, present)) + 1]]
        for listed, present in ((INPUTS[op_type].split(), feeds), (all_outputs, outputs))
    ]
    defaults = {"eos_token_id": EOS, "pad_token_id": PAD, **subgraphs(kind)}
    if op_type == "WhisperBeamSearch":
        defaults |= WHISPER_TOKENS
    net.nodes.append(
        helper.make_node(op_type, *names, "search", domain="com.microsoft", **defaults | attributes)
    )
    return net.model(*outputs)


def prompts(kind, batch, length=4, padding=None, seed=0):
    """The first input of a model. Every other row has `padding` on the "left" or the "right"."""
    if kind.startswith("whisper"):
        return floats(batch, MELS, FRAMES, seed=seed)
    ids = np.random.default_rng(seed).integers(1, VOCAB, (batch, length))
    if padding:
        ids[::2, slice(length // 2) if padding == "left" else slice(-(-length // 2), None)] = PAD
    return ids


def random_mask(*shape, seed=0):
    return (np.random.default_rng([seed, *shape]).random(shape) < 0.8).astype(np.int32)
