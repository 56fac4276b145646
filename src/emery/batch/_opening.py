"""Open a file or a folder as a data set, and account for each file that is left out."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from emery.api.model import Model
from emery.base.errors import Error, list_names
from emery.base.extras import check_extra
from emery.batch._datasets import Dataset, MediaFiles, Tables
from emery.batch._dialect import Dialect, table_format
from emery.batch._table_files import ParquetFile, TableFile
from emery.tools.data.media import media_kind

# The kinds of file that make a data set. In a folder, the first that is present is taken.
_KINDS = {
    "parquet": "Parquet files",
    "image": "images",
    "sound": "recordings",
    "csv": "CSV or TSV files",
    "jsonl": "JSON Lines files",
    "json": "JSON files",  # Spark names JSON Lines so.
}
# Such a file may be anything, but one that is given by name is a table.
_NAMED_FILES = {".txt": "csv", ".dat": "csv", ".json": "jsonl"}
_SPREADSHEETS = (".xls", ".xlsx", ".xlsm", ".ods", ".numbers")
_HIDDEN, _UNFINISHED = "hidden", "named with a leading underscore, as Spark's unfinished work is"
_SPECIAL, _LINKED = "not regular files", "links to folders that are read already"


def open_dataset(path: Path, model: Model, dialect: Dialect, output: Path) -> Dataset:
    """Open a file, or a folder and all below it. `output` is never taken as data."""
    path, output = path.absolute(), output.resolve()
    if not path.exists():
        raise Error(f"there is no file or folder {str(path)!r}")
    if path.resolve() == output:
        raise Error("the output would replace the input")
    if path.is_dir():
        return _open_folder(path, model, dialect, output)
    if not path.is_file():
        raise Error(f"{str(path)!r} is a pipe or a device, but the data is read more than once")
    if (suffix := path.suffix.lower()) in _SPREADSHEETS:
        raise Error(f"{str(path)!r} is a spreadsheet; save it as CSV")
    kind = _kind_of(path.name) or _NAMED_FILES.get(suffix, "parquet")
    return _open_files(path.parent, [path.name], kind, dialect)


def _kind_of(name: str) -> str | None:
    kind = media_kind(name) or table_format(name)
    return "csv" if kind == "tsv" else kind


def _open_folder(folder: Path, model: Model, dialect: Dialect, output: Path) -> Dataset:
    by_kind: dict[str | None, list[str]] = {}
    left_out: dict[str, list[str]] = {}  # By the reason.
    for name, reason in sorted(_entries(folder)):
        kind = "json" if name.lower().endswith(".json") else _kind_of(name)
        if kind and not media_kind(name):
            if (folder / name).resolve() == output:
                continue
            if not reason and any(part.startswith("_") for part in Path(name).parts):
                reason = _UNFINISHED
        if reason:
            left_out.setdefault(reason, []).append(name)
        else:
            by_kind.setdefault(kind, []).append(name)
    counts = {kind: len(by_kind[kind]) for kind in _KINDS if kind in by_kind}
    if not counts:
        others = sorted(itertools.chain(*by_kind.values(), *left_out.values()))
        held = f", but {list_names(others)}" if others else ""
        raise Error(f"{str(folder)!r} holds neither tables, images nor recordings{held}")
    kind = _choose_kind(folder, counts, model)
    dataset = _open_files(folder, by_kind.pop(kind), kind, dialect)
    if by_kind:
        left_out[f"not {_KINDS[kind]}, by their names"] = sorted(itertools.chain(*by_kind.values()))
    dataset.notes += (
        f"Left out {len(names)} of the folder's entries, which are {reason}: {list_names(names)}."
        for reason, names in sorted(left_out.items())
    )
    return dataset


def _choose_kind(folder: Path, counts: dict[str, int], model: Model) -> str:
    first, *others = counts
    if first == "parquet" and "image" in counts:
        raise Error(f"{str(folder)!r} holds both Parquet files and images")
    if first == "image" and others and others[0] != "json":
        # The images may only go with the data, as a chart or an album's cover does.
        rank = max((len(item.shape or ()) for item in model.inputs), default=0)
        surplus = counts["image"] - counts[others[0]]
        if (rank == 3 and surplus < 0) or (rank < 3 and surplus <= 0):
            return others[0]
    return first


def _open_files(folder: Path, names: list[str], kind: str, dialect: Dialect) -> Dataset:
    if kind == "image":
        return MediaFiles(folder, names, "image")
    if kind == "sound":
        return MediaFiles(folder, names, "sound")
    return Tables(folder, {name: _open_table(folder / name, kind, dialect) for name in names})


def _open_table(path: Path, kind: str, dialect: Dialect) -> TableFile:
    if kind == "parquet":
        return ParquetFile(path)
    check_extra("batch", "a table in CSV or JSON", "duckdb")
    # DuckDB takes long to import.
    from emery.batch._csv_files import CsvFile
    from emery.batch._json_files import JsonLinesFile

    return CsvFile(path, dialect) if kind == "csv" else JsonLinesFile(path, dialect)


def _entries(folder: Path) -> Iterator[tuple[str, str]]:
    """Yield the relative path of each file and unvisited folder, with any reason to pass it by.

    Paths have slashes on Windows too, so that every system writes the same output.
    """

    def raise_error(error: OSError) -> None:
        raise Error(f"cannot read {error.filename!r}: {error.strerror}")

    seen = set()
    for parent, folders, files in os.walk(folder, onerror=raise_error, followlinks=True):
        seen.add(os.path.realpath(parent))
        relative = Path(parent).relative_to(folder)
        visited = []
        for name in sorted(folders):
            if name[0] == "." or os.path.realpath(Path(parent, name)) in seen:
                yield f"{(relative / name).as_posix()}/", _HIDDEN if name[0] == "." else _LINKED
            else:
                visited.append(name)
        folders[:] = visited
        for name in files:
            path = os.path.join(parent, name)
            is_special = not os.path.isfile(path) and os.path.exists(path)  # A pipe would hang.
            reason = _HIDDEN if name[0] == "." else _SPECIAL if is_special else ""
            yield (relative / name).as_posix(), reason
