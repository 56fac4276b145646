"""onnxruntime's `InferenceSession`, on an Emery model."""

import copy
import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np

from emery.api.model import Model, driver_of, supplier_of
from emery.base.errors import Error, list_names, unknown_name_error
from emery.base.locks import import_lock
from emery.compat.onnxruntime import _errors, _loading
from emery.compat.onnxruntime._descriptions import ModelMetadata, NodeArg
from emery.compat.onnxruntime._devices import OrtMemoryInfo
from emery.compat.onnxruntime._environment import CPU, warn_of_other_providers
from emery.compat.onnxruntime._feeds import FeedConverter
from emery.compat.onnxruntime._omissions import explains_omissions
from emery.compat.onnxruntime._options import GraphOptimizationLevel, RunOptions, SessionOptions
from emery.compat.onnxruntime._values import IOBinding, OrtValue
from emery.loading.origin import Origin
from emery.profiling.trace import Trace

Names = Iterable[str] | None

# NumPy has two equal types for each, which print differently. These are onnxruntime's.
_WIDE_INTEGERS = {"tensor(int64)": np.longlong, "tensor(uint64)": np.ulonglong}


class _SessionState:
    """A session's state, kept separately so that a subclass's attributes cannot collide with it."""

    def __init__(self, path_or_bytes: str | bytes, options: SessionOptions) -> None:
        self.origin, self.options = _loading.read_model(path_or_bytes, options), options
        model = _loading.compile_model(self.origin, options, {})
        # Keyed by the ranks that declared scalars were fed with; see `model_for`.
        self.models: dict[tuple[tuple[str, int], ...], Model] = {(): model}
        described = supplier_of(model).remember("onnxruntime", lambda: _describe(model))
        is_optimized = options.graph_optimization_level != GraphOptimizationLevel.ORT_DISABLE_ALL
        kinds = "inputs", "overridable", "outputs" if is_optimized else "unoptimized outputs"
        self.inputs, self.overridable, self.outputs = (
            [NodeArg(*fields) for fields in described[kind]] for kind in kinds
        )
        self.metadata = ModelMetadata(*described["metadata"])
        self.output_names = [item.name for item in self.outputs]
        self.required, self.scalars = set(described["required"]), described["scalars"]
        self.converter = FeedConverter([*self.inputs, *self.overridable])
        self.wide_integers = [
            (item.name, dtype) for item in self.outputs if (dtype := _WIDE_INTEGERS.get(item.type))
        ]
        if options.optimized_model_filepath:
            _save(self.origin, options)
        self.trace = Trace() if options.enable_profiling else None
        self.start_ns = time.time_ns() if options.enable_profiling else 0

    def model_for(self, feeds: Mapping[str, Any]) -> Model:
        """Return the model that is compiled for these feeds' ranks.

        onnxruntime lets an input that is declared as a scalar have any rank, and models rely on it.
        """
        ranks = tuple((name, rank) for name in self.scalars if (rank := np.ndim(feeds[name])))
        if ranks not in self.models:
            facts = {name: ",".join("_" * rank) for name, rank in ranks}
            self.models[ranks] = _loading.compile_model(self.origin, self.options, facts)
        return self.models[ranks]


def _describe(model: Model) -> dict[str, Any]:
    # Imported late, since a session of a cached model needs no front end.
    with import_lock:
        from emery.compat.onnxruntime._declarations import describe
    source: Any = supplier_of(model).source
    return describe(source, model)


def _save(origin: Origin, options: SessionOptions) -> None:
    with import_lock:
        from emery.compat.onnxruntime._saving import save_unoptimized
    assert origin.files
    save_unoptimized(origin.files, options)


