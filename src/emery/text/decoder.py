"""Generate tokens with a decoder that has the inputs and outputs of optimum's exports."""

from collections.abc import Callable, Sequence

import numpy as np

from emery.api.model import Model, driver_of
from emery.api.state import State
from emery.base.errors import ModelError, VariableNotFoundError, list_names
from emery.compiler import StateSpec
from emery.ir.types import TensorType

_LOGITS, _TOKENS = "logits", "input_ids"
# From the new tokens and the count of earlier ones, to the one row of each input.
_ROWS: dict[str, Callable[[Sequence[int], int], object]] = {
    _TOKENS: lambda tokens, _: [tokens],
    "attention_mask": lambda tokens, seen: np.ones((1, seen + len(tokens)), bool),
    "position_ids": lambda tokens, seen: np.arange(seen, seen + len(tokens))[None],
    "use_cache_branch": lambda _, seen: [seen > 0],
}


class Decoder:
    """One sequence, whose keys and values are kept."""

    def __init__(self, model: Model) -> None:
        variants = driver_of(model)
        try:
            pairs = variants.carried_pairs(None)
        except VariableNotFoundError:
            raise ModelError(
                "the model keeps no keys and values; export it with the task "
                "text-generation-with-past"
            ) from None
        self._dtypes = {i.name: i.dtype for i in model.inputs if i.name not in dict(pairs).values()}
        if unknown := [name for name in self._dtypes if name not in _ROWS]:
            raise ModelError(f"the model is no plain decoder: it also takes {list_names(unknown)}")
        logits = variants.default.output_types.get(_LOGITS)
        if (
            _TOKENS not in self._dtypes
            or not isinstance(logits, TensorType)
            or len(logits.shape) != 3
        ):
            raise ModelError(f"a decoder takes {_TOKENS!r}, and gives {_LOGITS!r} of three axes")
        self._state, self._seen = State(variants, StateSpec(pairs, last_only=(_LOGITS,))), 0

    def read(self, tokens: Sequence[int]) -> np.ndarray:
        """The logits of the token that follows these."""
        feeds = {n: np.asarray(_ROWS[n](tokens, self._seen), t) for n, t in self._dtypes.items()}
        logits = self._state.run(feeds)[_LOGITS]
        self._seen += len(tokens)
        return logits[0, -1]

    def reset(self) -> None:
        self._state.reset()
        self._seen = 0
