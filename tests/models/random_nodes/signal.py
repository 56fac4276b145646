"""Nodes for the less common elementwise functions, the random operators and Fourier transforms."""

NOT_IN_ONNXRUNTIME = ("Log1p",)
# onnxruntime only approximates Probit, so it has a test of its own.
MADE_BY_PASSES = ("Probit",)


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
