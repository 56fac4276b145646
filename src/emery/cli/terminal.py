"""Output for people and for programs. Names from a model are never read as markup or escapes."""

import json
import sys
import time
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from rich import progress
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from emery.base.display import printable
from emery.compiler import reporting_progress

# Off a terminal, lines are left whole for other programs to read.
_PIPED_WIDTH = 10_000
_SECONDS_BETWEEN_LINES = 10  # Of progress, off a terminal.


def _console() -> Console:
    return Console(highlight=False, width=None if sys.stdout.isatty() else _PIPED_WIDTH)


def say(text: str = "", style: str = "") -> None:
    _console().print(Text(printable(text), style), soft_wrap=True)


def write_prose(text: str) -> None:
    """At once, with its lines and tabs, but nothing that a terminal would obey."""
    shown = (
        printable(c) if unicodedata.category(c) == "Cc" and c not in "\n\t" else c for c in text
    )
    encoding = sys.stdout.encoding
    print("".join(shown).encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)


def show_table(title: str, headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A header that starts with `>` is right-aligned."""
    columns = (
        Column(name.lstrip(">"), justify="right" if name[:1] == ">" else "left", overflow="fold")
        for name in headers
    )
    table = Table(*columns, box=None, header_style="dim", padding=(0, 0, 0, 2))
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    say(title, "bold")
    _console().print(table)
    say()


def show_json(report: dict[str, Any]) -> None:
    print(json.dumps(report, indent=2, allow_nan=False, default=str))


def waiting(text: str) -> AbstractContextManager[object]:
    """On a terminal, a spinner."""
    return Console(stderr=True).status(text, refresh_per_second=4)


@contextmanager
def row_progress(total: int) -> Iterator[Callable[[int, Iterable[str]], None]]:
    """Gives a function of the rows just done, and of remarks. All goes to standard error."""
    console, done, shown_at = Console(stderr=True), 0, time.monotonic()
    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
    bar = progress.Progress(
        *columns, console=console, disable=not console.is_terminal, transient=True
    )
    task = bar.add_task("", total=total)

    def advance(count: int, remarks: Iterable[str]) -> None:
        nonlocal done, shown_at
        bar.update(task, completed=(done := done + count))
        for remark in remarks:
            console.print(Text(printable(remark)), soft_wrap=True)
        if not console.is_terminal and time.monotonic() - shown_at > _SECONDS_BETWEEN_LINES:
            console.print(Text(f"{done} of {total} rows"))
            shown_at = time.monotonic()

    with bar:
        yield advance


@contextmanager
def compile_progress() -> Iterator[None]:
    """On a terminal, show a bar while kernels that the cache lacks are compiled."""
    console = Console(stderr=True)
    columns = (
        progress.TextColumn("Compiling"),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
    )
    bar = progress.Progress(*columns, console=console, transient=True, auto_refresh=False)
    task = bar.add_task("")

    def advance(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        bar.start()
        bar.refresh()
        if done == total:
            bar.stop()

    try:
        with reporting_progress(advance if console.is_terminal else None):
            yield
    finally:
        if bar.live.is_started:
            bar.stop()
