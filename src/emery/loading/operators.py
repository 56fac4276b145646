"""What a NumPy step needs from the operators, which are imported only for a model that has one."""

from typing import Any

from emery.base.errors import UnsupportedOperatorError
from emery.base.locks import import_lock
from emery.runtime.constants import ConstantPool
from emery.runtime.linking import LinkContext
from emery.runtime.numpy_steps import Implementation
from emery.runtime.options import Options


class CustomOperators:
    """What the cache must know of users' operators, whose code it cannot compare.

    Attributes:
        names: those that are registered.
        overriding: those in a domain that Emery implements, which may replace one of its own.
        uses: counts their nodes in all the graphs built so far. What is compiled from a graph that
            has one is not cached.
    """

    names: set[str] = set()  # noqa: RUF012
    overriding: set[str] = set()  # noqa: RUF012
    uses = 0


def link_context(options: Options, pool: ConstantPool | None = None) -> LinkContext:
    """The context for a new model's programs."""
    return LinkContext(options, pool or ConstantPool(), _find_operator, _make_generator, {}, {})


def _find_operator(name: str) -> Implementation:
    with import_lock:
        from emery.ops import OPERATORS
    if name not in OPERATORS:
        raise UnsupportedOperatorError(
            f"the model was saved with the operator {name!r}; register it with `emery.register_op`"
        )
    return OPERATORS[name].run


def _make_generator(seed: Any) -> Any:
    with import_lock:
        from emery.ops.random import generator_for_seed
    return generator_for_seed(seed)
