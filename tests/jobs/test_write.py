import csv
import datetime
import decimal
import gzip
import io
import json
import re

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from logitpack.jobs import FORMATS, arrow, write
from tests.jobs.support import PAIRS, run, save
from tests.support.models import tiny_checkpoint


@pytest.fixture
def score(tmp_path):
    def score(source, name, *flags):
        outcome = run("score", tiny_checkpoint("gpt2"), source, "-o", tmp_path / name, *flags)
        assert outcome.error is None
        return tmp_path / name

    return score


def without_nulls(value):
    if isinstance(value, dict):
        return {key: without_nulls(each) for key, each in value.items() if each is not None}
    return [without_nulls(each) for each in value] if isinstance(value, list) else value


def test_lines_are_strict_json_whatever_a_row_holds():
    row = {"a": [float("nan"), 1.5], "b": "x\u2028y\x85\ud83d", "c": b"\xff", "d": 10**30}
    [line] = write.encode_row(row).decode().splitlines()
    assert json.loads(line) == row | {"a": [None, 1.5], "c": "/w=="}


def test_every_output_format_holds_the_same_rows(score, tmp_path):
    rows = [*PAIRS, {"context": "a", "choices": [" b", " c"]}, {"text": ""}, {"text": None}]
    source = save(tmp_path / "in.jsonl", rows)
    flags = ("--skip-invalid", "--top-logprobs", 2, "--entropy", "--batch-rows", 3, "--join", "")
    lines = score(source, "out.jsonl", *flags).read_bytes()
    assert gzip.decompress(score(source, "out.jsonl.gz", *flags).read_bytes()) == lines
    table = pq.read_table(score(source, "out.parquet", *flags))
    assert without_nulls(table.to_pylist()) == without_nulls([*map(json.loads, lines.splitlines())])
    assert not (tmp_path / "out.parquet.partial").exists()


def test_parquet_columns_keep_their_types(score, tmp_path):
    table = pa.table(
        {
            "text": pa.array(["a", "b"]).dictionary_encode(),
            "when": pa.array([1, None], pa.timestamp("ns", "UTC")),
            "days": [[datetime.date(2020, 1, 2)], []],
            "price": [decimal.Decimal("1.10"), None],
            "blob": [b"\xff", b""],
            "ratio": pa.array([float("inf"), 0.5], pa.float32()),
        }
    )
    pq.write_table(table, tmp_path / "in.parquet")
    written = pq.read_table(score(tmp_path / "in.parquet", "out.parquet"))
    assert written.drop_columns("score").equals(pq.read_table(tmp_path / "in.parquet"))
    first = json.loads(score(tmp_path / "in.parquet", "out.jsonl").read_text().splitlines()[0])
    assert first["when"] == "1970-01-01 00:00:00.000000001Z"
    assert (first["days"], first["price"], first["ratio"]) == (["2020-01-02"], "1.10", None)


@pytest.mark.parametrize("chunk_bytes", [1, 1 << 20])
def test_parquet_types_cover_the_whole_file(score, tmp_path, monkeypatch, chunk_bytes):
    monkeypatch.setattr(arrow, "_CHUNK_BYTES", chunk_bytes)
    rows = [
        {"text": "a", "number": 1, "meta": {"x": 1}, "mixed": 7, "huge": 2**60 + 1, "empty": {}},
        {"text": "b", "number": 0.5, "meta": {"y": "z"}, "mixed": "7", "huge": 0.5, "late": True},
    ]
    with pytest.warns(UserWarning, match="as JSON text"):
        written = pq.read_table(score(save(tmp_path / "in.jsonl", rows), "out.parquet"))
    assert written.drop_columns("score").to_pydict() == {
        "text": ["a", "b"],
        "number": [1.0, 0.5],
        "meta": [{"x": 1, "y": None}, {"x": None, "y": "z"}],
        "mixed": ["7", '"7"'],
        "huge": [str(2**60 + 1), "0.5"],
        "empty": ["{}", None],
        "late": [None, True],
    }


def test_no_rows_make_an_empty_table(score, tmp_path):
    table = pq.read_table(score(save(tmp_path / "in.jsonl", ""), "out.parquet"))
    assert (table.num_rows, table.column_names) == (0, ["score"])


@pytest.mark.parametrize("chunk_bytes", [1, 1 << 20])
def test_true_among_numbers_is_not_stored_as_a_number(score, tmp_path, monkeypatch, chunk_bytes):
    monkeypatch.setattr(arrow, "_CHUNK_BYTES", chunk_bytes)
    columns = {
        "plain": [1.5, True],
        "list": [[1.5, True], []],
        "lists": [[1.5], [False]],
        "object": [{"a": 1.5}, {"a": True}],
        "deep": [{"a": [{"b": 1}, {"b": 0.5}]}, {"a": [{"b": True}]}],
    }
    rows = [{"text": "a"} | {name: columns[name][row] for name in columns} for row in (0, 1)]
    with pytest.warns(UserWarning, match="as JSON text"):
        written = pq.read_table(score(save(tmp_path / "in.jsonl", rows), "out.parquet"))
    for name, values in columns.items():
        assert written[name].to_pylist() == list(map(json.dumps, values))


def test_a_long_row_is_written_in_pieces_that_make_the_same_line(score, tmp_path, monkeypatch):
    rows = [{"text": "the café 東京" * 9, "a": {}}, {"context": "a", "choices": [" b c", " d"]}]
    source, flags = save(tmp_path / "in.jsonl", rows), ("--top-logprobs", 3, "--entropy")
    whole = score(source, "whole.jsonl", *flags).read_bytes()
    monkeypatch.setattr(write, "_PIECE", 7)
    assert score(source, "pieces.jsonl", *flags).read_bytes() == whole


