"""The operators that search for tokens, against onnxruntime, on tiny seeded decoders."""

import itertools
from functools import partial

import numpy as np
import onnx
import pytest

import emery
from tests.ops.microsoft import generators
from tests.ops.microsoft.generators import (
    EOS,
    FIRST_TIMESTAMP,
    PAD,
    START,
    VOCAB,
    WHISPER_VOCAB,
    as_feeds,
    prompts,
    random_mask,
    search_model,
)
from tests.ops.microsoft.support import assert_agrees, assert_refused, form_id, node_model, pairwise
from tests.support.net import Net, assert_close, floats, onnxruntime_session
from tests.support.process import run_python

GPT = ("gpt", "gpt+init", "gpt+Split")
T5 = ("t5", "t5+cross_only", "t5+sequences", "t5+encoder_input_ids", "t5+encoder_hidden_states")
BEAM_OUTPUTS = ("sequences", "sequences_scores", "scores")
BOTH = (False, True)
COMMON = {
    "batch": (1, 3),
    "min_length": (0, 7),
    "repetition_penalty": (None, 1.5),
    "no_repeat_ngram_size": (0, 1, 3),
    "vocab_mask": BOTH,
    "prefix_vocab_mask": BOTH,
}
TEXT = {"padding": (None, "left", "right"), "attention_mask": BOTH, "pad_token_id": (PAD, EOS)}
BEAMS = {"num_beams": (1, 3), "length_penalty": (0.0, 1.0, 2.0), "early_stopping": (0, 1)}


def forms(**choices):
    """The forms in which every two values meet. Every other one is left to the slow tests."""
    marks = itertools.cycle([(), pytest.mark.slow])
    return [pytest.param(form, marks=next(marks)) for form in pairwise(**choices)]


def search(op_type, kind, outputs=("sequences",), batch=2, padding=None, constant=(), **settings):
    """A model and its feeds. `settings` are inputs and attributes; a mask of True is random."""
    vocab = WHISPER_VOCAB if kind.startswith("whisper") else VOCAB
    inputs = {"input_ids": prompts(kind, batch, 4, padding), "max_length": 10, "min_length": 0}
    if "Beam" in op_type:
        beams = settings.get("num_beams", 3)
        inputs |= {"num_beams": beams, "num_return_sequences": beams, "length_penalty": 1.0}
    masks = {
        "vocab_mask": random_mask(vocab, seed=1),
        "prefix_vocab_mask": random_mask(batch, vocab),
        "attention_mask": np.int32([[1, 0, 1, 1], [1, 1, 1, 0], [1, 1, 1, 1]])[:batch],
    }
    for name in settings.keys() & set(generators.INPUTS[op_type].split()):
        given = settings.pop(name)
        inputs[name] = masks[name] if given is True else None if given is False else given
    feeds = as_feeds(**inputs)
    proto = search_model(op_type, kind, feeds, outputs, constant, **settings)
    return proto, {name: x for name, x in feeds.items() if name not in constant}


def run(proto, feeds, backend="reference", **options):
    return list(emery.load(proto, backend=backend, **options).run(feeds).values())


def assert_same_search(results, proto, feeds):
    """Compare with onnxruntime, except the steps after the last, which it leaves uninitialized."""
    expected = onnxruntime_session(proto).run(None, feeds)
    assert [(x.dtype, x.shape) for x in results] == [(x.dtype, x.shape) for x in expected]
    if (sequences := results[0]).ndim == 2:
        pad = next(a.i for a in proto.graph.node[0].attribute if a.name == "pad_token_id")
        last = max(np.flatnonzero((sequences != pad).any(axis=0))[-1], 3)  # The prompts have 4.
        expected[0][:, last + 2 :] = pad
    if len(results) == 3:
        expected[2][~results[2].any(axis=(1, 2, 3))] = 0
    np.testing.assert_array_equal(sequences, expected[0])
    for pair in zip(results[1:], expected[1:], strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-5, atol=1e-4)


def check(op_type, form, outputs=("sequences",)):
    proto, feeds = search(op_type, outputs=outputs, **form)
    assert_same_search(run(proto, feeds), proto, feeds)


