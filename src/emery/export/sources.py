"""The header and the example program, in C."""

from collections.abc import Mapping

import jinja2

from emery.base.dtypes import PRIMITIVE, dtype_named
from emery.export.library.functions import Design
from emery.export.library.records import MESSAGE_BYTES, Status
from emery.formats.onnx.tensors import element_code
from emery.ir.graph import MAX_RANK

_C_TYPES = {
    "f32": "float",
    "f64": "double",
    "bool": "uint8_t",
    "f16": "uint16_t",
    "bf16": "uint16_t",
}


def c_string(text: object) -> str:
    """Safe in code, and at the end of a line's comment. `?` could begin a trigraph."""
    stored = str(text).encode(errors="backslashreplace")
    plain = set(range(0x20, 0x7F)) - set(b'"\\?*')
    return '"' + "".join(chr(b) if b in plain else f"\\{b:03o}" for b in stored) + '"'


def c_sources(
    name: str, design: Design, target: str, shapes: Mapping[str, list[int]]
) -> tuple[str, str]:
    """The example gives its inputs these `shapes`."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("emery.export", "templates"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["c_string"] = c_string
    inputs, outputs = design.signature
    facts = {
        "name": name,
        "NAME": name.upper(),
        "target": target,
        "inputs": inputs,
        "outputs": outputs,
        "has_state": design.has_state,
        "delay": design.delay,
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
    return header.render(facts), example.render(facts)
