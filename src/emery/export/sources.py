"""Render an export's C header and example program."""

from collections.abc import Mapping

import jinja2

from emery.base.dtypes import PRIMITIVE, dtype_named
from emery.base.types import MAX_RANK
from emery.export.library.c_structs import MESSAGE_BYTES, Status
from emery.export.library.functions import ExportPlan
from emery.formats.onnx.tensors import element_code

_C_TYPES = {
    "f32": "float",
    "f64": "double",
    "bool": "uint8_t",
    "f16": "uint16_t",
    "bf16": "uint16_t",
}


def c_string(text: object) -> str:
    """Quote text as a C string literal that is also safe at the end of a `//` comment.

    `?` is escaped because it could begin a trigraph.
    """
    encoded = str(text).encode(errors="backslashreplace")
    unescaped = set(range(0x20, 0x7F)) - set(b'"\\?*')
    return '"' + "".join(chr(b) if b in unescaped else f"\\{b:03o}" for b in encoded) + '"'


def c_sources(
    name: str, export_plan: ExportPlan, target_text: str, shapes: Mapping[str, list[int]]
) -> tuple[str, str]:
    """Render the header and the example program, whose inputs have the given shapes."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("emery.export", "templates"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["c_string"] = c_string
    inputs, outputs = export_plan.signature
    variables = {
        "name": name,
        "NAME": name.upper(),
        "target": target_text,
        "inputs": inputs,
        "outputs": outputs,
        "has_state": export_plan.has_state,
        "delay": export_plan.delay,
        "statuses": list(Status),
        "types": {short: element_code(dtype_named(short)) for short in PRIMITIVE.names},
        "c_types": {
            short: _C_TYPES.get(short) or f"{dtype_named(short).name}_t"
            for short in PRIMITIVE.names
        },
        "max_rank": MAX_RANK,
        "message_bytes": MESSAGE_BYTES,
        "shapes": shapes,
    }
    header, example = map(environment.get_template, ("header.h.jinja", "example.c.jinja"))
    return header.render(variables), example.render(variables)
