"""Generate code that binds the symbols to a call's shapes, and checks the model's requirements."""

from collections.abc import Iterable, Mapping, Sequence

from emery.base import dim
from emery.base.dim import Size
from emery.base.guards import Relation, Requirement
from emery.codegen.expr import Expr, Index, select
from emery.export.library.c_structs import Status
from emery.export.library.errors import MessagePart
from emery.export.library.layout import ContextBuilder
from emery.export.library.sizes import SizeProgramBuilder, Symbols, evaluate
from emery.runtime.binder import MAX_SYMBOL_VALUE, SymbolBinder

InputShapes = Mapping[str, Sequence[Expr]]

_ACTUAL = "_actual size"  # It cannot clash, since no symbol has a space in its name.


def bind_symbols(
    code: ContextBuilder, binder: SymbolBinder, shapes: InputShapes
) -> dict[str, Index]:
    """Emit what `binder.bind` and then `binder.check` do in Python."""
    names, symbols = list(binder.types), dict[str, Index]()
    for name, (size, input_index, axis) in binder.definitions.items():
        actual = shapes[names[input_index]][axis]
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
            *_describe_sources(dim.symbols_of([stated]), symbols, binder.sources),
        )
    check_requirements(code, binder.check.requirements, symbols, binder.sources)
    return symbols


def check_requirements(
    code: ContextBuilder,
    requirements: Sequence[Requirement],
    symbols: Symbols,
    sources: Mapping[str, str],
) -> None:
    """Emit a check of each requirement, which fails with the message that Python would give."""
    if not requirements:
        return
    instructions = SizeProgramBuilder(symbols)
    violations = list(map(instructions.violation, requirements))
    values = instructions.evaluate(code)
    for item, violation in zip(requirements, violations, strict=True):
        with code.failing(values[violation].ne(0), Status.BAD_SIZES):
            # `violation` already added both sizes, so this only looks up their numbers.
            left, right = (
                [size] if isinstance(size, int) else [values[instructions.size(size)], f" ({size})"]
                for size in (item.left, item.right)
            )
            code.append_message(
                *(f"{item.subject} are ", *left, " and ", *right, f", but {item.relation.value}"),
                *_describe_sources(item.symbols, symbols, sources),
            )


def _describe_sources(
    names: Iterable[str], symbols: Symbols, sources: Mapping[str, str]
) -> list[MessagePart]:
    """The message parts that say what value each symbol has, and where it came from."""
    known = sorted(sources.keys() & set(names))
    return [part for name in known for part in (f"; {name} = ", symbols[name], f" {sources[name]}")]


def _solve(code: ContextBuilder, size: Size, name: str, actual: Expr, symbols: Symbols) -> Expr:
    """Emit a bisection for the smallest `name` at which a monotonic size reaches `actual`."""

    def is_at_least(left: Size, right: Size, value: Index) -> Expr:
        instructions = SizeProgramBuilder({**symbols, name: value, _ACTUAL: actual})
        violation = instructions.violation(Requirement(Relation.AT_LEAST, left, right, ""))
        return instructions.evaluate(code)[violation].eq(0)

    wanted = dim.symbol(_ACTUAL)
    rises = is_at_least(size, dim.substitute(size, {name: 0}), MAX_SYMBOL_VALUE)
    low, high = code.variable(0), code.variable(MAX_SYMBOL_VALUE)
    with code.while_true() as bisection:
        bisection.break_if(low.value >= high.value)
        middle = (low.value + high.value) // 2
        reaches = select(
            rises, is_at_least(size, wanted, middle), is_at_least(wanted, size, middle)
        )
        low.value = select(reaches, low.value, middle + 1)
        high.value = select(reaches, middle, high.value)
    return low.value
