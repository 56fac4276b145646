"""`emery batch`: run a model on each row of a data set."""

import contextlib
import functools
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from emery.api.load import open_model
from emery.base.atomic_files import check_writable, replace_atomically
from emery.base.errors import Error, list_names
from emery.cli import options
from emery.cli.data_flags import DataFlags, describe_row
from emery.cli.terminal import compile_progress, print_line, print_note, row_progress, show_json
from emery.tools.data.labels import read_labels

if TYPE_CHECKING:
    from emery.batch._job import Job
    from emery.batch._parts import FinishedParts, Part

_MAX_FAILURES_LISTED = 100
_EXIT_SOME_ROWS_FAILED = 3


@dataclass(frozen=True)
class RayFlags:
    """The flags that say whether to run on Ray, and on which."""

    uses_ray: Annotated[bool, Option("--ray", help="Run on Ray Data.")] = False
    address: Annotated[
        str | None, Option(help="A Ray cluster's address. Without one, a local Ray is started.")
    ] = None
    workers: Annotated[
        int | None, Option(min=1, help="Ray workers; by default as many as fit.")
    ] = None


def batch(
    load_options: options.LoadOptions,
    data: Annotated[
        Path,
        Argument(
            metavar="INPUT",
            help="A Parquet, CSV, TSV or JSON Lines file, or a folder of those, of images or of "
            "recordings.",
            show_default=False,
        ),
    ],
    data_flags: DataFlags,
    ray: RayFlags,
    save: Annotated[
        Path,
        Option("--save", "-o", metavar="FILE", help="What to write: .parquet, .csv, .tsv, .jsonl."),
    ],
    key: Annotated[
        str | None,
        Option("--id", metavar="COLUMN", help="Identifies failed rows; by default `id`, if any."),
    ] = None,
    labels: options.Labels = None,
    top: Annotated[
        int | None,
        Option(min=1, max=1000, help="Give so many top classes, not scores; with --labels, 1."),
    ] = None,
    batch_size: Annotated[
        int | None,
        Option(
            min=1, help="Maximum rows to run at once; by default 32, or more if they are narrow."
        ),
    ] = None,
    parts_folder: Annotated[
        Path | None,
        Option("--parts", metavar="FOLDER", help="Keep finished parts here, not in the cache."),
    ] = None,
    restart: Annotated[
        bool, Option("--restart", help="Discard the parts that an interrupted batch finished.")
    ] = False,
    as_json: options.AsJson = False,
) -> None:
    """Run a model on each row of a data set. After an interruption, the same command goes on."""
    from emery.batch._parts import FinishedParts
    from emery.batch._ray import run_on_ray
    from emery.batch._writing import output_format, write_tables

    if ray.workers and not (ray.uses_ray or ray.address):
        raise typer.BadParameter("--workers is for --ray; in one process, use --threads")
    output_format(save)
    names, source = read_labels(labels) if labels else None, load_options.source
    source = os.path.abspath(source) if os.path.exists(source) else source
    if save.resolve() in (Path(path).resolve() for path in (source, labels) if path):
        raise Error("the output would replace the model or its labels")
    open_source = functools.partial(open_model, source, **load_options.keywords)
    job = data_flags.job(
        open_source(), data, save, batch_size, names, top or (1 if labels else None)
    )
    summary = _Summary(_identifying_columns(job, key), job.notes)

    started = time.perf_counter()
    with (
        FinishedParts(save, parts_folder, job.digests(), restart) as parts,
        _noting_kept_parts(parts),
    ):
        check_writable(save, parts.name)
        summary.add_resumed(parts)
        if ray.uses_ray or ray.address:
            threads = load_options.threads or 1
            remaining = run_on_ray(job, parts.count, open_source, threads, ray.address, ray.workers)
        else:
            with compile_progress():
                job.runner.compile()
            remaining = job.run(parts.count, job.part_count)
        total, done = sum(job.dataset.lengths), summary.rows + summary.empty_rows
        with contextlib.closing(remaining), row_progress(total, done) as advance:
            for part in map(parts.append, remaining):
                advance(len(part.table) + part.empty_rows, summary.add(part))
        with replace_atomically(save, parts.name) as partial:
            write_tables((part.table for part in parts), job.schema, partial, job.singles)
    summary.show(save, job.schema.names[-1], time.perf_counter() - started, as_json)
    raise typer.Exit(_EXIT_SOME_ROWS_FAILED if summary.failed else 0)


def _identifying_columns(job: "Job", key: str | None) -> list[str]:
    names = job.schema.names
    found = [name for name in names if name.lower() == (key or "id").lower()]
    if key and not found:
        raise Error(f"the results have no column {key!r}, but {list_names(names)}")
    return list(
        dict.fromkeys([*job.dataset.source_columns, *([key] if key in found else found[:1])])
    )


@contextlib.contextmanager
def _noting_kept_parts(parts: "FinishedParts") -> Iterator[None]:
    """If the block fails, say what is kept of its work."""
    try:
        yield
    except BaseException:
        if parts.count and parts.path:
            with contextlib.suppress(OSError):  # The terminal may be gone.
                print_note(f"The same command will go on from {parts.count} parts in {parts.path}")
        raise


@dataclass
class _Summary:
    """The counts of rows so far, and the first failures. `keys` identify a failed row."""

    keys: list[str]
    notes: list[str]
    rows: int = 0
    resumed: int = 0
    failed: int = 0
    empty_rows: int = 0
    incomplete_rows: int = 0
    failures: list[dict[str, Any]] = field(default_factory=list)

    def add(self, part: "Part") -> list[str]:
        """Count a part's rows, and return the messages for its failures that are to be listed."""
        errors = part.table.columns[-1]
        self.rows += len(errors)
        self.failed += len(errors) - errors.null_count
        self.empty_rows += part.empty_rows
        self.incomplete_rows += part.incomplete_rows
        room = _MAX_FAILURES_LISTED - len(self.failures)
        rows = part.table.select(self.keys).filter(errors.is_valid())[:room].to_pylist()
        listed = list(zip(rows, errors.drop_null()[:room].to_pylist(), strict=True))
        self.failures += ({"row": row, "error": error} for row, error in listed)
        return [f"{describe_row(row)}: {error}" for row, error in listed]

    def add_resumed(self, parts: "FinishedParts") -> None:
        for part in parts:
            self.add(part)
        if self.rows:
            self.resumed = self.rows
            print_note(f"Going on after {self.rows} rows that an interrupted batch finished.")

    def show(self, path: Path, error_column: str, seconds: float, as_json: bool) -> None:
        notes = list(self.notes)
        if self.empty_rows:
            notes.append(f"Left out {self.empty_rows} empty rows.")
        if self.incomplete_rows:
            notes.append(f"{self.incomplete_rows} rows have missing values, which were fed as NaN.")
        if as_json:
            counts = {"rows": self.rows, "failed": self.failed, "resumed": self.resumed}
            show_json(counts | {"failures": self.failures, "notes": notes, "seconds": seconds})
            return
        print_line(f"Ran {self.rows} rows in {seconds:.1f} s. Saved to {path}")
        for note in notes:
            print_line(note)
        if self.failed:
            print_line(f"{self.failed} failed; the column {error_column!r} says why.", "yellow")
