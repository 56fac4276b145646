"""Parse the dialect of NNEF that tract writes, which Khronos's parser rejects.

It has symbols and arithmetic in its shapes, tensor literals, and no strict typing. It has operator
expressions and fragments without declaring their extensions.
"""

import functools
import math
import re
from typing import Any

import lark

from emery.base.errors import ModelError
from emery.formats.nnef.elementwise import BINARY, UNARY
from emery.formats.nnef.syntax import Assignment, Document, Fragment, Invocation, Name, check_size

_TRACT_MARKER = re.compile(r"^[ \t]*(extension|fragment)\s+tract_", re.MULTILINE)
_CONSTANTS = {"true": True, "false": False, "inf": math.inf, "NaN": math.nan}
_OPERATORS = {"+": "add", "-": "sub", "*": "mul", "/": "div", "^": "pow"}
_OPERATORS |= {"<": "lt", ">": "gt", "<=": "le", ">=": "ge", "==": "eq", "!=": "ne"}
# A subscript picks an element of what these give. On any other call, it picks one of the results.
_GIVING_A_TENSOR = {*UNARY, *BINARY, "tract_core_shape_of", "[]", "results[]"}
# tract gives these standard operations another meaning.
_NONSTANDARD = {name: f"tract_{name}" for name in ("deconv", "max_pool", "round")}

_GRAMMAR = r"""
document: "version" NUMBER ";" _EXTENSION* fragment* graph
fragment: "fragment" name [ELEMENT] "(" parameters ")" "->" "(" parameters ")" (body | ";")
graph: "graph" name [ELEMENT] "(" parameters ")" "->" "(" parameters ")" body
parameters: (parameter ("," parameter)*)?
parameter: name (":" _type ("=" expression)?)?
_type: (_TYPE | "(" _type ("," _type)* ")") ("[" "]")*
body: "{" assignment* "}"
assignment: expression ("," expression)* "=" expression ";"

?expression: sum | expression COMPARISON sum -> binary
?sum: product | sum PLUS product -> binary | sum MINUS product -> binary
?product: signed | product TIMES signed -> binary
?signed: power | MINUS signed -> negative
?power: atom | power POWER exponent -> binary
?exponent: atom | MINUS exponent -> negative
?atom: NUMBER -> number
    | STRING -> string
    | name -> variable
    | name [ELEMENT] "(" (argument ("," argument)*)? ")" -> invocation
    | "[" (expression ("," expression)*)? "]" -> array
    | "(" expression ("," expression)* ")" -> group
    | atom "[" expression "]" -> subscript
argument: [name "="] expression
name: NAME | QUOTED_NAME

_EXTENSION: /extension\s[^;]*;/
_TYPE: /[\w?]+(\s*<[\w?\s]*>)?/
ELEMENT.2: /<[\w?= ]*>(?=\s*\()/
COMPARISON: /[<>=!]=|[<>]/
QUOTED_NAME.2: /i"[^"]*"/
NAME: /[^\W\d]\w*/
NUMBER: /[0-9]{1,400}(\.[0-9]*)?([eE][-+]?[0-9]+)?/
STRING: /"(\\.|[^"\\])*"|'(\\.|[^'\\])*'/
PLUS: "+"
MINUS: "-"
TIMES: "*" | "/"
POWER: "^"
%ignore /\s+|#[^\n]*/
"""

# The standard fragments that tract can evaluate, and that have no converter.
_STANDARD_FRAGMENTS = """version 1.0;
fragment rsqr(x) -> (y) { y = 1.0 / (x * x); }
fragment log2(x) -> (y) { y = log(x) / log(2.0); }
fragment softabs(x, epsilon) -> (y) { y = sqrt(x * x + epsilon); }
fragment moments(input, axes) -> (mean, variance) {
    mean = mean_reduce(input, axes = axes);
    variance = mean_reduce(sqr(input - mean), axes = axes);
}
fragment l1_normalization(input, axes, bias: scalar = 0.0, epsilon: scalar = 0.0) -> (y) {
    y = input / max(sum_reduce(abs(input), axes = axes) + bias, epsilon);
}
fragment l2_normalization(input, axes, bias: scalar = 0.0, epsilon: scalar = 0.0) -> (y) {
    y = input / max(sqrt(sum_reduce(sqr(input), axes = axes)) + bias, epsilon);
}
graph empty() -> () {}
"""


