"""`emery convert`: write a model as NNEF."""

from pathlib import Path
from typing import Annotated

from typer import Option

from emery.cli import options
from emery.cli.terminal import print_line, show_json, show_table
from emery.tools.conversion import convert_to_nnef


def convert(
    source: options.ModelName,
    save: Annotated[
        Path,
        Option(
            "--save", "-o", metavar="FILE", help="OUT.nnef.tar, OUT.nnef.tgz, or a folder OUT.nnef."
        ),
    ],
    facts: options.Facts = None,
    outputs: options.Outputs = None,
    signature: options.Signature = None,
    sizes: options.Sizes = None,
    as_json: options.AsJson = False,
) -> None:
    """Write a model as standard NNEF, which has fixed sizes."""
    input_facts = options.parse_assignments(facts, "NAME=FACT")
    conversion = convert_to_nnef(
        source, save, input_facts, outputs, options.parse_sizes(sizes), signature
    )
    sides = {"inputs": conversion.inputs, "outputs": conversion.outputs}
    if as_json:
        report = {side: [item._asdict() for item in items] for side, items in sides.items()}
        show_json({**report, "sizes": conversion.sizes})
        return
    for side, items in sides.items():
        show_table(side.title(), ("name", "written as", "type"), items)
    if conversion.sizes:
        fixed = ", ".join(f"{name} = {size}" for name, size in conversion.sizes.items())
        print_line(f"Sizes are fixed at {fixed}; --size chooses others.")
    print_line(f"Saved to {save}")
