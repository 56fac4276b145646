"""`create_app` and `emery serve`: the kinds of models, settings, and stopping."""

import signal
import socket
import subprocess
import sys

import onnx
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.testclient import TestClient

from benchmarks.http_client import encode_post
from emery import BackendError, ModelError
from emery.base.extras import PACKAGES
from emery.cli.serve import _parse_models
from emery.serving import create_app
from emery.serving._kinds import kind_of_source
from tests.serving.support import (
    HELLO,
    command,
    counting_model,
    infer_body,
    read_answer,
    serving,
    wait_until,
)
from tests.support import tiny_encoder, tiny_llama
from tests.support.decoder import VOCABULARY_SIZE, decoder, write_tokenizer
from tests.support.platforms import needs_kill
from tests.support.process import run_python


def test_kinds_are_told_from_sources(sources, tmp_path):
    llama = tiny_llama.write_folder(tmp_path / "llama")
    tiny_encoder.write_modules(pooled := tiny_llama.write_folder(tmp_path / "pooled"))
    encoder = tiny_encoder.write_onnx(tmp_path / "encoder")
    tiny_encoder.write_json(encoder, {"config.json": {"model_type": "another"}})
    for folder in ("gguf", "saved"):
        (tmp_path / folder).mkdir()
    for name in ("blob", "gguf/a.gguf"):
        (tmp_path / name).write_bytes(sources["chat"].read_bytes())
    (tmp_path / "saved/saved_model.pb").touch()
    expected = {
        "tensor": [sources["dense"], encoder / "onnx/model.onnx", tmp_path / "saved", b"bytes"],
        "embedding": [sources["org/embed"], pooled, encoder, pooled / "model.safetensors"],
        "language": [llama, llama / "model.safetensors", tmp_path / "blob", tmp_path / "gguf"],
    }
    for kind, each in expected.items():
        assert list(map(kind_of_source, each)) == [kind] * 4


def test_a_classifier_is_not_taken_for_an_embedding_model(tmp_path):
    tiny_encoder.write_folder(tmp_path, architectures=["BertForSequenceClassification"])
    with pytest.raises(ModelError, match="SequenceClassification, which neither generates"):
        kind_of_source(tmp_path)


def test_a_folder_with_an_onnx_decoder_generates(tmp_path):
    onnx.save(decoder(), tmp_path / "model.onnx")
    write_tokenizer(tmp_path, list(map(str, range(VOCABULARY_SIZE))))
    with serving({"m": tmp_path}) as server:
        body = {"model": "m", "prompt": "1 2", "max_tokens": 3, "temperature": 0}
        assert server.post("/v1/completions", body).json["usage"]["total_tokens"] == 5


def test_the_application_inside_another(sources, library, monkeypatch):
    monkeypatch.setenv("EMERY_API_KEY", "key")
    app = create_app({"dense": str(sources["dense"]), "chat": library.chat}, threads=1)
    client = TestClient(Starlette(routes=[Mount("/models", app)]))
    assert [client.get(f"/models{path}").status_code for path in ("/health", "/v2")] == [200, 401]
    client.headers["Authorization"] = "Bearer key"
    for _ in range(2):  # This client runs each request in a new event loop.
        answer = client.post("/models/v2/models/dense/infer", json=infer_body(x=[[1.0] * 4]))
        assert answer.json()["outputs"][1]["data"] == library.dense([[1] * 4])[1][0].tolist()
        body = {"model": "chat", "messages": HELLO, "max_tokens": 4, "temperature": 0}
        (choice,) = client.post("/models/v1/chat/completions", json=body).json()["choices"]
        assert choice["message"]["content"] == library.chat.chat(HELLO, max_tokens=4).text


@pytest.mark.parametrize(
    "options",
    [
        *({"api_key": ""}, {"api_key": "a b"}, {"max_queue": 0}, {"max_queue": None}),
        *({"timeout": float("nan")}, {"max_body_mb": "1"}, {"weights": "q3"}, {"threads": 0}),
        *({"models": {}}, {"models": ["a.onnx"]}, {"models": {"a\n": "a.onnx"}}),
    ],
    ids=str,
)
def test_bad_settings(sources, options):
    with pytest.raises(BackendError):
        create_app(**{"models": {"m": sources["dense"]}} | options)


