"""`emery generate`, on a small decoder."""

import json
import sys
import threading

import numpy as np
import onnx
import pytest

import emery
from emery.cli import generate as generate_module
from emery.cli.main import main
from emery.text.decoder import StateRunner
from emery.text.runner import Chunk
from tests.support.decoder import (
    HIDDEN_SIZE,
    VOCABULARY_SIZE,
    ReferenceDecoder,
    decoder,
    token_feeds,
    write_tokenizer,
)
from tests.support.executables import plan_of
from tests.support.net import Net, assert_close, onnxruntime_session

VOCABULARY = [f"w{number}" for number in range(VOCABULARY_SIZE)]


@pytest.fixture
def generate(tmp_path, monkeypatch, capsys):
    """A function that runs the command on the small decoder. Keywords go into `config.json`."""
    onnx.save(decoder(), tmp_path / "model.onnx")
    write_tokenizer(tmp_path, VOCABULARY)

    def run(*options, prompt="w3 w9 w4", **config):
        if config:
            (tmp_path / "config.json").write_text(json.dumps(config), "utf-8-sig")
        line = ["emery", "generate", tmp_path, "--prompt", prompt, "-n", 12, *options]
        monkeypatch.setattr(sys, "argv", list(map(str, line)))
        try:
            main()
        except SystemExit as exit_:
            if exit_.code:
                raise
        captured = capsys.readouterr()
        return json.loads(captured.out) if "--json" in options else captured

    return run


@pytest.fixture(scope="module")
def greedy():
    """The prompt's tokens, and the 12 that greedy decoding in onnxruntime adds."""
    reference, tokens, past_length = ReferenceDecoder(onnxruntime_session(decoder())), [3, 9, 4], 0
    for _ in range(12):
        logits = reference.run(
            token_feeds(past_length, len(tokens)) | {"input_ids": np.array([tokens[past_length:]])}
        )
        tokens, past_length = [*tokens, int(logits[0, -1].argmax())], len(tokens)
    return tokens


def test_prints_onnxruntimes_greedy_text_and_then_the_rates(generate, greedy):
    out, err = generate()
    assert out == " ".join(VOCABULARY[token] for token in greedy) + "\n"
    assert "Prefilled 3 tokens" in err
    assert "generated 12 at" in err
    assert "tokens/s" in err


def test_text_appears_before_the_next_token_is_made(generate, monkeypatch):
    shown, run = threading.Semaphore(0), StateRunner.run
    monkeypatch.setattr(generate_module, "stream_text", lambda _: shown.release())
    monkeypatch.setattr(StateRunner, "run", lambda *a: shown.acquire(timeout=60) and run(*a))
    assert "generated 12" in generate().err


def test_stops_at_an_end_token_or_the_end_of_the_context(generate, greedy):
    end = greedy[6]
    report = generate("--json", eos_token_id=[end])
    assert (report["tokens"], report["stop"]) == (greedy[3 : greedy.index(end, 3) + 1], "end token")
    report = generate("--json", n_positions=5)
    assert (report["tokens"], report["stop"]) == (greedy[3:6], "end of the context")
    assert generate("--json", prompt="", bos_token_id=7)["prompt_tokens"] == [7]


def test_sampling_follows_the_seed(generate, greedy):
    first, again, other = (generate("--json", "--temperature", 2, "--seed", s) for s in (1, 1, 2))
    assert first["tokens"] == again["tokens"] != other["tokens"]
    assert generate("--json", "--temperature", 2, "--top-k", 1)["tokens"] == greedy[3:]


def test_logits_are_computed_for_the_last_position_only():
    model = emery.load(decoder())
    runner, feeds = StateRunner(model, None), token_feeds(0, 9)
    sequence = runner.start(needs_all_logits=False)
    logits = runner.run([Chunk(sequence, feeds["input_ids"][0].tolist(), 1)])
    assert_close(logits, model.state().run(feeds)["logits"][:, -1])
    last = [step for step in plan_of(model, sequence.storage).steps if step.flops != 0][-1]
    assert emery.base.dim.evaluate(last.flops, {"n": 1}) == 2 * HIDDEN_SIZE * VOCABULARY_SIZE


def test_escape_sequences_in_generated_text_are_escaped(generate, tmp_path):
    write_tokenizer(tmp_path, [f"\x1b[2J[red]é{word}" for word in VOCABULARY])
    out, _ = generate()
    assert "\x1b" not in out
    assert "\\x1b[2J[red]éw" in out


def not_a_decoder(folder):
    net = Net()
    onnx.save(net.model(net.Relu(net.input("x", [1]))), folder / "model.onnx")


@pytest.mark.parametrize(
    ("corrupt", "options", "message"),
    [
        (lambda folder: (folder / "model.onnx").unlink(), {}, "--file"),
        (lambda folder: (folder / "tokenizer.json").unlink(), {}, "has no tokenizer.json"),
        (lambda folder: (folder / "tokenizer.json").write_text("{}"), {}, "not a tokenizer"),
        (lambda folder: (folder / "config.json").write_text("{"), {}, "config.json .* not JSON"),
        (not_a_decoder, {}, "text-generation-with-past"),
        (str, {"prompt": ""}, "prompt is empty"),
        (str, {"prompt": "\udcff"}, "not text"),
        (str, {"n_positions": 2}, "3 tokens; the model takes 2"),
        (str, {"eos_token_id": "two"}, "eos_token_id"),
    ],
)
def test_bad_input(generate, tmp_path, corrupt, options, message):
    corrupt(tmp_path)
    with pytest.raises(SystemExit, match=message):
        generate(**options)


def test_a_missing_extra_gives_the_command(generate, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(SystemExit, match="extra `generate`: pip install"):
        generate()


def test_a_missing_extra_is_named_before_any_download(emery, monkeypatch):
    for name in ("huggingface_hub", "tokenizers"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(SystemExit, match="extra `generate`: pip install huggingface_hub"):
        emery("chat hf://owner/name")
