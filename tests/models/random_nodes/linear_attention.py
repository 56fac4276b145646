"""Linear attention, with a tensor's rows as the time steps of one head."""


def add_linear_attention(graph, x):
    if x.rank != 2 or x.shape == (0,):
        return None
    net = graph.net
    steps = net.Unsqueeze(net.Tanh(x.name), [0])
    decay = net.Neg(net.Softplus(steps))
    heads = {"q_num_heads": 1, "kv_num_heads": 1, "update_rule": "gated"}
    result, _ = net.ms_LinearAttention(steps, steps, steps, None, decay, outputs=2, **heads)
    return net.Squeeze(result, [0]), x.shape