@explains_omissions
class InferenceSession:
    """An ONNX model, compiled for this CPU. Many threads may run it at once."""

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise TypeError(f"a model is a path or bytes, not {type(path_or_bytes).__name__}")
        if not isinstance(sess_options, SessionOptions | None):
            raise TypeError(f"the options are a SessionOptions, not {type(sess_options).__name__}")
        warn_of_other_providers(providers)
        source = path_or_bytes if isinstance(path_or_bytes, bytes) else os.fsdecode(path_or_bytes)
        # The real class has these private attributes, and libraries read them.
        self._model_path = source if isinstance(source, str) else None
        self._model_bytes = source if isinstance(source, bytes) else None
        self._sess_options = copy.copy(sess_options or SessionOptions())
        self._providers = [CPU]
        self._provider_options: dict[str, dict[str, str]] = {CPU: {}}
        self.__state = _SessionState(source, self._sess_options)

    def run(
        self,
        output_names: Names,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        return self.__run(output_names, input_feed, run_options)

    def run_with_ort_values(
        self,
        output_names: Names,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        return list(map(OrtValue, self.__run(output_names, input_dict_ort_values, run_options)))

    def run_async(
        self,
        output_names: Names,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Run on a new thread, then call `callback(results, user_data, error_text)`."""

        def work() -> None:
            try:
                results, failure = self.__run(output_names, input_feed, run_options), ""
            except Exception as error:  # The caller waits for the callback.
                results, failure = [], str(error)
            callback(results, user_data, failure)

        threading.Thread(target=work).start()

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def create_ortvalue_from_shape_and_type(
        self,
        shape: Sequence[int],
        element_type: Any,
        device_type: str,
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        return OrtValue.ortvalue_from_shape_and_type(shape, element_type, device_type)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        if not iobinding._buffers:
            raise RuntimeError("no output is bound")
        names, buffers = list(iobinding._buffers), iobinding._large_buffers()
        try:
            results = self.__run(names, iobinding._inputs, run_options, buffers)
        except (Error, ValueError) as error:
            raise RuntimeError(f"Error in execution: {error}") from None
        iobinding._receive(results)

    def get_inputs(self) -> list[NodeArg]:
        return list(self.__state.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self.__state.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(self.__state.overridable)

    def get_input_memory_infos(self) -> list[OrtMemoryInfo]:
        return [OrtMemoryInfo()] * len(self.__state.inputs)

    def get_output_memory_infos(self) -> list[OrtMemoryInfo]:
        return [OrtMemoryInfo()] * len(self.__state.outputs)

    def get_modelmeta(self) -> ModelMetadata:
        return copy.deepcopy(self.__state.metadata)

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return self._providers

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return self._provider_options

    def set_providers(
        self,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
    ) -> None:
        warn_of_other_providers(providers)

    def disable_fallback(self) -> None:
        """Do nothing: there is only one provider."""

    def enable_fallback(self) -> None:
        """Do nothing: there is only one provider."""

    def get_profiling_start_time_ns(self) -> int:
        return self.__state.start_ns

    def end_profiling(self) -> str:
        """Write the runs so far as a Chrome trace, and return its path, or "" if there is none."""
        state = self.__state
        trace, state.trace = state.trace, None
        if trace is None:
            return ""
        start_time = datetime.fromtimestamp(state.start_ns / 1e9)
        path = f"{state.options.profile_file_prefix}_{start_time:%Y-%m-%d_%H-%M-%S_%f}.json"
        trace.save(Path(path))
        return path

    def __run(
        self,
        wanted: Names,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None,
        buffers: Mapping[str, np.ndarray] | None = None,
    ) -> list[Any]:
        state = self.__state
        if not input_feed.keys() >= state.required:
            missing = sorted(state.required.difference(input_feed))
            raise ValueError(f"Required inputs ({list_names(missing)}) are missing from input feed")
        if run_options and run_options.terminate:
            raise _errors.make_error(_errors.Fail, "the run's terminate flag is set")
        if wanted and isinstance(wanted, str):
            raise TypeError(f"the outputs' names are a list, such as [{wanted!r}]")
        names, feeds = list(wanted or ()), state.converter.convert(input_feed)
        if len(feeds) < len(input_feed) and (absent := sorted(state.required.difference(feeds))):
            raise _errors.make_error(_errors.Fail, f"input {list_names(absent)} is fed None")
        model, trace = state.model_for(feeds), state.trace
        try:
            if trace:
                results = trace.run(driver_of(model), feeds)
            else:
                results = driver_of(model).run_into(feeds, buffers) if buffers else model.run(feeds)
            for name in names:
                if name not in results:
                    raise unknown_name_error("output", name, results)
        except Error as error:
            raise state.converter.blame(feeds, error) or _errors.from_run_error(error) from None
        for name, dtype in state.wide_integers:
            results[name] = results[name].view(dtype)
        return [results[name] for name in names or state.output_names]
