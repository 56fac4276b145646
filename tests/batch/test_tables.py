"""CSV, TSV and JSON Lines, as people save them and as `emery batch` writes them."""

import csv
import datetime
import decimal
import gzip
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from emery import Error
from emery.batch._names import select_columns
from tests.support.cli import save_identity

CSV = "id,a,b\n007,1.5,2\n#é,-0.25,1000\n"
LINES = '{"id": "007", "a": 1.5, "b": 2}\n{"b": 1000, "a": -0.25, "id": "#é"}\n'
EXPECTED = [("007", [1.5, 2]), ("#é", [-0.25, 1000])]
GERMAN = CSV.replace(",", ";").replace(".", ",")


@pytest.fixture
def batch(emery):
    """A function that runs columns `a` and `b` of a file, and returns the output's rows."""
    save_identity(["n", 2])

    def run(name, contents, flags="", status=0, columns="--column x=a --column x=b"):
        Path(name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        line = f"batch identity.onnx {name} -o out.parquet {columns} --backend reference --json"
        run.notes = emery(f"{line} {flags}", status)["notes"]
        return pq.read_table("out.parquet").to_pylist()

    return run


@pytest.mark.parametrize(
    ("name", "contents", "flags"),
    [
        ("in.csv", CSV, ""),
        ("it's[1]*.CSV", "\ufeff" + CSV.replace("\n", "\r\n"), ""),
        ("in.tsv", CSV.replace(",", "\t"), ""),
        ("in.csv.gz", gzip.compress(CSV.encode()), ""),
        ("in.csv", GERMAN, "--decimal-comma"),
        ("in.csv", CSV.replace(",", ", "), ""),
        ("in.csv", CSV.replace("a,b", "A, b "), ""),
        ("in.csv", CSV.replace("\n", ",\n"), ""),
        ("in.csv", CSV.replace("\n#", "\n\n,,\n#") + "\n\n", ""),
        ("in.csv", "Sales of May\n\n" + CSV, ""),
        ("in.csv", "Sales of May,,\n,,\n" + CSV, "--skip-lines 2"),
        ("in.csv", CSV.replace("\n", "\r\n", 1), "--encoding utf-8"),
        ("in.csv", CSV.encode("cp1252"), "--encoding cp1252"),
        ("in.txt", CSV.replace(",", "\t").encode("utf-16"), "--encoding utf-16"),
        ("in.jsonl", LINES, ""),
        ("in.ndjson", "\ufeff" + LINES.replace("\n", "\r\n\r\n"), ""),
        ("in.jsonl", LINES.replace("1.5", '"1.5"').replace('"a"', '"A"'), ""),
        ("in.json", "[" + LINES.replace("\n", ",", 1) + "]", ""),
    ],
    ids=lambda item: ascii(item)[:40],
)
def test_a_table_as_it_is_saved_gives_the_clean_result(batch, name, contents, flags):
    assert [(row["id"], row["y"]) for row in batch(name, contents, flags)] == EXPECTED


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("in.csv", "Sales of May,,\n" + CSV, "a title is above the header, give --skip-lines"),
        ("in.csv", "a;b\n1,5;2,5\n3,5;4,5\n", "give --delimiter and --decimal-comma"),
        ("in.csv", CSV + "9,1\n", "line 4 is malformed"),
        ("in.csv", CSV + "9,1,2\n" * 30_000 + "9,1,2,3\n", "ine:? 30004"),
        ("in.csv", CSV + '"9,1,2\n9,1,2\n', "quote"),
        ("in.csv", CSV.encode("cp1252"), "not UTF-8; give its --encoding"),
        ("in.csv", CSV.encode("utf-16"), "not UTF-8"),
        ("in.csv", "a,b,a\n1,2,3\n", "several columns named 'a'"),
        ("in.csv", "", "is empty"),
        ("in.csv.gz", gzip.compress(CSV.encode() * 999)[:-20], "cannot read"),
        ("in.jsonl", LINES + '{"a": \n', "Malformed JSON"),
        ("in.jsonl", LINES.encode("utf-16"), "not UTF-8"),
        ("in.jsonl", LINES.encode("cp1252"), "not UTF-8"),
        ("in.jsonl", "[1, 2]\n[3, 4]\n", "one JSON object"),
        ("in.xlsx", "PK", "save it as CSV"),
    ],
    ids=lambda item: ascii(item)[:40],
)
def test_a_table_that_cannot_be_read_is_refused_with_the_cause(batch, name, contents, message):
    with pytest.raises(SystemExit, match=f"(?s)^error: .*{message}"):
        batch(name, contents)


