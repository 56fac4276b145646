"""Export a model: write all its files, or none."""

import ctypes
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from emery.api.model import Model, supplier_of
from emery.base import dim
from emery.base.atomic_files import replace_files_atomically
from emery.base.errors import Error
from emery.codegen.llvm import standalone_object
from emery.export.library.functions import public_functions
from emery.export.library.tensors import LibrarySignature
from emery.export.linking import link, link_command
from emery.export.plans import ExportMode, plan_export
from emery.export.sources import c_sources
from emery.export.weights import WeightsFile
from emery.plan.steps import NativeStep

_MAX_NAME_LENGTH = 64


class ExportResult(NamedTuple):
    """What an export wrote. If no linker was found, `link_command` is for the user to run."""

    signature: LibrarySignature
    files: list[Path]
    link_command: list[str] | None


def export_model(
    model: Model, name: str, folder: Path, mode: ExportMode, sizes: Mapping[str, int]
) -> ExportResult:
    """Export for the target in the model's options. `sizes` bind the symbols in the C example."""
    _check_name(name)
    target = supplier_of(model).options.target
    command, export_plan = link_command(name, target), plan_export(model, mode)
    weights = WeightsFile(export_plan.program.constants)
    public, weights_header = public_functions(name, export_plan, weights, target)
    kernels = [
        step.kernel.routine for step in export_plan.plan.steps if isinstance(step, NativeStep)
    ]
    code = standalone_object(public, kernels, target)
    target_text = " ".join([target.architecture, *target.required_features])
    # With `any_sizes` the signature has symbols of its own, which `sizes` does not bind.
    declared = supplier_of(model).interface.input_types
    types = declared if mode.any_sizes else export_plan.signature.inputs
    example_shapes = {
        n: [dim.evaluate(size, sizes) for size in types[n].shape]
        for n in export_plan.signature.inputs
    }
    header_text, example_text = c_sources(name, export_plan, target_text, example_shapes)
    names = [f"{name}.o", f"{name}.h", f"{name}.weights", f"{name}_example.c", f"lib{name}.so"]
    with replace_files_atomically(folder, names) as paths:
        object_path, header_path, weights_path, example_path, _ = paths
        object_path.write_bytes(code)
        header_path.write_text(header_text, "ascii")
        weights.save(weights_path, weights_header)
        example_path.write_text(example_text, "ascii")
        is_linked = link(command, object_path.parent)
    files = [folder / file_name for file_name in (names if is_linked else names[:-1])]
    return ExportResult(export_plan.signature, files, None if is_linked else command)


def _check_name(name: str) -> None:
    """Refuse a name that is not a C identifier, or that would shadow a system function."""
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name) or len(name) > _MAX_NAME_LENGTH:
        raise Error(
            f"the name {name!r} begins every name in C, so it must be a letter and then letters, "
            f"digits or underscores, {_MAX_NAME_LENGTH} at most"
        )
    for taken in (f"{name}_{verb}" for verb in ("create", "destroy", "run", "reset", "flush")):
        if hasattr(ctypes.CDLL(None), taken):
            raise Error(f"the name {name!r} would hide the system's {taken}")
