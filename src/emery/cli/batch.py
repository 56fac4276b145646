"""`emery batch`: run a model on each row of a data set."""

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
from emery.cli.terminal import print_line, row_progress, show_json

_MAX_FAILURES_LISTED = 100
_EXIT_SOME_ROWS_FAILED = 3


def batch(
    load_options: options.LoadOptions,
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
            help="The column that feeds an input; several are concatenated.",
        ),
    ] = None,
    key: Annotated[
        str | None,
        Option("--id", metavar="COLUMN", help="Identifies failed rows; by default `id`, if any."),
    ] = None,
    batch_size: Annotated[int, Option(min=1, help="Maximum rows to run at once.")] = 32,
    uses_ray: Annotated[bool, Option("--ray", help="Run on Ray Data.")] = False,
    address: Annotated[
        str | None, Option(help="A Ray cluster's address. Without one, a local Ray is started.")
    ] = None,
    workers: Annotated[
        int | None, Option(min=1, help="Ray workers; by default as many as fit.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Run a model on each row of a data set."""
    from emery.batch._datasets import open_rows
    from emery.batch._job import Job
    from emery.batch._ray import run_on_ray

    if workers and not (uses_ray or address):
        raise typer.BadParameter("--workers is for --ray; in one process, use --threads")
    if save.is_dir():
        raise Error(f"the output is one Parquet file, but {str(save)!r} is a folder")
    rows, source = open_rows(data, save), load_options.source
    arguments = {
        "model": os.path.abspath(source) if os.path.exists(source) else source,
        "columns": _parse_columns(columns),
        "image": image.options(),
        "batch_size": batch_size,
    }
    job = Job(rows, arguments | load_options.keywords)
    if key and key not in job.schema.names:
        raise Error(f"the results have no column {key!r}, but {list_names(job.schema.names)}")
    keys = list(rows.identity)
    if (id_column := key or "id") in job.schema.names and id_column not in keys:
        keys.append(id_column)
    failures: list[dict[str, Any]] = []
    total, failed = sum(rows.lengths), 0
    started = time.perf_counter()
    tables = run_on_ray(job, address, workers) if uses_ray or address else job.run_in_process()
    with contextlib.closing(tables), row_progress(total) as advance:

        def on_progress(count: int, new_failures: list[tuple[dict[str, Any], str]]) -> None:
            nonlocal failed
            listed = new_failures[: _MAX_FAILURES_LISTED - len(failures)]
            failures.extend({"row": identity, "error": error} for identity, error in listed)
            failed += len(new_failures)
            advance(count, (f"{_describe_row(identity)}: {error}" for identity, error in listed))

        job.save(tables, save, keys, on_progress)
    seconds = time.perf_counter() - started
    if as_json:
        show_json({"rows": total, "failed": failed, "failures": failures, "seconds": seconds})
    else:
        print_line(f"Ran {total} rows in {seconds:.1f} s. Saved to {save}")
        if failed:
            print_line(f"{failed} failed; the column {job.schema.names[-1]!r} says why.", "yellow")
    raise typer.Exit(_EXIT_SOME_ROWS_FAILED if failed else 0)


def _parse_columns(items: list[str] | None) -> dict[str, list[str]]:
    """Parse the `--column` flags into the list of columns for each input."""
    columns: dict[str, list[str]] = {}
    for item in items or ():
        ((name, column),) = options.parse_assignments([item], "INPUT=COLUMN").items()
        columns.setdefault(name, []).append(column)
    return columns


def _describe_row(identity: dict[str, Any]) -> str:
    return ", ".join(f"{column} {value!r:.200}" for column, value in identity.items())
