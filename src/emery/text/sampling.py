"""Choose the next token from a decoder's logits."""

from dataclasses import dataclass

import numpy as np

from emery.base.errors import ExecutionError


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
