"""Lower DFT and STFT: to one FFT kernel, to two for a long signal, or by Bluestein's algorithm.

Here a view of signals has the axes (*rows, position, part). Tables are computed in each call,
which takes little time beside the transform and serves symbolic lengths too.
"""

import math
from dataclasses import replace

from emery.backends.cpu.kernels.elementwise import Elementwise
from emery.backends.cpu.kernels.elementwise_ops import NATIVE_FLOATS
from emery.backends.cpu.kernels.fft import FFT, Signals
from emery.backends.cpu.kernels.fft_factors import (
    BinWeights,
    ChooseFFT,
    ComplexProduct,
    Phase,
    Phasors,
)
from emery.backends.cpu.kernels.formula import Formula, Instruction, Leaf
from emery.backends.cpu.lowering.registry import lowers
from emery.backends.cpu.plan_builder import PlanBuilder
from emery.base import dim, tuning
from emery.base.dim import Size
from emery.base.dtypes import I64
from emery.ir.graph import Node
from emery.ops.checks import resolve_axis
from emery.plan.views import Buffer, View

_MAX_FACTORED_LENGTH = 2**36  # A longer transform fits in no memory, and is left to fail in NumPy.


def _dft_axis(node: Node) -> int:
    axis = node.optional_input(2)
    return resolve_axis(int(axis.scalar or 0) if axis else -2, node.output.rank)


def _dft_length(node: Node) -> Size:
    if (length := node.optional_input(1)) and length.sizes:
        return length.sizes[0]
    is_forward = not node.attributes["inverse"]
    return (node.operands[0] if is_forward else node.output).shape[_dft_axis(node)]


def _is_supported(node: Node, parts: Size, length: Size) -> bool:
    is_valid = not isinstance(length, int) or 1 <= length <= _MAX_FACTORED_LENGTH
    return node.output.dtype in NATIVE_FLOATS and parts in (1, 2) and is_valid


