"""The Stockham FFT of a vector of signals, one in each lane, for any length.

A buffer holds a vector of real parts and then a vector of imaginary parts for each position.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from emery.base.target import Target
from emery.codegen.expr import Expr, Index, Operand, fma, select
from emery.codegen.pointer import Pointer
from emery.codegen.routine import Routine, RoutineBuilder

_UNROLLED_RADICES = (4, 2, 3, 5)


@dataclass(frozen=True)
class Complex:
    """Complex numbers in generated code."""

    real: Expr
    imaginary: Expr

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imaginary + other.imaginary)

    def __sub__(self, other: Complex) -> Complex:
        return Complex(self.real - other.real, self.imaginary - other.imaginary)

    def __mul__(self, other: Complex) -> Complex:
        return Complex(
            fma(self.real, other.real, -(self.imaginary * other.imaginary)),
            fma(self.real, other.imaginary, self.imaginary * other.real),
        )

    def scaled(self, factor: Operand, addend: Complex | None = None) -> Complex:
        """Multiply by a real number, and add `addend` if there is one."""
        if addend is None:
            return Complex(self.real * factor, self.imaginary * factor)
        return Complex(
            fma(self.real, factor, addend.real), fma(self.imaginary, factor, addend.imaginary)
        )

    def conjugate(self) -> Complex:
        return Complex(self.real, -self.imaginary)

    def times_i(self) -> Complex:
        return Complex(-self.imaginary, self.real)


def load_complex(buffer: Pointer, position: Index, width: int = 1) -> Complex:
    first = buffer + position * (2 * width)
    return Complex(first.load(width), (first + width).load(width))


def store_complex(buffer: Pointer, position: Index, value: Complex) -> None:
    width = value.real.lanes
    first = buffer + position * (2 * width)
    first.store(value.real)
    (first + width).store(value.imaginary)


def vector_width(target: Target, dtype: np.dtype) -> int:
    return target.lanes * 4 // dtype.itemsize


@functools.cache
def fft_passes(target: Target, dtype: np.dtype) -> Routine:
    """The subroutine `(signals, spare, length, roots, root_step)`, which overwrites both buffers.

    It returns the address of the one that has the spectra. `roots[k * root_step]` is
    exp(-2πik / length). There is a pass for each factor of the length, its radix:

        for group in range(rest / radix):       # `rest` is the product of the factors to come
            for j in range(done):               # and `done` that of the earlier ones
                terms = DFT([source[(group + k * rest / radix) * done + j] for k in range(radix)])
                for k in range(radix):
                    target[(group * radix + k) * done + j] = terms[k] * root(group * k * done)
    """
    code = RoutineBuilder(target)
    buffers = [code.variable(code.pointer_parameter(dtype).address) for _ in range(2)]
    rest, roots = code.variable(code.integer_parameter()), code.pointer_parameter(dtype)
    root_step, done = code.integer_parameter(), code.variable(1)
    with code.while_true() as passes:
        passes.break_if(rest.value <= 1)
        radix = _next_radix(rest.value)
        source, result = (code.pointer(buffer.value, dtype) for buffer in buffers)
        groups = rest.value // radix
        step = _Pass(source, result, groups, done.value, roots, root_step * done.value)
        for unrolled in _UNROLLED_RADICES:
            with code.if_(radix.eq(unrolled)):
                step.emit_unrolled(unrolled)
        with code.if_(radix > max(_UNROLLED_RADICES)):
            step.emit_odd(radix)
        buffers[0].value, buffers[1].value = result.address, source.address
        rest.value, done.value = groups, done.value * radix
    return code.finish("fft_passes", buffers[0].value)


def _next_radix(length: Expr) -> Expr:
    """Four if that divides the length, and otherwise its smallest prime factor."""
    code = length.code
    radix = code.variable(select((length & 3).eq(0), 4, 2))
    with code.while_true() as search:
        search.break_if((length % radix.value).eq(0))
        radix.value = (radix.value + 1) | 1
    return radix.value


@dataclass(frozen=True)
class _Pass:
    source: Pointer
    result: Pointer
    groups: Expr
    done: Expr
    roots: Pointer
    root_step: Expr

    def emit_unrolled(self, radix: int) -> None:
        code = self.source.code
        for group in code.loop(self.groups):
            twiddles = [self._root(group * k) for k in range(1, radix)]
            for j in code.loop(self.done):
                first, *others = _butterfly([self._load(group, k, j) for k in range(radix)])
                self._store(group * radix, j, first)
                for k, (term, twiddle) in enumerate(zip(others, twiddles, strict=True), 1):
                    self._store(group * radix + k, j, term * twiddle)

    def emit_odd(self, radix: Expr) -> None:
        """Compute each butterfly by its definition. Terms k and -k share their products."""
        code, dtype = self.source.code, self.source.dtype
        zero = code.constant(0, dtype, vector_width(code.target, dtype))
        for group in code.loop(self.groups):
            for j in code.loop(self.done):
                for k in code.loop(radix // 2 + 1):
                    sums, power = [code.variable(zero) for _ in range(4)], code.variable(0)
                    for position in code.loop(radix):
                        x, root = (
                            self._load(group, position, j),
                            self._root(power.value * self.groups),
                        )
                        for total, a, b in zip(
                            sums,
                            (x.real, x.imaginary) * 2,
                            (root.real, root.real, root.imaginary, root.imaginary),
                            strict=True,
                        ):
                            total.value = fma(a, b, total.value)
                        advanced = power.value + k
                        power.value = select(advanced < radix, advanced, advanced - radix)
                    even = Complex(sums[0].value, sums[1].value)
                    odd = Complex(sums[2].value, sums[3].value).times_i()
                    opposite = select(code.index(k).eq(0), 0, radix - k)
                    for index, term in ((opposite, even - odd), (k, even + odd)):
                        self._store(group * radix + index, j, term * self._root(group * index))

    def _root(self, power: Index) -> Complex:
        return load_complex(self.roots, power * self.root_step)

    def _load(self, group: Index, k: Index, j: Index) -> Complex:
        width = vector_width(self.source.code.target, self.source.dtype)
        return load_complex(self.source, (group + k * self.groups) * self.done + j, width)

    def _store(self, row: Index, j: Index, value: Complex) -> None:
        store_complex(self.result, row * self.done + j, value)


def _butterfly(x: Sequence[Complex]) -> list[Complex]:
    """The DFT of two, four or an odd number of terms."""
    radix = len(x)
    if radix == 2:
        return [x[0] + x[1], x[0] - x[1]]
    if radix == 4:
        (a, b), (c, d) = _butterfly(x[::2]), _butterfly(x[1::2])
        return [a + c, b - d.times_i(), a - c, b + d.times_i()]
    pairs = {j: _butterfly([x[j], x[-j]]) for j in range(1, radix // 2 + 1)}
    terms = {0: sum((total for total, _ in pairs.values()), x[0])}
    for k in pairs:
        even, odd = x[0], None
        for j, (total, difference) in pairs.items():
            angle = 2 * math.pi * (j * k % radix) / radix
            even = total.scaled(math.cos(angle), even)
            odd = difference.scaled(math.sin(angle), odd)
        assert odd
        terms[k], terms[radix - k] = even - odd.times_i(), even + odd.times_i()
    return [terms[k] for k in range(radix)]