def test_each_cell_is_a_number_or_fails_its_own_row(batch):
    good = {" 1e3 ": 1000, "+.5": 0.5, "TRUE": 1, "-inf": -np.inf, "[7]": 7, "": np.nan}
    good |= dict.fromkeys(("NA", "#N/A", "nan"), np.nan)
    bad = {"1,5": "--decimal-comma", "1 000": "thousands", "1_0": "not a number", "[1": "JSON"}
    bad |= {"1e39": "does not fit f32", "[1, 2]": "shape [3]"}
    rows = batch("in.csv", "a,b\n" + "".join(f'"{cell}",0\n' for cell in good | bad), status=3)
    np.testing.assert_array_equal([row["y"][0] for row in rows[: len(good)]], [*good.values()])
    for row, cause in zip(rows[len(good) :], bad.values(), strict=True):
        assert cause in row["error"]
    assert "4 rows have missing values, which were fed as NaN." in batch.notes
    first, second = batch("in.csv", "id;a;b\n1;1.234;0\n2;1,234;0\n", "--decimal-comma", 3)
    assert "thousands" in first["error"] and second["y"] == [np.float32(1.234), 0]


def test_integers_are_exact_and_text_is_as_written(batch):
    save_identity(["n"], np.int64)
    text = f"x\n{2**63 - 1}\n3.0\n\n-007\n1e3\n3.5\nNA\n{2**63}\n"
    rows = batch("in.csv", text, status=3, columns="")
    assert [row["y"] for row in rows] == [2**63 - 1, 3, -7, 1000, None, None, None]
    assert (rows[2]["row"], batch.notes) == (3, ["Left out 1 empty rows."])
    save_identity(["n"], object)
    rows = batch("in.csv", 'x,z\n007,1\n,1\nNA,1\n"a\n""b""",1\n', columns="")
    assert [row["y"] for row in rows] == ["007", "", "NA", 'a\n"b"']


def test_json_keeps_what_it_says_however_late(batch):
    first = {"a": 1, "b": 2, "day": "01-02-2024", "key": "550E8400-E29B-41D4-A716-446655440000"}
    last = first | {"a": 0.5, "late": {"tags": ["12:30:00"]}}
    rows = batch("in.jsonl", f"{json.dumps(first)}\n" * 25_000 + json.dumps(last))
    assert len(rows) == 25_001
    assert [rows[-1][key] for key in ("day", "key", "late", "y")] == [
        *(first["day"], first["key"], last["late"], [0.5, 2])
    ]


def test_a_row_that_is_taken_for_the_header_is_noted(batch):
    assert len(batch("in.csv", "1,2\n3,4\n", columns="--column x=*")) == 1
    assert "give --no-header" in batch.notes[0]
    rows = batch("in.csv", "1,2\n3,4\n", "--no-header", columns="--column x=*")
    assert [row["y"] for row in rows] == [[1, 2], [3, 4]]


def test_a_file_that_lacks_a_fed_column_fails_its_rows(emery):
    Path("data/year=2024").mkdir(parents=True)
    Path("data/year=2024/1.csv").write_text("x,id\n1,a\n")
    Path("data/year=2024/2.csv").write_text("note,id\nn,b\n")
    Path("data/year=2024/3.csv").touch()
    save_identity(["n"])
    for _ in range(2):
        emery("batch identity.onnx data -o data/out.csv --backend reference", 3)
    assert list(csv.reader(Path("data/out.csv").read_text().splitlines())) == [
        ["file", "row", "id", "note", "year", "y", "error"],
        ["year=2024/1.csv", "0", "a", "", "2024", "1", ""],
        ["year=2024/2.csv", "0", "b", "n", "2024", "", "its file has no column 'x'"],
    ]