GUARDED = ["=1+1", "'=1", "-x", "-1.5", "@a", " +a", "\ttab", "'quoted'", "<r>a</r>", "a\r\nb\x1b"]


@pytest.mark.parametrize(
    "suffix",
    [
        *(each.suffixes[0] for each in FORMATS.values() if each.writer),
        ".tsv.bz2",
        ".jsonl.xz",
        ".json.zst",
    ],
)
def test_an_output_that_is_read_again_gives_the_first_scores(score, tmp_path, suffix):
    rows = [{"=name": "a", "text": text} for text in GUARDED]
    first = score(save(tmp_path / "in.jsonl", rows), f"out{suffix}")
    expected = score(tmp_path / "in.jsonl", "first.jsonl").read_text().splitlines()
    found = score(first, "again.jsonl", "--output-key", "again").read_text().splitlines()
    for old, new in zip(map(json.loads, expected), map(json.loads, found), strict=True):
        assert (new["=name"], new["text"], new["again"]) == ("a", old["text"], old["score"])


@pytest.mark.parametrize("text", [[5, 6], '[{"role": "user", "content": "a"}]'])
def test_a_cell_of_an_output_that_may_not_have_been_text_is_refused(score, tmp_path, text):
    table = score(save(tmp_path / "in.jsonl", [{"text": text}]), "out.csv")
    assert "may be text, or token ids" in run("score", "unused", table, "--output-key", "b").error


@pytest.mark.parametrize("count", [0, 3])
def test_a_json_file_is_one_array(score, tmp_path, count):
    source = save(tmp_path / "in.jsonl", [{"text": "a"}] * count)
    lines = score(source, "out.jsonl").read_text().splitlines()
    assert json.loads(score(source, "out.json").read_text()) == list(map(json.loads, lines))


def test_a_workbook_keeps_its_values_and_makes_no_formula(score, tmp_path):
    own = {
        "text": "'=1+1",
        "count": 7,
        "ok": True,
        "when": datetime.datetime(2020, 1, 2),
        "x": None,
    }
    pd.DataFrame([own]).to_excel(tmp_path / "in.xlsx", index=False)
    names, cells = openpyxl.load_workbook(score(tmp_path / "in.xlsx", "out.xlsx")).active.values
    assert dict(zip(names, cells, strict=True)).items() > own.items()
    book = openpyxl.load_workbook(score(save(tmp_path / "a.jsonl", [{"text": "=1"}]), "a.xlsx"))
    assert (book.active["A2"].value, book.active["A2"].data_type) == ("=1", "s")


def test_a_cell_that_a_workbook_would_cut_is_refused(tmp_path):
    source = save(tmp_path / "in.jsonl", [{"text": "a", "page": "a" * 40_000}])
    error = run("score", tiny_checkpoint("gpt2"), source, "-o", tmp_path / "out.xlsx").error
    assert "row 2, column 2 does not fit" in error
    assert error.endswith(f"the scored rows are in {tmp_path}/out.xlsx.partial")


@pytest.mark.parametrize("output", ["out.parquet", "out.arrow"])
def test_several_typed_inputs_share_one_schema(score, tmp_path, output):
    (tmp_path / "in").mkdir()
    day = datetime.date(2020, 1, 2)
    tables = [{"text": ["a"], "day": [None], "n": [1]}, {"text": ["b"], "day": [day], "m": [0.5]}]
    for name, table in zip("ab", tables, strict=True):
        table["text"] = pa.array(table["text"]).dictionary_encode()
        pq.write_table(pa.table(table), tmp_path / f"in/{name}.parquet")
    path = score(tmp_path / "in", output)
    found = pq.read_table(path) if "parquet" in output else pa.ipc.open_file(path).read_all()
    expected = {"text": ["a", "b"], "day": [None, day], "n": [1, None], "m": [None, 0.5]}
    assert found.drop_columns("score").to_pydict() == expected


def test_inputs_whose_types_do_not_agree_lose_no_value(score, tmp_path):
    (tmp_path / "in").mkdir()
    required = pa.schema(
        [("text", pa.string()), ("id", pa.int64()), pa.field("n", pa.int8(), False)]
    )
    pq.write_table(pa.table([["a"], [2**60 + 1], [1]], schema=required), tmp_path / "in/a.parquet")
    pq.write_table(pa.table({"text": ["b"], "id": [0.5]}), tmp_path / "in/b.parquet")
    with pytest.warns(UserWarning, match="as JSON text"):
        found = pq.read_table(score(tmp_path / "in", "out.parquet")).to_pydict()
    assert (found["id"], found["n"]) == ([str(2**60 + 1), "0.5"], [1, None])


def test_a_table_without_rows_keeps_its_header(score, tmp_path):
    assert score(save(tmp_path / "in.csv", "id,text\n"), "out.csv").read_text() == '"id","text"\n'


def test_no_cell_is_a_formula_and_the_exact_text_comes_back(score, tmp_path):
    texts = ["=1+1", "+x", "-x", "@x", "\tx", "\rx", " =x", "'=x", "'tis", "-3.5", 'a;"b"\n']
    source = save(tmp_path / "in.jsonl", [{"text": text} for text in texts])
    for _ in range(2):
        path = score(source, "out.csv", "--resume")
        rows = csv.DictReader(io.StringIO(path.read_bytes().decode(), newline=""))
        cells = [row["text"] for row in rows]
        assert cells == [f"'{text}" for text in texts[:8]] + texts[8:]
    assert [re.sub(r"^'(?='*(?:[\t\r\n]| *[-=+@]))", "", cell) for cell in cells] == texts
    path.write_text("edited")
    assert (
        "has changed" in run("score", tiny_checkpoint("gpt2"), source, "-o", path, "--resume").error
    )
