"""Build text pipelines, and tokenize with RE2 alone."""

import itertools

import numpy as np
import re2

TEXTS = np.array(
    [
        "the cat, the other cat; the end.",
        "an été in 東京 𝒳 x",
        "",
        "  ",
        "nul\0inside \0 and at the end\0",
        "Mixed Case_9 a1 abcdefgh abcdefghi abcdefghijklmnopq",
        "line\nbreak\ttab # a-b ]^\\",
    ],
    object,
)


def tokenize(net, x, **attributes):
    return net.ms_Tokenizer(x, **{"mark": 0, "mincharnum": 1, "pad_value": "#"} | attributes)


def vectorize(net, tokens, grams, **attributes):
    """Add a TfIdfVectorizer. `grams` lists the n-grams of each length, from 1 up."""
    pool = [token for group in grams for gram in group for token in gram]
    sizes = (n * len(group) for n, group in enumerate(grams[:-1], 1))
    return net.TfIdfVectorizer(
        tokens,
        max_gram_length=len(grams),
        ngram_counts=list(itertools.accumulate(sizes, initial=0)),
        ngram_indexes=list(range(sum(map(len, grams)))),
        **{"pool_strings" if isinstance(pool[0], str) else "pool_int64s": pool},
        **{"mode": "TF", "min_gram_length": 1, "max_skip_count": 0} | attributes,
    )


def re2_tokens(text, tokenexp="", separators=(), mincharnum=1, **_):
    tokenexp = "(?s)." if tokenexp == "." else tokenexp
    tokens = re2.findall(tokenexp, text) if tokenexp else re2.split("|".join(separators), text)
    return [token for token in tokens if len(token) >= mincharnum]


def numpy_steps(model):
    return [step.name for step in model.steps if step.executor != "native"]
