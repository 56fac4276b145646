"""Lookups, text features, f64 products and SVMs."""

import numpy as np

from tests.support.text import tokenize, vectorize

MADE_BY_PASSES = ("Lookup", "FindTokens", "CountNGrams", "CoupleProbabilities")


def _input_as_integers(graph):
    """The graph's input, which is exact in every engine, as rows of integers from -2 to 2."""
    net, x = graph.net, graph.tensors[0]
    integers = net.Cast(net.Clip(net.Mul(x.name, 2.0), -2.0, 2.0), to=7)
    return net.Flatten(integers), int(np.prod(x.shape))


def add_label_encoder(graph, _):
    ids, width = _input_as_integers(graph)
    values = graph.weights(3)
    return graph.net.ml_LabelEncoder(ids, keys_int64s=[2, -1, 0], values_floats=values), (width,)


def add_text_features(graph, _):
    net, (ids, _) = graph.net, _input_as_integers(graph)
    texts = np.array(["a b a", "é b", "b", "a a a b c", "c, a"], object)
    tokens = tokenize(net, net.Gather(texts, net.Gather(ids, 0, axis=1)), tokenexp=r"\S+")
    counts = vectorize(net, tokens, [[["a"], ["é"], ["b"]], [["a", "b"], ["a", "a"]]])
    features, width = net.ml_Normalizer(counts, norm="L2"), graph.size()
    return net.MatMul(features, graph.weights(5, width)), (width,)


def add_f64_product(graph, x):
    if not x.shape:
        return None
    net, k, n = graph.net, x.shape[-1], graph.size()
    matrix = graph.weights(k, n, scale=k**-0.5).astype(np.float64)
    return net.Cast(net.MatMul(net.Cast(x.name, to=11), matrix), to=1), (*x.shape[:-1], n)


def add_svm_probabilities(graph, x):
    """Add an SVM whose probabilities vary so little that coupling always takes the same steps."""
    if x.rank != 2:
        return None
    _, probabilities = graph.net.ml_SVMClassifier(
        graph.net.Tanh(x.name),
        classlabels_ints=[0, 1],
        coefficients=[0.1, -0.1],
        kernel_params=[0.1, 0.0, 3.0],
        kernel_type="RBF",
        prob_a=[-0.01],
        prob_b=[2.0],
        rho=[0.0],
        support_vectors=graph.weights(2 * x.shape[0]),
        vectors_per_class=[1, 1],
        outputs=2,
    )
    return probabilities, (2,)
