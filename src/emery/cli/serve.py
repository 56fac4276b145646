"""`emery serve`: put models behind HTTP."""

import gc
import logging
import os
import re
import signal
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer
from typer import Argument, Option

from emery.base.errors import Error
from emery.base.waiting import wait_for
from emery.cli import options
from emery.cli.terminal import compile_progress, print_note
from emery.serving._settings import KEY_VARIABLE, Settings, check_packages

if TYPE_CHECKING:
    from emery.serving._models import HostedModel

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@dataclass(frozen=True)
class ServerFlags:
    """The options that `create_app` has too."""

    api_key: Annotated[
        str | None,
        Option(metavar="KEY", help=f"The key that clients must send. By default, ${KEY_VARIABLE}."),
    ] = None
    threads: options.Threads = None
    precision: options.Precision = None
    weights: Annotated[
        str | None, Option(metavar="FORMAT", help="Quantize language models to q8 or q4.")
    ] = None
    context: Annotated[
        int | None, Option(min=1, help="The most tokens in a prompt and its answer.")
    ] = None
    max_queue: Annotated[
        int, Option(min=1, help="The most requests in progress for one model.")
    ] = Settings.max_queue
    max_body_mb: Annotated[float, Option(help="The largest request.")] = Settings.max_body_mb
    max_memory_mb: Annotated[
        float, Option(help="The most memory that one call of a model may ask for.")
    ] = Settings.max_memory_mb
    timeout: Annotated[float, Option(help="The seconds after which a request is given up.")] = (
        Settings.timeout
    )


def serve(
    models: Annotated[
        list[str],
        Argument(
            metavar="[NAME=]SOURCE...",
            help="Files, folders or hf:// addresses of models, and the names that clients use.",
            show_default=False,
        ),
    ],
    *,
    host: Annotated[str, Option(help="The address to listen on; 0.0.0.0 is all.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any that is free.")] = 8000,
    flags: ServerFlags,
    log_requests: Annotated[
        bool, Option("--log-requests", help="Log each request's route, model, status and time.")
    ] = False,
) -> None:
    """Serve models over HTTP, with OpenAI's routes and the Open Inference Protocol."""
    sources, settings = _parse_models(models), Settings(**asdict(flags))
    check_packages()
    from emery.serving import _server
    from emery.serving._app import build_app
    from emery.serving._models import Models

    _log_to_stderr(logging.INFO if log_requests else logging.WARNING)
    hosted, listener = Models(sources, settings), _server.listen(host, port)
    print_note(f"Listening on {(url := _server.url_of(listener))}")
    if _server.is_exposed(listener) and not settings.api_key:
        print_note(
            "warning: anyone who can reach this port can use the models; "
            f"give --api-key, or set {KEY_VARIABLE}"
        )

    def announce(model: "HostedModel") -> None:
        print_note(f"{model.name} is ready at {url}{model.route}")

    with _server.serving(build_app(hosted), listener, settings) as has_ended:
        try:
            for number in _STOP_SIGNALS:
                if signal.getsignal(number) != signal.SIG_IGN:
                    signal.signal(number, _stop)
            with compile_progress():
                hosted.load(announce)
            gc.freeze()  # Or a full collection would visit all that loading has left.
            wait_for(has_ended)
            raise Error("the server has stopped unexpectedly")
        except KeyboardInterrupt:
            print_note("Stopping, once the requests in progress are answered")


def _stop(*_: object) -> NoReturn:
    for number in _STOP_SIGNALS:  # A second signal ends the process at once.
        signal.signal(number, signal.SIG_DFL)
    raise KeyboardInterrupt


def _parse_models(items: list[str]) -> dict[str, str]:
    sources: dict[str, str] = {}
    for item in items:
        name, separator, source = item.partition("=")
        if not separator or os.path.exists(item) or "://" in name:
            name, source = _default_name(item), item
        if not name or not source:
            raise typer.BadParameter(f"{item!r} is not of the form NAME=SOURCE")
        if name in sources:
            raise typer.BadParameter(f"two models are named {name!r}; give each as NAME=SOURCE")
        sources[name] = source
    return sources


def _default_name(source: str) -> str:
    """The last part of a path or an address, without a revision or a format's suffix."""
    last = os.path.basename(os.path.abspath(source))
    return re.sub(r"@.*|\.(onnx|gguf|emery|tflite|pb|safetensors|nnef(\.\w+)*)$", "", last)


def _log_to_stderr(level: int) -> None:
    handler, log = logging.StreamHandler(), logging.getLogger("emery.serving")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    log.addHandler(handler)
    log.setLevel(level)
