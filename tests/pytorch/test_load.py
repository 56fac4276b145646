"""`emery.load` takes PyTorch's exported programs."""

import pickle
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn, randn
from torch.export import Dim, export

import emery
from tests.pytorch.support import assert_same
from tests.support.process import ROOT, run_python


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.lstm = nn.Embedding(50, 8), nn.LSTM(8, 8, batch_first=True)
        self.head = nn.Linear(8, 50)
        self.head.weight = self.table.weight
        self.register_buffer("shift", randn(50, 2, dtype=torch.bfloat16)[:, 0], persistent=False)

    def forward(self, tokens, mask):
        scores = self.head(self.lstm(self.table(tokens))[0]) * mask[..., None] + self.shift
        return scores, scores


def example(batch):
    return torch.randint(50, (batch, 5)), randn(batch, 5) > 0


def check(model, module, *inputs):
    results = model(*(tensor.numpy() for tensor in inputs))
    assert_same(list(map(torch.from_numpy, results)), list(module(*inputs)))


def test_an_exported_program_is_like_any_model(tmp_path):
    module = Tagger().eval()
    model = emery.load(export(module, example(2), dynamic_shapes=[{0: Dim("batch")}] * 2))
    described = [(item.name, *map(str, item.shape)) for item in model.inputs]
    assert described == [("tokens", "batch", "5"), ("mask", "batch", "5")]
    model.save(saved := tmp_path / "tagger.emery")
    for each in model, emery.load(saved), pickle.loads(pickle.dumps(model)):
        check(each, module, *example(7))

    (tmp_path / "pickle").write_bytes(pickle.dumps(model))
    script = "import pickle; pickle.load(open(sys.argv[1], 'rb')); print('torch' in sys.modules)"
    assert run_python(script, tmp_path / "pickle") == "False"
    command = [sys.executable, "-m", "emery", "export", saved, "--name", "tagger", "-o", tmp_path]
    subprocess.run(command, check=True)
    assert (tmp_path / "tagger.h").exists()


def test_an_onnx_program_is_left_as_it_is_and_its_weights_are_borrowed(tmp_path):
    linear, x = nn.Linear(64, 200).eval(), randn(3, 64)
    names = {"input_names": ["x"], "output_names": ["y"], "dynamic_shapes": [{0: "rows"}]}
    program = torch.onnx.export(linear, (x,), verbose=False, **names)
    before, expected = program.model_proto, linear(x)
    model = emery.load(program)
    assert program.model_proto == before
    assert str(model.inputs[0].shape[0]) == "rows"

    linear.weight.data[5, 5] += 1
    assert_same(torch.from_numpy(model.run({"x": x.numpy()})["y"]), expected)
    for use in (
        pickle.dumps,
        lambda m: m.save(tmp_path / "m.emery"),
        lambda m: m.bind({"x": (1, 64)}),
    ):
        with pytest.raises(emery.ModelError, match="has changed since it was loaded"):
            use(model)


def test_weights_past_2_gb():
    # Pages that are only read take no memory.
    table = nn.Embedding.from_pretrained(torch.from_numpy(np.zeros((2**19 + 9, 1024), np.float32)))
    table.weight[-1] = 3
    model = emery.load(export(table, (rows := torch.tensor([0, 2**19 + 8]),)))
    assert model(rows.numpy()).mean(1).tolist() == [0, 3]


class Eigenvalues(nn.Module):
    def forward(self, x):
        return torch.linalg.eigvalsh(x)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda x: nn.ReLU(), emery.ModelError, r"torch\.export\.export\(.*torch\.compile\("),
        (lambda x: export(nn.BatchNorm1d(3), (x,)), emery.ModelError, "'running_mean'.*eval"),
        (lambda x: export(Eigenvalues(), (x,)), emery.UnsupportedOperatorError, "linalg_eigh"),
        (
            lambda x: export(nn.AvgPool2d(2, divisor_override=1), (x[None],)),
            emery.UnsupportedOperatorError,
            "divisor_override",
        ),
        (
            lambda x: export(nn.Linear(3, 3, device="meta"), (x.to("meta"),)),
            emery.ModelError,
            "'weight' has no data",
        ),
    ],
    ids=["module", "state", "operator", "argument", "meta"],
)
def test_refusals(make, error, message):
    with pytest.raises(error, match=message):
        emery.load(make(randn(3, 3)))


def test_the_manuals_examples(tmp_path):
    """They run in a new process, where the first shows that the backend needs no import."""
    page = (ROOT / "docs/pytorch.md").read_text()
    first, *others = re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    assert "import emery" not in first and others
    command = [sys.executable, "-W", "error:Emery", "-c", "\n".join([first, *others])]
    subprocess.run(command, cwd=tmp_path, check=True)
