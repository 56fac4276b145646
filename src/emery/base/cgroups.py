"""The limits that Linux's control groups put on this process."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path


def settings(
    controller: str, files_v1: Sequence[str], files_v2: Sequence[str], root: Path
) -> Iterator[list[int]]:
    """The numbers in those files, for each group from this process's up that sets a limit."""
    try:
        memberships = (root / "proc/self/cgroup").read_text(errors="surrogateescape")
    except OSError:
        return
    for line in memberships.splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        inner = Path(group.lstrip("/"))
        for folder in (inner, *inner.parents):
            with contextlib.suppress(OSError, ValueError):
                path = root / "sys/fs/cgroup" / controllers / folder
                texts = [(path / n).read_text() for n in (files_v1 if controllers else files_v2)]
                if min(numbers := list(map(int, " ".join(texts).split()))) > 0:
                    yield numbers
