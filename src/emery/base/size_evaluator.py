"""Evaluate many sizes at once, quickly enough to do it for every new shape."""

import math
from collections.abc import Callable, Iterable, Mapping

from emery.base.dim import Atom, Size, atoms_in_order, terms_of

SizeProgram = Callable[[Mapping[str, int]], list[int]]

# Python's compiler recurses along a chain of `+` or `*`, so a longer chain becomes a call.
_MAX_CHAIN_LENGTH = 32
# The counterparts of `dim.FUNCTIONS`, for plain integers.
_FUNCTIONS = {
    "divide": lambda dividend, divisor: dividend // divisor if divisor else 0,
    "min": min,
    "max": max,
    "broadcast": lambda *sizes: next((size for size in sizes if size != 1), 1),
}


def compile_sizes(sizes: Iterable[Size]) -> SizeProgram:
    """Compile a function from the symbols' values to the value of each of `sizes`.

    It is straight-line Python that computes each shared subexpression once. Symbols' names come
    from model files, so they are looked up in a list and never appear in the source.
    """
    names: list[str] = []
    lines: list[str] = []
    variables: dict[Atom, str] = {}

    def size_source(size: Size) -> str:
        terms = [
            _chain_source("*", "prod", [str(coefficient), *map(variables.__getitem__, monomial)])
            for monomial, coefficient in terms_of(size).items()
        ]
        return _chain_source("+", "sum", terms)

    distinct = dict.fromkeys(sizes := list(sizes))
    for atom in atoms_in_order(distinct):
        if atom.kind == "symbol":
            source = f"symbols[names[{len(names)}]]"
            names.append(atom.text)
        else:
            source = f"{atom.kind}({', '.join(map(size_source, atom.operands))})"
        variables[atom] = f"atom{len(variables)}"
        lines.append(f"{variables[atom]} = {source}")
    sources = {size: size_source(size) for size in distinct}
    results = ", ".join(map(sources.__getitem__, sizes))
    body = "\n    ".join([*lines, f"return [{results}]"])
    scope: dict = {**_FUNCTIONS, "prod": math.prod, "names": names}
    exec(f"def evaluate(symbols):\n    {body}", scope)
    return scope["evaluate"]


def _chain_source(operator: str, function: str, parts: list[str]) -> str:
    return (
        operator.join(parts)
        if len(parts) <= _MAX_CHAIN_LENGTH
        else f"{function}([{','.join(parts)}])"
    )
