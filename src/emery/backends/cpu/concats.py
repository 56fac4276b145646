"""Place the operands of Concats directly in their results, so that they need no copy."""

import itertools
from collections.abc import Mapping, Sequence, Set

from emery.base import dim
from emery.ir.graph import Node, Value
from emery.plan.views import Buffer, View


class ConcatPlacer:
    """The memory of Concats' results and of their parts.

    `users` and `bound_symbols` are the plan builder's, and grow as it goes on.
    """

    def __init__(
        self, users: Mapping[Value, Sequence[Node]], bound_symbols: Set[str], lanes: int
    ) -> None:
        self._users, self._bound_symbols, self._lanes = users, bound_symbols, lanes
        self.views: dict[Value, View] = {}  # A caller may choose a result's memory beforehand.
        self._slices_by_concat: dict[Node, dict[Value, View]] = {}

    def allocate(self, value: Value) -> View:
        """Allocate a value, inside the result of the Concat that consumes it if possible."""
        chain = [value]  # Each is a part of the next.
        while chain[-1] not in self.views and (concat := self._in_place_concat(chain[-1])):
            chain.append(concat.output)
        if chain[-1] not in self.views:
            self.views[chain[-1]] = Buffer(chain[-1].dtype, chain[-1].shape).view
        for whole, part in itertools.pairwise(reversed(chain)):
            self.views[part] = self._concat_slices(whole)[part]
            # A NumPy step may come between this part and the rest.
            self.views[part].buffer.is_updated_in_place = True
        return self.views[value]

    def _concat_slices(self, whole: Value) -> dict[Value, View]:
        """The slice of a Concat's result for each operand: the first, if it is repeated."""
        concat = whole.producer
        assert concat
        if concat not in self._slices_by_concat:
            slices = self.views[whole].split(concat.attributes["axis"], concat.operands)
            self._slices_by_concat[concat] = dict(
                zip(concat.operands[::-1], slices[::-1], strict=True)
            )
        return self._slices_by_concat[concat]

    def _in_place_concat(self, value: Value) -> Node | None:
        """The Concat into whose result a value can be written directly, if any."""
        users = self._users.get(value, ())
        concat = next((user for user in users if user.op.name == "Concat"), None)
        if not concat:
            return None
        whole = concat.output.shape
        # Its other sizes may depend on data that is computed only after this value.
        if dim.symbols_of(whole) - dim.symbols_of(value.shape) - self._bound_symbols:
            return None
        axis = concat.attributes["axis"] % value.rank
        sizes = zip(value.shape, whole, strict=True)
        fits = all(a == b for other, (a, b) in enumerate(sizes) if other != axis)
        # Rows shorter than a vector are written faster if they are contiguous.
        has_short_rows = axis == value.rank - 1 and dim.always_at_most(
            value.shape[-1], self._lanes - 1
        )
        return concat if fits and not has_short_rows else None