@pytest.mark.parametrize("form", forms(kind=GPT, **COMMON, **TEXT), ids=form_id)
def test_greedy_search(form):
    check("GreedySearch", form)


@pytest.mark.parametrize("form", forms(kind=GPT + T5, **COMMON, **TEXT, **BEAMS), ids=form_id)
def test_beam_search(form):
    check("BeamSearch", form, BEAM_OUTPUTS)


@pytest.mark.parametrize(
    "form",
    forms(
        kind=("whisper", "whisper+encoder_hidden_states"),
        prompt=((), (START, 6, 1), (START, FIRST_TIMESTAMP, 2, FIRST_TIMESTAMP + 5)),
        logits_processor=(None, 1),
        temperature=(None, 0.0, 0.5),
        num_return_sequences=(1,),
        **COMMON,
        **BEAMS,
    ),
    ids=form_id,
)
def test_whisper_beam_search(form):
    form = dict(form)
    forced = [prompt] * form["batch"] if (prompt := form.pop("prompt")) else None
    check("WhisperBeamSearch", form | {"decoder_input_ids": forced, "max_length": 14}, BEAM_OUTPUTS)


def test_beam_search_runs_whisper_too():
    check("BeamSearch", {"kind": "whisper", "decoder_input_ids": [[START, 1]] * 2}, BEAM_OUTPUTS)


@pytest.mark.parametrize(
    "form",
    forms(
        kind=("gpt",),
        seed=(0, 123456789),
        top_p=(0.3, 0.9, 1.0),
        temperature=(1.0, 2.0),
        min_tokens_to_keep=(0, 4),
        custom=(0, 1),
        filter_value=(-1e20, -1.0),
        repetition_penalty=(None, 0.7),
        vocab_mask=BOTH,
    ),
    ids=form_id,
)
@pytest.mark.skipif("sys.platform != 'linux'", reason="onnxruntime's generator is its platform's")
def test_sampling_with_a_seed(form):
    check("Sampling", form)


@pytest.mark.slow
@pytest.mark.usefixtures("debug_arena")
@pytest.mark.parametrize(
    ("op_type", "kind"),
    [
        *(("GreedySearch", "gpt+Gather"), ("BeamSearch", "gpt"), ("BeamSearch", "gpt+init")),
        *(("BeamSearch", "gpt+Split"), ("BeamSearch", "t5+cross_only")),
        *(("BeamSearch", "t5+sequences"), ("WhisperBeamSearch", "whisper")),
    ],
)
def test_a_compiled_decoder_is_native_and_appends_in_place(op_type, kind):
    outputs = BEAM_OUTPUTS if "Beam" in op_type else ["sequences"]
    model = emery.load(search(op_type, kind, outputs)[0])
    for batch, width in ((3, 4), (1, 1), (2, 2)):
        beams = {"num_beams": width} if "Beam" in op_type else {}
        proto, feeds = search(op_type, kind, outputs, batch, max_length=20, min_length=9, **beams)
        assert_same_search(list(model.run(feeds).values()), proto, feeds)
    assert [step.name for step in model.steps if step.executor != "native"] == ["SearchLoop"]
    appends = sum(step.name.count("AppendInPlace") for step in model.steps)
    assert appends == (0 if "sequences" in kind else 2 * generators.LAYERS)


@pytest.mark.slow
def test_a_saved_search_runs_without_the_compiler(tmp_path):
    proto, feeds = search("BeamSearch", "gpt+Gather", BEAM_OUTPUTS)
    emery.load(proto).save(tmp_path / "search.emery")
    np.savez(tmp_path / "feeds.npz", **feeds)
    source = """
        np.savez("results.npz", **emery.load("search.emery").run(dict(np.load("feeds.npz"))))
        print("emery.compiler" in sys.modules)
    """
    assert run_python(source, cwd=tmp_path) == "False"
    assert_same_search(list(np.load(tmp_path / "results.npz").values()), proto, feeds)


def test_constant_settings_give_static_shapes():
    constant = ("max_length", "num_beams", "num_return_sequences")
    proto, feeds = search("BeamSearch", "t5", BEAM_OUTPUTS, constant=constant)
    model = emery.load(proto, inputs={"input_ids": "2,4"}, backend="reference")
    assert [item.shape for item in model.outputs] == [(2, 3, 10), (2, 3), (9, 2, 3, VOCAB)]
    assert_same_search(list(model.run(feeds).values()), proto, feeds)


