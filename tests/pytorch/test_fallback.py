"""What Emery cannot run is left to PyTorch, with one warning that says why."""

import copy

import pytest
import torch
from torch import nn, randn

from tests.pytorch.support import assert_same, on_emery


def test_gradients_flow_through_every_graph_and_size():
    class Broken(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            torch._dynamo.graph_break()
            return y.sin()

    original = Broken(4, 4)
    compiled = on_emery(twin := copy.deepcopy(original))
    with torch.enable_grad(), pytest.warns(UserWarning, match="needs gradients") as caught:
        for x in randn(2, 4), randn(3, 4), randn(3, 4):
            (compiled(x).sum() + original(x).sum()).backward()
    assert sum("Emery" in str(item.message) for item in caught) == 1
    assert_same(twin.weight.grad, original.weight.grad)


def _write_through_data(x):
    x.data.mul_(2)
    return x + 1


def _leave_gradients_on(x):
    torch.set_grad_enabled(True)
    return x + 1


def _assert_finite(x):
    torch._assert_async(x.isfinite().all())
    return x + 1


CASES = {
    "input": (lambda x: x.add_(1) * 2, "changes an input"),
    "data": (_write_through_data, "changes an input"),
    "buffer": (nn.BatchNorm1d(3), "training mode"),
    "dropout": (nn.Dropout(), "random numbers"),
    "noise": (lambda x: x + torch.randn_like(x), "random numbers"),
    "operator": (lambda x: torch.linalg.eigvalsh(x @ x.t()), "linalg_eigh"),
    "complex": (torch.fft.rfft, "complex64"),
    "f64": (lambda x: x.double() * 0.1, "f64 constants"),
    "argument": (lambda x: nn.functional.avg_pool2d(x[None], 2, divisor_override=1), "divisor"),
    "mean": (lambda x: x.scatter_reduce(0, (x > 0).long(), x, "mean"), "take the mean"),
    "empty": (lambda x: x[:0].mean(0).nan_to_num(7), "averages an empty"),
    "strides": (lambda x: x.as_strided((2, 2), (1, 2)) + 1, "as_strided"),
    "assertion": (_assert_finite, "assertion"),
    "mode": (_leave_gradients_on, "turns gradients on"),
}


@pytest.mark.parametrize("name", CASES)
def test_same_results_and_effects(name):
    function, reason = CASES[name]

    def outcome(wrap):
        torch.manual_seed(1)
        x, own = randn(4, 3), copy.deepcopy(function)
        wrapped, results = wrap(own), []
        for _ in range(2):
            with torch.no_grad():
                results += wrapped(x), torch.is_grad_enabled()
        return results, x, list(own.buffers()) if isinstance(own, nn.Module) else []

    with pytest.warns(UserWarning, match=reason) as caught:
        actual = outcome(on_emery)
    assert sum("Emery" in str(item.message) for item in caught) == 1
    assert_same(actual, outcome(lambda original: original), tolerance=0)


def test_a_view_of_arguments_that_share_memory_only_at_first():
    compiled = on_emery(lambda x, y: (x[1:], x + y))
    with pytest.warns(UserWarning, match="share memory"):
        for x, y in randn(2, 3), (randn(3), randn(3)):
            assert_same(compiled(x, y), (x[1:], x + y))


def test_another_device():
    with pytest.warns(UserWarning, match="device 'meta'"):
        assert on_emery(nn.ReLU())(torch.empty(3, device="meta")).is_meta


def test_bad_data_gets_pytorchs_error_and_spoils_nothing(work):
    table = nn.Embedding(5, 3)
    compiled = on_emery(table)
    for index in 5, -1:
        with pytest.raises(IndexError):
            compiled(torch.tensor([0, index]))
    assert_same(compiled(torch.tensor([0, 4])), table.weight[[0, 4]])
    assert work["runs"] == 1
