"""The options of a session and of a run. docs/onnxruntime.md says which have an effect."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from emery.compat.onnxruntime import _errors
from emery.compat.onnxruntime._descriptions import Enumeration
from emery.compat.onnxruntime._omissions import explains_omissions
from emery.compat.onnxruntime._values import OrtValue


class GraphOptimizationLevel(Enumeration):
    """onnxruntime's optimization levels. Emery always optimizes fully."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(Enumeration):
    """onnxruntime's modes of scheduling nodes, which Emery ignores."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(Enumeration):
    """onnxruntime's orders of running nodes, which Emery ignores."""

    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True, kw_only=True, eq=False)
class _Options:
    """The logging fields and configuration entries that both kinds of options have."""

    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def _entry(self, key: str) -> str:
        if key not in self._entries:
            raise RuntimeError(f"the options have no configuration with the key {key!r}")
        return self._entries[key]


@explains_omissions
@dataclass(slots=True, kw_only=True, eq=False)
class RunOptions(_Options):
    """The options of one run. Only `terminate` has an effect."""

    only_execute_path_to_fetches: bool = False
    terminate: bool = False

    def add_run_config_entry(self, key: str, value: str, /) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str, /) -> str:
        return self._entry(key)


@explains_omissions
@dataclass(slots=True, kw_only=True, eq=False)
class SessionOptions(_Options):
    """The options of a session, with onnxruntime's fields and defaults."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _sizes_by_name: dict[str, int] = field(default_factory=dict, init=False, repr=False)
    _sizes_by_denotation: dict[str, int] = field(default_factory=dict, init=False, repr=False)
    _initializers: dict[str, np.ndarray] = field(default_factory=dict, init=False, repr=False)
    _data_files: dict[str, bytes] = field(default_factory=dict, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str, /) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str, /) -> str:
        return self._entry(key)

    def add_free_dimension_override_by_name(self, name: str, size: int, /) -> None:
        self._sizes_by_name[name] = int(size)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int, /) -> None:
        self._sizes_by_denotation[denotation.lower()] = int(size)

    def add_initializer(self, name: str, value: OrtValue, /) -> None:
        self._initializers[name] = value.numpy()

    def add_external_initializers(self, names: list[str], values: list[OrtValue], /) -> None:
        for name, value in zip(names, values, strict=True):
            self.add_initializer(name, value)

    def add_external_initializers_from_files_in_memory(
        self, names: list[str], buffers: list[Any], lengths: list[int], /
    ) -> None:
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            self._data_files[name] = bytes(memoryview(buffer).cast("B")[:length])

    def has_providers(self) -> bool:
        return False

    def register_custom_ops_library(self, path: str, /) -> None:
        raise _errors.make_error(
            _errors.NotImplemented,
            f"Emery cannot run the operators in {path!r}; see `emery.register_op`",
        )
