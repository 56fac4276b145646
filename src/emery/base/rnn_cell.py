"""What a recurrent layer does at each time, as its operator and its kernel both need it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


class Activation(NamedTuple):
    name: str
    attributes: tuple[tuple[str, Any], ...]


@dataclass(frozen=True)
class RnnCell:
    """`variant` is `linear_before_reset` for a GRU, and `input_forget` for an LSTM."""

    kind: str
    activations: tuple[Activation, ...]
    clip: float | None
    variant: bool
    is_reverse: bool

    @property
    def gate_count(self) -> int:
        return GATES[self.kind]

    @property
    def resets_first(self) -> bool:
        """Whether it is a GRU that resets its state before multiplying it."""
        return self.kind == "GRU" and not self.variant
