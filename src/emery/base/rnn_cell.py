"""The description of an RNN, GRU or LSTM cell, shared by the operator and its kernel."""

from dataclasses import dataclass
from typing import Any, NamedTuple

GATE_COUNTS = {"RNN": 1, "GRU": 3, "LSTM": 4}


class Activation(NamedTuple):
    """A gate's activation function, as an operator's name and attributes."""

    name: str
    attributes: tuple[tuple[str, Any], ...]


@dataclass(frozen=True)
class RnnCell:
    """What a recurrent layer computes in one time step."""

    kind: str
    activations: tuple[Activation, ...]
    clip: float | None
    # ONNX's `linear_before_reset` for a GRU, and `input_forget` for an LSTM.
    is_alternate_form: bool
    is_reverse: bool

    @property
    def gate_count(self) -> int:
        return GATE_COUNTS[self.kind]

    @property
    def resets_first(self) -> bool:
        """Whether this is a GRU that applies the reset gate before the hidden state's MatMul."""
        return self.kind == "GRU" and not self.is_alternate_form
