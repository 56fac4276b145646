"""The functions that C calls. Each takes its error record last, and that may be null."""

from collections.abc import Callable, Mapping

from emery.base.display import printable
from emery.base.dtypes import I32, I64, U8
from emery.codegen.constants import constant_string, constant_words
from emery.codegen.expr import select
from emery.codegen.routine import Argument, Routine, RoutineBuilder
from emery.codegen.target import Target
from emery.export.library.layout import Context, ContextCode, Layout
from emery.export.library.records import MESSAGE_BYTES, Status
from emery.formats.onnx.tensors import element_code
from emery.ir.graph import MAX_RANK
from emery.ir.types import Type

# From the caller's arguments to a routine's.
Arrangement = Callable[..., tuple[Argument, ...]]


def entry(
    target: Target, routine: Routine, count: int, arrange: Arrangement = lambda *given: given
) -> Routine:
    """It takes `count` arguments before the error record."""
    code = RoutineBuilder(target)
    arguments, given = [code.integer_parameter() for _ in range(count)], code.integer_parameter()
    spare = code.stack_array(I32, 1 + MESSAGE_BYTES // I32.itemsize)
    error = code.pointer(select(given.ne(0), given, spare.address), I32)
    (error + 1).to(U8)[0] = 0
    error[0] = code.call(routine, error, *arrange(*arguments), returns=I64).to(I32)
    return code.finish("entry", error[0])


def in_turn(layout: Layout, routine: Routine, count: int, needed: Mapping[int, str]) -> Routine:
    """Calls on a context take turns. Of `count` further arguments, those `needed` are not null."""
    code = ContextCode(layout)
    arguments = [code.integer_parameter() for _ in range(count)]
    code.fail_if(code.context.address.eq(0), Status.BAD_ARGUMENT, "the context is null")
    for position, name in needed.items():
        code.fail_if(arguments[position].eq(0), Status.BAD_ARGUMENT, f"the {name} are null")
    code.call("pthread_mutex_lock", code.context + Context.MUTEX, returns=I32)
    status = code.status_of(routine, code.context, *arguments)
    code.call("pthread_mutex_unlock", code.context + Context.MUTEX, returns=I32)
    return code.finish("in_turn", status)


def listing(target: Target, side: str, types: Mapping[str, Type]) -> dict[str, Routine]:
    """For the side "input" or "output"."""
    code = RoutineBuilder(target)
    index = code.integer_parameter()
    with code.if_(~index.in_range(len(types))):
        code.ret(0)
    infos = code.address_of(constant_words(_info(*item) for item in types.items()))
    return {
        f"{side}_count": RoutineBuilder(target).finish(f"{side}_count", len(types)),
        f"{side}_info": code.finish(f"{side}_info", infos[index]),
    }


def _info(name: str, type_: Type) -> Routine:
    shape = [size if isinstance(size, int) else -1 for size in type_.shape]
    texts = constant_string(name), constant_string(printable(str(type_)))
    numbers = element_code(type_.dtype), type_.dtype.itemsize, len(shape)
    return constant_words([*texts, *numbers, *shape, *[0] * (MAX_RANK - len(shape))])
