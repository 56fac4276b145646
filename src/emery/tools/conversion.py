"""Write a model in another format."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from emery.base import dim
from emery.base.assumptions import Assumptions
from emery.base.errors import ModelError, list_names, unknown_name_error
from emery.base.extras import requiring_extra
from emery.base.types import Boxed, TensorType
from emery.compiler import InputTypes
from emery.formats.locating import ModelSource
from emery.formats.opening import open_source
from emery.passes import simplify_portably


class ConvertedTensor(NamedTuple):
    """An input or output of a converted model, with its name in the new file."""

    name: str
    written_as: str
    type: str


class Conversion(NamedTuple):
    """The converted model's inputs and outputs, and the value that each symbol was fixed at."""

    inputs: list[ConvertedTensor]
    outputs: list[ConvertedTensor]
    sizes: dict[str, int]


def convert_to_nnef(
    model: ModelSource,
    path: Path,
    facts: Mapping[str, str],
    outputs: Iterable[str] | None,
    sizes: Mapping[str, int],
    signature: str | None,
) -> Conversion:
    """Write a model as standard NNEF, which has only static shapes.

    A symbol on a first axis is taken as 1, unless `sizes` gives its value.
    """
    with requiring_extra("nnef"):
        from emery.formats.nnef import write_nnef
    source = open_source(model, signature, list(facts))
    types = InputTypes(source, facts, Assumptions(()))
    wanted = list(dict.fromkeys(outputs or source.outputs))
    needed = source.needed_inputs(wanted) if outputs else types.required
    inputs = {name: types.speculative[name] for name in types.required if name in needed}
    if boxed := [name for name, type_ in inputs.items() if isinstance(type_, Boxed)]:
        raise ModelError(f"NNEF needs a tensor of known shape for input {list_names(boxed)}")
    symbols = dim.symbols_of(size for type_ in inputs.values() for size in type_.shape)
    if unknown := sizes.keys() - symbols:
        raise unknown_name_error("symbol", min(unknown), sorted(symbols))
    batch_symbols = dim.symbols_of(size for type_ in inputs.values() for size in type_.shape[:1])
    chosen = dict.fromkeys(sorted(batch_symbols), 1) | dict(sizes)
    if missing := sorted(symbols - chosen.keys()):
        raise ModelError(f"NNEF has fixed sizes; give {list_names(missing)} with --size SYMBOL=N")
    fixed = {
        name: TensorType(type_.dtype, tuple(dim.evaluate(size, chosen) for size in type_.shape))
        for name, type_ in inputs.items()
    }
    if empty := [name for name, type_ in fixed.items() if 0 in type_.shape]:
        raise ModelError(f"NNEF has no empty tensors, but input {list_names(empty)} would be one")
    graph = source.build(fixed, wanted)
    simplify_portably(graph)
    input_names, output_names = write_nnef(graph, path)
    return Conversion(
        [ConvertedTensor(name, input_names[name], str(type_)) for name, type_ in fixed.items()],
        [
            ConvertedTensor(name, output_names[name], str(value.type))
            for name, value in graph.outputs.items()
        ],
        chosen,
    )
