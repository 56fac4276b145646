"""What onnxruntime says of the machine, and its settings for the whole process."""

import warnings
from collections.abc import Sequence
from typing import Any

VERSION = "1.32.0"  # The release whose behavior is tested against. The stand-in states it too.
CPU = "CPUExecutionProvider"

seed: int | None = None


def get_available_providers() -> list[str]:
    return [CPU]


def get_all_providers() -> list[str]:
    return [CPU]


def get_device() -> str:
    return "CPU"


def get_version_string() -> str:
    return VERSION


def set_seed(value: int, /) -> None:
    """For the random operators of sessions that are made afterwards."""
    global seed
    seed = value % 2**64


def set_default_logger_severity(severity: int, /) -> None:
    """Emery keeps no log."""


def set_default_logger_verbosity(verbosity: int, /) -> None:
    """Emery keeps no log."""


def disable_telemetry_events() -> None:
    """Emery sends none."""


def enable_telemetry_events() -> None:
    """Emery sends none."""


def preload_dlls(*args: Any, **kwargs: Any) -> None:
    """Emery needs no GPU libraries."""


def warn_of_other_providers(providers: Sequence[Any] | None) -> None:
    for provider in [providers] if isinstance(providers, str) else providers or ():
        name = provider[0] if isinstance(provider, tuple | list) else provider
        if name != CPU:
            warnings.warn(
                f"the provider {name!r} is not in available provider names; running on {CPU!r}",
                stacklevel=3,
            )
