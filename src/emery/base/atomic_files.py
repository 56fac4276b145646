"""Write a file or a folder atomically: it appears complete, or not at all."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from emery.base.errors import Error


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write, and rename it to `path` when the block succeeds.

    A folder that is not empty is never replaced.
    """
    try:
        with tempfile.TemporaryDirectory(prefix=".emery-", dir=path.parent) as scratch:
            yield (partial := Path(scratch, path.name or "partial"))
            partial.replace(path)
    except OSError as error:
        raise Error(f"cannot write {str(path)!r}: {error.strerror}") from None


@contextmanager
def replace_files_atomically(folder: Path, names: Sequence[str]) -> Iterator[list[Path]]:
    """Yield temporary paths to write, and then move all or none of them to `names` in `folder`.

    An older file is removed even if nothing is written in its place. Other files are left alone.
    """
    if blocked := [name for name in names if (folder / name).is_dir()]:
        raise Error(f"cannot write {str(folder / blocked[0])!r}: it is a folder")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".emery-", dir=folder) as scratch:
            yield [Path(scratch, name) for name in names]
            moves = [(folder / name, Path(scratch, f"{name}.old")) for name in names]
            moves += [(Path(scratch, name), folder / name) for name in names]
            with ExitStack() as undo:
                for source, destination in moves:
                    if os.path.lexists(source):
                        source.replace(destination)
                        undo.callback(destination.replace, source)
                undo.pop_all()
    except OSError as error:
        raise Error(f"cannot write to {str(folder)!r}: {error.strerror}") from None
