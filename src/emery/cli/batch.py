"""`emery batch`."""

import contextlib
import os
import time
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from emery.base.errors import Error, list_names
from emery.cli import options
from emery.cli.image_flags import ImageFlags
from emery.cli.terminal import row_progress, say, show_json

_FAILURES_LISTED = 100
_SOME_ROWS_FAILED = 3


def batch(
    loading: options.Loading,
    data: Annotated[
        Path,
        Argument(
            metavar="INPUT",
            help="A Parquet file or folder, or a folder of images.",
            show_default=False,
        ),
    ],
    image: ImageFlags,
    save: Annotated[
        Path, Option("--save", "-o", metavar="FILE", help="The Parquet file to write.")
    ],
    columns: Annotated[
        list[str] | None,
        Option(
            "--column",
            metavar="INPUT=COLUMN",
            help="What feeds an input; several lie side by side.",
        ),
    ] = None,
    key: Annotated[
        str | None,
        Option("--id", metavar="COLUMN", help="Names a bad row; by default `id`, if any."),
    ] = None,
    batch_size: Annotated[int, Option(min=1, help="The most rows to run at once.")] = 32,
    uses_ray: Annotated[bool, Option("--ray", help="Run on Ray Data.")] = False,
    address: Annotated[
        str | None, Option(help="A Ray cluster's address. Without one, a local Ray is started.")
    ] = None,
    workers: Annotated[int | None, Option(min=1, help="On Ray; by default as many as fit.")] = None,
    as_json: options.AsJson = False,
) -> None:
    """Run a model on each row of a data set."""
    from emery.batch._datasets import open_rows
    from emery.batch._job import Job
    from emery.batch._ray import on_ray

    if workers and not (uses_ray or address):
        raise typer.BadParameter("--workers is for --ray; in one process, use --threads")
    if save.is_dir():
        raise Error(f"the output is one Parquet file, but {str(save)!r} is a folder")
    rows, source = open_rows(data, save), loading.source
    arguments = {
        "model": os.path.abspath(source) if os.path.exists(source) else source,
        "columns": _columns(columns),
        "image": image.options(),
        "batch_size": batch_size,
    }
    job = Job(rows, arguments | loading.options)
    if key and key not in job.schema.names:
        raise Error(f"the results have no column {key!r}, but {list_names(job.schema.names)}")
    keys = dict.fromkeys([*rows.identity, *{key or "id"}.intersection(job.schema.names)])
    failures: list[dict[str, Any]] = []
    total, failed, started = sum(rows.lengths), 0, time.perf_counter()
    tables = on_ray(job, address, workers) if uses_ray or address else job.in_process()
    with contextlib.closing(tables), row_progress(total) as advance:

        def told(count: int, bad: list[tuple[dict[str, Any], str]]) -> None:
            nonlocal failed
            listed = bad[: _FAILURES_LISTED - len(failures)]
            failures.extend({"row": identity, "error": error} for identity, error in listed)
            failed += len(bad)
            advance(count, (f"{_named(identity)}: {error}" for identity, error in listed))

        job.save(tables, save, list(keys), told)
    seconds = time.perf_counter() - started
    if as_json:
        show_json({"rows": total, "failed": failed, "failures": failures, "seconds": seconds})
    else:
        say(f"Ran {total} rows in {seconds:.1f} s. Saved to {save}")
        if failed:
            say(f"{failed} failed; the column {job.schema.names[-1]!r} says why.", "yellow")
    raise typer.Exit(_SOME_ROWS_FAILED if failed else 0)


def _columns(items: list[str] | None) -> dict[str, list[str]]:
    columns: dict[str, list[str]] = {}
    for item in items or ():
        ((name, column),) = options.assignments([item], "INPUT=COLUMN").items()
        columns.setdefault(name, []).append(column)
    return columns


def _named(identity: dict[str, Any]) -> str:
    return ", ".join(f"{column} {value!r:.200}" for column, value in identity.items())
