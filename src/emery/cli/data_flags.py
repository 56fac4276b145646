"""The flags that say how a data set feeds a model."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import emery
from emery.cli import options
from emery.cli.image_flags import ImageFlags

if TYPE_CHECKING:
    from emery.batch._job import Job


def _flag(name: str, metavar: str | None, text: str, **settings: Any) -> Any:
    return Option(name, metavar=metavar, help=text, rich_help_panel="Tables", **settings)


@dataclass(frozen=True)
class DataFlags:
    """The unparsed flags for tables, images and recordings."""

    image: ImageFlags
    rate: options.Rate = None
    columns: Annotated[
        list[str] | None,
        _flag(
            "--column",
            "INPUT=COLUMN",
            "What feeds an input: a name, or a pattern with * and ?. Several are concatenated, "
            "and one that begins with ! is left out.",
        ),
    ] = None
    delimiter: Annotated[
        str | None, _flag("--delimiter", "TEXT", "A CSV file's; by default it is detected.")
    ] = None
    quote: Annotated[str, _flag("--quote", "TEXT", "What encloses fields; '' for nothing.")] = '"'
    escape: Annotated[
        str | None, _flag("--escape", "TEXT", "Precedes a quote in a field, if it is not doubled.")
    ] = None
    skip_lines: Annotated[
        int | None, _flag("--skip-lines", "N", "The lines above the header.", min=0, max=2**31)
    ] = None
    has_no_header: Annotated[
        bool, _flag("--no-header", None, "Name the columns column1, column2 and so on.")
    ] = False
    decimal_comma: Annotated[
        bool, _flag("--decimal-comma", None, "Numbers are written as 1,5 and not 1.5.")
    ] = False
    encoding: Annotated[
        str | None, _flag("--encoding", "NAME", "Of text that is not UTF-8: cp1252, utf-16...")
    ] = None

    def job(
        self,
        model: emery.Model,
        data: Path,
        output: Path,
        batch_size: int | None,
        labels: list[str] | None = None,
        top: int | None = None,
    ) -> "Job":
        """Open the data, and check it against the model. This needs the extra `batch`."""
        from emery.batch._cells import CellOptions
        from emery.batch._dialect import Dialect
        from emery.batch._job import Job, JobOptions
        from emery.batch._opening import open_dataset

        has_header = not self.has_no_header
        dialect = Dialect(
            self.delimiter, self.quote, self.escape, self.skip_lines, has_header, self.encoding
        )
        cells = CellOptions(self.image.options(), self.rate, self.decimal_comma)
        job_options = JobOptions(self._parse_columns(), cells, dialect, labels, top)
        return Job(model, open_dataset(data, model, dialect, output), job_options, batch_size)

    def _parse_columns(self) -> dict[str, list[str]]:
        columns: dict[str, list[str]] = {}
        for item in self.columns or ():
            ((name, column),) = options.parse_assignments([item], "INPUT=COLUMN").items()
            columns.setdefault(name, []).append(column)
        return columns


def describe_row(identity: dict[str, Any]) -> str:
    return ", ".join(f"{column} {value!r:.200}" for column, value in identity.items())
