"""`torch.compile(backend="emery")` gives eager PyTorch's results."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn, randn
from torch.nn import functional

import emery
from emery.api.model import supplier_of
from tests.pytorch.support import assert_same, check_calls, on_emery


def test_new_sizes_compile_nothing(work):
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.head = nn.Embedding(20, 16), nn.Linear(16, 3)
            self.layer = nn.TransformerEncoderLayer(16, 2, 24, batch_first=True)
            self.attention = nn.MultiheadAttention(16, 2, batch_first=True)

        def forward(self, tokens):
            x = self.layer(self.table(tokens), src_key_padding_mask=tokens == 0)
            future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
            x, weights = self.attention(x, x, x, attn_mask=future)
            return self.head(x), weights

    calls = [(torch.arange(b * n).view(b, n) % 20,) for b, n in [(2, 5), (3, 3), (7, 40), (2, 2)]]
    with torch.inference_mode():
        check_calls(Tagger().eval(), *calls, dynamic=True)
    assert work == {"conversions": 1, "compilations": 1, "runs": 4}
    assert len(work.models[0].inputs) == 2  # The tokens, and the table.


def test_tensors_are_not_copied(work, monkeypatch):
    network = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True)).eval()
    network.to(memory_format=torch.channels_last)
    x = randn(2, 3, 9, 7).to(memory_format=torch.channels_last)
    compiled, seen = check_calls(network, (x,)), []
    (model,) = work.models
    monkeypatch.setattr(model, "run", lambda feeds, run=model.run: _record(seen, feeds, run(feeds)))
    y = compiled(x)
    assert [array.ctypes.data for array in seen] == [x.data_ptr(), y.data_ptr()]
    assert [step.name for step in model.steps] == ["Conv+Relu"]
    x.resize_(10_000)  # `Tensor.numpy` would have forbidden this.


def _record(seen, feeds, results):
    seen += *feeds.values(), *results.values()
    return results


def test_dtypes_and_layouts(work):
    dtypes = torch.bfloat16, torch.float16, torch.float64, torch.int8, torch.uint8, torch.int32
    tensors = [torch.arange(6).view(2, 3).to(dtype) for dtype in dtypes]
    tensors += randn(4, 6)[1:, ::2], randn(2, 3, 4).permute(1, 2, 0), randn(3).expand(2, 3)
    tensors += torch.tensor(2.5), randn(0, 3)
    check_calls(lambda flags, *xs: (~flags, [x + x for x in xs]), (randn(5) > 0, *tensors))
    assert work["runs"] == 1


def test_results_share_memory_as_in_pytorch(work):
    def views(x):
        y = x * 2
        left, right = y.chunk(2, 1)
        y.relu_()
        return x[1:], x.t(), left, right, y.t(), x.clone(), x + 1, x + 1, torch.ones(2)

    compiled = on_emery(views, dynamic=True)
    for rows, columns in (3, 4), (5, 6), (5, 6):
        outcomes = []
        for function in compiled, views:
            x = torch.arange(-9.0, (rows + 1) * columns - 9).view(-1, columns)[1:]
            results = function(x)
            for result in results:
                result += 1
            outcomes.append((x, results))
        assert_same(*outcomes)
    assert work["runs"] == 3


def test_numbers_in_and_out(work):
    def function(x, count, scale):
        return x[:count] * scale, x.shape[0] * 2 + count, scale * 3

    calls = [(randn(9), 3, 0.1), (randn(8), 4, 0.2), (randn(7), 2, 0.3), (randn(7), -2, 0.4)]
    check_calls(function, *calls, dynamic=True)
    # The first, then one with the float as an input, and one for a negative count.
    assert (work["conversions"], work["runs"]) == (3, 4)


def test_sizes_that_only_the_exporter_specializes_on(work):
    calls = [(randn(2, 3, size),) for size in (8, 10, 8)]
    check_calls(lambda x: functional.adaptive_avg_pool1d(x, 4), *calls, dynamic=True)
    assert work["runs"] == 3


def test_operators_that_the_exporter_gets_wrong():
    def function(x, mask):
        masks = mask, torch.where(mask, 0, -torch.inf)
        attended = [functional.scaled_dot_product_attention(x, x, x, attn_mask=m) for m in masks]
        return attended, functional.logsigmoid(x * 200)

    check_calls(function, (randn(1, 1, 4, 8), torch.ones(4, 4, dtype=torch.bool).tril(-1)))


def test_graph_breaks_and_autocast(work):
    linear = nn.Linear(8, 8)

    @torch.no_grad()
    def function(x):
        y = linear(x) + linear.bias.data
        return linear(y) if y.abs().sum() > 0 else y

    with torch.enable_grad(), torch.autocast("cpu"):
        check_calls(function, (randn(3, 8),), tolerance=2e-2)
    assert work["runs"] == 2


def test_data_dependent_sizes_and_branches(work):
    def function(x):
        return x[x > 0], torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    check_calls(function, (randn(9) + 1,), (randn(9) - 1,), fullgraph=True)
    assert (work["conversions"], work["runs"]) == (1, 2)


def test_threads_and_precision(work):
    linear, x, threads = nn.Linear(64, 64), randn(8, 64), torch.get_num_threads()
    compiled = on_emery(linear, options={"precision": "int8"})
    try:
        for count in 1, 3:
            torch.set_num_threads(count)
            assert_same(compiled(x), linear(x), 3e-2)
    finally:
        torch.set_num_threads(threads)
    options = [supplier_of(model).options for model in work.models]
    assert [(item.threads, item.precision) for item in options] == [(1, "int8"), (3, "int8")]


def test_calls_from_many_threads(work):
    linear = nn.Linear(8, 8).requires_grad_(False)
    compiled, inputs = on_emery(linear), list(randn(40, 3, 8))
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(compiled, inputs)), list(map(linear, inputs)))
    assert work["runs"] == 40


@pytest.mark.parametrize("options", [{"precision": "f8"}, {"presicion": "f32"}, {"freezing": "no"}])
def test_bad_options(options):
    with pytest.raises(Exception, match=next(iter(options))) as raised:
        on_emery(torch.nn.ReLU(), options=options)(randn(2))
    assert isinstance(raised.value.inner_exception, emery.BackendError)
