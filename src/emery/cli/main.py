"""The entry point of the `emery` command."""

import sys
from typing import Annotated

import typer

import emery
from emery.base.display import printable
from emery.cli.batch import batch
from emery.cli.bench import bench
from emery.cli.cache import cache
from emery.cli.compare import compare
from emery.cli.compile import compile
from emery.cli.convert import convert
from emery.cli.demo import demo
from emery.cli.export import export
from emery.cli.generate import generate
from emery.cli.groups import with_groups
from emery.cli.inspect import inspect
from emery.cli.profile import profile
from emery.cli.quantize import quantize
from emery.cli.run import run

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
_COMMANDS = (
    demo,
    run,
    inspect,
    bench,
    profile,
    compare,
    batch,
    convert,
    quantize,
    generate,
    export,
    compile,
    cache,
)
for command in _COMMANDS:
    app.command()(with_groups(command))


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"emery {emery.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    """Compile neural networks to machine code for this CPU, and run them."""


def main() -> None:
    """Run the command, printing any Emery error as a message without a traceback."""
    try:
        app(prog_name="emery")
    except emery.Error as error:
        sys.exit("error: " + "\n".join(map(printable, str(error).split("\n"))))
