"""Export a model: write all its files, or none."""

import ctypes
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from emery.api.model import Model, driver_of
from emery.base import dim
from emery.base.atomic_files import replacing_files
from emery.base.errors import Error
from emery.codegen.llvm import standalone_object
from emery.export.library.functions import functions
from emery.export.library.tensors import Signature
from emery.export.linking import link, link_command
from emery.export.plans import Form, design_for
from emery.export.sources import c_sources
from emery.export.weights import Weights
from emery.plan.steps import NativeStep

_LONGEST_NAME = 64


class Exported(NamedTuple):
    """`link_command` is left to the user if there is no linker here."""

    signature: Signature
    files: list[Path]
    link_command: list[str] | None


def export_model(
    model: Model, name: str, folder: Path, form: Form, sizes: Mapping[str, int]
) -> Exported:
    """For the target in the model's settings. `sizes` are the symbols' values in the example."""
    _check_name(name)
    target = driver_of(model).options.target
    command, design = link_command(name, target), design_for(model, form)
    weights = Weights(design.plan)
    public, header = functions(name, design, weights, target)
    kernels = [step.kernel.routine for step in design.plan.steps if isinstance(step, NativeStep)]
    code = standalone_object(public, kernels, target)
    described = " ".join([target.architecture, *target.required_features])
    types = driver_of(model).types.shared if form.any_sizes else design.signature.inputs
    shapes = {
        n: [dim.evaluate(size, sizes) for size in types[n].shape] for n in design.signature.inputs
    }
    header_text, example_text = c_sources(name, design, described, shapes)
    names = [f"{name}.o", f"{name}.h", f"{name}.weights", f"{name}_example.c", f"lib{name}.so"]
    with replacing_files(folder, names) as paths:
        paths[0].write_bytes(code)
        paths[1].write_text(header_text, "ascii")
        weights.save(paths[2], header)
        paths[3].write_text(example_text, "ascii")
        is_linked = link(command, paths[0].parent)
    files = [folder / each for each in (names if is_linked else names[:-1])]
    return Exported(design.signature, files, None if is_linked else command)


def _check_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name) or len(name) > _LONGEST_NAME:
        raise Error(
            f"the name {name!r} begins every name in C, so it must be a letter and then letters, "
            f"digits or underscores, {_LONGEST_NAME} at most"
        )
    for taken in (f"{name}_{verb}" for verb in ("create", "destroy", "run", "reset", "flush")):
        if hasattr(ctypes.CDLL(None), taken):
            raise Error(f"the name {name!r} would hide the system's {taken}")