@lark.v_args(inline=True)
class _DocumentBuilder(lark.Transformer):
    """Builds a `Document` while parsing. Lark calls the method named after each grammar rule."""

    def document(self, _: str, *parts: tuple[str, Fragment]) -> Document:
        return Document(parts[-1][1], {n: f for n, f in parts[:-1] if f.assignments}, {})

    def fragment(
        self, name: str, _: Any, parameters: dict, results: dict, body: Any = ()
    ) -> tuple[str, Fragment]:
        defaults = {key: value for key, value in parameters.items() if value is not None}
        return _NONSTANDARD.get(name, name), Fragment(
            list(parameters), defaults, list(results), list(body)
        )

    graph = fragment

    def parameters(self, *pairs: tuple[str, Any]) -> dict[str, Any]:
        return dict(pairs)

    def parameter(self, name: str, default: Any = None) -> tuple[str, Any]:
        check_size(default)
        return name, default

    def array(self, *items: Any) -> list[Any]:
        return list(items)

    body = array

    def assignment(self, *parts: Any) -> Assignment:
        check_size(parts)
        return Assignment(self.group(*parts[:-1]), parts[-1])

    def binary(self, left: Any, symbol: str, right: Any) -> Invocation:
        return Invocation(_OPERATORS[symbol], (left, right))

    def subscript(self, target: Any, index: Any) -> Invocation:
        is_call = isinstance(target, Invocation) and target.operator not in _GIVING_A_TENSOR
        return Invocation("results[]" if is_call else "[]", (target, index))

    def negative(self, _: str, item: Any) -> Any:
        return -item if isinstance(item, int | float) else Invocation("neg", (item,))

    def number(self, text: str) -> float:
        return int(text) if text.isdecimal() else float(text)

    def string(self, text: str) -> str:
        return re.sub(r"\\(.)", r"\1", text[1:-1])

    def variable(self, name: str) -> Any:
        return _CONSTANTS.get(name, Name(name))

    def invocation(
        self, name: str, type_name: str | None, *arguments: tuple[str | None, Any]
    ) -> Invocation:
        positional = [value for key, value in arguments if key is None]
        named = {key: value for key, value in arguments if key is not None}
        if name == "tract_core_dyn_slice":  # Its `len` defines a symbol, and does not read one.
            named["len"] = length.text if isinstance(length := named.get("len"), Name) else ""
        return Invocation(
            _NONSTANDARD.get(name, name), positional, named, type_name and type_name.strip("< >")
        )

    def group(self, *items: Any) -> Any:
        return items[0] if len(items) == 1 else items

    def argument(self, name: str | None, value: Any) -> tuple[str | None, Any]:
        return name, value

    def name(self, text: str) -> str:
        return text[2:-1] if text.endswith('"') else str(text)


@functools.cache
def _parser() -> lark.Lark:
    return lark.Lark(_GRAMMAR, start="document", parser="lalr", transformer=_DocumentBuilder())


@functools.cache
def _standard_fragments() -> dict[str, Fragment]:
    document: Any = _parser().parse(_STANDARD_FRAGMENTS)
    return document.fragments


def is_tract_dialect(text: str) -> bool:
    """Whether the text declares one of tract's extensions or fragments."""
    return bool(_TRACT_MARKER.search(text))


def parse_tract_dialect(text: str) -> Document:
    try:
        document: Any = _parser().parse(text)
    except lark.UnexpectedInput as error:
        raise ModelError(
            f"graph.nnef cannot be read at line {error.line}, column {error.column}: "
            f"{text[error.pos_in_stream :][:40]!r}"
        ) from None
    return document._replace(fragments=_standard_fragments() | document.fragments)
