"""Evaluate many sizes at once, quickly enough to do it for every new shape."""

from collections.abc import Callable, Iterable, Mapping

from emery.base.dim import Atom, Size, terms_of

SizeProgram = Callable[[Mapping[str, int]], list[int]]

_FUNCTIONS = {
    "divide": lambda dividend, divisor: dividend // divisor if divisor else 0,
    "min": min,
    "max": max,
    "broadcast": lambda *sizes: next((size for size in sizes if size != 1), 1),
}


def compile_sizes(sizes: Iterable[Size]) -> SizeProgram:
    """A function from the symbols' values to the value of each of `sizes`.

    It is straight-line Python that computes each shared part once. Symbols' names come from
    model files, so they are looked up in a list and never appear in the source.
    """
    names: list[str] = []
    lines: list[str] = []
    variables: dict[Atom, str] = {}

    def atom_source(atom: Atom) -> str:
        if atom not in variables:
            if atom.kind == "symbol":
                source = f"symbols[names[{len(names)}]]"
                names.append(atom.text)
            else:
                source = f"{atom.kind}({', '.join(map(size_source, atom.operands))})"
            variables[atom] = f"atom{len(variables)}"
            lines.append(f"{variables[atom]} = {source}")
        return variables[atom]

    def size_source(size: Size) -> str:
        return " + ".join(
            "*".join([str(factor), *map(atom_source, monomial)])
            for monomial, factor in terms_of(size).items()
        )

    results = ", ".join(map(size_source, sizes))
    body = "\n    ".join([*lines, f"return [{results}]"])
    scope: dict = {**_FUNCTIONS, "names": names}
    exec(f"def evaluate(symbols):\n    {body}", scope)
    return scope["evaluate"]