@pytest.mark.slow
def test_a_search_in_a_loop_that_fills_a_sequence():
    """The passes on control flow build such a graph again."""
    proto, feeds = search("GreedySearch", "gpt+Gather", min_length=10)
    net, body = Net(17), Net(17, "loop")
    net.inputs, net.initializers = list(proto.graph.input), list(proto.graph.initializer)
    body.input("step", [], np.int64)
    condition = body.input("condition", [], bool)
    body.inputs.append(onnx.ValueInfoProto(name="found"))
    body.nodes += proto.graph.node
    graph = body.graph(condition, body.SequenceInsert("found", "sequences"))
    found = net.Loop(2, None, net.SequenceEmpty(dtype=onnx.TensorProto.INT32), body=graph)
    (twice,) = run(net.model(net.ConcatFromSequence(found, axis=0)), feeds, "native")
    np.testing.assert_array_equal(twice, np.tile(run(proto, feeds)[0], (2, 1)))


# What the schemas describe, and onnxruntime for the CPU lacks or ignores.


def first_log_probabilities(kind, **settings):
    """onnxruntime's, for each prompt's first token."""
    proto, feeds = search("BeamSearch", kind, BEAM_OUTPUTS, **settings)
    return onnxruntime_session(proto).run(None, feeds)[2][0, :, 0]


def test_sampling_draws_from_the_nucleus():
    ids, count = prompts("gpt", 1), 4000
    chances = np.exp(first_log_probabilities("gpt", input_ids=ids, pad_token_id=EOS)[0] / 2)
    order = np.argsort(-chances)
    chances[order[1:][np.cumsum(chances[order])[:-1] >= 0.8 * chances.sum()]] = 0
    assert 2 < np.count_nonzero(chances) < VOCAB
    settings = {"top_p": 0.8, "temperature": 2.0, "max_length": 5, "pad_token_id": EOS}
    outputs = "sequences", "filtered_logits"
    proto, feeds = search("Sampling", "gpt", outputs, input_ids=ids.repeat(count, 0), **settings)
    sequences, filtered = run(proto, feeds, seed=1)
    frequencies = np.bincount(sequences[:, -1], minlength=VOCAB) / count
    np.testing.assert_array_equal([frequencies > 0, filtered[0] > -1e19], [chances > 0] * 2)
    np.testing.assert_allclose(frequencies, chances / chances.sum(), atol=2 / count**0.5)


def test_sampling_without_a_seed_draws_new_numbers_in_each_call():
    proto, feeds = search("Sampling", "gpt", batch=8, top_p=1.0, temperature=3.0)
    models = [emery.load(proto, backend="reference", seed=1) for _ in range(2)]
    first, second = ([model.run(feeds)["sequences"].tolist() for _ in range(2)] for model in models)
    assert first == second
    assert first[0] != first[1]


def test_sampling_keeps_at_least_the_best_token():
    assert_close(run(*search("Sampling", "gpt", top_p=0.0)), run(*search("GreedySearch", "gpt")))


def test_the_presence_penalty():
    mask, outputs = random_mask(2, VOCAB), ("sequences", "filtered_logits")
    settings = {"top_p": 1.0, "max_length": 5, "presence_mask": mask}
    plain, penalized = (
        run(*search("Sampling", "gpt", outputs, presence_penalty=penalty, **settings))[1]
        for penalty in (0.0, 1.5)
    )
    assert_close(penalized, plain - np.float32(1.5 * mask))


def test_greedy_search_with_an_encoder():
    proto, feeds = search("BeamSearch", "t5", num_beams=1, early_stopping=1, padding="left")
    expected = onnxruntime_session(proto).run(None, feeds)[0][:, 0]
    assert_close(run(*search("GreedySearch", "t5", padding="left")), [expected])


@pytest.mark.parametrize("backend", ["reference", pytest.param("native", marks=pytest.mark.slow)])
def test_a_decoder_whose_past_and_present_share_a_buffer(backend):
    whisper = partial(search, "WhisperBeamSearch", outputs=BEAM_OUTPUTS)
    assert_same_search(run(*whisper("whisper+shared"), backend), *whisper("whisper"))


