"""Measure the error and the speed of quantized models against the original, on the samples."""

from collections.abc import Sequence
from typing import cast

import numpy as np

from emery.api.load import load, open_model
from emery.api.model import Model, supplier_of
from emery.base.locks import cached_property
from emery.formats.locating import ModelSource
from emery.formats.onnx.source import OnnxSource
from emery.tools import timing
from emery.tools.quantization.editing import EditableModel
from emery.tools.quantization.samples import (
    Feeds,
    Samples,
    check_comparable,
    error_between,
    run_samples,
    split_samples,
)
from emery.tools.quantization.selections import apply_cut, find_cut
from emery.tools.quantization.sites import Site


class Evaluation:
    """The float model's results, and the means to compare others with them.

    `model` is the form of `source` that the sites were found in. If `is_upgraded`, its tensors may
    have other names. Errors in outputs are still measured against the user's own model.

    Attributes:
        float_model: `model`, loaded.
        measured: the names of the tensors whose error counts.
    """

    def __init__(
        self,
        source: ModelSource,
        model: EditableModel,
        is_upgraded: bool,
        sites: Sequence[Site],
        samples: Samples,
        threads: int | None,
    ) -> None:
        self._model, self._threads = model, threads
        self._original = self.float_model = load(source, threads=threads)
        if is_upgraded:
            self.float_model = open_model(model.as_source(), threads=threads)
        self.calibration, self.held_out = split_samples(self._original, samples)
        self._samples = self._feeds = [*self.calibration, *self.held_out]
        self._expected = run_samples(self._original, self._samples)
        graph = cast(OnnxSource, supplier_of(self.float_model).source)
        layers = {graph.nodes[layer.position[0]] for site in sites for layer in site.layers}
        self._cut = cut = find_cut(graph, layers)
        self._pins: dict[str, list[np.ndarray]] = {}
        check_comparable(self._expected, needs_tensors=cut is None)
        if cut:
            self._expected = run_samples(self.float_model, self._samples, cut.tensors + cut.pinned)
            pinned = [name for name in cut.pinned if name in self._expected[0]]
            self._pins = {name: [run[name] for run in self._expected] for name in pinned}
            self._feeds = [
                {**feeds, **{name: run[name] for name in pinned}}
                for feeds, run in zip(self._samples, self._expected, strict=True)
            ]
        self._groups = cut.groups if cut else [[name] for name in self._expected[0]]
        self.measured = cut.names if cut else tuple(self._expected[0])

    @property
    def is_cut(self) -> bool:
        """Whether the error is measured before selections, and not only on the outputs."""
        return self._cut is not None

    def load(self, model: EditableModel) -> Model:
        """Load a quantized model in the form that errors and steps are measured on."""
        return self.load_whole(apply_cut(model, self._cut, self._pins) if self._cut else model)

    def load_whole(self, model: EditableModel) -> Model:
        return load(model.as_source(), threads=self._threads)

    def calibration_error(self, candidate: Model, count: int) -> float:
        """Return the error on the first `count` calibration samples."""
        return self._error(candidate, slice(min(count, len(self.calibration))))

    def held_out_error(self, candidate: Model) -> float:
        return self._error(candidate, slice(len(self.calibration), None))

    def _error(self, candidate: Model, part: slice) -> float:
        results = run_samples(candidate, self._feeds[part])
        return error_between(results, self._expected[part], self._groups)

    def time_steps(self, candidate: Model) -> list[list[timing.TimedStep]]:
        """Time the steps of the float model, and those of a candidate."""
        return timing.time_steps([self._baseline, candidate], self._feeds[self._typical])

    def speed(self, whole: Model) -> timing.Speed:
        feeds = self._samples[self._typical]
        return timing.compare_speed(lambda: whole.run(feeds), lambda: self._original.run(feeds))

    @cached_property
    def _baseline(self) -> Model:
        return self.load(self._model) if self._cut else self.float_model

    @cached_property
    def _typical(self) -> int:
        """The index of a sample of the median size."""
        sizes = list(map(_element_count, self._feeds))
        return int(np.argsort(sizes, kind="stable")[len(sizes) // 2])


def _element_count(feeds: Feeds) -> int:
    return sum(x.size for x in feeds.values() if isinstance(x, np.ndarray))
