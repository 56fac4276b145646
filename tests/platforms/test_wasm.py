"""WebAssembly exports give Python's results in Node, except for rounding: there is no FMA."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import emery
from benchmarks.wavenet import wavenet
from emery.api.load import open_model
from emery.export import named_target
from emery.ops.gguf import FORMATS
from tests.export.test_results import exportable_random_graph
from tests.export.test_targets import further_nodes
from tests.support.decoder import VOCABULARY_SIZE, decoder, token_feeds
from tests.support.exports import Export, LibraryError, assert_same_bits
from tests.support.families import DIGITS, digits, every_family, other_families
from tests.support.net import Net, assert_close, floats
from tests.support.stored import assert_uses_are_right, load_uses, random_matrix

pytestmark = pytest.mark.wasm


def assert_all_close(results, expected, tolerance=1e-5):
    assert_close([results[name] for name in expected], list(expected.values()), tolerance)


def assert_matches_python(source, folder, *all_feeds, tolerance=1e-5, any_sizes=False, **options):
    model, exported = (
        emery.load(source),
        Export(source, folder, "wasm32", any_sizes=any_sizes, **options),
    )
    with exported.start(1) as alone, exported.start(3) as threaded:
        for feeds in all_feeds:
            assert_all_close(results := alone.run(feeds), model.run(feeds), tolerance)
            assert_same_bits(threaded.run(feeds), results)


def test_the_demo_network(tmp_path):
    assert_matches_python(DIGITS, tmp_path, *map(digits, (1, 300, 0, 7)))


def test_every_family_of_kernels(tmp_path):
    proto, feeds = every_family()
    others = {"x": floats(1, 3, 9, 41), "ids": np.arange(9)[None]}
    assert_matches_python(proto, tmp_path, feeds, others, tolerance=1e-4)


def test_the_other_families(tmp_path):
    proto, feeds = other_families()
    assert_matches_python(proto, tmp_path, feeds)


def test_sorting_sampling_and_sizes_that_depend_on_data(tmp_path):
    proto, feeds = further_nodes()
    assert_matches_python(proto, tmp_path, feeds, tolerance=5e-5)


@pytest.mark.parametrize(("precision", "tolerance"), [("int8", 3e-2), ("int16", 1e-3)])
def test_low_precisions(tmp_path, precision, tolerance):
    net = Net()
    x = net.Conv(net.input("x", ["n", 64, 12, 12]), floats(64, 64, 3, 3), pads=[1] * 4)
    proto = net.model(net.MatMul(net.Reshape(net.Relu(x), [-1, 256]), floats(256, 128)))
    feeds, exact = {"x": floats(2, 64, 12, 12)}, emery.load(proto)
    with Export(proto, tmp_path, "wasm32", precision=precision).start() as program:
        assert_all_close(results := program.run(feeds), exact.run(feeds), tolerance)
    with pytest.raises(AssertionError):  # Or it would have run in f32.
        assert_all_close(results, exact.run(feeds), 1e-5)


@pytest.mark.parametrize("name", FORMATS)
def test_stored_weights(tmp_path, name):
    model = load_uses(matrix := random_matrix(name, 37, 512), target=named_target("wasm32"))
    with Export(model, tmp_path, "wasm32").start() as program:
        assert_uses_are_right(program.run, matrix)


@settings(max_examples=settings.default.max_examples // 20)
@given(seed=st.integers(0, 2**32))
def test_random_graphs(tmp_path_factory, seed):
    proto, feeds = exportable_random_graph(seed)
    folder = tmp_path_factory.mktemp("export")
    assert_matches_python(proto, folder, *feeds, tolerance=1e-4, any_sizes=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_math_functions_that_come_from_c(tmp_path, dtype):
    net = Net()
    a, b = net.input("a", ["n"], dtype), net.input("b", ["n"], dtype)
    outputs = net.Pow(a, b), net.Mod(a, b, fmod=1), net.Sin(a), net.Cos(a), net.Tan(a), net.Erf(a)
    values = [0, -0.0, 1, -1, 0.3, -2.5, 7, 1.0000001, 123.456, 1e7, 3e30, np.inf, -np.inf, np.nan]
    feeds = dict(
        zip("ab", np.array([*itertools.product(values, values)], dtype).T.copy(), strict=True)
    )
    expected = emery.load(proto := net.model(*outputs)).run(feeds)
    with Export(proto, tmp_path, "wasm32").start() as program:
        for name, result in program.run(feeds).items():
            np.testing.assert_allclose(
                result, expected[name], 8 * np.finfo(dtype).eps, err_msg=name
            )


def test_unseeded_random_numbers_differ_between_forks(tmp_path):
    net = Net()
    proto = net.model(net.RandomUniformLike(net.input("x", ["n"]), out="y"))
    with Export(proto, tmp_path, "wasm32").start() as program:
        program.fork()
        first = program.run({"x": floats(1000)})["y"]
        program.switch()
        assert (first != program.run({"x": floats(1000)})["y"]).mean() > 0.99
    assert 0.45 < first.mean() < 0.55


def test_a_stream(tmp_path):
    proto, signal = wavenet(16, 2, 4), floats(1, 1, 30_000)
    stream = emery.load(proto).stream("T")
    with Export(proto, tmp_path, "wasm32", stream="T").start() as program:
        for ends in ([0, 0, 1, 2, *range(160, 2000, 160), 25_000, 25_001, 25_040], [0, 9]):
            for start, end in itertools.pairwise(ends):
                chunk = {"audio": signal[..., start:end]}
                assert_all_close(program.push(chunk), stream.push(chunk), 1e-4)
            assert_all_close(program.flush(), stream.flush(), 1e-4)
            with pytest.raises(LibraryError, match=r"BAD_ARGUMENT.*flushed"):
                program.push(chunk)
            program.reset()
            stream.reset()


def test_a_decoder_with_kv_caches(tmp_path):
    state = emery.load(proto := decoder(layers=1)).state()
    with Export(proto, tmp_path, "wasm32", carry={}).start() as program:
        for start, end in itertools.pairwise((0, 5, 6, 6, 63, 64, 65, 140, 141)):
            wrong = {"input_ids": np.full((2, 300 - start), VOCABULARY_SIZE)}
            with pytest.raises(LibraryError, match=r"BAD_VALUES"):
                program.run(token_feeds(start, 300, 2) | wrong)
            feeds = token_feeds(start, end, 2)
            assert_all_close(program.run(feeds), state.run(feeds))
        program.fork()
        expected = state.run(feeds := token_feeds(141, 143, 2))
        for _ in range(2):
            assert_all_close(program.run(feeds), expected)
            program.switch()
        program.reset()
        state.reset()
        assert_all_close(program.run(token_feeds(0, 3)), state.run(token_feeds(0, 3)))


def test_bad_input_gives_the_message_of_c_and_the_model_stays_usable(tmp_path):
    net = Net()
    x, ids = net.input("x", ["n", 1, "w"]), net.input("ids", [1], np.int64)
    proto = net.model(net.Gather(net.Conv(x, floats(1, 1, 3)), net.Div(12, ids), axis=2, name="%s"))
    good = {"x": floats(2, 1, 9), "ids": np.array([6])}
    changes = [
        {"x": x} for x in (floats(5, 1, 9), floats(2, 1, 2), floats(3), (2, 1, 9), (-7, 1, 9))
    ]
    changes += [{"x": (2**52, 1, 2**52)}, {"ids": np.array([0])}, {"ids": np.array([-1])}]
    c, wasm = (Export(proto, tmp_path / t, t, assume="n <= 4") for t in ("host", "wasm32"))
    with c.start() as in_c, wasm.start() as in_node:
        for change in changes:
            with pytest.raises(LibraryError) as expected:
                in_c.run(good | change)
            with pytest.raises(LibraryError) as found:
                in_node.run(good | change)
            assert str(found.value) == str(expected.value)
            assert_all_close(in_node.run(good), in_c.run(good))


def test_memory_beyond_two_gibibytes_works_and_beyond_four_is_an_error(tmp_path):
    net = Net()
    x = net.input("x", ["n", 1])
    proto = net.model(net.ReduceMax(net.CumSum(net.Add(x, net.Transpose(x)), 0), out="y"))
    with Export(proto, tmp_path, "wasm32").start() as program:
        with pytest.raises(LibraryError, match=r"OUT_OF_MEMORY.*but the machine has 4294901760"):
            program.run({"x": np.zeros((2**15, 1), np.float32)})
        for count in (18_000, 3):
            assert program.run({"x": np.ones((count, 1), np.float32)})["y"].item() == 2 * count


def test_a_model_past_four_gibibytes_is_refused(tmp_path):
    net = Net()
    model = open_model(net.model(net.Neg(net.input("x", [2**29]))), target=named_target("wasm32"))
    with pytest.raises(emery.LimitError, match=r"needs 4,29\d,\d+,\d+ bytes.*only 4 GiB"):
        Export(model, tmp_path / "out", "wasm32")
    assert not (tmp_path / "out").exists()