@pytest.mark.parametrize(
    ("items", "selected"),
    [
        (["f*"], ["f10", "f2", "F[3]"]),
        (["F2", "f??"], ["f2", "f10"]),
        (["f[3]"], ["F[3]"]),
        (["*", "!id", "!f*"], ["a", "A"]),
        (["!?", "!id"], ["f10", "f2", "F[3]"]),
        (["a*"], ["a"]),
    ],
)
def test_patterns_select_columns_in_the_tables_order(items, selected):
    assert select_columns(items, ["id", "f10", "f2", "F[3]", "a", "A"]) == selected


def test_a_name_that_only_its_case_could_decide_is_refused():
    with pytest.raises(Error, match="any of 'Ab', 'aB'"):
        select_columns(["ab"], ["Ab", "aB"])


def write_odd_columns():
    columns = {
        "x": [[0.1], [np.inf], None],
        "=text": ["=1+1", "-5", ' @a\t"b"\n'],
        "tags": [["=é"], [], None],
        "pairs": pa.array([[(1, 0.5)], None, []], pa.map_(pa.int8(), pa.float32())),
        "record": [{"day": datetime.date(2024, 1, 2)}, None, {"day": None}],
        "bytes": [b"\xff\x00", b"", None],
        "price": [decimal.Decimal("-1.50"), None, None],
        "kind": pa.array(["+a", "b", None]).dictionary_encode(),
        "nothing": [None] * 3,
    }
    pq.write_table(pa.table(columns), "in.parquet", row_group_size=2)
    save_identity(["n", 1])


@pytest.mark.parametrize(("name", "delimiter"), [("out.csv", ","), ("out.TSV", "\t")])
def test_text_in_a_csv_stays_text_in_a_spreadsheet(emery, name, delimiter):
    write_odd_columns()
    emery(f"batch identity.onnx in.parquet -o {name} --backend reference", 3)
    with open(name, newline="", encoding="utf-8") as file:
        assert [row[2:-1] for row in csv.reader(file, delimiter=delimiter)] == [
            ["'=text", "tags", "pairs", "record", "bytes", "price", "kind", "nothing", "y"],
            [
                "'=1+1",
                '["=é"]',
                '{"1":0.5}',
                '{"day":"2024-01-02"}',
                "/wA=",
                "-1.50",
                "'+a",
                "",
                "0.1",
            ],
            ["-5", "[]", "", "", "", "", "b", "", "inf"],
            ['\' @a\t"b"\n', "", "{}", '{"day":null}', "", "", "", "", ""],
        ]


def test_json_lines_are_strict_json(emery):
    write_odd_columns()
    emery("batch identity.onnx in.parquet -o out.jsonl.gz --backend reference", 3)
    lines = gzip.decompress(Path("out.jsonl.gz").read_bytes()).splitlines()
    assert [list(json.loads(line).values())[2:-1] for line in lines] == [
        ["=1+1", ["=é"], {"1": 0.5}, {"day": "2024-01-02"}, "/wA=", -1.5, "+a", None, [0.1]],
        ["-5", [], None, None, "", None, "b", None, [None]],
        [' @a\t"b"\n', None, {}, {"day": None}, None, None, None, None, None],
    ]


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_an_output_can_be_the_next_input(emery, suffix):
    x = np.random.default_rng(0).standard_normal((5, 2, 3), np.float32)
    pq.write_table(pa.table({"x": x.tolist()}), "in.parquet")
    save_identity(["n", "T", 3])
    emery(f"batch identity.onnx in.parquet -o once.{suffix} --backend reference")
    emery(f"batch identity.onnx once.{suffix} -o twice.parquet --column x=y --backend reference")
    assert pq.read_table("twice.parquet")["y"].to_pylist() == x.tolist()


def test_a_name_for_another_format_is_refused(emery):
    with pytest.raises(SystemExit, match=r"name it \.parquet, \.csv"):
        emery("batch model.onnx in.parquet -o out.xlsx")
