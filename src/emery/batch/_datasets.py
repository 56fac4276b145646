"""The rows of Parquet files, or of a folder of images, in parts that any process can read."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq

from emery.base.errors import Error, list_names
from emery.batch._predictor import Predictor, unused_name
from emery.tools.data import images

_READ_BUFFER_BYTES = 2**20
_PATH = "path"


class _RowGroup(NamedTuple):
    """The location of a Parquet row group, and its file's Hive partition keys."""

    file: str  # Relative to the data set.
    number: int
    first_row: int
    partition: dict[str, Any]


def _escape_name(name: str) -> str:
    """Escape a file name for Arrow, whose strings must be UTF-8."""
    return os.fsencode(name).decode(errors="backslashreplace")


@contextmanager
def _reporting_read_errors(path: object) -> Iterator[None]:
    """Report any failure to read `path` as an Emery error."""
    try:
        yield
    except (OSError, pa.ArrowException, UnicodeError) as error:
        raise Error(f"cannot read {str(path)!r} as Parquet: {error}") from None


class ParquetRows:
    """The rows of one or more Parquet files. Each row group is a part.

    `lengths` has each part's row count. `identity` names the added columns that say which file and
    row each row comes from. `predictor_class` is the kind of Predictor that takes these rows.
    """

    predictor_class = Predictor

    def __init__(self, folder: Path, names: list[str]) -> None:
        self._folder = folder
        self._groups: list[_RowGroup] = []
        self.lengths: list[int] = []
        paths = [str(folder / name) for name in names]
        with _reporting_read_errors(paths[0]):
            dataset = pyarrow.dataset.dataset(
                paths, partitioning="hive", partition_base_dir=str(folder)
            )
        schema = dataset.schema
        for name, fragment in zip(names, dataset.get_fragments(), strict=True):
            with _reporting_read_errors(fragment.path), pq.ParquetFile(fragment.path) as file:
                schema = pa.unify_schemas([schema, file.schema_arrow], promote_options="permissive")
                keys = pyarrow.dataset.get_partition_keys(fragment.partition_expression)
                first = 0
                for number in range(file.num_row_groups):
                    self._groups.append(_RowGroup(name, number, first, keys))
                    self.lengths.append(file.metadata.row_group(number).num_rows)
                    first += self.lengths[-1]
        self._file_schema = pa.schema(field.with_nullable(True) for field in schema)
        self.identity = [unused_name(name, schema.names) for name in ("file", "row")]
        added = zip(self.identity, (pa.string(), pa.int64()), strict=True)
        self.schema = pa.schema([*added, *self._file_schema])

    def read(self, part: int, batch_size: int) -> Iterator[pa.Table]:
        """Yield one part's rows in batches, all with the unified schema."""
        name, number, first, partition = self._groups[part]
        path = self._folder / name
        with (
            _reporting_read_errors(path),
            pq.ParquetFile(path, buffer_size=_READ_BUFFER_BYTES, pre_buffer=False) as file,
        ):
            for batch in file.iter_batches(batch_size, [number], use_threads=False):
                count = len(batch)
                columns = [pa.repeat(_escape_name(name), count), np.arange(first, first + count)]
                columns += (
                    batch[field.name]
                    if field.name in batch.column_names
                    else pa.repeat(pa.scalar(partition.get(field.name), field.type), count)
                    for field in self._file_schema
                )
                first += count
                yield pa.table(columns, self.schema.names).cast(self.schema)


class _ImagePredictor(Predictor):
    """A Predictor that is given image paths, so that only paths pass between processes."""

    def __init__(self, model: Any, **options: Any) -> None:
        super().__init__(model, **options)
        if len(self._inputs) != 1:
            raise Error(f"images feed one input, but the model takes {list_names(self._inputs)}")
        ((name, cells),) = self._inputs.items()
        self._columns, self._reader = {name: [_PATH]}, cells.images

    def _feed(self, name: str, cells: list[Any]) -> np.ndarray:
        return self._reader.read(os.fsdecode(cells[0]))


class ImageRows:
    """A list of image files as one part, with a row for each. See `ParquetRows` for the fields."""

    predictor_class = _ImagePredictor
    schema = pa.schema([("file", pa.string()), (_PATH, pa.binary())])

    def __init__(self, folder: Path, names: list[str]) -> None:
        self._folder, self._names = folder, names
        self.lengths, self.identity = [len(names)], ["file"]

    def read(self, part: int, batch_size: int) -> Iterator[pa.Table]:
        for start in range(0, len(self._names), batch_size):
            names = self._names[start : start + batch_size]
            paths = [os.fsencode(self._folder / name) for name in names]
            yield pa.table([list(map(_escape_name, names)), paths], schema=self.schema)


Rows = ParquetRows | ImageRows


def open_rows(path: Path, output: Path) -> Rows:
    """Open a Parquet file, an image, or a folder of either.

    If `output` is in the folder from an earlier run, it is not taken as data.
    """
    path = path.absolute()
    if not path.exists():
        raise Error(f"there is no file or folder {str(path)!r}")
    output = output.resolve()
    if path.resolve() == output:
        raise Error("the output would replace the input")
    if not path.is_dir():
        kind = ImageRows if path.suffix.lower() in images.SUFFIXES else ParquetRows
        return kind(path.parent, [path.name])
    names = sorted(_files_in(path))
    tables = [n for n in names if _is_parquet(n) and (path / n).resolve() != output]
    image_names = [name for name in names if Path(name).suffix.lower() in images.SUFFIXES]
    if bool(tables) == bool(image_names):
        contents = "both Parquet files and images" if tables else "neither Parquet files nor images"
        raise Error(f"{str(path)!r} holds {contents}")
    return ParquetRows(path, tables) if tables else ImageRows(path, image_names)


def _is_parquet(name: str) -> bool:
    """Check for a Parquet data file. Spark's metadata and unfinished work start with `_`."""
    parts = Path(name).parts
    return name.lower().endswith((".parquet", ".pq")) and not any(p[0] == "_" for p in parts)


def _files_in(folder: Path) -> Iterator[str]:
    """Yield the relative paths of a folder's files, skipping hidden ones and link cycles."""

    def raise_error(error: OSError) -> None:
        raise Error(f"cannot read {error.filename!r}: {error.strerror}")

    seen = set()
    for parent, folders, files in os.walk(folder, onerror=raise_error, followlinks=True):
        seen.add(os.path.realpath(parent))
        folders[:] = sorted(
            n for n in folders if n[0] != "." and os.path.realpath(Path(parent, n)) not in seen
        )
        yield from (os.path.relpath(Path(parent, n), folder) for n in files if n[0] != ".")
