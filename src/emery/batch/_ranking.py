"""Replace a classifier's scores with columns for its top classes."""

from collections.abc import Sequence

import numpy as np

from emery.base import dim
from emery.base.dtypes import I64, OBJECT
from emery.base.errors import DimensionMismatchError
from emery.base.types import MapOf, TensorType
from emery.batch._cells import record_failure
from emery.batch._columns import RowTypes
from emery.batch._names import unused_name
from emery.batch._rows import CallResults, Outcome
from emery.tools.data.labels import best_classes, find_scores


class Ranking:
    """Gives the columns `class`, `label` and `score`, then `class_2` and so on up to `count`.

    Attributes:
        row_types: the types of a row's results after that.
    """

    def __init__(self, types: RowTypes, labels: Sequence[str] | None, count: int) -> None:
        tensors = {
            name: TensorType(t.value, (dim.symbol("classes"),)) if isinstance(t, MapOf) else t
            for name, t in types.items()
        }
        self._output, self._axis = find_scores(tensors, labels)
        self._labels = None if labels is None else np.array(labels, OBJECT)
        scores = tensors[self._output]
        classes = len(labels) if labels else scores.shape[self._axis]
        self._count = min(count, classes) if isinstance(classes, int) else count
        class_dtype = type_.key if isinstance(type_ := types[self._output], MapOf) else I64
        dtypes = {
            "class": class_dtype,
            **({"label": OBJECT} if labels else {}),
            "score": scores.dtype,
        }
        self.row_types: dict[str, TensorType | MapOf] = dict(types)
        del self.row_types[self._output]
        self._columns: dict[str, tuple[str, int]] = {}
        for rank in range(self._count):
            for kind, dtype in dtypes.items():
                name = unused_name(f"{kind}_{rank + 1}" if rank else kind, self.row_types)
                self._columns[name] = kind, rank
                self.row_types[name] = TensorType(dtype, scores.shape[: self._axis])

    def apply(self, outcome: Outcome) -> Outcome:
        ranked = Outcome([], outcome.failures)
        for rows, outputs in outcome.results:
            scores, keys = outputs.pop(self._output), None
            if isinstance(scores, list):  # A ZipMap gives each row a map with the same keys.
                keys = np.array(list(scores[0]), OBJECT)
                scores = np.array([list(row.values()) for row in scores])
            scores = scores.reshape(scores.shape[: self._axis + 2])
            classes = scores.shape[-1]
            if classes < self._count or (self._labels is not None and classes != len(self._labels)):
                wanted = self._count if self._labels is None else len(self._labels)
                cause = f"output {self._output!r} has {classes} classes, not {wanted}"
                record_failure(ranked.failures, rows, DimensionMismatchError(cause))
                continue
            best = best_classes(scores, self._count)
            found = {"score": np.take_along_axis(scores, best, -1)}
            found["class"] = best if keys is None else keys[best]
            if self._labels is not None:
                found["label"] = self._labels[best]
            added = {name: found[kind][..., rank] for name, (kind, rank) in self._columns.items()}
            ranked.results.append(CallResults(rows, outputs | added))
        return ranked
