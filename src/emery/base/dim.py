"""Symbolic sizes: integer polynomials in a canonical form, so that equal sizes compare equal.

A symbol stands for any integer from zero up. Arithmetic returns a plain `int` whenever the result
is constant, so `isinstance(size, int)` tests whether a size is known. Throughout Emery, a mapping
called `sizes` holds the values of symbols, by name.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias, TypeVar, cast, overload

from emery.base.errors import DimensionMismatchError, LimitError
from emery.base.locks import cached_property

MAX_EXPRESSION_LENGTH = 50_000
MAX_DEPTH = 150
MAX_COEFFICIENT_BITS = 256
# Nested min or max is flattened only up to this many operands, since all pairs are compared.
_MAX_FLATTENED_OPERANDS = 8
# Shared subexpressions would double the text with each layer, so a longer text becomes a digest.
_MAX_ATOM_TEXT_LENGTH = 300
_MAX_BOUND = 2**128  # Larger bounds become infinite, or their products would overflow a float.
_ANY_SIZE = (0, math.inf)
# How many results each memoized function keeps, and the longest text of a call that it keeps.
_MAX_MEMOIZED_CALLS, _MAX_MEMOIZED_TEXT_LENGTH = 4096, 2000
_TEXT = operator.attrgetter("text")

Bounds: TypeAlias = tuple[float, float]
Function = TypeVar("Function", bound=Callable[..., Any])


def _memoized(function: Function) -> Function:
    """Cache a function of sizes, since each layer of a network repeats much the same arithmetic."""
    results: dict[tuple, Any] = {}

    @functools.wraps(function)
    def call(*sizes: Any) -> Any:
        try:
            key = tuple([size if type(size) is int else size._key for size in sizes])
        except AttributeError:  # Such as one of NumPy's integers.
            return function(*sizes)
        if (result := results.get(key)) is None:
            result = function(*sizes)
            if len(results) >= _MAX_MEMOIZED_CALLS:
                results.clear()
            texts = (size._text for size in (result, *sizes) if type(size) is Symbolic)
            if sum(map(len, texts)) <= _MAX_MEMOIZED_TEXT_LENGTH:
                results[key] = result
        return result

    return cast(Function, call)


class Atom:
    """An indivisible factor of a polynomial: a symbol, or one of `FUNCTIONS` applied to sizes.

    `kind` is "symbol" or the function's name, and `depth` is how deeply functions are nested in it.
    Atoms are compared and hashed by their text alone.
    """

    def __init__(
        self,
        text: str,
        kind: str,
        operands: Shape,
        bounds: Bounds,
        depth: int = 0,
        symbols: frozenset[str] = frozenset(),
    ) -> None:
        self.text, self.kind, self.operands = text, kind, operands
        self.bounds, self.depth, self.symbols = bounds, depth, symbols

    @cached_property
    def narrowed_symbols(self) -> frozenset[tuple[str, Bounds]]:
        """The symbols in the atom that have bounds of their own, with those bounds."""
        if self.kind == "symbol" and self.bounds != _ANY_SIZE:
            return frozenset([(self.text, self.bounds)])
        return _narrowed_symbols(self.operands)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.text == other.text

    def __lt__(self, other: Atom) -> bool:
        return self.text < other.text

    def __hash__(self) -> int:
        return hash(self.text)


Monomial: TypeAlias = tuple[Atom, ...]  # A product of atoms, sorted by their text.


class Symbolic:
    """A size that depends on symbols, such as `batch` or `(height+1)/2`."""

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        if len(terms) > 1:
            terms = dict(sorted(terms.items(), key=_term_order))
        self._terms = terms
        self._text = _polynomial_text(terms)

    @cached_property
    def symbols(self) -> frozenset[str]:
        return frozenset().union(*{atom.symbols for monomial in self._terms for atom in monomial})

    @cached_property
    def _key(self) -> object:
        """What identifies this size to a cache. Equal texts may differ in their symbols' bounds."""
        narrowed = _narrowed_symbols([self])
        return (self._text, narrowed) if narrowed else self._text

    @cached_property
    def _bounds(self) -> Bounds:
        return _polynomial_bounds(self._terms)

    def substitute(self, sizes: Mapping[str, Size], memo: dict[Atom, Size] | None = None) -> Size:
        """Replace some or all of the symbols. `memo` caches results for shared subexpressions."""
        if sizes.keys().isdisjoint(self.symbols):
            return self
        memo = {} if memo is None else memo

        def replace(atom: Atom) -> Size:
            if atom.kind == "symbol":
                return sizes[atom.text] if atom.text in sizes else from_atom(atom)
            if atom not in memo:
                parts = []
                for size in atom.operands:
                    parts.append(size if isinstance(size, int) else size.substitute(sizes, memo))
                memo[atom] = FUNCTIONS[atom.kind](*parts)
            return memo[atom]

        # Comprehensions would cost extra stack frames for each level of nesting.
        terms: list[Size] = []
        for monomial, coefficient in self._terms.items():
            terms.append(product([coefficient, *map(replace, monomial)]))
        return total(terms)

    def evaluate(self, sizes: Mapping[str, int]) -> int:
        """Compute the value of this size. Every one of its symbols must be in `sizes`."""
        value = sizes[self._text] if self._text in sizes else self.substitute(sizes)
        if isinstance(value, Symbolic):
            raise DimensionMismatchError(f"{self} needs {', '.join(sorted(value.symbols))}")
        return value

    @_memoized
    def __add__(self, other: Size) -> Size:
        return self if isinstance(other, int) and not other else total((self, other))

    @_memoized
    def __mul__(self, other: Size) -> Size:
        if isinstance(other, int) and other == 1:
            return self
        if isinstance(other, int):
            return _from_terms(
                {atoms: coefficient * other for atoms, coefficient in self._terms.items()}
            )
        if len(self._terms) * len(terms_of(other)) > MAX_EXPRESSION_LENGTH:
            raise _too_long_error()
        terms: dict[Monomial, int] = {}
        for left, left_coefficient in self._terms.items():
            for right, right_coefficient in terms_of(other).items():
                monomial = tuple(sorted(left + right, key=_TEXT)) if right else left
                terms[monomial] = terms.get(monomial, 0) + left_coefficient * right_coefficient
        return _from_terms(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    @_memoized
    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return floor_divide(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return floor_divide(other, self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Symbolic) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __repr__(self) -> str:
        return self._text


Size: TypeAlias = int | Symbolic
Shape: TypeAlias = tuple[Size, ...]


def symbol(name: str, limits: Bounds = _ANY_SIZE) -> Symbolic:
    """Make a symbol. Narrower `limits` allow more simplification; the caller must enforce them."""
    return from_atom(Atom(name, "symbol", (), limits, 0, frozenset([name])))


def symbol_name(size: Size) -> str | None:
    """The name of `size` if it is one bare symbol."""
    atom = _as_atom(size)
    return atom.text if atom and atom.kind == "symbol" else None


def symbols_of(sizes: Iterable[Size]) -> set[str]:
    return {name for size in sizes if isinstance(size, Symbolic) for name in size.symbols}


def substitute(size: Size, sizes: Mapping[str, Size]) -> Size:
    return size.substitute(sizes) if isinstance(size, Symbolic) else size


def evaluate(size: Size, sizes: Mapping[str, int]) -> int:
    return size.evaluate(sizes) if isinstance(size, Symbolic) else size


def static_shape(shape: Iterable[Size]) -> tuple[int, ...]:
    """Convert a shape that is known to have no symbols to plain integers."""
    return tuple(evaluate(size, {}) for size in shape)


def terms_of(size: Size) -> Mapping[Monomial, int]:
    """The coefficient of each monomial. The constant term's monomial is the empty tuple."""
    return size._terms if isinstance(size, Symbolic) else {(): operator.index(size)}


def shape_text(shape: Iterable[Size]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def total(sizes: Iterable[Size]) -> Size:
    """Add sizes. Unlike `sum`, it does not build the text of each partial sum."""
    terms: dict[Monomial, int] = {}
    for size in sizes:
        for monomial, coefficient in terms_of(size).items():
            terms[monomial] = terms.get(monomial, 0) + coefficient
    return _from_terms(terms)


def product(sizes: Iterable[Size]) -> Size:
    number = 1
    symbolic: Size = 1
    for size in sizes:
        if isinstance(size, Symbolic):
            symbolic = size if type(symbolic) is int else size * symbolic
        else:
            number *= size
    return symbolic if number == 1 else symbolic * number


def bounds(size: Size) -> Bounds:
    """A lower and an upper bound on the value of `size`, which need not be tight."""
    return size._bounds if isinstance(size, Symbolic) else (size, size)


def _polynomial_bounds(terms: Mapping[Monomial, int]) -> Bounds:
    low: float = 0
    high: float = 0
    for monomial, coefficient in terms.items():
        term: Bounds = (coefficient, coefficient)
        for atom in monomial:
            # The test avoids 0 * inf, which is NaN.
            corners = [a * b if a and b else 0 for a in term for b in atom.bounds]
            term = _clamp_bounds(min(corners), max(corners))
        low, high = low + term[0], high + term[1]
    return low, high


def _clamp_bounds(low: float, high: float) -> Bounds:
    """Loosen bounds so that each is infinite or at most `_MAX_BOUND` in magnitude."""
    low = -math.inf if low < -_MAX_BOUND else min(low, _MAX_BOUND)
    high = math.inf if high > _MAX_BOUND else max(high, -_MAX_BOUND)
    return low, high


@_memoized
def always_at_most(left: Size, right: Size) -> bool:
    """Whether `left <= right` can be proved for all values of the symbols."""
    if isinstance(left, int) or isinstance(right, int):
        if bounds(left)[1] <= bounds(right)[0]:
            return True
    elif bounds(right - left)[0] >= 0:
        return True
    smaller, larger = _as_atom(left), _as_atom(right)
    return bool(
        (smaller and smaller.kind == "min" and right in smaller.operands)
        or (larger and larger.kind == "max" and left in larger.operands)
    )


@_memoized
def floor_divide(dividend: Size, divisor: Size) -> Size:
    """Floor division. A divisor of zero gives zero, as the sizes of empty tensors require."""
    if divisor == 0 or dividend == 0:
        return 0
    if isinstance(divisor, Symbolic):
        return _quotient_atom(dividend, divisor)
    if isinstance(dividend, int):
        return dividend // divisor
    if divisor == 1:
        return dividend
    if divisor < 0:
        return floor_divide(-dividend, -divisor)
    # Take the multiples of the divisor out, and reduce the rest to lowest terms.
    whole = _from_terms(
        {key: coefficient // divisor for key, coefficient in dividend._terms.items()}
    )
    rest = {key: coefficient % divisor for key, coefficient in dividend._terms.items()}
    offset = rest.pop((), 0)
    common = math.gcd(divisor, *rest.values())
    varying = _from_terms({key: coefficient // common for key, coefficient in rest.items()})
    offset, divisor = offset // common, divisor // common
    if varying == 0:
        return whole
    inner = _as_atom(varying)
    if inner and inner.kind == "divide" and isinstance(inner.operands[1], int):
        # Merge nested divisions: (x/a + c)/b is (x + c*a)/(a*b).
        nested, inner_divisor = inner.operands
        return whole + floor_divide(nested + offset * inner_divisor, inner_divisor * divisor)
    return whole + _quotient_atom(varying + offset, divisor)


@overload
def ceil_divide(dividend: int, divisor: int) -> int: ...
@overload
def ceil_divide(dividend: Size, divisor: Size) -> Size: ...
def ceil_divide(dividend: Size, divisor: Size) -> Size:
    """Division rounded up, for a positive divisor."""
    return floor_divide(dividend + divisor - 1, divisor)


def round_up(size: int, multiple: int) -> int:
    """Round a constant size up to a multiple of a positive number."""
    return -(-size // multiple) * multiple


@_memoized
def exact_quotient(dividend: Size, divisor: Size) -> Size | None:
    """Divide without remainder, or return None if the quotient is not easily found.

    The divisor must equal the dividend, or be a single term that divides each of its terms.
    """
    if divisor == 0:
        return None
    if dividend == divisor:
        return 1
    (divisor_atoms, divisor_coefficient), *others = terms_of(divisor).items()
    if others:
        return None
    terms = {}
    for monomial, coefficient in terms_of(dividend).items():
        atoms = list(monomial)
        for atom in divisor_atoms:
            if atom not in atoms:
                return None
            atoms.remove(atom)
        if coefficient % divisor_coefficient:
            return None
        terms[tuple(atoms)] = coefficient // divisor_coefficient
    return _from_terms(terms)


@_memoized
def minimum(*sizes: Size) -> Size:
    return _min_or_max("min", sizes, min, always_at_most)


@_memoized
def maximum(*sizes: Size) -> Size:
    return _min_or_max("max", sizes, max, lambda left, right: always_at_most(right, left))


@_memoized
def broadcast(*sizes: Size) -> Size:
    """The size of an axis after broadcasting `sizes`, given that each is that size or 1."""
    distinct = [size for size in _flatten("broadcast", sizes) if size != 1]
    for size in distinct:
        if isinstance(size, int):
            return size
    # A position table sliced to min(n, 512) broadcasts with n only when the two are equal.
    present = set(distinct)
    kept = [size for size in distinct if not _is_capped_version_of_any(size, present)]
    if len(kept) <= 1:
        return kept[0] if kept else 1
    return _function_atom("broadcast", kept, (0, max(1, *(bounds(size)[1] for size in kept))))


FUNCTIONS: dict[str, Callable[..., Size]] = {
    "divide": floor_divide,
    "min": minimum,
    "max": maximum,
    "broadcast": broadcast,
}


def _is_capped_version_of_any(size: Size, others: set[Size]) -> bool:
    """Whether `size` is the minimum of one of `others` and of limits that are at least 2."""
    atom = _as_atom(size)
    if not atom or atom.kind != "min":
        return False
    return any(
        all(bounds(limit)[0] >= 2 for limit in atom.operands if limit != other)
        for other in others.intersection(atom.operands)
    )


def _min_or_max(
    kind: str, sizes: Shape, pick: Callable[..., Any], dominates: Callable[[Size, Size], bool]
) -> Size:
    """Build a min or max, dropping each operand that another is known to dominate."""
    if all(isinstance(size, int) for size in sizes):
        return pick(sizes)
    kept: list[Size] = []
    flat = _flatten(kind, sizes)
    for size in flat if len(flat) <= _MAX_FLATTENED_OPERANDS else sorted(set(sizes), key=str):
        if not any(dominates(other, size) for other in kept):
            kept = [*(other for other in kept if not dominates(size, other)), size]
    if len(kept) == 1:
        return kept[0]
    lows, highs = zip(*map(bounds, kept), strict=True)
    return _function_atom(kind, kept, (pick(lows), pick(highs)))


def _flatten(kind: str, sizes: Shape) -> list[Size]:
    """List the distinct operands, with nested calls of the function `kind` replaced by theirs."""
    flat: list[Size] = []
    for size in sizes:
        # A constant offset distributes over min and max: min(a, b) + 1 is min(a + 1, b + 1).
        terms = dict(terms_of(size))
        offset = 0 if kind == "broadcast" else terms.pop((), 0)
        atom = _lone_atom(terms)
        flat += [part + offset for part in atom.operands] if atom and atom.kind == kind else [size]
    return sorted(set(flat), key=str)


def _function_atom(kind: str, operands: list[Size], limits: Bounds) -> Symbolic:
    """Build the size that applies the function `kind` to `operands`, without simplifying it."""
    text = _atom_text(kind, (*operands,), str)
    if len(text) > MAX_EXPRESSION_LENGTH:
        raise _too_long_error()
    if len(text) > _MAX_ATOM_TEXT_LENGTH:
        import hashlib  # It is slow to import, and few models have such sizes.

        text = f"_size_{hashlib.sha256(text.encode()).hexdigest()[:20]}"
    depth = 1 + max(a.depth for size in operands for atoms in terms_of(size) for a in atoms)
    if depth > MAX_DEPTH:
        raise LimitError(f"a size expression is nested over {MAX_DEPTH} deep")
    names = frozenset().union(*(size.symbols for size in operands if isinstance(size, Symbolic)))
    return from_atom(Atom(text, kind, (*operands,), _clamp_bounds(*limits), depth, names))


def _atom_text(kind: str, operands: Shape, text_of: Callable[[Size], str]) -> str:
    if kind != "divide":
        return f"{kind}({','.join(map(text_of, operands))})"
    return "/".join(text_of(n) if _binds_tightly(n) else f"({text_of(n)})" for n in operands)


def full_text(size: Size) -> str:
    """The text of a size with no digests in it, so that it can be parsed again."""
    texts: dict[Atom, str] = {}

    def text_of(part: Size) -> str:
        return (
            str(part) if isinstance(part, int) else _polynomial_text(part._terms, texts.__getitem__)
        )

    for atom in atoms_in_order([size]):
        is_symbol = atom.kind == "symbol"
        texts[atom] = atom.text if is_symbol else _atom_text(atom.kind, atom.operands, text_of)
    return text_of(size)


def atoms_in_order(sizes: Iterable[Size]) -> list[Atom]:
    """List the distinct atoms in `sizes`, nested ones included, each after its operands' atoms."""
    found: dict[Atom, None] = {}
    pending = list(sizes)
    while pending:
        for monomial in terms_of(pending.pop()):
            for atom in monomial:
                if atom not in found:
                    found[atom] = None
                    pending += atom.operands
    return sorted(found, key=lambda atom: atom.depth)


def _quotient_atom(dividend: Size, divisor: Size) -> Size:
    """Build a division that cannot be simplified, or an int if its bounds allow only one value."""
    low, high = bounds(dividend)
    if isinstance(divisor, int):
        low, high = (end if math.isinf(end) else end // divisor for end in (low, high))
        if low == high:
            return int(low)
    elif low >= 0 and bounds(divisor)[0] >= 0:
        low = 0
    else:
        low, high = -math.inf, math.inf
    return _function_atom("divide", [dividend, divisor], (low, high))


def _narrowed_symbols(sizes: Iterable[Size]) -> frozenset[tuple[str, Bounds]]:
    narrowed: frozenset[tuple[str, Bounds]] = frozenset()
    for size in sizes:
        for monomial in terms_of(size):
            for atom in monomial:
                narrowed |= atom.narrowed_symbols
    return narrowed


def _as_atom(size: Size) -> Atom | None:
    """The atom that `size` consists of, or None if it is anything but one bare atom."""
    return _lone_atom(size._terms) if isinstance(size, Symbolic) else None


def _lone_atom(terms: Mapping[Monomial, int]) -> Atom | None:
    if len(terms) == 1:
        ((monomial, coefficient),) = terms.items()
        if coefficient == 1 and len(monomial) == 1:
            return monomial[0]
    return None


def from_atom(atom: Atom) -> Symbolic:
    return Symbolic({(atom,): 1})


def _from_terms(terms: Mapping[Monomial, int]) -> Size:
    """Build a size without its zero terms. It is an int if only the constant term remains."""
    terms = {monomial: coefficient for monomial, coefficient in terms.items() if coefficient}
    return Symbolic(terms) if any(terms) else terms.get((), 0)


def _binds_tightly(size: Size) -> bool:
    """Whether `size` needs no parentheses as an operand of `/`."""
    atom = _as_atom(size)
    return isinstance(size, int) or bool(atom and atom.kind != "divide")


def _term_order(term: tuple[Monomial, int]) -> tuple[int, list[str]]:
    """The sort key of the canonical form: highest degree first, and then by text."""
    return -len(term[0]), list(map(_TEXT, term[0]))


def _too_long_error() -> LimitError:
    return LimitError(f"a size expression has more than {MAX_EXPRESSION_LENGTH} characters")


def _polynomial_text(terms: Mapping[Monomial, int], text_of: Callable[[Atom], str] = _TEXT) -> str:
    text = ""
    for monomial, coefficient in terms.items():
        if coefficient.bit_length() > MAX_COEFFICIENT_BITS:
            raise LimitError(f"a size expression has a number of over {MAX_COEFFICIENT_BITS} bits")
        alone = coefficient == 1 and len(monomial) == 1
        parts = [text_of(a) if alone or a.kind != "divide" else f"({text_of(a)})" for a in monomial]
        if abs(coefficient) != 1 or not parts:
            parts.insert(0, str(abs(coefficient)))
        text += ("-" if coefficient < 0 else "+") + "*".join(parts)
        if len(text) > MAX_EXPRESSION_LENGTH:
            raise _too_long_error()
    return text.removeprefix("+")
