"""Run a decoder-only language model that has the inputs and outputs of optimum's exports."""

from collections.abc import Callable, Sequence

import numpy as np

from emery.api.model import Model, driver_of
from emery.api.state import State
from emery.base.errors import ModelError, VariableNotFoundError, list_names
from emery.base.types import TensorType
from emery.runtime.state import BRANCH_FLAG, Pairs, carried_pairs

_LOGITS, _TOKENS = "logits", "input_ids"
# How to make each input, for a batch of one, from the new tokens and the number of earlier ones.
_FEED_MAKERS: dict[str, Callable[[Sequence[int], int], object]] = {
    _TOKENS: lambda tokens, _: [tokens],
    "attention_mask": lambda tokens, past_length: np.ones((1, past_length + len(tokens)), bool),
    "position_ids": lambda tokens, past_length: past_length + np.arange(len(tokens))[None],
}


def decoder_state(model: Model) -> tuple[Pairs, tuple[str, ...]]:
    """A `Decoder`'s carried pairs, and the outputs that it needs only the last position of."""
    interface = driver_of(model).interface
    try:
        pairs = carried_pairs(interface, None)
    except VariableNotFoundError:
        raise ModelError(
            "the model has no KV cache; export it with the task text-generation-with-past"
        ) from None
    fed = [name for name in interface.inputs if name not in {*dict(pairs).values(), BRANCH_FLAG}]
    if unknown := [name for name in fed if name not in _FEED_MAKERS]:
        raise ModelError(
            f"the model is not a standard decoder: it also takes {list_names(unknown)}"
        )
    logits = interface.outputs.get(_LOGITS)
    if _TOKENS not in fed or not isinstance(logits, TensorType) or len(logits.shape) != 3:
        raise ModelError(f"a decoder takes {_TOKENS!r}, and returns {_LOGITS!r} of rank 3")
    return pairs, (_LOGITS,)


class Decoder:
    """Runs a language model on one sequence, and holds its KV cache."""

    def __init__(self, model: Model) -> None:
        pairs, last_only = decoder_state(model)
        self._dtypes = {i.name: i.dtype for i in model.inputs if i.name in _FEED_MAKERS}
        self._state = State(driver_of(model), pairs, last_only)
        self._past_length = 0

    def advance(self, tokens: Sequence[int]) -> np.ndarray:
        """Append tokens to the sequence (prefill or decode), and return the next token's logits."""
        feeds = {
            name: np.asarray(_FEED_MAKERS[name](tokens, self._past_length), dtype)
            for name, dtype in self._dtypes.items()
        }
        logits = self._state.run(feeds)[_LOGITS]
        self._past_length += len(tokens)
        return logits[0, -1]

    def reset(self) -> None:
        """Start a new sequence."""
        self._state.reset()
        self._past_length = 0
