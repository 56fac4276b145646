"""A decoder's body and its KV caches, whose rows follow the sequences of a search."""

from collections.abc import Container, Sequence
from typing import Any

import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike

from emery.base.dtypes import F32
from emery.base.memory import check_memory_fits
from emery.runtime.memory import zeros


class Decoder:
    """Gives the logits of each sequence's next token. Every array has a row for each sequence.

    The body takes the new tokens, an empty array whose length is the number of cached positions,
    the caches, the `context` that no call changes, and its captures. It returns the logits, the
    caches, and any attention scores. A cache is [rows][heads][positions][head size]. Those at the
    positions in `appended` are buffers with spare capacity, which it writes and does not return.

    `first_logits` are those of the prompts, if the caches hold the prompts already. With
    `takes_sequences`, the body takes all the tokens, and not only the new ones.

    Attributes:
        ancestors: for each row and call, the row that it descends from in that call. The first
            column is for the initial caches.
        attention_scores: those that each call returned.
    """

    def __init__(
        self,
        body: Any,
        caches: Sequence[ndarray],
        context: Sequence[ndarray],
        captures: Sequence[ndarray],
        appended: Container[int],
        first_logits: ndarray | None,
        takes_sequences: bool,
    ) -> None:
        self.body, self._context, self._captures = body, context, captures
        self._caches, self._appended = list(caches), appended
        self._first_logits, self._takes_sequences = first_logits, takes_sequences
        self._length = caches[0].shape[2]
        self._first_positions = [0]  # What each column of `ancestors` added to the caches.
        self.ancestors = np.arange(len(caches[0]))[:, None]
        self.attention_scores: list[ndarray] = []

    def next_logits(self, sequences: ndarray) -> ndarray:
        """Read the sequences' new tokens, and return logits that the caller may change."""
        logits, self._first_logits = self._first_logits, None
        return (self._call(sequences) if logits is None else logits)[:, -1].copy()

    def repeat_rows(self, count: int) -> None:
        """Give each row `count` copies, one for each beam."""
        if count > 1:
            check_memory_fits(count * sum(x.nbytes for x in (*self._caches, *self._context)))
            self._caches = [np.repeat(cache, count, axis=0) for cache in self._caches]
            self._context = [np.repeat(array, count, axis=0) for array in self._context]
            self.ancestors = np.repeat(self.ancestors, count, axis=0)

    def reorder(self, sources: ndarray) -> None:
        """Make each row continue the row that `sources` gives for it, after `repeat_rows`."""
        before, self.ancestors = self.ancestors, self.ancestors[sources]
        differs = before != self.ancestors
        if not len(rows := differs.any(axis=1).nonzero()[0]):
            return
        # Beams share most of their past, so only the positions since they parted are copied.
        first = self._first_positions[differs.any(axis=0).argmax()]
        target, source = (np.s_[each, :, first : self._length] for each in (rows, sources[rows]))
        for index, cache in enumerate(self._caches):
            if index in self._appended:
                cache[target] = cache[source]
            else:
                self._caches[index] = cache[sources]

    def _call(self, sequences: ndarray) -> ndarray:
        caches, past = self._caches, self._length
        tokens = sequences if self._takes_sequences else sequences[:, past:]
        self._length += tokens.shape[1]
        returned = []
        for index, cache in enumerate(caches):
            if index not in self._appended:
                returned.append(index)
            elif cache.shape[2] < self._length:  # Initial caches are full, so none is written.
                rows, heads, _, head_size = cache.shape
                caches[index] = zeros((rows, heads, 2 * self._length, head_size), F32)
                caches[index][:, :, :past] = cache[:, :, :past]
        arguments = tokens, np.empty((past, 0), F32), *caches, *self._context, *self._captures
        logits, *results = self.body(*arguments)
        for index, present in zip(returned, results, strict=False):
            caches[index], self._length = present, present.shape[2]
        self.attention_scores += results[len(returned) :]
        self._first_positions.append(past)
        self.ancestors = append_column(self.ancestors, range(len(tokens)))
        return logits


def append_column(matrix: ndarray, column: ArrayLike) -> ndarray:
    return np.concatenate([matrix, np.array(column, matrix.dtype)[:, None]], axis=1)
