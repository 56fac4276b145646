"""Bind the symbols to a call's shapes, and check what the model requires of them."""

from collections.abc import Iterable, Mapping, Sequence

from emery.base import dim
from emery.base.dim import Size
from emery.base.guards import Relation, Requirement
from emery.codegen.expr import Expr, Index, select
from emery.export.library.errors import Part
from emery.export.library.layout import ContextCode
from emery.export.library.records import Status
from emery.export.library.sizes import Instructions, Symbols, evaluate
from emery.runtime.binder import MAX_SYMBOL_VALUE, SymbolBinder

Shapes = Mapping[str, Sequence[Expr]]

_ACTUAL = "_actual size"  # No symbol has a space in its name.


def bind_symbols(code: ContextCode, binder: SymbolBinder, shapes: Shapes) -> dict[str, Index]:
    """As `binder.bind` and then `binder.check` do."""
    names, symbols = list(binder.types), dict[str, Index]()
    for name, (size, number, axis) in binder.definitions.items():
        actual = shapes[names[number]][axis]
        is_bare = dim.symbol_name(size)
        symbols[name] = actual if is_bare else _solve(code, size, name, actual, symbols)
    axes = [(n, *item) for n, type_ in binder.types.items() for item in enumerate(type_.shape)]
    values = evaluate(code, symbols, (size for _, _, size in axes))
    for (name, axis, stated), wanted in zip(axes, values, strict=True):
        code.fail_if(
            shapes[name][axis].ne(wanted),
            Status.BAD_SIZES,
            f"input {name!r} must have shape {dim.shape_text(binder.types[name].shape)}, ",
            *(f"but its axis {axis} is ", shapes[name][axis]),
            *_origins(dim.symbols_of([stated]), symbols, binder.sources),
        )
    check_requirements(code, binder.check.requirements, symbols, binder.sources)
    return symbols


def check_requirements(
    code: ContextCode,
    requirements: Sequence[Requirement],
    symbols: Symbols,
    sources: Mapping[str, str],
) -> None:
    if not requirements:
        return
    instructions = Instructions(symbols)
    breaches = list(map(instructions.breach, requirements))
    values = instructions.evaluate(code)
    for item, breach in zip(requirements, breaches, strict=True):
        with code.failing(values[breach].ne(0), Status.BAD_SIZES):
            left, right = (
                [size] if isinstance(size, int) else [values[instructions.size(size)], f" ({size})"]
                for size in (item.left, item.right)
            )
            code.say(
                *(f"{item.subject} are ", *left, " and ", *right, f", but {item.relation.value}"),
                *_origins(item.symbols, symbols, sources),
            )


def _origins(names: Iterable[str], symbols: Symbols, sources: Mapping[str, str]) -> list[Part]:
    told = sorted(sources.keys() & set(names))
    return [part for name in told for part in (f"; {name} = ", symbols[name], f" {sources[name]}")]


def _solve(code: ContextCode, size: Size, name: str, actual: Expr, symbols: Symbols) -> Expr:
    """The least value of `name` at which a rising or falling `size` reaches `actual`."""

    def is_at_least(left: Size, right: Size, value: Index) -> Expr:
        instructions = Instructions({**symbols, name: value, _ACTUAL: actual})
        breach = instructions.breach(Requirement(Relation.AT_LEAST, left, right, ""))
        return instructions.evaluate(code)[breach].eq(0)

    wanted = dim.symbol(_ACTUAL)
    rises = is_at_least(size, dim.substitute(size, {name: 0}), MAX_SYMBOL_VALUE)
    low, high = code.variable(0), code.variable(MAX_SYMBOL_VALUE)
    with code.while_true() as halving:
        halving.break_if(low.value >= high.value)
        middle = (low.value + high.value) // 2
        reaches = select(
            rises, is_at_least(size, wanted, middle), is_at_least(wanted, size, middle)
        )
        low.value = select(reaches, low.value, middle + 1)
        high.value = select(reaches, middle, high.value)
    return low.value
