"""What lies where in a context, and in the part that its forks share."""

from collections.abc import Hashable
from enum import IntEnum

from emery.base.dtypes import I32, I64
from emery.codegen.expr import Expr
from emery.codegen.pointer import Pointer
from emery.codegen.target import Target
from emery.export.library.allocation import BLOCK_WORDS
from emery.export.library.errors import FallibleBuilder


class Shared(IntEnum):
    CONTEXTS = 0
    WEIGHTS = 1  # In OWN_WEIGHTS, or in the caller's memory.
    THREADS = 2
    PROCESS = 3  # That which the workers belong to, or 0 if there are none.
    OWN_WEIGHTS = 4
    POOL = OWN_WEIGHTS + BLOCK_WORDS
    WORDS = POOL + BLOCK_WORDS


class Context(IntEnum):
    SHARED = 0
    HAS_BEGUN = 1
    HAS_ENDED = 2
    MUTEX = 3  # All zeros is one that is free.
    WORDS = MUTEX + 8


class Layout:
    """Generators ask for further words as they need them. Equal keys get the same words."""

    def __init__(self, target: Target) -> None:
        self.target, self.words = target, int(Context.WORDS)
        self.blocks: set[int] = set()
        self.kept_blocks: set[int] = set()  # Their contents last from one call to the next.
        self._places: dict[Hashable, int] = {}

    def place(self, key: Hashable, words: int) -> int:
        if key not in self._places:
            self._places[key] = self.words
            self.words += words
        return self._places[key]


class ContextCode(FallibleBuilder):
    """The second parameter is the context."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout.target)
        self.layout, self.context = layout, self.pointer_parameter(I64)

    @property
    def shared(self) -> Pointer:
        return self.pointer(self.context[Context.SHARED], I64)

    @property
    def has_begun(self) -> Expr:
        return self.context[Context.HAS_BEGUN].ne(0)

    def words(self, key: Hashable, count: int) -> Pointer:
        return self.context + self.layout.place(key, count)

    def block(self, key: Hashable, is_kept: bool = False) -> Pointer:
        self.layout.blocks.add(place := self.layout.place(key, BLOCK_WORDS))
        if is_kept:
            self.layout.kept_blocks.add(place)
        return self.context + place


def has_workers(shared: Pointer) -> Expr:
    """A child of fork() has none of its parent's threads."""
    return shared[Shared.PROCESS].eq(shared.code.call("getpid", returns=I32).to(I64))
