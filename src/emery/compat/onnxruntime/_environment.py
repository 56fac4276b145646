"""onnxruntime's module-level functions: providers, device, version and process-wide settings."""

import warnings
from collections.abc import Sequence
from typing import Any

# The release that the tests compare with. The METADATA file under `_stand_in` must match.
VERSION = "1.32.0"
CPU = "CPUExecutionProvider"

seed: int | None = None
global_threads = 0


def get_available_providers() -> list[str]:
    return [CPU]


def get_all_providers() -> list[str]:
    return [CPU]


def get_device() -> str:
    return "CPU"


def get_version_string() -> str:
    return VERSION


def get_build_info() -> str:
    return f"ORT Build Info: Emery's stand-in for onnxruntime {VERSION}"


def has_collective_ops() -> bool:
    return False


def set_global_thread_pool_sizes(
    intra_op_num_threads: int = 0, inter_op_num_threads: int = 0
) -> None:
    """Set the thread count of later sessions whose `use_per_session_threads` is false."""
    global global_threads
    global_threads = intra_op_num_threads


def set_seed(value: int, /) -> None:
    """Seed the random operators of sessions that are created afterwards."""
    global seed
    seed = value % 2**64


def set_default_logger_severity(severity: int, /) -> None:
    """Do nothing: Emery keeps no log."""


def set_default_logger_verbosity(verbosity: int, /) -> None:
    """Do nothing: Emery keeps no log."""


def set_default_logger_callback(callback: object, severity: int = 2) -> None:
    """Do nothing: Emery keeps no log."""


def disable_telemetry_events() -> None:
    """Do nothing: Emery sends no telemetry."""


def enable_telemetry_events() -> None:
    """Do nothing: Emery sends no telemetry."""


def preload_dlls(*args: Any, **kwargs: Any) -> None:
    """Do nothing: Emery needs no GPU libraries."""


def warn_of_other_providers(providers: Sequence[Any] | None) -> None:
    for provider in [providers] if isinstance(providers, str) else providers or ():
        name = provider[0] if isinstance(provider, tuple | list) else provider
        if name != CPU:
            warnings.warn(
                f"the provider {name!r} is not in available provider names; running on {CPU!r}",
                stacklevel=3,
            )
