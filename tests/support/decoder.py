"""A small language model, decomposed as PyTorch's exporter decomposes Llama."""

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support.net import Net, floats

VOCABULARY_SIZE, HEADS, HEAD_SIZE, END = 50, 6, 8, 2**63 - 1
HIDDEN_SIZE = HEADS * HEAD_SIZE


def rms_norm(net, x, axes=(-1,), power=2.0):
    """RMS normalization, without its scale."""
    mean = net.ReduceMean(net.Pow(x, power), axes)
    return net.Mul(x, net.Div(1.0, net.Sqrt(net.Add(mean, 1e-5))))


def apply_rope(net, x, cosines, sines, split=HEAD_SIZE // 2):
    """Rotary position embedding (RoPE)."""
    first, second = net.Slice(x, [0], [split], [3]), net.Slice(x, [split], [END], [3])
    rotated_half = net.Concat(net.Neg(second), first, axis=-1)
    return net.Add(net.Mul(x, cosines), net.Mul(rotated_half, sines))


def repeat_kv_heads(net, x, times):
    """Repeat each KV head `times` times in a row, as GQA does."""
    expanded = net.Expand(net.Unsqueeze(x, [2]), [1, 1, times, 1, 1])
    return net.Reshape(
        expanded, net.Concat(net.Shape(x, end=1), [HEADS], net.Shape(x, start=2), axis=0)
    )


def _attention(net, x, layer, kv_heads, angles, mask, cache_dtype):
    def heads(count, seed):
        projected = net.MatMul(x, floats(HIDDEN_SIZE, count * HEAD_SIZE, seed=seed + 9 * layer) / 5)
        return net.Transpose(net.Reshape(projected, [0, 0, count, HEAD_SIZE]), perm=[0, 2, 1, 3])

    def cached(kind, new):
        past = net.input(
            f"past_key_values.{layer}.{kind}", ["n", kv_heads, "past", HEAD_SIZE], cache_dtype
        )
        cast = net.Cast(new, to=10 if cache_dtype == np.float16 else 1)
        present = net.Concat(past, cast, axis=-2, out=f"present.{layer}.{kind}")
        return repeat_kv_heads(net, net.Cast(present, to=1), HEADS // kv_heads)

    query, key = (
        apply_rope(net, heads(n, seed), *angles) for seed, n in enumerate((HEADS, kv_heads))
    )
    keys, values = cached("key", key), cached("value", heads(kv_heads, 2))
    keys_transposed = net.Mul(net.Transpose(keys, perm=[0, 1, 3, 2]), HEAD_SIZE**-0.25)
    probabilities = net.Softmax(
        net.Add(net.MatMul(net.Mul(query, HEAD_SIZE**-0.25), keys_transposed), mask)
    )
    context = net.MatMul(net.Where(net.IsNaN(probabilities), 0.0, probabilities), values)
    return net.Reshape(net.Transpose(context, perm=[0, 2, 1, 3]), [0, 0, HIDDEN_SIZE])


def decoder(kv_heads=2, layers=2, cache_dtype=np.float32):
    """The model, with the inputs and outputs of optimum's exports."""
    net = Net()
    ids, positions = (
        net.input(name, ["n", "new"], np.int64) for name in ("input_ids", "position_ids")
    )
    allowed = net.Cast(net.input("attention_mask", ["n", "past + new"], np.int64), to=9)
    frequencies = np.tile(0.3 ** np.arange(HEAD_SIZE // 2, dtype=np.float32), 2)
    phases = net.Mul(net.Unsqueeze(net.Cast(positions, to=1), [1, 3]), frequencies)
    angles = net.Cos(phases), net.Sin(phases)
    keys = net.Range(0, net.Squeeze(net.Shape(allowed, start=1)), 1)
    is_earlier = net.LessOrEqual(keys, net.Unsqueeze(positions, [1, 3]))
    mask = net.Where(net.And(is_earlier, net.Unsqueeze(allowed, [1, 2])), 0.0, -np.inf)
    x = net.Gather(floats(VOCABULARY_SIZE, HIDDEN_SIZE), ids, name="embedding")
    for layer in range(layers):
        normalized = net.Mul(rms_norm(net, x), floats(HIDDEN_SIZE, seed=layer))
        attention = _attention(net, normalized, layer, kv_heads, angles, mask, cache_dtype)
        x = net.Add(x, net.MatMul(attention, floats(HIDDEN_SIZE, HIDDEN_SIZE, seed=layer) / 5))
    logits = net.MatMul(rms_norm(net, x), floats(HIDDEN_SIZE, VOCABULARY_SIZE) / 3, out="logits")
    presents = (f"present.{layer}.{kind}" for layer in range(layers) for kind in ("key", "value"))
    return net.model(logits, *presents)


def token_feeds(start, end, batch=1):
    """The feeds, apart from the KV caches, for the positions from `start` to `end`."""
    positions = np.tile(np.arange(start, end), (batch, 1))
    return {
        "input_ids": (7 * positions + np.arange(batch)[:, None]) % VOCABULARY_SIZE,
        "position_ids": positions,
        "attention_mask": np.ones((batch, end), np.int64),
    }


class ReferenceDecoder:
    """Runs a decoder in an onnxruntime session, feeding each call's KV caches to the next."""

    def __init__(self, session):
        self.session, self.cache = session, None
        self.pasts = [item for item in session.get_inputs() if item.name.startswith("past")]

    def run(self, feeds):
        batch, dtype = len(feeds["input_ids"]), "f2" if "16" in self.pasts[0].type else "f4"
        empty = [np.zeros((batch, p.shape[1], 0, p.shape[3]), dtype) for p in self.pasts]
        pasts = dict(zip((item.name for item in self.pasts), self.cache or empty, strict=True))
        logits, *self.cache = self.session.run(None, feeds | pasts)
        return logits


def write_tokenizer(folder, words):
    """Write a `tokenizer.json` with one token for each word."""
    tokenizer = Tokenizer(
        models.WordLevel({word: index for index, word in enumerate(words)}, words[0])
    )
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.save(str(folder / "tokenizer.json"))
