"""Non-maximum suppression: select each class's boxes, and list them all."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.backends.cpu.kernels.loops import vector_loop
from emery.backends.cpu.kernels.tournament import NO_KEY, Tournament
from emery.base import dim, tuning
from emery.base.dim import Shape, Size
from emery.base.dtypes import F32, I32, I64
from emery.base.target import Target
from emery.codegen.expr import Expr, Index, maximum, minimum, select
from emery.codegen.masks import mask_bits
from emery.codegen.pointer import Pointer
from emery.plan.kernel import Kernel

_MAX_KEY = 2**31 - 1
_INFINITY_BITS = 0x7F800000


class _Box(NamedTuple):
    """A box's least and greatest coordinates along both axes, and its area."""

    top: Expr
    left: Expr
    bottom: Expr
    right: Expr
    area: Expr


def _box(coordinates: Sequence[Expr], is_centered: bool) -> _Box:
    pairs = list(zip(coordinates[:2], coordinates[2:], strict=True))
    if is_centered:
        spans = [(center - size * 0.5, center + size * 0.5) for center, size in pairs]
    else:
        spans = [(select(a >= b, b, a), select(a >= b, a, b)) for a, b in pairs]
    (top, bottom), (left, right) = spans
    return _Box(top, left, bottom, right, (bottom - top) * (right - left))


def _iou(a: _Box, b: _Box) -> Expr:
    """Intersection over union. It is zero or NaN if a box is empty."""
    height = maximum(minimum(a.bottom, b.bottom) - maximum(a.top, b.top), 0)
    width = maximum(minimum(a.right, b.right) - maximum(a.left, b.left), 0)
    intersection = height * width
    return intersection / (a.area + b.area - intersection)


def _score_key(score: Expr, nan_key: int) -> Expr:
    """An i32 that orders as the score does. Both zeros have the same key."""
    bits = score.bitcast(I32)
    magnitude = bits & _MAX_KEY
    return select(magnitude > _INFINITY_BITS, nan_key, select(bits < 0, -magnitude, magnitude))


class _SelectedBoxes:
    """The boxes selected so far, in blocks of [field][box]."""

    def __init__(self, code: KernelBuilder, memory: Pointer) -> None:
        self._code, self._memory = code, memory
        self.count = code.variable(0)

    @staticmethod
    def bytes_for(capacity: Size) -> Size:
        boxes = dim.ceil_divide(capacity, tuning.NMS_BLOCK) * tuning.NMS_BLOCK
        return boxes * len(_Box._fields) * F32.itemsize

    def append(self, box: _Box) -> None:
        """Add a box. Its copies fill the rest of the block, so that no lane needs a mask."""
        lane = self.count.value % tuning.NMS_BLOCK
        is_earlier = self._code.iota(tuning.NMS_BLOCK, I32) < lane.to(I32)
        for field, value in zip(self._fields(self.count.value - lane), box, strict=True):
            field.store(select(is_earlier, field.load(tuning.NMS_BLOCK), value))
        self.count.value += 1

    def overlaps(self, box: _Box, max_iou: Expr) -> Expr:
        code = self._code
        box = _Box(*(x.splat(tuning.NMS_BLOCK) for x in box))
        max_iou = max_iou.splat(tuning.NMS_BLOCK)
        first = code.variable(0)
        with code.while_true() as blocks:
            blocks.break_if(first.value >= self.count.value)
            others = _Box(*(field.load(tuning.NMS_BLOCK) for field in self._fields(first.value)))
            blocks.break_if(mask_bits(_iou(others, box) > max_iou).ne(0))
            first.value += tuning.NMS_BLOCK
        return first.value < self.count.value

    def _fields(self, first: Index) -> list[Pointer]:
        block = self._memory + first * len(_Box._fields)
        return [block + field * tuning.NMS_BLOCK for field in range(len(_Box._fields))]


@dataclass(frozen=True)
class SelectBoxes:
    """Greedy NMS. A unit is one class of one image.

    Operands: the boxes, the scores with contiguous rows, the most boxes to select, the IoU
    threshold, and the score threshold; then the results, indices [unit][capacity] and their counts.

        while candidates remain, and fewer than the most are selected:
            take the best candidate
            select it, unless it overlaps a selected box

    The candidates are never sorted, so those that are not reached cost almost nothing.
    """

    shape: Shape  # Of the scores: [image][class][box].
    box_strides: Shape
    score_strides: Shape
    capacity: Size
    is_centered: bool
    has_score_threshold: bool

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, [F32, F32, I64, F32, F32, I64, I64])
        boxes, scores, max_selected, iou_threshold, score_threshold, indices, counts = code.operands
        _, classes, length = map(code.argument, self.shape)
        image_stride, box_stride, coordinate_stride = map(code.argument, self.box_strides)
        score_strides = list(map(code.argument, self.score_strides[:2]))
        capacity, max_iou = code.argument(self.capacity), iou_threshold[0]
        limit = minimum(max_selected[0], capacity)
        cutoff = _score_key(score_threshold[0], _MAX_KEY) if self.has_score_threshold else NO_KEY
        selected_bytes = _SelectedBoxes.bytes_for(self.capacity)
        tree = code.scratch.to(I32) + code.argument(selected_bytes // I32.itemsize)
        for unit in code.loop(code.end, code.begin):
            image = unit // classes
            row = scores + image * score_strides[0] + code.index(unit) % classes * score_strides[1]
            candidates = Tournament(code, tree, length)
            for lanes in vector_loop(code, length):
                keys = _score_key(lanes.load(row), NO_KEY + 1)
                lanes.store(candidates.keys, select(keys > cutoff, keys, NO_KEY))
            candidates.build()
            selected = _SelectedBoxes(code, code.scratch)
            with code.while_true() as search:
                search.break_if(candidates.is_empty | (selected.count.value >= limit))
                index = candidates.pop()
                source = boxes + image * image_stride + index * box_stride
                box = _box([source[i * coordinate_stride] for i in range(4)], self.is_centered)
                with code.if_(~selected.overlaps(box, max_iou)):
                    indices[unit * capacity + selected.count.value] = index
                    selected.append(box)
            counts[unit] = selected.count.value
        scratch_bytes = selected_bytes + Tournament.bytes_for(self.shape[2])
        cycles = 100 + self.shape[2] + 100 * self.capacity
        return code.kernel("select_boxes", dim.product(self.shape[:2]), cycles, scratch_bytes)


@dataclass(frozen=True)
class ListBoxes:
    """Write a row of (image, class, box) for each selected box. A unit is one class of one image.

    Operands: the results of `SelectBoxes`, each unit's first row, and the rows.
    """

    images: Size
    classes: Size
    capacity: Size

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, [I64] * 4)
        indices, counts, starts, rows = code.operands
        classes, capacity = map(code.argument, (self.classes, self.capacity))
        for unit in code.loop(code.end, code.begin):
            image, label = unit // classes, code.index(unit) % classes
            first = rows + 3 * starts[unit]
            for rank in code.loop(counts[unit]):
                row = first + 3 * rank
                row[0], row[1], row[2] = image, label, indices[unit * capacity + rank]
        return code.kernel("list_boxes", self.images * self.classes, 20)
