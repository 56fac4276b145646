"""The context that shape rules use during shape inference."""

from collections.abc import Callable, Iterable, Mapping

from emery.base import dim
from emery.base.dim import Shape, Size
from emery.base.errors import DimensionMismatchError
from emery.base.guards import Relation, Requirement
from emery.base.types import PartialTensorType, TensorType, Type


class InferenceContext:
    """Collects one node's requirements on sizes, and its symbols for data-dependent sizes.

    A requirement that is provably false raises at once. One that cannot be decided yet is recorded,
    to be checked when the sizes are known. Each method's `what` describes the sizes in the error
    message.
    """

    def __init__(
        self, node: object, new_symbol: Callable[[], str], broadcast_results: Mapping[Size, Size]
    ) -> None:
        self._node = node
        self._new_symbol = new_symbol
        self._broadcast_results = broadcast_results
        self.requirements: list[Requirement] = []
        self.new_symbols: list[str] = []

    def require_equal(self, left: Size, right: Size, what: str) -> Size:
        """Require two sizes to be equal, and return one of them, preferring an int."""
        self._require(Relation.EQUAL, left, right, what)
        return right if isinstance(right, int) else left

    def require_at_least(self, size: Size, minimum: Size, what: str) -> None:
        self._require(Relation.AT_LEAST, size, minimum, what)

    def broadcast(self, *shapes: Shape) -> Shape:
        """Require the shapes to broadcast together, and return the result's shape."""
        if shapes.count(shapes[0]) == len(shapes):
            return tuple(shapes[0])
        rank = max(map(len, shapes))
        result: list[Size] = [1] * rank
        for shape in shapes:
            for axis, size in enumerate(shape, rank - len(shape)):
                if result[axis] == 1:
                    result[axis] = size
                elif size != 1 and size != result[axis]:
                    what = f"the operands' sizes on axis {axis}"
                    self._require(Relation.BROADCAST, result[axis], size, what)
                    either = dim.broadcast(result[axis], size)
                    result[axis] = self._broadcast_results.get(either, either)
        return tuple(result)

    def broadcast_to(self, shape: Shape, target: Shape, what: str) -> None:
        """Require `shape` to broadcast to `target` without enlarging it."""
        pairs = zip(reversed(shape), reversed(target), strict=False)
        clashes = (isinstance(a, int) and isinstance(b, int) and a not in (1, b) for a, b in pairs)
        if len(shape) > len(target) or any(clashes):
            raise DimensionMismatchError(
                f"{what} has shape {dim.shape_text(shape)}, "
                f"which does not broadcast to {dim.shape_text(target)}"
            )
        for size, target_size in zip(self.broadcast(target, shape), target, strict=True):
            self.require_equal(size, target_size, f"the sizes of {what} and of the data")

    def data_dependent_shape(self, rank: int) -> Shape:
        """Make a shape of new symbols, which are bound when the node has run."""
        names = [self._new_symbol() for _ in range(rank)]
        self.new_symbols += names
        return tuple(map(dim.symbol, names))

    def fill_unknown(self, sizes: Iterable[Size | None]) -> Shape:
        """Replace each None by a new symbol for a data-dependent size."""
        return tuple(self.data_dependent_shape(1)[0] if size is None else size for size in sizes)

    def resolve(self, type_: Type) -> Type:
        """Turn a partial tensor type of known rank into a tensor type. Others are unchanged."""
        if isinstance(type_, PartialTensorType) and type_.axes is not None:
            return TensorType(type_.element, self.fill_unknown(type_.axes))
        return type_

    def _require(self, relation: Relation, left: Size, right: Size, what: str) -> None:
        if left == right or (relation is Relation.AT_LEAST and dim.always_at_most(right, left)):
            return
        verdict = Requirement(relation, left, right, what).static_truth()
        if verdict is None:
            self.requirements.append(Requirement(relation, left, right, f"{self._node}: {what}"))
        elif not verdict:
            message = Requirement(relation, left, right, what).message({})
            raise DimensionMismatchError("".join(map(str, message)))
