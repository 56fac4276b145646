"""A server's settings, validated. This imports nothing of the extra `serve`."""

import math
import os
import re
from dataclasses import dataclass, field
from numbers import Real

from emery.base.errors import BackendError, check_choice
from emery.base.extras import check_extra
from emery.text.options import whole_number

KEY_VARIABLE = "EMERY_API_KEY"
MEGABYTE = 2**20
_STALL_SECONDS = 20
_PACKAGES = ("httptools", "jiter", "orjson", "prometheus_client", "starlette", "uvicorn")


def check_packages() -> None:
    check_extra("serve", "serving", *_PACKAGES)


@dataclass
class Settings:
    """The keywords of `create_app`, which describes them."""

    api_key: str | None = field(default=None, repr=False)
    threads: int | None = None
    precision: str | None = None
    weights: str | None = None
    context: int | None = None
    max_queue: int = 256
    max_body_mb: float = 32
    max_memory_mb: float = 2048
    timeout: float = 600

    def __post_init__(self) -> None:
        key = self.api_key = os.environ.get(KEY_VARIABLE) if self.api_key is None else self.api_key
        # An empty key is most likely a variable that was never set, and must not open the server.
        if key is not None and not (isinstance(key, str) and re.fullmatch("[!-~]+", key)):
            raise BackendError(
                f"the API key, given or in {KEY_VARIABLE}, must be one or more printable ASCII "
                "characters, with no spaces"
            )
        if self.weights is not None:
            check_choice("weights", self.weights, ("q8", "q4"))
        whole_number("context", self.context, 1)
        whole_number("max_queue", self.max_queue or 0, 1)
        for name in ("max_body_mb", "max_memory_mb", "timeout"):
            value = getattr(self, name)
            if not isinstance(value, Real) or not 0 < float(value) < math.inf:
                raise BackendError(f"{name} must be a finite number above 0, not {value!r:.80}")

    @property
    def max_body_bytes(self) -> int:
        return int(self.max_body_mb * MEGABYTE)

    @property
    def max_call_bytes(self) -> int:
        return int(self.max_memory_mb * MEGABYTE)

    @property
    def stall_seconds(self) -> float:
        """How long a client may send or read nothing, while the server waits for it."""
        return min(_STALL_SECONDS, self.timeout)
