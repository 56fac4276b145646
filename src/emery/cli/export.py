"""`emery export`: compile a model ahead of time into a library for C or JavaScript."""

import shlex
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from emery.api.load import open_model
from emery.base.display import with_si_prefix
from emery.cli import options
from emery.cli.terminal import print_line, show_json, show_table, spinner
from emery.tools.random_feeds import choose_sizes


def export(
    source: options.ModelName,
    name: Annotated[str, Option(help="The prefix of the file names and C identifiers.")],
    save: Annotated[Path, Option("--save", "-o", metavar="DIR", help="The folder to write to.")],
    target: Annotated[str, Option(help=f"{options.TARGET_NAMES} Or wasm32.")] = "host",
    stream: Annotated[
        str | None, Option(metavar="SYMBOL", help="Stream the input in chunks along this axis.")
    ] = None,
    state: options.State = False,
    carry: options.Carry = None,
    any_sizes: Annotated[
        bool, Option("--any-sizes", help="Also accept sizes that fail a shape guard. It is slower.")
    ] = False,
    facts: options.Facts = None,
    outputs: options.Outputs = None,
    assume: options.Assume = None,
    signature: options.Signature = None,
    precision: options.Precision = None,
    sizes: Annotated[
        list[str] | None,
        Option("--size", "-s", metavar="SYMBOL=N", help="A symbol's value in the example program."),
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Write a model as a library for C or JavaScript, which needs no Python."""
    # Imported here, because its template engine is slow to import.
    from emery.export import ExportMode, export_model, named_target

    if stream is not None and (state or carry or any_sizes):
        raise typer.BadParameter("--stream cannot be combined with --state, --carry or --any-sizes")
    pairs = options.parse_carry(carry) if state or carry else None
    load_options = options.LoadOptions(
        source, facts, outputs, assume, signature, precision=precision
    )
    with spinner("Compiling"):
        model = open_model(source, **load_options.keywords, target=named_target(target))
        mode = ExportMode(stream, pairs, any_sizes)
        exported = export_model(
            model, name, save, mode, choose_sizes(model, options.parse_sizes(sizes))
        )
    sides = {
        side: [{"name": key, "type": str(type_)} for key, type_ in types.items()]
        for side, types in exported.signature._asdict().items()
    }
    files = {str(path): path.stat().st_size for path in exported.files}
    if as_json:
        show_json({**sides, "files": files, "link_command": exported.link_command})
        return
    for side, items in sides.items():
        rows = ((number, *item.values()) for number, item in enumerate(items))
        show_table(side.title(), (">#", "name", "type"), rows)
    show_table(
        "Files", ("path", ">size"), ((path, with_si_prefix(n, "B")) for path, n in files.items())
    )
    if exported.link_command:
        print_line(
            "There is no linker here. For a shared library, install the extra `export` and repeat "
            f"the command, or run this in {save}:"
        )
        print(shlex.join(exported.link_command))
