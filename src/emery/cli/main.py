"""The entry point of the `emery` command."""

import atexit
import gc
import importlib
import signal
import sys
from collections.abc import Iterable
from typing import Annotated, NoReturn

import typer

import emery
from emery.base.atomic_files import remove_scratch_folders
from emery.base.display import printable
from emery.cli.groups import with_groups

# Each is a function in the module of its name.
_COMMANDS = (
    *("demo", "run", "inspect", "bench", "profile", "compare", "batch"),
    *("convert", "quantize", "generate", "export", "compile", "cache"),
)


# Collecting the libraries' objects at exit would take longer than many a command does.
atexit.register(gc.freeze)


def _make_app(commands: Iterable[str] = _COMMANDS) -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback()(_root)
    for name in commands:
        app.command()(with_groups(getattr(importlib.import_module(f"emery.cli.{name}"), name)))
    return app


def __getattr__(name: str) -> typer.Typer:
    """`app` has all the commands, and so takes long to import."""
    if name != "app":
        raise AttributeError(name)
    return _make_app()


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"emery {emery.__version__}")
        raise typer.Exit


def _root(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    """Compile neural networks to machine code for this CPU, and run them."""


class _Terminated(SystemExit):
    """A signal asked the process to end. Its `code` is the signal's number."""


def _terminate(number: int, _: object) -> NoReturn:
    raise _Terminated(number)


def main() -> None:
    """Run the command, printing any Emery error as a message without a traceback.

    A signal to end unwinds the stack first, as Ctrl-C does, so that no partial file remains.
    """
    # One that is ignored, as under nohup, stays so.
    caught = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) == signal.SIG_DFL]
    ending_signal = None
    try:
        for number in caught:
            signal.signal(number, _terminate)
        # The others would import the compiler, which a model in the cache does not need.
        chosen = [name for name in _COMMANDS if [name] == sys.argv[1:2]]
        _make_app(chosen or _COMMANDS)(prog_name="emery")
    except emery.Error as error:
        sys.exit("error: " + "\n".join(map(printable, str(error).split("\n"))))
    except _Terminated as request:
        ending_signal = request.args[0]
    finally:
        remove_scratch_folders()
        for number in caught:
            signal.signal(number, signal.SIG_DFL)
    if ending_signal:
        signal.raise_signal(ending_signal)  # The parent should see what ended the process.
        sys.exit(128 + ending_signal)  # In a container, process 1 survives that.
