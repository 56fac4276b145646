"""The entries of one model in the cache, under keys that cover all that they were made from.

A model's other files, such as external data, are known only once it has been parsed. So where there
are any, the entry lists the front end's questions about them, and the value is in a second entry
whose key includes the answers.
"""

from typing import Any

import numpy as np

from emery.executable import cache
from emery.executable.digests import Hasher, build_digest, digest_of, is_build_unchanged
from emery.executable.encoding import NotPlainDataError, encode
from emery.loading.operators import CustomOperators
from emery.loading.origin import LoadArguments, Origin
from emery.runtime.options import Options


class ModelCache:
    """Reads and writes plain data that derives from one model, by a name of any plain data."""

    def __init__(self, origin: Origin, arguments: LoadArguments, options: Options) -> None:
        self._origin, self._arguments, self._options = origin, arguments, options
        self._identity: str | None = None
        self._custom_uses = CustomOperators.uses
        self._is_enabled = cache.limit(cache.MODELS) > 0 and "onednn" not in options.executors

    def read(self, name: Any) -> Any:
        """Return the value for a name, or None if the cache has none."""
        if (key := self._key(name)) is None or (entry := cache.read_model(key)) is None:
            return None
        questions, value = entry
        return cache.read_model(self._key_with_answers(key, questions)) if questions else value

    def write(self, name: Any, value: Any, expected_bytes: int = 0) -> None:
        """Cache a value that was just made from the model, unless it could become stale."""
        if (key := self._key(name)) is None or CustomOperators.uses != self._custom_uses:
            return
        if not is_build_unchanged():
            return
        files = self._origin.files
        if questions := sorted(files.answers.copy()) if files else []:
            cache.write_model(self._key_with_answers(key, questions), value, expected_bytes)
            cache.write_model(key, [questions, None])
        else:
            cache.write_model(key, [[], value], expected_bytes)

    def _key(self, name: Any) -> str | None:
        files = self._origin.files
        if self._is_enabled and (files is None or files.is_identified):
            try:
                self._identity = self._identity or self._identify()
                return digest_of_value([self._identity, sorted(CustomOperators.names), name])
            except NotPlainDataError:  # The compiler refuses such arguments, or they are rare.
                pass
        return None

    def _identify(self) -> str:
        """A digest of the model, of Emery itself, and of the options that change its code."""
        files, options = self._origin.files, self._options
        return digest_of_value(
            [
                build_digest(),
                [files.main_digest, files.name] if files else None,
                self._origin.edits,
                list(self._arguments._replace(seed=None)),
                [options.executors, options.target, options.precision, options.debugs_arena],
            ]
        )

    def _key_with_answers(self, key: str, questions: list[tuple[str, str]]) -> str:
        assert self._origin.files
        return digest_of_value(
            [key, questions, list(map(self._origin.files.digest_of_answer, questions))]
        )


def digest_of_value(value: Any) -> str:
    """A digest of any plain data."""
    hasher = Hasher()

    def add_array(data: np.ndarray) -> int:
        hasher.update(digest_of(data.data))
        return 0

    hasher.update(encode(value, add_array))
    return hasher.hexdigest()