def test_one_token_after_the_encoder():
    (sequences,) = run(*search("BeamSearch", "t5", max_length=2, min_length=2, num_beams=1))
    best = first_log_probabilities("t5", min_length=2).argmax(axis=1)
    assert sequences.tolist() == [[[START, token]] for token in best]


def test_padded_logits_are_cut_to_the_vocabulary():
    settings = {"input_ids": [[1, 2], [8, 5]], "max_length": 3}
    kept = first_log_probabilities("gpt", **settings)[:, :9]
    scores = run(*search("BeamSearch", "gpt", BEAM_OUTPUTS, vocab_size=9, **settings))[2]
    assert_close(scores[0, :, 0], kept - np.logaddexp.reduce(kept, axis=1, keepdims=True))


def test_no_speech_probs():
    _, chances = run(*search("WhisperBeamSearch", "whisper", ("sequences", "no_speech_probs")))
    token = generators.WHISPER_TOKENS["no_speech_token_id"]
    assert_close(chances, np.exp(first_log_probabilities("whisper")[:, token]))


def test_extra_decoding_ids_are_forced_up_to_a_negative_one():
    whisper = partial(search, "WhisperBeamSearch", "whisper", num_beams=1)
    (sequences,) = run(*whisper(extra_decoding_ids=[[1, 2, 1], [2, -1, 1]]))
    (shorter,) = run(*whisper(extra_decoding_ids=[[1], [2]]))
    assert sequences[0, 0, :4].tolist() == [START, 1, 2, 1]
    assert sequences[1, 0, :2].tolist() == [START, 2]
    assert sequences[1].tolist() == shorter[1].tolist()


@pytest.mark.parametrize("heads", [None, [[1, 0], [0, 1], [1, 1]]])
def test_cross_qk_follows_each_returned_sequence(heads):
    settings = {"decoder_output_cross_qk": 1, "cross_qk_layer_head": heads, "min_length": 10}
    whisper = partial(search, "WhisperBeamSearch", "whisper+cross_qk", ("sequences", "cross_qk"))
    proto, feeds = whisper(**settings)
    sequences, cross_qk = run(proto, feeds)
    subgraphs = generators.subgraphs("whisper+cross_qk")
    encoder, decoder = (subgraph_session(subgraphs[name], proto) for name in ("encoder", "decoder"))
    rows = sequences.reshape(6, 10)
    _, _, *caches = encoder(feeds["input_ids"].repeat(3, axis=0), rows[:, :1])
    for step in range(8):
        _, *results = decoder(rows[:, step + 1, None], *caches)
        caches[:4], expected = results[:4], np.stack(results[4:], axis=1)[:, :, :, 0]
        expected = expected[:, *np.transpose(heads)] if heads else expected.reshape(6, 4, -1)
        assert_close(cross_qk[:, :, :, step], expected.reshape(2, 3, *expected.shape[1:]))
    assert cross_qk.shape[3] == 8
    empty = run(*whisper(max_length=2, **settings))[1]
    assert empty.shape == (*cross_qk.shape[:3], 0, generators.FRAMES)


def subgraph_session(graph, outer):
    """A function that runs a subgraph alone in onnxruntime."""
    graph.initializer.extend(outer.graph.initializer)
    model = onnx.helper.make_model(graph, opset_imports=outer.opset_import, ir_version=10)
    session, names = onnxruntime_session(model), [item.name for item in graph.input]
    return lambda *arrays: session.run(None, dict(zip(names, arrays, strict=True)))


