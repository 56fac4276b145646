"""Nodes for the less common elementwise functions, the random operators and Fourier transforms."""

import math

import numpy as np

NOT_IN_ONNXRUNTIME = ("Log1p", "Bernoulli", "Multinomial", "RandomNormalLike", "RandomUniformLike")
# onnxruntime only approximates Probit, and only TensorFlow makes RandomBits. Both have exact tests.
MADE_BY_PASSES = ("Probit", "RandomBits")


def add_inverse_hyperbolic(graph, x):
    net, kind = graph.net, graph.random.choice(["Asinh", "Acosh", "Atanh", "Log1p"])
    inside = graph.squash(x.name)
    return getattr(net, kind)(net.Add(inside, 1.0) if kind == "Acosh" else inside), x.shape


def add_f64_function(graph, x):
    net, kind = graph.net, graph.random.choice(["Exp", "Log", "Sqrt", "Tanh", "Sigmoid", "Sin"])
    return net.Cast(getattr(net, kind)(net.Cast(graph.squash(x.name), to=11)), to=1), x.shape


def add_remainder(graph, _):
    x = graph.tensors[0]  # The function is discontinuous, and only the input is exact.
    return graph.net.Mod(x.name, 0.3, fmod=1), x.shape


def add_dft(graph, x):
    net, axis = graph.net, graph.axis(x)
    # onnxruntime loses accuracy in a longer transform.
    length = graph.random.choice([min(x.shape[axis - 1], 128), graph.size(), 67])
    options = graph.random.choice([{}, {"onesided": 1}, {"inverse": 1}])
    spectrum = net.DFT(net.Unsqueeze(x.name, [-1]), length, axis, **options)
    part = net.Gather(spectrum, graph.random.randrange(2), axis=-1)
    bins = length // 2 + 1 if "onesided" in options else length
    return net.Mul(part, 0.1), graph.shape_with(x, axis, bins)


def add_stft(graph, x):
    if x.rank != 2:
        return None
    length, step = graph.random.randint(1, x.shape[0]), graph.random.randint(1, 4)
    window = graph.weights(length, scale=0.1)
    y = graph.net.STFT(graph.net.Unsqueeze(x.name, [-1]), step, window, length)
    return y, ((x.shape[0] - length) // step + 1, length // 2 + 1, 2)


def add_certain_draw(graph, x):
    """Add a random operator that has only one possible result, so that all engines agree."""
    net, first = graph.net, graph.tensors[0]
    match graph.random.randrange(5):
        case 0:
            return net.Add(x.name, net.RandomNormalLike(x.name, mean=0.5, scale=1e-30)), x.shape
        case 1:
            return net.Add(x.name, net.RandomUniformLike(x.name, low=0.5, high=0.5)), x.shape
        case 2:
            return net.Dropout(x.name, 0.0, np.array(True)), x.shape
        case 3:
            return net.Bernoulli(net.Cast(net.Less(first.name, 0.0), to=1)), first.shape
    size = math.prod(first.shape)
    logits = np.where(np.arange(size) == size // 2, 0, -1e4).astype(np.float32)
    classes = net.Multinomial(net.Add(net.Flatten(first.name), logits), sample_size=3)
    return net.Cast(classes, to=1), (3,)