@lowers("DFT", when=lambda node: _is_supported(node, node.operands[0].shape[-1], _dft_length(node)))
def _dft(builder: PlanBuilder, node: Node) -> None:
    axis, length, is_inverse = _dft_axis(node), _dft_length(node), bool(node.attributes["inverse"])
    source = builder.contiguous_rows(builder.view(node.operands[0])).moveaxis(axis, -2)
    is_half_spectrum = is_inverse and node.attributes["onesided"]
    count = dim.minimum(source.shape[-2], length // 2 + 1 if is_half_spectrum else length)
    weights = None
    if is_half_spectrum:  # A bin's mirror image adds as much to the real part as it does.
        weights = Buffer(source.dtype, (count,)).view
        builder.add_kernel(BinWeights(source.dtype, count, length), [weights], "weights")
    result = builder.allocate(node.output).moveaxis(axis, -2)
    _transform(builder, source.slice(-2, 0, count), result, length, is_inverse, weights)


def _frame_length(node: Node) -> Size | None:
    """The length of an STFT's frames, or None if it is unknown or may not be the window's."""
    window, length = node.optional_input(2), node.optional_input(3)
    if length is None:
        return window.size if window else node.operands[0].shape[1]
    size = length.sizes[0] if length.sizes else None
    return size if window is None or window.size == size else None


def _is_supported_stft(node: Node) -> bool:
    signal, step, length = *node.operands[:2], _frame_length(node)
    parts = signal.shape[2] if signal.rank == 3 else 1
    return (step.scalar or 0) >= 1 and length is not None and _is_supported(node, parts, length)


@lowers("STFT", when=_is_supported_stft)
def _stft(builder: PlanBuilder, node: Node) -> None:
    signal, step, window = *node.operands[:2], node.optional_input(2)
    samples = builder.view(signal)
    samples = builder.contiguous_rows(samples.reshape((*samples.shape, 1)[:3]))
    (batch, _, parts), (batch_stride, stride, _) = samples.shape, samples.strides
    length = _frame_length(node) or 0
    frames = replace(
        samples,
        shape=(batch, node.output.shape[1], length, parts),
        strides=(batch_stride, stride * int(step.scalar or 0), stride, 1),
    )
    weights = builder.contiguous(builder.view(window)) if window else None
    _transform(builder, frames, builder.allocate(node.output), length, False, weights)


def _transform(
    builder: PlanBuilder,
    source: View,
    result: View,
    length: Size,
    is_inverse: bool = False,
    window: View | None = None,
) -> None:
    """Transform windowed signals, padded with zeros to `length`, into the result's first bins."""
    if not isinstance(length, int):
        _transform_any_length(builder, source, result, length, is_inverse, window)
    elif not _has_small_factors(length):
        signals = _windowed(builder, source, window, source.shape[-2])
        factors = _split(_padded_length(length), source)
        _bluestein(builder, signals, result, length, factors, is_inverse)
    elif (factors := _split(length, source))[1] == 1:
        _fft(builder, source, result, length, is_inverse, window)
    else:
        signals = _windowed(builder, source, window, length)
        _four_step(builder, signals, result, factors, is_inverse)


def _transform_any_length(
    builder: PlanBuilder,
    source: View,
    result: View,
    length: Size,
    is_inverse: bool,
    window: View | None,
) -> None:
    """Plan all three ways. In each call, a leading axis of size 0 makes two of them empty."""
    names = [builder.new_symbol() for _ in range(5)]
    choice = ChooseFFT(length, _max_fft_length(source), tuning.MAX_FFT_RADIX)
    builder.add_kernel(choice, [Buffer(I64, (len(names),)).view], "choice", binds=names)
    is_direct, first, second, padded_first, padded_second = map(dim.symbol, names)

    def views_if(size: Size) -> list[View]:
        used = dim.minimum(size, 1)
        return [
            replace(v, shape=(used, *v.shape), strides=(0, *v.strides)) for v in (source, result)
        ]

    signals, bins = views_if(is_direct)
    # Even an empty step gets its scratch, which grows with the length and with the bins.
    bins = bins.slice(-2, 0, bins.shape[-2] * is_direct)
    _fft(builder, signals, bins, length * is_direct, is_inverse, window)
    signals, bins = views_if(first)
    signals = _windowed(builder, signals, window, length)
    _four_step(builder, signals, bins, (first, second), is_inverse)
    signals, bins = views_if(padded_first)
    signals = _windowed(builder, signals, window, signals.shape[-2])
    _bluestein(builder, signals, bins, length, (padded_first, padded_second), is_inverse)


def _has_small_factors(length: int) -> bool:
    """Whether no prime factor exceeds `MAX_FFT_RADIX`, so that it divides a power of them all."""
    return pow(math.factorial(tuning.MAX_FFT_RADIX), length.bit_length(), length) == 0


def _padded_length(length: int) -> int:
    """A length with small factors, at which a cyclic convolution does not wrap around."""
    needed = 2 * length - 1
    return min(odd << (-(-needed // odd) - 1).bit_length() for odd in (1, 3, 5))


def _max_fft_length(signals: View) -> int:
    are_few = dim.always_at_most(dim.product(signals.shape[:-2]), tuning.FEW_SIGNALS)
    return tuning.MAX_FFT_LENGTH_OF_FEW if are_few else tuning.MAX_FFT_LENGTH


def _split(length: int, signals: View) -> tuple[int, int]:
    """Two factors as equal as possible, or the length and 1 if one kernel takes it."""
    if length <= _max_fft_length(signals):
        return length, 1
    second = next(n for n in range(math.isqrt(length), 0, -1) if length % n == 0)
    return length // second, second


def _fft(
    builder: PlanBuilder,
    source: View,
    result: View,
    length: Size,
    is_inverse: bool,
    window: View | None = None,
) -> None:
    roots = _phasors(builder, Phasors(source.dtype, (1, length), Phase.LINEAR, length, -1))
    source_layout, result_layout = (
        Signals(
            view.strides[:-2], view.shape[-2], view.strides[-2], *dim.static_shape(view.shape[-1:])
        )
        for view in (source, result)
    )
    rows, has_window = source.shape[:-2], window is not None
    spec = FFT(source.dtype, rows, length, source_layout, result_layout, is_inverse, has_window)
    builder.add_kernel(spec, [source, result, roots, *([window] if window else [])])


def _four_step(
    builder: PlanBuilder, source: View, result: View, factors: tuple[Size, Size], is_inverse: bool
) -> None:
    """Transform each signal as a matrix: its columns, and then, after twiddles, its rows."""
    (first, second), rows, dtype = factors, source.shape[:-2], source.dtype
    length = first * second
    if second == 1:
        _fft(builder, source, result, length, is_inverse)
        return
    partial = Buffer(dtype, (*rows, second, first, 2)).view
    _fft(builder, _columns(source, first, second), partial, first, is_inverse)
    twiddles = Phasors(dtype, (second, first), Phase.PRODUCT, length, 1 if is_inverse else -1)
    flat = partial.reshape((*rows, length, 2))
    _multiply(builder, flat, _phasors(builder, twiddles), flat)
    is_whole = result.shape[-2] == source.shape[-2]
    whole = result if is_whole else Buffer(dtype, (*rows, length, result.shape[-1])).view
    _fft(builder, partial.moveaxis(-2, -3), _columns(whole, second, first), second, is_inverse)
    if not is_whole:
        builder.copy(whole.slice(-2, 0, result.shape[-2]), result, "bins")


def _columns(signals: View, height: Size, width: Size) -> View:
    """View each signal as a matrix, with a signal for each column."""
    *row_strides, stride, part_stride = signals.strides
    return replace(
        signals,
        shape=(*signals.shape[:-2], width, height, signals.shape[-1]),
        strides=(*row_strides, stride, stride * width, part_stride),
    )


def _bluestein(
    builder: PlanBuilder,
    source: View,
    result: View,
    length: Size,
    factors: tuple[Size, Size],
    is_inverse: bool,
) -> None:
    """Transform by convolving with a chirp, in FFTs whose length is the product of `factors`."""
    (*rows, count, _), padded, dtype = source.shape, factors[0] * factors[1], source.dtype
    sign = -1 if is_inverse else 1
    chirp = _phasors(builder, Phasors(dtype, (1, padded), Phase.CHIRP, 2 * length, sign))
    response = Buffer(dtype, chirp.shape).view
    _four_step(builder, chirp, response, factors, False)
    if is_inverse:
        size = Instruction(Leaf.SIZE, dtype, payload=length)
        _apply(builder, "Div", response, size, [response], "scale")
    signals, spectra = (Buffer(dtype, (*rows, padded, 2)).view for _ in range(2))
    builder.clear(signals.slice(-2, count, dim.maximum(padded - count, 0)), "pad")
    _multiply(builder, source, chirp, signals, conjugates=True)
    _four_step(builder, signals, spectra, factors, False)
    _multiply(builder, spectra, response, spectra)
    _four_step(builder, spectra, signals, factors, True)
    bins = signals.slice(-2, 0, result.shape[-2])
    if result.strides[-2] == result.shape[-1] == 2:
        _multiply(builder, bins, chirp, result, conjugates=True)
    else:
        _multiply(builder, bins, chirp, bins, conjugates=True)
        builder.copy(bins.slice(-1, 0, result.shape[-1]), result, "bins")


def _windowed(builder: PlanBuilder, source: View, window: View | None, length: Size) -> View:
    """Signals that are each contiguous, multiplied by any window and padded to `length`."""
    *rows, count, parts = source.shape
    if window is None and count == length and source.strides[-2] == parts:
        return source
    padded = Buffer(source.dtype, (*rows, length, parts)).view
    head = padded.slice(-2, 0, count)
    if count != length:
        builder.clear(padded.slice(-2, count, length - count), "pad")
    if window is None:
        builder.copy(source, head, "copy")
    else:
        weights = replace(window, shape=head.shape, strides=(*[0] * len(rows), 1, 0))
        load = Instruction(Leaf.OPERAND, source.dtype, payload=1)
        _apply(builder, "Mul", source, load, [weights, head], "window")
    return padded


def _apply(
    builder: PlanBuilder, name: str, x: View, leaf: Instruction, others: list[View], suffix: str
) -> None:
    """Add a step for a binary operator on `x` and a leaf, whose result is the last of `others`."""
    load, operands = Instruction(Leaf.OPERAND, x.dtype, payload=0), [x, *others]
    instructions = (load, leaf, Instruction(name, x.dtype, (0, 1), ()))
    formula = Formula(instructions, tuple(view.access for view in operands))
    builder.add_kernel(Elementwise(x.shape, formula), operands, suffix)


def _phasors(builder: PlanBuilder, spec: Phasors) -> View:
    table = Buffer(spec.dtype, (*spec.shape, 2)).view
    builder.add_kernel(spec, [table], "table")
    return table


def _multiply(
    builder: PlanBuilder, source: View, factors: View, result: View, conjugates: bool = False
) -> None:
    (parts,) = dim.static_shape(source.shape[-1:])
    strides = source.strides[:-2], result.strides[:-2]
    spec = ComplexProduct(source.dtype, source.shape[:-1], parts, *strides, conjugates)
    builder.add_kernel(spec, [source, factors, result], "product")
