"""`emery compile`: save a model with its machine code, so that it starts at once."""

import contextlib
from pathlib import Path
from typing import Annotated

from typer import Option

from emery.api.load import open_model
from emery.api.model import driver_of
from emery.base.display import with_si_prefix
from emery.base.errors import ModelError
from emery.cli import options
from emery.cli.terminal import print_line, show_json, spinner
from emery.formats.saved_models import SUFFIX
from emery.runtime.state import carried_pairs, check_carried_pairs, state_key
from emery.text.decoder import decoder_state


def compile(
    source: options.ModelName,
    save: Annotated[
        Path, Option("--save", "-o", metavar="FILE", help=f"The file to write: NAME{SUFFIX}.")
    ],
    targets: Annotated[
        list[str] | None,
        Option("--target", metavar="NAME", help=f"{options.TARGET_NAMES} May be repeated."),
    ] = None,
    streams: Annotated[
        list[str] | None,
        Option("--stream", metavar="SYMBOL", help="Also compile a stream along this axis."),
    ] = None,
    state: options.State = False,
    carry: options.Carry = None,
    facts: options.Facts = None,
    outputs: options.Outputs = None,
    assume: options.Assume = None,
    signature: options.Signature = None,
    precision: options.Precision = None,
    as_json: options.AsJson = False,
) -> None:
    """Save a model compiled, as a file that `emery.load` and the other commands start at once."""
    pairs = options.parse_carry(carry)
    load_options = options.LoadOptions(
        source, facts, outputs, assume, signature, precision=precision
    )
    with spinner("Compiling"):
        # Nothing is compiled before `save`, so the host's code is not made unless it is wanted.
        model = open_model(source, **load_options.keywords)
        driver = driver_of(model)
        if state or pairs:
            carried = carried_pairs(driver.interface, pairs)
            stateful = driver.specialize(state_key(driver.interface, carried))
            check_carried_pairs(driver.interface, stateful.signature, carried)
            with contextlib.suppress(ModelError):  # It need not be a language model.
                driver.specialize(state_key(driver.interface, *decoder_state(model)))
        for symbol in streams or ():
            driver.specialize_stream(symbol)
        model.save(save, targets=targets or "host")
    if as_json:
        show_json({"file": str(save), "bytes": save.stat().st_size})
        return
    print_line(f"Wrote {save}, {with_si_prefix(save.stat().st_size, 'B')}.")
    if not save.name.endswith(SUFFIX):
        print_line(f"Its code is used only under a name that ends in {SUFFIX}.")
