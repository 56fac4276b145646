"""Constant data for generated code. Users' text is written as numbers, so it stays data."""

from collections.abc import Iterable

from emery.base.dtypes import I64
from emery.codegen.expr import literal_text
from emery.codegen.routine import Routine, symbol_for


def constant_bytes(contents: bytes) -> Routine:
    return _data("bytes", _byte_array(contents), ())


def constant_string(text: str) -> Routine:
    """As a string of C, in UTF-8."""
    return constant_bytes(text.encode(errors="backslashreplace") + b"\0")


def constant_words(items: Iterable[int | Routine]) -> Routine:
    """Of 64 bits each. A routine stands for its address."""
    words = list(items)
    texts = (
        f"ptrtoint (ptr @{item.symbol} to i64)"
        if isinstance(item, Routine)
        else literal_text(item, I64)
        for item in words
    )
    value = f"[{len(words)} x i64] [{', '.join(f'i64 {text}' for text in texts)}], align 8"
    return _data("words", value, (item for item in words if isinstance(item, Routine)))


def machine_code(name: str, instructions: bytes) -> Routine:
    """A function that is these bytes, for instructions that LLVM cannot be asked for."""
    text = f"() naked nounwind prologue {_byte_array(instructions)}\n{{\nunreachable\n}}"
    symbol = symbol_for(name, text)
    return Routine(symbol, f"define void @{symbol}{text}", ())


def _byte_array(contents: bytes) -> str:
    escaped = "".join(f"\\{byte:02X}" for byte in contents)
    return f'[{len(contents)} x i8] c"{escaped}"'


def _data(name: str, value: str, referred: Iterable[Routine]) -> Routine:
    symbol, others = symbol_for(name, value), tuple(dict.fromkeys(referred))
    lines = [f"@{symbol} = constant {value}", *(other.declaration for other in others)]
    return Routine(symbol, "\n".join(lines), others)
