"""Generate tokens with a decoder that has the inputs and outputs of optimum's exports."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from emery.api.model import Model
from emery.api.state import State, carried_pairs
from emery.api.variant import Carrying
from emery.base.errors import ExecutionError, ModelError, VariableNotFoundError, list_names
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
        variants = model._variants
        try:
            pairs = carried_pairs(variants, None)
        except VariableNotFoundError:
            raise ModelError(
                "the model keeps no keys and values; export it with the task "
                "text-generation-with-past"
            ) from None
        self._dtypes = {i.name: i.dtype for i in model.inputs if i.name not in dict(pairs).values()}
        if unknown := [name for name in self._dtypes if name not in _ROWS]:
            raise ModelError(f"the model is no plain decoder: it also takes {list_names(unknown)}")
        logits = variants.main.output_types.get(_LOGITS)
        if (
            _TOKENS not in self._dtypes
            or not isinstance(logits, TensorType)
            or len(logits.shape) != 3
        ):
            raise ModelError(f"a decoder takes {_TOKENS!r}, and gives {_LOGITS!r} of three axes")
        self._state, self._seen = State(variants, Carrying(pairs, last_only=(_LOGITS,))), 0

    def read(self, tokens: Sequence[int]) -> np.ndarray:
        """The logits of the token that follows these."""
        feeds = {n: np.asarray(_ROWS[n](tokens, self._seen), t) for n, t in self._dtypes.items()}
        logits = self._state.run(feeds)[_LOGITS]
        self._seen += len(tokens)
        return logits[0, -1]

    def reset(self) -> None:
        self._state.reset()
        self._seen = 0


@dataclass(frozen=True)
class Sampler:
    """At a `temperature` of zero it takes the likeliest token.

    Otherwise it draws among the `top_k` likeliest, or all if that is zero, and of those only among
    the fewest whose probabilities reach `top_p`.
    """

    temperature: float
    top_k: int
    top_p: float
    generator: np.random.Generator

    def __call__(self, logits: np.ndarray) -> int:
        best = int(logits.argmax())  # It finds any NaN first.
        if not np.isfinite(logits[best]):
            raise ExecutionError(f"the model's greatest logit is {logits[best]}")
        if self.temperature == 0:
            return best
        candidates = np.arange(len(logits))
        if 0 < self.top_k < len(logits):
            candidates = np.sort(np.argpartition(logits, -self.top_k)[-self.top_k :])
        with np.errstate(over="ignore"):
            weights = np.exp((logits[candidates].astype(float) - logits[best]) / self.temperature)
        if self.top_p < 1:
            falling = np.sort(weights)[::-1]
            sums = falling.cumsum()
            weights[weights < falling[sums.searchsorted(self.top_p * sums[-1])]] = 0
        sums = weights.cumsum()
        return int(candidates[sums.searchsorted(self.generator.random() * sums[-1], "right")])