def test_a_mistyped_source_is_reported_before_any_model_loads(sources, monkeypatch):
    monkeypatch.setattr("emery.serving._models.load", lambda *_, **__: pytest.fail("it was loaded"))
    with pytest.raises(ModelError, match="model 'b': there is no file or folder 'missing'"):
        create_app({"a": sources["dense"], "b": "missing"})


def test_without_the_extra():
    source = """
        sys.modules["starlette"] = None
        from emery.cli.main import app
        from emery.serving import create_app
        try:
            create_app({})
        except emery.BackendError as error:
            print(error)
    """
    assert run_python(source) == f"serving needs the extra `serve`: pip install {PACKAGES['serve']}"


def test_names_on_the_command_line():
    items = ["a=b=c.onnx", "x/net.v2.onnx", "hf://o/Repo-1.5B@main", "folder/", "hf://o/r/a=b.gguf"]
    assert list(_parse_models(items).items()) == [
        ("a", "b=c.onnx"),
        *zip(["net.v2", "Repo-1.5B", "folder", "a=b"], items[1:], strict=True),
    ]


def test_a_port_that_is_taken(emery):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SystemExit) as raised:
        emery(f"serve model.onnx --port {taken.getsockname()[1]}")
    assert "cannot listen on '127.0.0.1'" in str(raised.value)


def is_refused(client):
    try:
        client.connect().close()
    except ConnectionError:
        return True
    return False


@needs_kill
def test_sigterm_answers_the_requests_in_progress(sources, library):
    arguments = [f"{name}={source}" for name, source in sources.items()]
    with command(*arguments, "--log-requests", stderr=subprocess.PIPE, text=True) as (
        process,
        client,
    ):
        request = encode_post("/v1/completions", {"model": "chat", "prompt": "a", "temperature": 0})
        idle, unfinished = client.connect(), client.connect(request[:-1])
        assert client.get("/health").status == 200
        process.terminate()
        wait_until(lambda: is_refused(client))
        unfinished.sendall(request[-1:])
        (choice,) = read_answer(unfinished).json["choices"]
        assert choice["text"] == library.chat.generate("a", max_tokens=16).text
        assert process.wait(30) == 0
        idle.close()
        log = process.stderr.read()
    assert f"dense is ready at http://{client.address}/v2/models/dense/infer" in log
    assert "/v1/completions chat 200" in log
    assert "warning" not in log
    assert "Traceback" not in log


@needs_kill
def test_a_second_signal_ends_it_at_once(tmp_path):
    onnx.save(counting_model(), tmp_path / "m.onnx")
    with (
        command(tmp_path / "m.onnx") as (process, client),
        client.begin("/v2/models/m/infer", infer_body(count=2**62)),
    ):
        client.wait_for_queue(1)
        process.terminate()
        wait_until(lambda: is_refused(client))
        assert process.poll() is None
        process.terminate()
        assert process.wait(30) == -signal.SIGTERM


@pytest.mark.parametrize("key", [{}, {"EMERY_API_KEY": "key"}], ids=["open", "with a key"])
def test_an_exposed_server_warns_unless_it_has_a_key(key):
    source = """
        from emery.cli.main import main
        from emery.serving import _server
        import socket
        def bind_without_listening(host, port):
            (unused := socket.socket()).bind((host, port))
            return unused
        _server.listen, _server.serving = bind_without_listening, lambda *_: sys.exit(0)
        sys.argv, sys.stderr = "emery serve a.onnx --host 0.0.0.0 --port 0".split(), sys.stdout
        main()
    """
    assert ("warning: anyone who can reach" in run_python(source, **key)) == (not key)


def test_a_model_that_cannot_load_ends_the_command(tmp_path):
    (tmp_path / "m.onnx").write_text("not a model")
    line = [sys.executable, "-m", "emery", "serve", tmp_path / "m.onnx", "--port", "0"]
    finished = subprocess.run(line, capture_output=True, text=True, timeout=60)
    assert finished.returncode == 1
    assert finished.stderr.splitlines()[-1].startswith("error: model 'm': ")