@pytest.mark.parametrize(
    ("model", "settings", "cause"),
    [
        ("GreedySearch gpt", {"max_length": 4}, "max_length is 4, but must exceed .* 4"),
        ("GreedySearch gpt", {"max_length": -1, "constant": ["max_length"]}, "max_length is -1"),
        ("GreedySearch gpt", {"max_length": [8, 9]}, "element counts of 'max_length'"),
        ("GreedySearch gpt", {"max_length": 9.0}, "'max_length' is f32"),
        ("GreedySearch gpt", {"max_length": None}, "'max_length' is missing"),
        ("GreedySearch gpt", {"input_ids": [[1, VOCAB]]}, "prompt has the token 12"),
        ("GreedySearch gpt", {"input_ids": [[-1]]}, "prompt has the token -1"),
        ("GreedySearch gpt", {"input_ids": np.ones((1, 0), int)}, "length of input_ids"),
        ("GreedySearch gpt", {"input_ids": np.ones((0, 2), int)}, "the batch size"),
        ("GreedySearch gpt", {"eos_token_id": VOCAB}, "eos_token_id is 12, .* from 0 to 11"),
        ("GreedySearch gpt", {"pad_token_id": -1}, "pad_token_id is -1"),
        ("GreedySearch gpt", {"repetition_penalty": 0.0}, "repetition_penalty is 0"),
        ("GreedySearch gpt", {"vocab_mask": [1, 1]}, "axis 0 of 'vocab_mask'"),
        ("GreedySearch gpt", {"attention_mask": [[1], [1]]}, "axis 1 of 'attention_mask'"),
        ("GreedySearch gpt", {"vocab_size": 13}, "the logits and vocab_size"),
        ("GreedySearch gpt", {"model_type": 1}, "'encoder' must be a graph"),
        ("GreedySearch gpt", {"model_type": 3}, "model_type is 3"),
        ("GreedySearch gpt", {"num_beams": 3}, "no attribute 'num_beams'"),
        ("GreedySearch gpt", {"decoder": generators.encoder(False)}, "must take KV caches"),
        ("Sampling gpt", {"top_p": 1.5}, "top_p is 1.5"),
        ("Sampling gpt", {"seed": -1}, "seed is -1"),
        ("BeamSearch gpt", {"num_beams": 0}, "num_beams is 0"),
        ("BeamSearch gpt", {"num_beams": 2**30, "max_length": 2**30}, "memory"),
        ("BeamSearch gpt", {"num_return_sequences": 4}, "num_return_sequences is 4, .* 1 to 3"),
        ("BeamSearch gpt", {"length_penalty": np.nan}, "length_penalty is nan"),
        ("BeamSearch t5", {"decoder_input_ids": [[1], [2]]}, "decoder_input_ids is not supported"),
        ("BeamSearch t5", {"decoder_start_token_id": -1}, "needs .* decoder_start_token_id"),
        ("BeamSearch t5", {"encoder": generators.gpt_decoder()}, "encoder takes 5 inputs"),
        ("BeamSearch whisper", {"logits_processor": 1}, "beginning_timestamp_token_id is -1"),
        ("WhisperBeamSearch whisper", {"input_ids": floats(1, 3, 5) * np.nan}, "NaN"),
        ("WhisperBeamSearch whisper", {"decoder_input_ids": [[START]]}, "'decoder_input_ids'"),
        ("WhisperBeamSearch whisper", {"extra_decoding_ids": [[1], [70]]}, "the token 70"),
        ("WhisperBeamSearch whisper", {"outputs": ["cross_qk"]}, "decoder_output_cross_qk"),
        (
            "WhisperBeamSearch whisper+cross_qk",
            {
                "outputs": ["cross_qk"],
                "decoder_output_cross_qk": 1,
                "cross_qk_layer_head": [[0, 2]],
            },
            "cross_qk_layer_head has the head 2, but there are 2",
        ),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_bad_values_are_named(model, settings, cause):
    assert_refused(*search(*model.split(), **settings), cause)


@pytest.mark.parametrize("ngram_size", [1, 2, 3, 9, 10, 12])
def test_ngram_repeat_block(ngram_size):
    ids = np.random.default_rng(0).integers(0, 3, (6, 9))
    ids[0] = 2
    assert_agrees(*node_model("NGramRepeatBlock", [ids, floats(6, 4)], ngram_size=ngram_size))


@pytest.mark.parametrize(("token", "size", "cause"), [(4, 1, "the token 4"), (0, 0, "ngram_size")])
def test_ngram_repeat_block_refuses_bad_values(token, size, cause):
    inputs = [np.int64([[token]]), floats(1, 4)]
    assert_refused(*node_model("NGramRepeatBlock", inputs, ngram_size=size), cause)
