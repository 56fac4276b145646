"""Choose the next token from a decoder's logits."""

from dataclasses import dataclass

import numpy as np

from emery.base.errors import ExecutionError


@dataclass(frozen=True)
class Sampler:
    """Samples a token with temperature, top-k and top-p (nucleus) sampling.

    At temperature zero it is greedy. Otherwise it keeps the `top_k` likeliest tokens (all, if that
    is zero), and draws from the smallest set of those whose probabilities add up to `top_p`.
    """

    temperature: float
    top_k: int
    top_p: float
    generator: np.random.Generator

    def __call__(self, logits: np.ndarray) -> int:
        best = int(logits.argmax())  # This is the first NaN, if there is one.
        if not np.isfinite(logits[best]):
            raise ExecutionError(f"the model's maximum logit is {logits[best]}")
        if self.temperature == 0:
            return best
        candidates = np.arange(len(logits))
        if 0 < self.top_k < len(logits):
            candidates = np.sort(np.argpartition(logits, -self.top_k)[-self.top_k :])
        with np.errstate(over="ignore"):
            weights = np.exp((logits[candidates].astype(float) - logits[best]) / self.temperature)
        if self.top_p < 1:
            descending = np.sort(weights)[::-1]
            cumulative = descending.cumsum()
            weights[weights < descending[cumulative.searchsorted(self.top_p * cumulative[-1])]] = 0
        cumulative = weights.cumsum()
        return int(
            candidates[cumulative.searchsorted(self.generator.random() * cumulative[-1], "right")]
        )
