"""Published models agree with eager PyTorch, at several sizes."""

import pytest
import torch

from tests.pytorch.support import check_calls, on_emery

pytestmark = pytest.mark.real_models


def test_resnet50(work):
    from benchmarks.pytorch import resnet50

    calls = [(torch.randn(batch, 3, 224, 224),) for batch in (2, 3, 4)]
    check_calls(resnet50()[0], *calls, tolerance=1e-4)
    assert (work["compilations"], work["runs"]) == (2, 3)  # Dynamo's first graph is static.


def test_minilm(work):
    from benchmarks.pytorch import minilm

    calls = []
    for batch, length in (2, 16), (3, 128), (9, 7):
        mask = torch.arange(length) < torch.randint(2, length, (batch, 1))
        calls.append((torch.randint(1000, 20000, (batch, length)), mask.long()))
    check_calls(minilm(1)[0], *calls, tolerance=1e-4, dynamic=True)
    assert (work["compilations"], work["runs"]) == (1, 3)


def test_gpt2_generates_the_same_tokens(work):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    prompt = torch.tensor([[33, 961, 318, 925, 286]])
    settings = {"min_new_tokens": 20, "max_new_tokens": 20, "pad_token_id": 0}
    expected = model.generate(prompt, **settings)
    model.forward = on_emery(model.forward)
    assert model.generate(prompt, **settings).tolist() == expected.tolist()
    assert (work["compilations"], work["runs"]) == (3, 20)
    assert "Softmax" not in [step.name for step in work.models[-1].steps]  # It is in attention.
